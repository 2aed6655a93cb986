"""An API of orders on loopback, in pages of 100. It fills in a template, so that it costs little."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PAGE = 100

_ORDER = (
    '{{"event_id":"E-@-{n:02}","order_id":"A-@-{n:02}","customer_id":"C-{n:03}",'
    '"customer_email":"customer{n}@example.com","status":"CREATED","total_amount":{amount},"currency":"EUR",'
    '"lat":52.5{n:02}1,"lon":13.4{n:02}7,"event_time":"2026-01-31T08:00:00.{n:03}Z"}}'
)
_ORDERS = ",".join(_ORDER.format(n=n, amount=500 + 97 * n) for n in range(PAGE)).encode()


class Orders(ThreadingHTTPServer):
    def __init__(self, items: int) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.pages = f"http://127.0.0.1:{self.server_port}", items // PAGE
        #: When the first request came.
        self.began = 0.0


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Orders

    def do_GET(self) -> None:
        self.server.began = self.server.began or time.time()
        page = int(self.path.partition("after=")[2] or 0)
        following = b'"%d"' % (page + 1) if page + 1 < self.server.pages else b"null"
        body = b'{"orders":[%b],"next":%b}' % (_ORDERS.replace(b"-@-", b"-%06d-" % page), following)
        head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
        self.wfile.write(head % len(body) + body)


@contextmanager
def serving(items: int) -> Iterator[Orders]:
    with Orders(items) as api:
        threading.Thread(target=api.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield api
        finally:
            api.shutdown()
