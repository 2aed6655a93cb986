"""The monitor as Faust apps, one a stream. Whoever holds the ledger's first partition speaks for it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import faust
from faust.types import TP

from headrace.client.agents import faust_app
from headrace.errors import HeadraceError, discreet_traceback
from headrace.ops.monitor.watch import Watch
from headrace.settings import Environment

log = logging.getLogger(__name__)

#: Between rounds: while the ledger grows or alerts wait, and otherwise.
_BUSY_SECONDS, _QUIET_SECONDS = 3.0, 15.0


def monitor_app(watch: Watch, ledger: str, env: Environment, directory: Path) -> faust.App:
    """An entry only calls a round, which reads what is committed: a repeated or aborted one is harmless."""
    app = faust_app(
        f"{env.prefix}headrace.monitor.{watch.name}",
        env,
        datadir=directory,
        processing_guarantee="at_least_once",
        consumer_auto_offset_reset="latest",
    )
    rounds = _Rounds(watch)

    async def follow(entries: AsyncIterator[Any]) -> None:
        async for _ in entries:
            rounds.busy = True

    async def judge() -> None:
        if TP(ledger, 0) in app.consumer.assignment() and not app.rebalancing:
            await asyncio.to_thread(rounds.take_if_due)
        else:
            watch.fall_silent()

    app.agent(app.topic(ledger, value_serializer="raw", key_serializer="raw"), name="ledger")(follow)
    app.timer(0.5)(judge)
    return app


class _Rounds:
    def __init__(self, watch: Watch) -> None:
        self.busy = True
        self._watch, self._last, self._trouble = watch, -_QUIET_SECONDS, ""

    def take_if_due(self) -> None:
        if time.monotonic() - self._last < (_BUSY_SECONDS if self.busy else _QUIET_SECONDS):
            return
        try:
            self.busy = False
            if self._watch.round().health.undelivered:
                self.busy = True
            self._trouble = ""
        except BaseException as error:  # Polars' panics too: one stream's fault must not silence the others.
            told = str(error) if isinstance(error, HeadraceError) else discreet_traceback(error)
            if told != self._trouble:
                log.warning("the monitor of %s is waiting: %s", self._watch.name, told)
            self.busy, self._trouble = True, told
        self._last = time.monotonic()
