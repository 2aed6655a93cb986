"""HTTP exchanges on a kept-alive connection, limited in size and total time, which `close()` can interrupt.

Built on http.client, because an exchange through httpx takes several times the CPU time of a page's items.
"""

import base64
import math
import selectors
import socket
import threading
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection, IncompleteRead
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx

from headrace.connectors.config.sections import LimitsSection
from headrace.connectors.config.urls import HttpUrl
from headrace.connectors.errors import BadReply, Closed, ReplyTooLarge, RequestRefused, TransientError

_HEADERS = {"Accept": "application/json", "Accept-Encoding": "gzip", "User-Agent": "headrace"}
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_CHUNK = 2**16


@dataclass(frozen=True)
class HttpReply:
    status: int
    url: HttpUrl
    #: By lower-case name.
    headers: Mapping[str, str] = field(repr=False)
    body: bytes = field(repr=False)


class HttpTransport:
    def __init__(self, limits: LimitsSection) -> None:
        self._max_bytes = limits.reply_bytes
        self._seconds = limits.reply_time.total_seconds()
        self._connection: OriginConnection | None = None
        self._lock = threading.Lock()
        #: Infinite between exchanges.
        self._deadline = math.inf
        self._watchdog: threading.Timer | None = None
        self._closed = self._interrupted = False

    def send(self, url: HttpUrl, headers: Mapping[str, str], body: bytes | None) -> HttpReply:
        """POSTs `body`, or GETs. Follows no redirect. Raises TransientError without a whole reply in time."""
        self._begin()
        reply = None
        try:
            reply = self._exchange(url, headers, body)
        except (OSError, HTTPException, zlib.error) as error:
            if not (self._interrupted or isinstance(error, TimeoutError)):
                raise TransientError(f"no whole reply ({type(error).__name__}: {error})") from None
        finally:
            self._end(keep_connection=reply is not None)
        if reply is None or self._interrupted:  # An interrupt looks like the end of a reply with no length.
            raise TransientError(f"no whole reply within limits.replyTime, {self._seconds:g}s")
        return reply

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._watchdog:
                self._watchdog.cancel()
            if self._deadline < math.inf:
                self._interrupt()
            else:
                self._disconnect()

    def _exchange(self, url: HttpUrl, own: Mapping[str, str], body: bytes | None) -> HttpReply:
        if self._connection is None or self._connection.origin != url.origin:
            self._disconnect()
            self._connection = OriginConnection(url.origin, self._seconds)
        self._connection.open()
        if self._interrupted:  # While connecting, there was no socket to shut down.
            raise TimeoutError
        sent = _HEADERS | {name.title(): value for name, value in own.items()}
        with self._connection.request(url.target, sent, body) as response:
            headers = {name.lower(): response.getheader(name, "") for name in response.headers}
            return HttpReply(response.status, url, headers, self._read(response))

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
            self._deadline, self._interrupted = time.monotonic() + self._seconds, False
            if self._watchdog is None:
                self._watch(self._seconds)

    def _end(self, keep_connection: bool) -> None:
        with self._lock:
            self._deadline = math.inf
            if self._interrupted or not keep_connection:
                self._disconnect()

    def _watch(self, seconds: float) -> None:
        """One timer serves many exchanges, so that each need not start a thread."""
        self._watchdog = threading.Timer(seconds, self._check_deadline)
        self._watchdog.daemon = True
        self._watchdog.start()

    def _check_deadline(self) -> None:
        with self._lock:
            self._watchdog, left = None, self._deadline - time.monotonic()
            if left <= 0:
                self._interrupt()
            elif left < math.inf and not self._closed:
                self._watch(left)

    def _interrupt(self) -> None:
        self._interrupted = True
        if connection := self._connection:
            connection.interrupt()

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()


class OriginConnection:
    """A connection to one origin, through the environment's proxy if it names one."""

    def __init__(self, origin: str, timeout: float) -> None:
        self.origin = origin
        url = urlsplit(origin)
        proxy = _proxy_for(url)
        peer = f"{proxy.netloc.rpartition('@')[2]}{'' if proxy.port else ':80'}" if proxy else url.netloc
        self._http: HTTPConnection
        self._prefix, self._headers = "", {"Host": url.netloc}
        if url.scheme == "https":
            self._http = HTTPSConnection(peer, timeout=timeout, context=httpx.create_ssl_context())
            if proxy:
                self._http.set_tunnel(url.netloc, headers=_proxy_login(proxy))
        else:
            self._http = HTTPConnection(peer, timeout=timeout)
            if proxy:
                self._prefix, self._headers = origin, self._headers | _proxy_login(proxy)
        self._socket: socket.socket | None = None

    def open(self) -> None:
        """Connects, unless the last exchange left a connection that the server still keeps."""
        if self._http.sock is None or _has_ended(self._http.sock):
            self._http.close()
            self._http.connect()
            self._socket = self._http.sock

    def request(self, target: str, headers: dict[str, str], body: bytes | None) -> HTTPResponse:
        encoded = {name: value.encode() for name, value in (self._headers | headers).items()}
        try:
            self._http.request("GET" if body is None else "POST", self._prefix + target, body, encoded)
        except ValueError:
            raise RequestRefused("a header's name or value holds a character that HTTP forbids") from None
        return self._http.getresponse()

    def interrupt(self) -> None:
        """May be called from any thread. Ends a read that is waiting."""
        if self._socket is not None:
            with suppress(OSError):
                # Not the TLS socket's own method, which would drop its state under the reading thread.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._http.close()


def _has_ended(idle: socket.socket) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(idle, selectors.EVENT_READ)
        return bool(selector.select(0))


def _proxy_for(url: SplitResult) -> SplitResult | None:
    proxies = getproxies()
    named = proxies.get(url.scheme) or proxies.get("all")
    if not named or proxy_bypass(url.netloc):
        return None
    proxy = urlsplit(named if "://" in named else f"http://{named}")
    if proxy.scheme != "http":
        raise RequestRefused("the environment's proxy must be an http:// one; change it, or set NO_PROXY")
    return proxy


def _proxy_login(proxy: SplitResult) -> dict[str, str]:
    if proxy.username is None:
        return {}
    pair = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
    return {"Proxy-Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}
