"""The monitor as one Faust app. Whoever holds a ledger's first partition speaks for its stream."""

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

#: Between rounds: while the ledger grows or alerts wait, and otherwise.
_BUSY_SECONDS, _QUIET_SECONDS = 3.0, 20.0


def monitor_app(watches: Mapping[str, StreamMonitor], env: Environment, directory: Path) -> faust.App:
    """`watches` are by ledger. An entry only calls a round, so a repeated or aborted one is harmless."""
    app = faust_app(
        f"{env.prefix}headrace-monitor",
        env,
        datadir=directory,
        processing_guarantee="at_least_once",
        consumer_auto_offset_reset="latest",
        broker_commit_interval=60,
        PartitionAssignor=LedgerAssignor,
    )
    every, threads = (
        {ledger: _RoundScheduler(watch) for ledger, watch in watches.items()},
        ThreadPoolExecutor(),
    )

    async def follow(entries: faust.StreamT) -> None:
        events: AsyncIterable[Any] = entries.events()
        async for event in events:
            every[event.message.topic].busy = True

    async def judge() -> None:
        if not app.rebalancing:
            held = app.consumer.assignment()
            for ledger, rounds in every.items():
                rounds.tick(threads, speaks=TP(ledger, 0) in held)

    if every:
        app.agent(app.topic(*every, value_serializer="raw", key_serializer="raw"), name="ledgers")(follow)
        app.timer(0.5)(judge)
    return app


class LedgerAssignor(PartitionAssignor):  # type: ignore[misc]
    """The monitor that leads the group may have no right to see another's ledgers. Each has a partition 0."""

    def assign(self, cluster: Any, member_metadata: Any) -> Any:
        def partitions(topic: str) -> Any:
            return {0} if topic in cluster.unauthorized_topics else cluster.partitions_for_topic(topic)

        return super().assign(SimpleNamespace(partitions_for_topic=partitions), member_metadata)


class _RoundScheduler:
    def __init__(self, watch: StreamMonitor) -> None:
        self.busy = True
        self._watch, self._last, self._trouble = watch, -_QUIET_SECONDS, ""
        self._running: Future[None] | None = None

    def tick(self, threads: Executor, *, speaks: bool) -> None:
        if self._running and not self._running.done():
            return
        if not speaks:
            self._watch.fall_silent()
        elif time.monotonic() - self._last >= (_BUSY_SECONDS if self.busy else _QUIET_SECONDS):
            self._running = threads.submit(self._take)

    def _take(self) -> None:
        try:
            self.busy = False
            with allow_stale_reads():
                if self._watch.round().health.undelivered or self._watch.behind:
                    self.busy = True
            self._trouble = ""
        except BaseException as error:  # Polars' panics too: one stream's fault must not silence the others.
            told = str(error) if isinstance(error, HeadraceError) else safe_traceback(error)
            if told != self._trouble:
                log.warning("the monitor of %s is waiting: %s", self._watch.name, told)
            self.busy, self._trouble = True, told
        self._last = time.monotonic()
