"""The monitor's process. It reads its orders from its parent, and ends when that pipe closes."""

import asyncio
import logging
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from headrace.errors import HeadraceError, discreet_traceback

_GRACE_SECONDS = 3.0


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears Ctrl-C too, and says when to end.
    os.nice(5)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.CRITICAL)
    logging.getLogger("headrace").setLevel(logging.INFO)
    orders, orphaned = pickle.load(sys.stdin.buffer), threading.Event()
    threading.Thread(target=_await_parent, args=(orphaned,), daemon=True).start()
    try:
        asyncio.new_event_loop().run_until_complete(_serve(orphaned, *orders))
    except HeadraceError as error:
        print(error, flush=True)
        os._exit(error.exit_status)
    except BaseException as error:
        print(discreet_traceback(error), file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)


def _await_parent(orphaned: threading.Event) -> None:
    """The pipe closes however the parent ends."""
    sys.stdin.buffer.read()
    orphaned.set()
    threading.Event().wait(_GRACE_SECONDS)
    os._exit(0)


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
    main()
