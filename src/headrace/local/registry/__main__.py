"""`python -m headrace.local.registry BOOTSTRAP PORT` serves the registry, once it has read its whole log.

With HEADRACE_REGISTRY_LOGIN set to `PORT:USERNAME:PASSWORD`, it also serves that port, behind that login.
"""

import base64
import hmac
import os
import socket
import sys
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.config.settings import Environment, RegistrySettings
from headrace.config.stack_directory import HOST
from headrace.core.errors import report_crashes
from headrace.local.registry.endpoints import ROUTES, RestCall
from headrace.local.registry.model import RestCode, RestError
from headrace.local.registry.subjects import SchemaLog, SubjectStore


def serve(bootstrap: str, port: int, logins: dict[int, str]) -> None:
    log = SchemaLog(Environment("registry", bootstrap, RegistrySettings(f"http://{HOST}:{port}")))
    app = application(SubjectStore(log), logins)
    config = uvicorn.Config(app, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([_listener(number) for number in (*logins, port)])


def application(subjects: SubjectStore, logins: Mapping[int, str]) -> ASGIApp:
    """`logins` gives the `username:password` of each port that asks for one."""
    routes = [_route(line, endpoint, subjects, logins) for line, endpoint in ROUTES.items()]
    handlers: dict[Any, Any] = dict.fromkeys((RestError, HTTPException), _error_response)
    app = Starlette(routes=routes, exception_handlers=handlers)

    async def undecoded(scope: Scope, receive: Receive, send: Send) -> None:
        """Routes match the path as it was sent, since a subject may hold a slash."""
        await app({**scope, "path": scope["raw_path"].decode("latin-1")}, receive, send)

    return TrustedHostMiddleware(undecoded, [HOST, "localhost"])


def _route(
    line: str, endpoint: Callable[[RestCall], object], subjects: SubjectStore, logins: Mapping[int, str]
) -> Route:
    async def answer(request: Request) -> Response:
        _authorize(request, logins.get(request.scope["server"][1]))
        path = {name: unquote(value) for name, value in request.path_params.items()}
        call = RestCall(subjects, path, request.query_params, await request.body())
        return _response(endpoint(call) if method == "GET" else await run_in_threadpool(endpoint, call))

    method, pattern = line.split()
    return Route(pattern, answer, methods=[method])


def _authorize(request: Request, login: str | None) -> None:
    if "origin" in request.headers:  # any page in the user's browser can post to loopback
        raise HTTPException(403, "Requests from web pages are refused")
    if login is not None:
        given = request.headers.get("authorization", "").encode()
        if not hmac.compare_digest(given, b"Basic " + base64.b64encode(login.encode())):
            raise RestCode.UNAUTHORIZED.error("Unauthorized")


def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, RestError):
        return _response({"error_code": error.code, "message": str(error)}, error.status)
    assert isinstance(error, HTTPException)
    return _response({"error_code": error.status_code, "message": error.detail}, error.status_code)


def _response(answer: object, status: int = 200) -> Response:
    body = answer if isinstance(answer, bytes) else msgspec.json.encode(answer)
    headers = {"www-authenticate": 'Basic realm="registry"'} if status == 401 else None
    return Response(body, status, headers, "application/vnd.schemaregistry.v1+json")


def _listener(port: int) -> socket.socket:
    listener = socket.create_server((HOST, port))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


if __name__ == "__main__":
    report_crashes()
    guarded, _, login = os.environ.get("HEADRACE_REGISTRY_LOGIN", "").partition(":")
    serve(sys.argv[1], int(sys.argv[2]), {int(guarded): login} if login else {})
