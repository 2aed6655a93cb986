"""Who may ask what. There is no cookie: a token goes in a header that no other site can have sent.

The console's routes.
"""

import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.core.errors import ConfigError, HeadraceError, safe_message, safe_traceback
from headrace.ops.console.access import RunningConsole
from headrace.ops.console.api import ConsoleApi
from headrace.ops.metrics.endpoints import WorkerView, probe_routes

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


class AccessGuard:
    """Every method but GET and HEAD takes an operator, so no route can forget to ask."""

    def __init__(self, app: ASGIApp, note: RunningConsole) -> None:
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


class ErrorLogger:
    """Logs a fault of ours without its text, which may quote a record. The caller has had a 500 by then."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except Exception as error:
            log.error("the console failed: %s", safe_traceback(error))


#: Each method and path under /api, and what answers it.
ROUTES: dict[tuple[str, str], Callable[..., Any]] = {
    ("GET", "/overview"): ConsoleApi.overview,
    ("GET", "/streams/{name}/history"): ConsoleApi.history,
    ("GET", "/streams/{name}/contract"): ConsoleApi.contract,
    ("GET", "/streams/{name}/cells"): ConsoleApi.cells,
    ("GET", "/streams/{name}/quarantine"): ConsoleApi.quarantine,
    ("GET", "/streams/{name}/record"): ConsoleApi.record,
    ("POST", "/streams/{name}/plans"): ConsoleApi.draw_plan,
    ("GET", "/plans/{id}"): ConsoleApi.plan,
    ("POST", "/plans/{id}/run"): ConsoleApi.run_plan,
    ("POST", "/streams/{name}/ack"): ConsoleApi.acknowledge,
    ("POST", "/streams/{name}/brake"): ConsoleApi.brake,
    ("GET", "/changes"): ConsoleApi.changes,
    ("GET", "/changes/{id}"): ConsoleApi.change,
    ("GET", "/audit"): ConsoleApi.audit,
}
#: By the command line's exit status.
_STATUS = {1: 409, 2: 400, 3: 503}


def console_app(readings: WorkerView, note: RunningConsole) -> ASGIApp:
    api = ConsoleApi(readings)

    def session(request: Request) -> Response:
        env = readings.catalog.cluster.env.name
        return JSONResponse({"role": request.state.role, "env": env, "worker": note.worker})

    calls = [Route(path, _endpoint(api, call), methods=[method]) for (method, path), call in ROUTES.items()]
    routes = [
        Mount("/api", routes=[Route("/session", session), *calls]),
        *probe_routes(readings),
        Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True)),
    ]
    handlers = dict.fromkeys((HeadraceError, HTTPException, Exception), _explained)
    return AccessGuard(Starlette(routes=routes, exception_handlers=handlers), note)


def _endpoint(api: ConsoleApi, call: Callable[..., Any]) -> Callable[[Request], Any]:
    """A call's parameter `asked`, if it has one, is read from the body or the query, by its type."""
    form = inspect.get_annotations(call).get("asked")

    async def answer(request: Request) -> Response:
        asked = {"asked": await _asked(request, form)} if form else {}
        found = await run_in_threadpool(call, api, **request.path_params, **asked)
        return Response(msgspec.json.encode(found), media_type="application/json")

    return answer


async def _asked(request: Request, form: type) -> Any:
    try:
        if request.method != "POST":
            return msgspec.convert(dict(request.query_params), form, strict=False)
        body = b""
        async for chunk in request.stream():
            if len(body := body + chunk) > LARGEST_BODY:
                raise HTTPException(413, f"a request may have {LARGEST_BODY:,} bytes at most")
        return msgspec.json.decode(body or b"{}", type=form)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ConfigError(f"the request is faulty: {error}") from None


def _explained(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return refusal(error.status_code, error.detail)
    return refusal(
        _STATUS[error.exit_status] if isinstance(error, HeadraceError) else 500, safe_message(error)
    )
