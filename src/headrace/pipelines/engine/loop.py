"""The loop: consume a batch, run the plan, commit one transaction."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from headrace.clock import now_ms
from headrace.cluster import Cluster
from headrace.errors import HeadraceError, Unreachable
from headrace.pipelines.engine.horizon import Horizon
from headrace.pipelines.engine.intake import Intake, Taken
from headrace.pipelines.engine.membership import Membership, Share
from headrace.pipelines.engine.plan import Plan, Result, TooSoon
from headrace.pipelines.engine.positions import require_no_gap
from headrace.pipelines.engine.stores import Stores
from headrace.pipelines.engine.tenure import Tenure
from headrace.pipelines.state.generation import DiskFault
from headrace.pipelines.state.journal import Changes
from headrace.scans import Partition

log = logging.getLogger(__name__)

_SETTLE_SECONDS = 5.0
#: How many times more seldom a dormant loop with nothing to do is rewired.
_ASLEEP_FACTOR = 3


@dataclass(frozen=True)
class Tuning:
    most_records: int = 40_000
    rewire_seconds: float = 3.0
    tidy_seconds: float = 30.0
    #: How far the clocks of workers and brokers may disagree. State is kept this much longer.
    skew_ms: int = 300_000


class _Interrupted(Exception):
    """A restore was overtaken by a rebalance, or by the order to stop."""


class _Judged(NamedTuple):
    taken: Taken
    result: Result
    changes: dict[int, Changes]


class _Pending(NamedTuple):
    """A commit that is under way: the offsets from before it, and what it changes."""

    offsets: dict[Partition, int]
    changes: dict[int, Changes]


class Loop:
    """Runs one plan for one worker, on one thread."""

    def __init__(
        self,
        cluster: Cluster,
        plan: Plan,
        worker: str,
        directory: Path,
        stop: threading.Event,
        tuning: Tuning,
    ) -> None:
        self._plan = plan
        self._cluster, self._worker, self._stop, self.tuning = cluster, worker, stop, tuning
        self._wiring = plan.wiring()
        self._membership = Membership(cluster.env, self._wiring.group, self._wiring.inbox.name, worker)
        self._intake = Intake(cluster.env, self._wiring.group, tuning.most_records)
        self._stores = Stores(cluster, directory)
        self._tenure: Tenure | None = None
        self._reading = self._narrowed = False
        #: The plan had nothing to do. With dormant inputs, it is next run for a record or after a rewiring.
        self._resting = False
        self._taken: Taken | None = None
        self._ahead: _Judged | None = None
        self._paused: frozenset[Partition] = frozenset()
        self._horizon: Horizon | None = None
        self._trimmed: tuple[str, dict[Partition, int]] | None = None
        self._waiting: str | None = None
        self._wired = self._tidied = self._troubled = time.monotonic()

    def step(self) -> int:
        """Commits at most one batch, and counts its records. After an error nothing is lost: step again."""
        ahead, self._ahead = self._ahead, None  # Its verdicts must not outlast an outage.
        try:
            self._rewire()
            if tenure := self._current_tenure():
                if time.monotonic() - self._tidied > self.tuning.tidy_seconds:
                    self._tidy(tenure)
                return self._advance(tenure, ahead)
        except DiskFault:
            self._end_tenure()
            self._stores.wipe()
            raise
        return 0

    def say_waiting(self, reason: str) -> None:
        """Puts the reason into the ledger, if Kafka allows. It goes once steps succeed again."""
        self._waiting, self._troubled = reason, time.monotonic()
        with suppress(Unreachable):
            if tenure := self._current_tenure():
                self._commit(tenure, Result(), {}, {})

    def horizon(self) -> Horizon:
        return Horizon(self._cluster, [self._wiring])

    def has_passed(self, horizon: Horizon) -> bool:
        tenure = self._tenure
        return tenure is not None and not tenure.unwritten and horizon.passed(tenure.offsets)

    def tidy_up(self) -> None:
        """At the end of a drain, which may be too short for tidying to have come round."""
        if tenure := self._tenure:
            self._tidy(tenure)
            self._tidy(tenure)  # Passes the horizon that the first one set.

    def close(self) -> None:
        self._end_tenure()
        self._stores.close()
        self._intake.close()
        self._membership.close()

    @property
    def _asleep(self) -> bool:
        return self._resting and self._intake.dormant and not self._waiting

    def _advance(self, tenure: Tenure, ahead: _Judged | None) -> int:
        # A batch that cannot be judged now is kept for the next step.
        taken = self._taken = self._taken or self._take(tenure)
        if self._asleep:  # What wakes it is kept for the next step, which first rewires if that is due.
            self._taken, self._resting = taken if taken.reached else None, not taken.reached
            return 0
        self._resting = False
        _, result, changes = ahead if ahead and ahead.taken is taken else self._judge(taken)
        batch, (reached, rest) = taken.batch, taken.split(result.deferred)
        # Just after a failure, an empty batch only means that the records have not been fetched again yet.
        if batch or time.monotonic() - self._troubled > _SETTLE_SECONDS:
            self._waiting = None
        behind = len(batch) >= self.tuning.most_records and not (rest or result.paused or self._narrowed)
        self._taken = rest
        meanwhile = partial(self._work_ahead, _Pending(tenure.offsets, changes)) if behind else None
        self._commit(tenure, result, changes, reached, meanwhile)
        self._paused = result.paused
        # A plan that reports a stage takes part in rollouts, whose steps must not wait for it.
        busy = batch or changes or result.paused or result.stage is not None
        self._resting = not (busy or any(result.outputs.values()))
        return len(batch) - len(result.deferred)

    def _take(self, tenure: Tenure) -> Taken:
        if not self._reading:
            require_no_gap(self._cluster, tenure.offsets)
            self._intake.rewind(tenure.offsets)
        self._reading, self._narrowed = False, bool(self._paused)
        self._intake.follow({p: offset for p, offset in tenure.offsets.items() if p not in self._paused})
        taken = self._intake.take()
        self._reading = True
        return taken

    def _judge(self, taken: Taken, pending: _Pending | None = None) -> _Judged:
        states = self._stores.overlays(pending.changes if pending else {})
        result = self._plan.process(replace(taken.batch, ahead=pending.offsets if pending else None), states)
        changes = {slot: Changes(now_ms(), state.changes) for slot, state in states.items() if state.changes}
        return _Judged(taken, result, changes)

    def _work_ahead(self, pending: _Pending) -> None:
        """Reads and judges the next batch, and writes nothing. A failed commit forgets both."""
        try:
            self._taken = self._intake.take(wait=False) if self._reading else None
        except Unreachable:
            self._reading = False  # The next step rewinds, and meets the trouble itself.
        if self._taken and self._taken.batch:
            with suppress(TooSoon, HeadraceError):
                self._ahead = self._judge(self._taken, pending)

    def _commit(
        self,
        tenure: Tenure,
        result: Result,
        changes: dict[int, Changes],
        reached: dict[Partition, int],
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        try:
            tenure.commit(result, changes, reached, self._waiting, meanwhile)
        except BaseException:
            self._end_tenure()
            raise

    def _rewire(self) -> None:
        if time.monotonic() - self._wired > self.tuning.rewire_seconds * (
            _ASLEEP_FACTOR if self._asleep else 1
        ):
            self._wiring = self._plan.wiring()
            self._wired, self._resting = time.monotonic(), False

    def _current_tenure(self) -> Tenure | None:
        self._membership.poll(0 if self._membership.share else 0.05)
        share = self._membership.share
        if self._tenure and (self._tenure.share is not share or self._tenure.wiring != self._wiring):
            self._end_tenure()
        if share and not self._tenure:
            with suppress(_Interrupted):
                self._tenure = Tenure.begin(
                    self._cluster,
                    self._wiring,
                    share,
                    self._worker,
                    self._stores,
                    lambda: self._require(share),
                )
                log.debug("%s: holding partitions %s", self._wiring.group, sorted(share.slots))
        return self._tenure

    def _require(self, share: Share) -> None:
        self._membership.poll()
        if self._stop.is_set() or self._membership.share is not share:
            raise _Interrupted

    def _end_tenure(self) -> None:
        if self._tenure:
            self._tenure.writer.close()
            self._intake.rewind({})
        self._tenure, self._taken, self._reading = None, None, False

    def _tidy(self, tenure: Tenure) -> None:
        """Trims the inbox behind us, and state behind the slowest input of any worker."""
        self._tidied, wiring = time.monotonic(), tenure.wiring
        try:
            read = {p: offset for p, offset in tenure.offsets.items() if p.topic == wiring.inbox.name}
            if (wiring.inbox.id, read) != self._trimmed:
                self._cluster.trim(read)
                self._trimmed = wiring.inbox.id, read
            if self._horizon and self.has_passed(self._horizon):
                self._plan.settle(self._horizon.time - self.tuning.skew_ms)
                self._horizon = None
            self._horizon = self._horizon or Horizon(self._cluster, [*wiring.feeders, wiring])
            self._stores.expire(wiring, self._plan.needed_since)
        except Unreachable as error:
            log.warning("%s: cannot trim old state now: %s", wiring.group, error)
