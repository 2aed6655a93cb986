"""The registry over HTTP."""

import base64
import hmac
from collections.abc import Callable, Mapping
from urllib.parse import unquote

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.local.registry.endpoints import ROUTES, Call
from headrace.local.registry.faults import Code, Fault
from headrace.local.registry.subjects import Subjects
from headrace.stackdir import HOST


def application(subjects: Subjects, logins: Mapping[int, str]) -> ASGIApp:
    """`logins` gives the `username:password` of each port that asks for one."""
    routes = [_route(line, endpoint, subjects, logins) for line, endpoint in ROUTES.items()]
    app = Starlette(routes=routes, exception_handlers={Fault: _refusal, HTTPException: _refusal})

    async def undecoded(scope: Scope, receive: Receive, send: Send) -> None:
        """Routes match the path as it was sent, since a subject may hold a slash."""
        await app({**scope, "path": scope["raw_path"].decode("latin-1")}, receive, send)

    return TrustedHostMiddleware(undecoded, [HOST, "localhost"])


def _route(
    line: str, endpoint: Callable[[Call], object], subjects: Subjects, logins: Mapping[int, str]
) -> Route:
    async def answer(request: Request) -> Response:
        _admit(request, logins.get(request.scope["server"][1]))
        path = {name: unquote(value) for name, value in request.path_params.items()}
        call = Call(subjects, path, request.query_params, await request.body())
        return _response(endpoint(call) if method == "GET" else await run_in_threadpool(endpoint, call))

    method, pattern = line.split()
    return Route(pattern, answer, methods=[method])


def _admit(request: Request, login: str | None) -> None:
    if "origin" in request.headers:  # any page in the user's browser can post to loopback
        raise HTTPException(403, "Requests from web pages are refused")
    if login is not None:
        given = request.headers.get("authorization", "").encode()
        if not hmac.compare_digest(given, b"Basic " + base64.b64encode(login.encode())):
            raise Fault(Code.UNAUTHORIZED, "Unauthorized")


def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, Fault):
        return _response({"error_code": error.code, "message": str(error)}, error.status)
    assert isinstance(error, HTTPException)
    return _response({"error_code": error.status_code, "message": error.detail}, error.status_code)


def _response(answer: object, status: int = 200) -> Response:
    body = answer if isinstance(answer, bytes) else msgspec.json.encode(answer)
    headers = {"www-authenticate": 'Basic realm="registry"'} if status == 401 else None
    return Response(body, status, headers, "application/vnd.schemaregistry.v1+json")
