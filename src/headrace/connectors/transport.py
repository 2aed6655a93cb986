"""One HTTP exchange, within a limit on its size and on its whole time, which `close()` can cut short."""

import math
import threading
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from http.client import HTTPException, HTTPResponse, IncompleteRead

from headrace.connectors.connection import Connection
from headrace.connectors.errors import BadReply, Closed, ReplyTooLarge, TransientError
from headrace.connectors.origins import Address
from headrace.connectors.sections import Limits

_HEADERS = {"Accept": "application/json", "Accept-Encoding": "gzip", "User-Agent": "headrace"}
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_CHUNK = 2**16


@dataclass(frozen=True)
class Reply:
    status: int
    address: Address
    #: By lower-case name.
    headers: Mapping[str, str] = field(repr=False)
    body: bytes = field(repr=False)


class Transport:
    def __init__(self, limits: Limits) -> None:
        self._max_bytes = limits.reply_bytes
        self._seconds = limits.reply_time.total_seconds()
        self._connection: Connection | None = None
        self._lock = threading.Lock()
        #: Infinite between exchanges.
        self._deadline = math.inf
        self._watchdog: threading.Timer | None = None
        self._closed = self._was_cut = False

    def send(self, method: str, address: Address, headers: Mapping[str, str], body: bytes | None) -> Reply:
        """Follows no redirect. Raises TransientError when no whole reply came in time."""
        self._begin()
        reply = None
        try:
            reply = self._exchange(method, address, headers, body)
        except (OSError, HTTPException, zlib.error) as error:
            if not (self._was_cut or isinstance(error, TimeoutError)):
                raise TransientError(f"no whole reply ({type(error).__name__}: {error})") from None
        finally:
            self._end(keep_connection=reply is not None)
        if reply is None or self._was_cut:  # a cut looks like the end of a reply that states no length
            raise TransientError(f"no whole reply within limits.replyTime, {self._seconds:g}s")
        return reply

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._watchdog:
                self._watchdog.cancel()
            if self._deadline < math.inf:
                self._cut()
            else:
                self._disconnect()

    def _exchange(self, method: str, address: Address, own: Mapping[str, str], body: bytes | None) -> Reply:
        if self._connection is None or self._connection.origin != address.origin:
            self._disconnect()
            self._connection = Connection(address.origin, self._seconds)
        self._connection.open()
        if self._was_cut:  # while there was no socket to cut
            raise TimeoutError
        sent = _HEADERS | {name.title(): value for name, value in own.items()}
        with self._connection.ask(method, address.target, sent, body) as response:
            headers = {name.lower(): response.getheader(name, "") for name in response.headers}
            return Reply(response.status, address, headers, self._read(response))

    def _read(self, response: HTTPResponse) -> bytes:
        encoding = response.getheader("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise BadReply(f"the reply is compressed with {encoding[:20]}; only gzip was asked for")
        inflate = None if encoding == "identity" else zlib.decompressobj(_GZIP_OR_ZLIB)
        body, received = bytearray(), 0
        while chunk := response.read(_CHUNK):
            received += len(chunk)
            body += inflate.decompress(chunk, self._max_bytes + 1 - len(body)) if inflate else chunk
            if max(len(body), received) > self._max_bytes:
                raise ReplyTooLarge(
                    f"the reply is over {self._max_bytes:,} bytes; "
                    "ask for smaller pages, or raise limits.replyBytes"
                )
        if response.length:
            raise IncompleteRead(bytes(body), response.length)
        return bytes(body)

    def _begin(self) -> None:
        with self._lock:
            if self._closed:
                raise Closed
            self._deadline, self._was_cut = time.monotonic() + self._seconds, False
            if self._watchdog is None:
                self._watch(self._seconds)

    def _end(self, keep_connection: bool) -> None:
        with self._lock:
            self._deadline = math.inf
            if self._was_cut or not keep_connection:
                self._disconnect()

    def _watch(self, seconds: float) -> None:
        """One timer serves many exchanges, to spare each a thread."""
        self._watchdog = threading.Timer(seconds, self._check_deadline)
        self._watchdog.daemon = True
        self._watchdog.start()

    def _check_deadline(self) -> None:
        with self._lock:
            self._watchdog, left = None, self._deadline - time.monotonic()
            if left <= 0:
                self._cut()
            elif left < math.inf and not self._closed:
                self._watch(left)

    def _cut(self) -> None:
        self._was_cut = True
        if connection := self._connection:
            connection.cut()

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
