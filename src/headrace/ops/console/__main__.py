"""The process that serves the console and the metrics, on the ports that its worker holds."""

import asyncio
import socket
import threading
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.types import ASGIApp

from headrace.client.catalog import Catalog
from headrace.client.workspace import Workspace
from headrace.cluster import Cluster
from headrace.ops.child import obey
from headrace.ops.console.app import console_app
from headrace.ops.console.guard import Discreet
from headrace.ops.console.tokens import Note
from headrace.ops.metrics.endpoints import probe_routes
from headrace.ops.metrics.readings import Readings
from headrace.settings import Environment


async def _serve(
    orphaned: threading.Event,
    root: Path,
    env: Environment,
    pulse: Path,
    note: Note | None,
    console: int | None,
    metrics: int | None,
) -> None:
    readings = Readings(Workspace(root), Catalog(Cluster(env)), pulse)
    servers = []
    if note and console is not None:
        servers.append(_server(console_app(readings, note), console))
    if metrics is not None:
        servers.append(_server(Starlette(routes=probe_routes(readings)), metrics))
    ends = [*servers, asyncio.create_task(asyncio.to_thread(orphaned.wait))]
    for ended in (await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED))[0]:
        ended.result()


def _server(app: ASGIApp, port: int) -> asyncio.Task[None]:
    config = uvicorn.Config(
        Discreet(app), lifespan="off", ws="none", log_config=None, access_log=False, server_header=False
    )
    return asyncio.create_task(uvicorn.Server(config).serve([socket.socket(fileno=port)]))


if __name__ == "__main__":
    obey(_serve)
