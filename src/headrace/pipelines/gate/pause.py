"""The brake as a worker feels it, and the watch that pulls it when too many records are refused."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from headrace.catalog.catalog import Catalog, allow_stale_reads
from headrace.catalog.pause import Pause, PauseState, pause_stream, read_pause_state
from headrace.contracts.pipeline import AutoPause
from headrace.core.errors import Refused
from headrace.governance.versions import CANDIDATE
from headrace.kafka.records import OFFSET_BITS
from headrace.pipelines.gate.batch import ACCEPTED, DUPLICATE, Arrivals, BatchVerdicts

log = logging.getLogger(__name__)

_ASK_SECONDS = 1.0


class RejectionRate:
    """Counts this worker's verdicts since the last resume. It does no I/O."""

    def __init__(self, rule: AutoPause, clock: Callable[[], float] = time.monotonic) -> None:
        self._rule, self._clock, self._brake = rule, clock, PauseState()
        self._batches: deque[tuple[float, int, int]] = deque()
        self._judged = self._refused = 0

    def follow(self, brake: PauseState) -> None:
        if brake != self._brake:
            self._brake = brake
            self._forget(math.inf)

    def see(self, arrivals: Arrivals, verdicts: BatchVerdicts) -> None:
        """A rate limit that refuses records is doing its work, and a replay is known to be doubtful."""
        fresh = self._after_resume(arrivals)
        fresh[list(arrivals.replays)] = False
        # A version on trial answers to its rollout, and must not stop the stream.
        fresh[[position for position, (side, _) in verdicts.alone.items() if side == CANDIDATE]] = False
        passed = int((fresh & np.isin(verdicts.outcomes, (ACCEPTED, DUPLICATE))).sum())
        refused = sum(
            any(one.rule != "rate_limit" for one in broken)
            for position, broken in verdicts.violations.items()
            if fresh[position]
        )
        self._forget(self._clock() - self._rule.window.total_seconds())
        self._batches.append((self._clock(), passed + refused, refused))
        self._judged, self._refused = self._judged + passed + refused, self._refused + refused

    def alarm(self) -> str | None:
        rule, judged, refused = self._rule, self._judged, self._refused
        if judged < rule.min_records or 100 * refused < rule.percent * judged:
            return None
        return f"{refused:,} of {judged:,} records were quarantined, and autoPause is at {rule.percent:g}%"

    def _after_resume(self, arrivals: Arrivals) -> NDArray[np.bool_]:
        """Whoever resumed knew of the backlog. Offsets tell it apart, since timestamps may be producers'."""
        ends = np.array([*self._brake.backlog, 0], dtype=np.int64)
        partitions = np.minimum(arrivals.origins >> OFFSET_BITS, len(ends) - 1)
        return np.asarray(arrivals.origins % (1 << OFFSET_BITS) >= ends[partitions], dtype=np.bool_)

    def _forget(self, before: float) -> None:
        while self._batches and self._batches[0][0] < before:
            _, judged, refused = self._batches.popleft()
            self._judged, self._refused = self._judged - judged, self._refused - refused


class GatePause:
    def __init__(self, catalog: Catalog, stream: str, rule: AutoPause | None, *, drain: bool) -> None:
        self.watch = RejectionRate(rule) if rule else None
        #: A governed environment's pause, which no write to the catalog can release.
        self.signed: Pause | None = None
        self._catalog, self._stream, self._drain = catalog, stream, drain
        self._pause: Pause | None = None
        self._asked = -math.inf

    def holds(self, *, idle: bool = False) -> bool:
        """Raises Unreachable rather than go by an old answer, and Refused if a drain could never end.

        With no records to hold back, a new pause can be heard of from an answer that other streams share.
        """
        if idle and not self._pause:
            with allow_stale_reads():
                self._ask()
        elif (now := time.monotonic()) - self._asked > _ASK_SECONDS:
            self._ask()
            self._asked = now
        if (held := self._pause or self.signed) and self._drain:
            raise Refused(
                f"{self._stream} was not drained, being paused by {held.by}: {held.reason}. "
                f"`headrace resume {self._stream}` lets it go on"
            )
        return held is not None

    def pull_if_alarmed(self) -> None:
        """The batch that raised the alarm still commits, so the evidence is in quarantine."""
        if self.watch and self.watch.alarm():
            self._ask()
            if reason := self.watch.alarm():
                pause_stream(self._catalog, self._stream, reason, by="autoPause")
                self._asked = -math.inf

    def _ask(self) -> None:
        brake = read_pause_state(self._catalog, self._stream)
        if brake.pause != self._pause:
            news = f"paused by {brake.pause.by}: {brake.pause.reason!r}" if brake.pause else "resumed"
            log.warning("%s: %s", self._stream, news)
        if self.watch:
            self.watch.follow(brake)
        self._pause = brake.pause
