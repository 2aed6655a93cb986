"""The monitor's process."""

import asyncio
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from headrace.ops.child import obey


async def _serve(orphaned: threading.Event, root: Path, env: Any, directory: Path) -> None:
    from headrace.client.catalog import Catalog
    from headrace.client.workspace import Workspace
    from headrace.cluster import Cluster
    from headrace.ops.monitor.app import monitor_app
    from headrace.ops.monitor.watch import watches

    catalog = Catalog(Cluster(env))
    apps = [
        monitor_app(watch, catalog.get(watch.name).topics.ledger, env, directory / watch.name)
        for watch in watches(Workspace(root), env)
    ]
    await asyncio.gather(*(app.start() for app in apps))
    while not orphaned.is_set():
        for app in apps:
            if app.crash_reason:
                raise app.crash_reason
        await asyncio.sleep(0.1)
    with suppress(Exception):  # Leaving the groups only spares the next monitor a wait.
        await asyncio.gather(*(app.stop() for app in apps))


if __name__ == "__main__":
    obey(_serve)
