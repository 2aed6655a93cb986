"""An HTTP server on loopback whose replies a test scripts, and short ways to read from it."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from headrace.connectors import Connector, Cursor, Reader


@dataclass
class Asked:
    method: str
    target: str
    headers: object
    body: bytes

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query))

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Answer:
    body: object = b""
    status: int = 200
    headers: dict = field(default_factory=dict)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        asked = Asked(self.command, self.path, self.headers, body)
        self.server.asked.append(asked)
        answer = self.server.answer(asked)
        with suppress(OSError):
            if callable(answer):
                self.close_connection = True
                answer(self.wfile)
            else:
                self.send(answer if isinstance(answer, Answer) else Answer(answer))

    do_POST = do_CONNECT = do_GET

    def send(self, answer):
        body = answer.body if isinstance(answer.body, bytes) else json.dumps(answer.body).encode()
        self.send_response(answer.status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(body),
            **answer.headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Loopback(ThreadingHTTPServer):
    """`answer(asked)` gives JSON values, an Answer, or a function that writes to the socket."""

    def __init__(self, answer, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.asked = answer, []
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def handle_error(self, request, address):
        with suppress(OSError):
            raise

    def stop(self):
        self.shutdown()
        self.server_close()

    def connector(self, **keys):
        """Fits `by_token` unless `keys` say otherwise."""
        paging = {"style": "token", "path": "next", "param": "after"}
        usual = {"stream": "s", "url": f"{self.url}/rows", "items": "rows", "paging": paging}
        return Connector.model_validate({**usual, "retry": {"backoff": "1ms", "attempts": 3}, **keys})


def rows(*numbers):
    return [{"id": number} for number in numbers]


def ids(items):
    return [item.json()["id"] for item in items]


def in_turn(*answers):
    """One answer a request; the last one repeats."""
    left = list(answers)
    return lambda asked: left.pop(0) if len(left) > 1 else left[0]


def by_token(table, size=3):
    """Pages through `table`, which may change, by a token that holds the last id."""

    def answer(asked):
        rest = [row for row in table if row["id"] > float(asked.query.get("after", "-inf"))]
        return {"rows": rest[:size], "next": str(rest[size - 1]["id"]) if len(rest) > size else None}

    return answer


def by_offset(table, size=3):
    return lambda asked: {"rows": table[int(asked.query["offset"]) :][:size]}


def one_pass(api, cursor=None):
    """The items of one pass and the cursor after them, which has been through JSON."""
    items = []
    with Reader(api, cursor, once=True) as reader:
        while not reader.done:
            if batch := reader.read():
                items += batch.items
                cursor = Cursor.loads(batch.cursor.dumps())
    return items, cursor
