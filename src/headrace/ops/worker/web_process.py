"""The process that serves the console and the metrics, on the ports that its worker holds."""

import asyncio
import socket
import threading
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.types import ASGIApp

from headrace.catalog.catalog import Catalog
from headrace.config.settings import Environment
from headrace.contracts.workspace import Workspace
from headrace.core.jobs import run_child
from headrace.kafka.cluster import Cluster
from headrace.ops.console.access import RunningConsole
from headrace.ops.console.app import ErrorLogger, console_app
from headrace.ops.metrics.endpoints import WorkerView, probe_routes


async def _serve(
    orphaned: threading.Event,
    heartbeat: Path,
    console: int | None,
    metrics: int | None,
    root: Path,
    env: Environment,
    running: RunningConsole | None,
) -> None:
    view = WorkerView(Workspace(root), Catalog(Cluster(env)), heartbeat)
    servers = []
    if running and console is not None:
        servers.append(_server(console_app(view, running), console))
    if metrics is not None:
        servers.append(_server(Starlette(routes=probe_routes(view)), metrics))
    ends = [*servers, asyncio.create_task(asyncio.to_thread(orphaned.wait))]
    for ended in (await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED))[0]:
        ended.result()


def _server(app: ASGIApp, port: int) -> asyncio.Task[None]:
    config = uvicorn.Config(
        ErrorLogger(app), lifespan="off", ws="none", log_config=None, access_log=False, server_header=False
    )
    return asyncio.create_task(uvicorn.Server(config).serve([socket.socket(fileno=port)]))


if __name__ == "__main__":
    run_child(_serve)
