"""A made-up partner's API for orders, on loopback. It misbehaves in the usual ways."""

import json
import random
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from headrace.demo.shop import made_up_order

ORDERS = 500
_PAGE = 50
_OVERLAP = 3
_DOWN, _LIMITED, _CUT, _REPEATED = _FAULTS = (
    "replies of 503",
    "replies of 429, with Retry-After",
    "replies cut short",
    "pages that repeat the end of the page before",
)
_CONNECTOR = """\
stream: orders
url: http://127.0.0.1:{port}/orders
items: orders
id: event_id
paging: {{style: token, path: next, param: after}}
retry: {{backoff: 50ms}}
"""


class Partner(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _PartnerHandler)
        chance = random.Random(11)
        self.orders = [made_up_order(n, chance) | {"order_id": f"P-{n:05}"} for n in range(1, ORDERS + 1)]
        self.faults: Counter[str] = Counter()
        self._requests = 0

    def next_fault(self) -> str | None:
        """Every other request meets one."""
        self._requests += 1
        if self._requests % 2:
            return None
        self.faults[fault := _FAULTS[self.faults.total() % len(_FAULTS)]] += 1
        return fault


class _PartnerHandler(BaseHTTPRequestHandler):
    server: Partner

    def do_GET(self) -> None:
        after = int(parse_qs(urlsplit(self.path).query).get("after", ["0"])[0])
        fault, end = self.server.next_fault(), after + _PAGE
        orders = self.server.orders[max(after - _OVERLAP, 0) if fault == _REPEATED else after : end]
        page = {"orders": orders, "next": str(end) if end < ORDERS else None}
        body = json.dumps(page, default=lambda time: time.isoformat(timespec="milliseconds")).encode()
        self.send_response(503 if fault == _DOWN else 429 if fault == _LIMITED else 200)
        self.send_header("Content-Type", "application/json")
        if fault == _LIMITED:
            self.send_header("Retry-After", "0.2")
        self.end_headers()
        self.wfile.write(b"{}" if fault in (_DOWN, _LIMITED) else body[:-99] if fault == _CUT else body)

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def serve_partner(root: Path) -> Iterator[Partner]:
    """Also writes its connector into the workspace at `root`."""
    with Partner() as partner:
        (root / "connectors").mkdir(exist_ok=True)
        (root / "connectors" / "partner.yaml").write_text(_CONNECTOR.format(port=partner.server_port))
        threading.Thread(target=partner.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield partner
        finally:
            partner.shutdown()
