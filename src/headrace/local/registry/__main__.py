"""`python -m headrace.local.registry BOOTSTRAP PORT`. It listens once it has read its whole log.

With HEADRACE_REGISTRY_LOGIN set to `PORT:USERNAME:PASSWORD`, it also serves that port, behind that login.
"""

import os
import socket
import sys

import uvicorn

from headrace.local.registry.app import application
from headrace.local.registry.log import Log
from headrace.local.registry.subjects import Subjects
from headrace.settings import Environment, RegistrySettings
from headrace.stackdir import HOST


def serve(bootstrap: str, port: int, logins: dict[int, str]) -> None:
    log = Log(Environment("registry", bootstrap, RegistrySettings(f"http://{HOST}:{port}")))
    config = uvicorn.Config(
        application(Subjects(log), logins),
        lifespan="off",
        ws="none",
        log_level="warning",
        timeout_graceful_shutdown=2,
    )
    uvicorn.Server(config).run([_listener(number) for number in (*logins, port)])


def _listener(port: int) -> socket.socket:
    listener = socket.create_server((HOST, port))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


if __name__ == "__main__":
    guarded, _, login = os.environ.get("HEADRACE_REGISTRY_LOGIN", "").partition(":")
    serve(sys.argv[1], int(sys.argv[2]), {int(guarded): login} if login else {})
