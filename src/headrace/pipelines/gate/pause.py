"""Pausing in a worker: following `headrace pause`, and pausing by itself under `autoPause`."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable

import numpy as np

from headrace.catalog.catalog import Catalog, allow_stale_reads
from headrace.catalog.pause import Pause, PauseState, pause_stream, read_pause_state
from headrace.contracts.pipeline import AutoPause
from headrace.core.errors import Refused
from headrace.governance.versions import CANDIDATE
from headrace.kafka.records import OFFSET_BITS
from headrace.pipelines.gate.batch import ACCEPTED, DUPLICATE, GateBatch
from headrace.pipelines.gate.stages import rate_limit

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 1.0


class GatePause:
    """Whether a stream is paused, by the catalog. Every method may read it, and raise Unreachable."""

    def __init__(self, catalog: Catalog, stream: str, rule: AutoPause | None, *, drain: bool) -> None:
        self.rejection_rate = RejectionRate(rule) if rule else None
        #: A governed environment's pause, which no write to the catalog can release.
        self.signed: Pause | None = None
        self._catalog, self._stream, self._drain = catalog, stream, drain
        self._pause: Pause | None = None
        self._refreshed = -math.inf

    def is_paused(self, *, idle: bool = False) -> bool:
        """Raises Refused if a drain could never end. An `idle` gate makes do with a shared, older answer."""
        if idle and not self._pause:
            with allow_stale_reads():
                self._refresh()
        elif (now := time.monotonic()) - self._refreshed > _REFRESH_SECONDS:
            self._refresh()
            self._refreshed = now
        if (pause := self._pause or self.signed) and self._drain:
            raise Refused(
                f"{self._stream} was not drained, being paused by {pause.by}: {pause.reason}. "
                f"`headrace resume {self._stream}` lets it go on"
            )
        return pause is not None

    def pause_if_alarmed(self) -> None:
        """The batch that raised the alarm still commits, so its rejected records are in quarantine."""
        if self.rejection_rate and self.rejection_rate.alarm():
            self._refresh()
            if reason := self.rejection_rate.alarm():
                pause_stream(self._catalog, self._stream, reason, by="autoPause")
                self._refreshed = -math.inf

    def _refresh(self) -> None:
        state = read_pause_state(self._catalog, self._stream)
        if state.pause != self._pause:
            news = f"paused by {state.pause.by}: {state.pause.reason!r}" if state.pause else "resumed"
            log.warning("%s: %s", self._stream, news)
        if self.rejection_rate:
            self.rejection_rate.follow(state)
        self._pause = state.pause


class RejectionRate:
    """The share of this worker's records that it rejected, within the window and since the last resume."""

    def __init__(self, rule: AutoPause, clock: Callable[[], float] = time.monotonic) -> None:
        self._rule, self._clock, self._state = rule, clock, PauseState()
        self._batches: deque[tuple[float, int, int]] = deque()
        self._total = self._rejected = 0

    def follow(self, state: PauseState) -> None:
        if state != self._state:
            self._state = state
            self._forget(math.inf)

    def observe(self, batch: GateBatch) -> None:
        """Leaves out replays, and what a rate limit or only a canary rejects: those show no new fault."""
        # Whoever resumed knew of the backlog. Offsets tell it apart, since timestamps may be producers'.
        ends, verdicts = np.array([*self._state.backlog, 0], dtype=np.int64), batch.verdicts
        partitions = np.minimum(batch.origins >> OFFSET_BITS, len(ends) - 1)
        counted = batch.origins % (1 << OFFSET_BITS) >= ends[partitions]
        counted[list(batch.replays)] = False
        counted[[at for at, (side, _) in verdicts.rejected_by.items() if side == CANDIDATE]] = False
        passed = int((counted & np.isin(verdicts.outcomes, (ACCEPTED, DUPLICATE))).sum())
        broken = verdicts.violations.by(lambda rule, _: rule != rate_limit.RULE or None)
        rejected = int(counted[broken.positions].sum())
        self._forget(self._clock() - self._rule.window.total_seconds())
        self._batches.append((self._clock(), passed + rejected, rejected))
        self._total, self._rejected = self._total + passed + rejected, self._rejected + rejected

    def alarm(self) -> str | None:
        """The reason to pause, if there is one."""
        rule, total, rejected = self._rule, self._total, self._rejected
        if total < rule.min_records or 100 * rejected < rule.percent * total:
            return None
        return f"{rejected:,} of {total:,} records were quarantined, and autoPause is at {rule.percent:g}%"

    def _forget(self, before: float) -> None:
        while self._batches and self._batches[0][0] < before:
            _, total, rejected = self._batches.popleft()
            self._total, self._rejected = self._total - total, self._rejected - rejected
