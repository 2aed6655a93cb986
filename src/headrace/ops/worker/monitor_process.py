"""The monitor's process. Its slow imports wait until `run_child` has lowered its priority."""

import asyncio
import gc
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from headrace.core.jobs import run_child
from headrace.core.pandas_import import hide_pandas_from_arrow


async def _serve(orphaned: threading.Event, root: Path, env: Any, directory: Path) -> None:
    gc.disable()  # Modules make next to no garbage, and the collector would walk them again and again.
    from headrace.catalog.catalog import Catalog
    from headrace.contracts.workspace import Workspace
    from headrace.kafka.cluster import Cluster
    from headrace.ops.monitor.app import monitor_app
    from headrace.ops.monitor.watch import stream_monitors

    hide_pandas_from_arrow()
    catalog = Catalog(Cluster(env))
    by_ledger = {catalog.get(one.name).topics.ledger: one for one in stream_monitors(Workspace(root), env)}
    app = monitor_app(by_ledger, env, directory)
    gc.freeze()
    gc.enable()
    await app.start()
    while not orphaned.is_set():
        if app.crash_reason:
            raise app.crash_reason
        await asyncio.sleep(0.5)
    with suppress(Exception):  # Leaving the group only spares the next monitor a wait.
        await app.stop()


if __name__ == "__main__":
    run_child(_serve)
