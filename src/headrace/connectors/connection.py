"""A kept-alive connection to one origin, through the environment's proxy if it names one.

On http.client, because an exchange through httpx takes several times the processor time of a page's items.
"""

import base64
import selectors
import socket
from contextlib import suppress
from http.client import HTTPConnection, HTTPResponse, HTTPSConnection
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx

from headrace.connectors.errors import RequestRefused


class Connection:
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
                self._http.set_tunnel(url.netloc, headers=_login(proxy))
        else:
            self._http = HTTPConnection(peer, timeout=timeout)
            if proxy:
                self._prefix, self._headers = origin, self._headers | _login(proxy)
        self._socket: socket.socket | None = None

    def open(self) -> None:
        """Connects, unless the last exchange left a connection that the server still keeps."""
        if self._http.sock is None or _has_ended(self._http.sock):
            self._http.close()
            self._http.connect()
            self._socket = self._http.sock

    def ask(self, method: str, target: str, headers: dict[str, str], body: bytes | None) -> HTTPResponse:
        encoded = {name: value.encode() for name, value in (self._headers | headers).items()}
        try:
            self._http.request(method, self._prefix + target, body, encoded)
        except ValueError:
            raise RequestRefused("a header's name or value holds a character that HTTP forbids") from None
        return self._http.getresponse()

    def cut(self) -> None:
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


def _login(proxy: SplitResult) -> dict[str, str]:
    if proxy.username is None:
        return {}
    pair = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
    return {"Proxy-Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}
