"""The console's routes."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from headrace.errors import ConfigError, HeadraceError, discreet
from headrace.ops.console.api import Api
from headrace.ops.console.guard import LARGEST_BODY, Guard, refusal
from headrace.ops.console.tokens import Note
from headrace.ops.metrics.endpoints import probe_routes
from headrace.ops.metrics.readings import Readings

#: Each method and path under /api, and what answers it.
ROUTES: dict[tuple[str, str], Callable[..., Any]] = {
    ("GET", "/overview"): Api.overview,
    ("GET", "/streams/{name}/history"): Api.history,
    ("GET", "/streams/{name}/contract"): Api.contract,
    ("GET", "/streams/{name}/cells"): Api.cells,
    ("GET", "/streams/{name}/quarantine"): Api.quarantine,
    ("GET", "/streams/{name}/record"): Api.record,
    ("POST", "/streams/{name}/plans"): Api.draw_plan,
    ("GET", "/plans/{id}"): Api.plan,
    ("POST", "/plans/{id}/run"): Api.run_plan,
    ("POST", "/streams/{name}/ack"): Api.acknowledge,
    ("POST", "/streams/{name}/brake"): Api.brake,
    ("GET", "/changes"): Api.changes,
    ("GET", "/changes/{id}"): Api.change,
    ("GET", "/audit"): Api.audit,
}
#: By the command line's exit status.
_STATUS = {1: 409, 2: 400, 3: 503}


def console_app(readings: Readings, note: Note) -> ASGIApp:
    api = Api(readings)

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
    return Guard(Starlette(routes=routes, exception_handlers=handlers), note)


def _endpoint(api: Api, call: Callable[..., Any]) -> Callable[[Request], Any]:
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
    return refusal(_STATUS[error.exit_status] if isinstance(error, HeadraceError) else 500, discreet(error))
