"""A paginated API on loopback, whose drivers come into being as the campaign goes on."""

import json
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

from chaos.orders import position
from chaos.waiting import HALT
from headrace.config.stack_directory import HOST

_PAGE_SECONDS = 1


class Api(ThreadingHTTPServer):
    """Items have the ids 0 to `items` less one. A request waits until its page is due."""

    def __init__(self, seed: int, items: int, seconds: float) -> None:
        super().__init__((HOST, 0), _Handler)
        self.url, self.items = f"http://{HOST}:{self.server_port}/drivers", items
        self._seed, self._rate, self._began = seed, items / seconds, time.time()

    @contextmanager
    def serving(self) -> Iterator[None]:
        self._began = time.time()
        threading.Thread(target=self.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            self.shutdown()

    def page(self, first: int) -> dict[str, Any]:
        end = min(self.items, first + max(1, int(self._rate * _PAGE_SECONDS)))
        HALT.wait(self._began + first / self._rate - time.time())
        return {"drivers": list(map(self._item, range(first, end))), "next": end < self.items and f"p{end}"}

    def _item(self, id: int) -> dict[str, Any]:
        draw, time_ms = (
            random.Random(f"{self._seed} driver {id}"),
            int((self._began + id / self._rate) * 1000),
        )
        return {"id": id, "speed": draw.randrange(-1, 50), "event_time": time_ms, **position(draw)}


class _Handler(BaseHTTPRequestHandler):
    server: Api
    timeout = 30

    def do_GET(self) -> None:
        (token,) = parse_qs(urlsplit(self.path).query).get("cursor", ["p0"])
        body = json.dumps(self.server.page(int(token[1:]))).encode()
        with suppress(OSError):  # The worker was killed meanwhile.
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *arguments: Any) -> None:
        pass
