"""The monitor as a Faust app. A stream belongs to the member that is assigned its ledger's partition 0."""

import logging
import time
from collections.abc import AsyncIterable, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import faust
from faust.assignor import PartitionAssignor
from faust.types import TP

from headrace.catalog.catalog import allow_stale_reads
from headrace.client.agents import faust_app
from headrace.config.settings import Environment
from headrace.core.errors import HeadraceError, safe_traceback
from headrace.ops.monitor.watch import StreamMonitor

log = logging.getLogger(__name__)

#: The pause between two rounds: while the ledger grows or alerts wait, and otherwise.
_BUSY_SECONDS, _QUIET_SECONDS = 3.0, 20.0


def monitor_app(monitors: Mapping[str, StreamMonitor], env: Environment, directory: Path) -> faust.App:
    """`monitors` are by ledger topic. An entry only triggers a round, so a repeated one is harmless."""
    app = faust_app(
        f"{env.prefix}headrace-monitor",
        env,
        datadir=directory,
        processing_guarantee="at_least_once",
        consumer_auto_offset_reset="latest",
        broker_commit_interval=60,
        PartitionAssignor=LedgerAssignor,
    )
    schedulers = {ledger: _RoundScheduler(monitor) for ledger, monitor in monitors.items()}
    threads = ThreadPoolExecutor()

    async def follow(entries: faust.StreamT) -> None:
        events: AsyncIterable[Any] = entries.events()
        async for event in events:
            schedulers[event.message.topic].busy = True

    async def tick() -> None:
        if not app.rebalancing:
            assignment = app.consumer.assignment()
            for ledger, scheduler in schedulers.items():
                scheduler.tick(threads, assigned=TP(ledger, 0) in assignment)

    if schedulers:
        ledgers = app.topic(*schedulers, value_serializer="raw", key_serializer="raw")
        app.agent(ledgers, name="ledgers")(follow)
        app.timer(0.5)(tick)
    return app


class LedgerAssignor(PartitionAssignor):  # type: ignore[misc]
    """The monitor that leads the group may have no right to see another's ledgers. Each has a partition 0."""

    def assign(self, cluster: Any, member_metadata: Any) -> Any:
        def partitions(topic: str) -> Any:
            return {0} if topic in cluster.unauthorized_topics else cluster.partitions_for_topic(topic)

        return super().assign(SimpleNamespace(partitions_for_topic=partitions), member_metadata)


class _RoundScheduler:
    """Runs one stream's rounds in a thread pool, one at a time, off Faust's event loop."""

    def __init__(self, monitor: StreamMonitor) -> None:
        self.busy = True
        self._monitor, self._last, self._last_error = monitor, -_QUIET_SECONDS, ""
        self._running: Future[None] | None = None

    def tick(self, threads: Executor, *, assigned: bool) -> None:
        if self._running and not self._running.done():
            return
        if not assigned:
            self._monitor.release()
        elif time.monotonic() - self._last >= (_BUSY_SECONDS if self.busy else _QUIET_SECONDS):
            self._running = threads.submit(self._run_round)

    def _run_round(self) -> None:
        try:
            self.busy = False
            with allow_stale_reads():
                if self._monitor.run_round().health.undelivered or self._monitor.behind:
                    self.busy = True
            self._last_error = ""
        except BaseException as error:  # Polars' panics too: one stream's fault must not stop the others.
            message = str(error) if isinstance(error, HeadraceError) else safe_traceback(error)
            if message != self._last_error:
                log.warning("the monitor of %s is waiting: %s", self._monitor.name, message)
            self.busy, self._last_error = True, message
        self._last = time.monotonic()
