"""One HTTP exchange, within a limit on its size and on its whole time, which `close()` can cut short."""

import socket
import threading
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import httpx

from headrace.connectors.errors import BadReply, Closed, ReplyTooLarge, RequestRefused, TransientError
from headrace.connectors.sections import Limits

_HEADERS = {"Accept": "application/json", "Accept-Encoding": "gzip", "User-Agent": "headrace"}
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


@dataclass(frozen=True)
class Reply:
    status: int
    url: httpx.URL = field(repr=False)
    headers: httpx.Headers = field(repr=False)
    body: bytes = field(repr=False)


class Transport:
    """Keeps one connection, so the socket that was opened last is the one to cut."""

    def __init__(self, limits: Limits) -> None:
        self._max_bytes = limits.reply_bytes
        self._seconds = limits.reply_time.total_seconds()
        self._client = httpx.Client(timeout=self._seconds, limits=httpx.Limits(max_connections=1))
        self._socket: socket.socket | None = None
        self._lock = threading.Lock()
        self._closed = self._was_cut = self._busy = False

    def send(self, method: str, url: httpx.URL, headers: httpx.Headers, body: bytes | None) -> Reply:
        """Follows no redirect. Raises TransientError when no whole reply came in time."""
        with self._lock:
            if self._closed:
                raise Closed
            self._busy, self._was_cut = True, False
        deadline = threading.Timer(self._seconds, self._cut)
        deadline.daemon = True
        deadline.start()
        try:
            return self._exchange(method, url, headers, body)
        finally:
            deadline.cancel()
            with self._lock:
                self._busy = False
                if self._closed:
                    self._client.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._busy:
                self._cut()
            else:
                self._client.close()

    def _exchange(self, method: str, url: httpx.URL, own: httpx.Headers, body: bytes | None) -> Reply:
        headers = httpx.Headers(_HEADERS, encoding="utf-8")
        headers.update(own)
        watch = {"trace": self._note_socket}
        try:
            with self._client.stream(
                method, url, headers=headers, content=body, extensions=watch
            ) as response:
                reply = Reply(response.status_code, url, response.headers, self._read(response))
        except httpx.LocalProtocolError:
            raise RequestRefused("a header's name or value holds a character that HTTP forbids") from None
        except (httpx.RequestError, zlib.error) as error:
            if not (self._was_cut or isinstance(error, httpx.TimeoutException)):
                raise TransientError(f"no whole reply ({type(error).__name__}: {error})") from None
        else:
            if not self._was_cut:  # a cut looks like the end of a reply that states no length
                return reply
        raise TransientError(f"no whole reply within limits.replyTime, {self._seconds:g}s")

    def _read(self, response: httpx.Response) -> bytes:
        """Decompresses here, because httpx puts no bound on what one chunk grows to."""
        encoding = response.headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise BadReply(f"the reply is compressed with {encoding[:20]}; only gzip was asked for")
        inflate = None if encoding == "identity" else zlib.decompressobj(_GZIP_OR_ZLIB)
        body = bytearray()
        for chunk in response.iter_raw():
            body += inflate.decompress(chunk, self._max_bytes + 1 - len(body)) if inflate else chunk
            if max(len(body), response.num_bytes_downloaded) > self._max_bytes:
                raise ReplyTooLarge(
                    f"the reply is over {self._max_bytes:,} bytes; "
                    "ask for smaller pages, or raise limits.replyBytes"
                )
        return bytes(body)

    def _note_socket(self, event: str, info: dict[str, Any]) -> None:
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            self._socket = info["return_value"].get_extra_info("socket")
            if self._was_cut:
                self._cut()

    def _cut(self) -> None:
        self._was_cut = True
        if self._socket is not None:
            with suppress(OSError):
                # Not the TLS socket's own method, which would drop its state under the reading thread.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
