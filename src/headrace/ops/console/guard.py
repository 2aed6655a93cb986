"""Who may ask what. There is no cookie: a token goes in a header that no other site can have sent."""

import logging
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.errors import discreet_traceback
from headrace.ops.console.tokens import Note

log = logging.getLogger(__name__)

LARGEST_BODY = 65_536
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def refusal(status: int, words: str) -> Response:
    return JSONResponse({"error": words}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)


class Guard:
    """Every method but GET and HEAD takes an operator, so no route can forget to ask."""

    def __init__(self, app: ASGIApp, note: Note) -> None:
        self._app, self._tokens = app, note.tokens
        self._hosts = {*_LOOPBACK, urlsplit(note.url).hostname}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await (self._objection(Request(scope)) or self._app)(scope, receive, send_guarded)

    def _objection(self, request: Request) -> Response | None:
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        if _name_in(host) not in self._hosts:
            return refusal(421, "the console answers only to localhost, and to the host that --console names")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return refusal(403, "a page of another site may not call the console")
        if not request.scope["path"].startswith("/api/"):
            return None
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        request.state.role = role = self._tokens.role_of(token) if scheme.lower() == "bearer" else None
        if role is None:
            return refusal(401, "this needs a token; `headrace console` gives a link with one")
        if request.method not in ("GET", "HEAD") and role != "operator":
            return refusal(403, "this needs the operators' token")
        return None


def _name_in(host: str) -> str:
    name, _, port = host.rpartition(":")
    return (name if port.isdigit() else host).strip("[]")


class Discreet:
    """Logs a fault of ours without its text, which may quote a record. The caller has had a 500 by then."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except Exception as error:
            log.error("the console failed: %s", discreet_traceback(error))
