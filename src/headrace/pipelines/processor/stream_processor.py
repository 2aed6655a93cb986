"""The loop: consume a batch, run the plan, commit one transaction.

A loop as one of a worker's jobs.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from headrace.core.clock import now_ms
from headrace.core.disk import DiskUnwritable, StateCorrupted
from headrace.core.errors import HeadraceError, Unreachable
from headrace.kafka.clients import TIMEOUT
from headrace.kafka.cluster import Cluster
from headrace.kafka.membership import GroupMembership, SlotAssignment
from headrace.kafka.records import Partition
from headrace.pipelines.processor.api import CannotProcessAhead, Processor, ProcessorResult
from headrace.pipelines.processor.barrier import DrainStallCheck, OffsetBarrier
from headrace.pipelines.processor.batch import FootprintUnderestimated
from headrace.pipelines.processor.budget import DEFAULT_BYTES, MemoryBudget
from headrace.pipelines.processor.consumer import BatchConsumer, PolledBatch
from headrace.pipelines.processor.stores import StateStores
from headrace.pipelines.processor.tasks import ActiveTasks, require_no_gap
from headrace.pipelines.state.changes import StateChanges

log = logging.getLogger(__name__)

_SETTLE_SECONDS = 5.0
#: How many times more seldom a dormant loop with nothing to do is rewired.
_ASLEEP_FACTOR = 3


@dataclass(frozen=True)
class ProcessorTuning:
    most_records: int = 40_000
    memory_bytes: int = DEFAULT_BYTES
    rewire_seconds: float = 3.0
    tidy_seconds: float = 30.0
    #: How far the clocks of workers and brokers may disagree. State is kept this much longer.
    skew_ms: int = 300_000


class _RestoreInterrupted(Exception):
    """A restore was overtaken by a rebalance, or by the order to stop."""


class _ProcessedBatch(NamedTuple):
    taken: PolledBatch
    result: ProcessorResult
    changes: dict[int, StateChanges]


class _PendingCommit(NamedTuple):
    """A commit that is under way: the offsets from before it, and what it changes."""

    offsets: dict[Partition, int]
    changes: dict[int, StateChanges]


class StreamProcessor:
    """Runs one plan for one worker, on one thread."""

    def __init__(
        self,
        cluster: Cluster,
        plan: Processor,
        worker: str,
        directory: Path,
        stop: threading.Event,
        tuning: ProcessorTuning,
        budget: MemoryBudget,
    ) -> None:
        self._plan = plan
        self._cluster, self._worker, self._stop, self.tuning = cluster, worker, stop, tuning
        self._wiring = plan.topology()
        self._membership = GroupMembership(cluster.env, self._wiring.group, self._wiring.inbox.name, worker)
        self._budget, self._allowance = budget, budget.join()
        self._allowance.renew()
        self._intake = BatchConsumer(cluster.env, self._wiring.group, self._allowance.fetch_bytes)
        self._stores = StateStores(cluster, directory, budget.state)
        self._tenure: ActiveTasks | None = None
        self._reading = self._narrowed = False
        #: The last batch did not fit in memory.
        self._cut = False
        #: The plan got nowhere with the last batch. It may wait again, which must hold up no other job.
        self._stalled = False
        #: The plan had nothing to do. With dormant inputs, it is next run for a record or after a rewiring.
        self._resting = False
        self._taken: PolledBatch | None = None
        self._ahead: _ProcessedBatch | None = None
        self._paused: frozenset[Partition] = frozenset()
        self._horizon: OffsetBarrier | None = None
        self._trimmed: tuple[str, dict[Partition, int]] | None = None
        self._waiting: str | None = None
        self._wired = self._tidied = self._troubled = time.monotonic()

    def step(self) -> int:
        """Commits at most one batch, and counts its records. After an error nothing is lost: step again."""
        ahead, self._ahead = self._ahead, None  # Its verdicts must not outlast an outage.
        self._stores.require_usable()
        try:
            self._rewire()
            self._renew_allowance()
            if (tenure := self._current_tenure()) and self._restored(tenure):
                if time.monotonic() - self._tidied > self.tuning.tidy_seconds:
                    self._tidy(tenure)
                return self._advance(tenure, ahead)
        except (StateCorrupted, DiskUnwritable) as fault:
            self._end_tenure()
            self._stores.suspend(wipe=isinstance(fault, StateCorrupted))
            self._stores.require_usable()  # Its error says how much room is needed.
            raise
        return 0

    @property
    def behind(self) -> bool:
        """Whether more records were waiting than the last batch could take."""
        return self._intake.full or self._cut

    def report_waiting(self, reason: str) -> None:
        """Puts the reason into the ledger, if Kafka allows. It goes once steps succeed again."""
        self._waiting, self._troubled = reason, time.monotonic()
        with suppress(Unreachable):
            if tenure := self._current_tenure():
                self._commit(tenure, ProcessorResult(), {}, {})

    def horizon(self) -> OffsetBarrier:
        return OffsetBarrier(self._cluster, [self._wiring])

    def has_passed(self, horizon: OffsetBarrier) -> bool:
        tenure = self._tenure
        return tenure is not None and not tenure.unwritten and horizon.passed(tenure.offsets)

    def tidy_up(self) -> None:
        """At the end of a drain, which may be too short for tidying to have come round."""
        if (tenure := self._tenure) and tenure.restored:
            self._tidy(tenure)
            self._tidy(tenure)  # Passes the horizon that the first one set.

    def close(self) -> None:
        self._end_tenure()
        self._stores.close()
        self._intake.close()
        self._membership.close()
        self._allowance.close()

    @property
    def _asleep(self) -> bool:
        return self._resting and self._intake.dormant and not self._waiting

    def _advance(self, tenure: ActiveTasks, ahead: _ProcessedBatch | None) -> int:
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
            self._waiting = result.waiting
        steady = self._intake.steady and not (rest or result.paused or self._narrowed)
        behind = self._intake.full and steady
        self._taken = rest
        meanwhile = partial(self._work_ahead, _PendingCommit(tenure.offsets, changes)) if behind else None
        self._commit(tenure, result, changes, reached, meanwhile)
        self._paused = result.paused
        # A plan that reports a stage takes part in rollouts, whose steps must not wait for it.
        busy = batch or changes or result.paused or result.stage is not None
        self._resting = not (busy or any(result.outputs.values()))
        return len(batch) - len(result.deferred)

    def _take(self, tenure: ActiveTasks) -> PolledBatch:
        if not self._reading:
            require_no_gap(self._cluster, tenure.offsets)
            self._intake.prefetch.brokers = min(self._brokers(), len(tenure.offsets))
            self._intake.rewind(tenure.offsets)
        self._reading, self._narrowed = False, bool(self._paused)
        self._intake.follow({p: offset for p, offset in tenure.offsets.items() if p not in self._paused})
        taken = self._intake.take(self._most_records())
        self._reading = True
        return taken

    def _brokers(self) -> int:
        return len(
            self._cluster.ask(lambda admin: admin.describe_cluster(request_timeout=TIMEOUT).result()).nodes
        )

    def _renew_allowance(self) -> None:
        self._allowance.renew(behind=self.behind)
        self._intake.prefetch.queue_bytes = self._allowance.fetch_bytes
        self._stores.limit_buffers(self._allowance.write_buffer_bytes)

    def _most_records(self) -> int:
        each = self._wiring.footprint.of(1, self._intake.prefetch.record_bytes)
        return max(1, min(self.tuning.most_records, self._allowance.batch_bytes // each))

    def _judge(self, taken: PolledBatch, pending: _PendingCommit | None = None) -> _ProcessedBatch:
        """Judges as many records as fit in memory, and at least one. The rest are deferred."""
        memory, states = (
            self._allowance.batch_bytes,
            self._stores.transactions(pending.changes if pending else {}),
        )
        batch = replace(taken.batch, ahead=pending.offsets if pending else None, memory=memory)
        fitting = self._wiring.footprint.fitting(taken.batch, memory)
        rest = range(max(1, fitting), len(batch))
        self._cut = bool(rest)
        if rest:
            batch = replace(batch.only(range(rest.start)), ended=frozenset())
        try:
            with self._budget.oversized if batch and not (fitting or self._stalled) else nullcontext():
                result = self._plan.process(batch, states)
        except FootprintUnderestimated:
            self._wiring, self._stalled = self._plan.topology(), False
            return self._judge(taken, pending)
        except Unreachable:
            self._stalled = True
            raise
        changes = {
            slot: StateChanges(now_ms(), state.changes) for slot, state in states.items() if state.changes
        }
        self._stalled = 0 < len(batch) == len(result.deferred) and not changes
        if rest:
            result.deferred = [*result.deferred, *rest]
        return _ProcessedBatch(taken, result, changes)

    def _work_ahead(self, pending: _PendingCommit) -> None:
        """Reads and judges the next batch, and writes nothing. A failed commit forgets both."""
        try:
            self._taken = self._intake.take(self._most_records(), wait=False) if self._reading else None
        except Unreachable:
            self._reading = False  # The next step rewinds, and meets the trouble itself.
        if self._taken and self._taken.batch:
            with suppress(CannotProcessAhead, HeadraceError):
                self._ahead = self._judge(self._taken, pending)

    def _commit(
        self,
        tenure: ActiveTasks,
        result: ProcessorResult,
        changes: dict[int, StateChanges],
        reached: dict[Partition, int],
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        tenure.writer.queue_bytes = self._allowance.batch_bytes // 2
        waiting = self._waiting or self._intake.open_transactions.reason
        try:
            tenure.commit(result, changes, reached, waiting, meanwhile)
        except BaseException:
            self._end_tenure()
            raise

    def _rewire(self) -> None:
        if time.monotonic() - self._wired > self.tuning.rewire_seconds * (
            _ASLEEP_FACTOR if self._asleep else 1
        ):
            self._wiring = self._plan.topology()
            self._wired, self._resting = time.monotonic(), False

    def _current_tenure(self) -> ActiveTasks | None:
        self._membership.poll(0 if self._membership.share else 0.05)
        share = self._membership.share
        if self._tenure and (self._tenure.share is not share or self._tenure.topology != self._wiring):
            self._end_tenure()
        if share and not self._tenure:
            with suppress(_RestoreInterrupted):
                self._tenure = ActiveTasks.begin(
                    self._cluster,
                    self._wiring,
                    share,
                    self._worker,
                    self._stores,
                    lambda: self._require(share),
                )
                log.debug("%s: holding partitions %s", self._wiring.group, sorted(share.slots))
        return self._tenure

    def _restored(self, tenure: ActiveTasks) -> bool:
        if not tenure.restored:
            with suppress(_RestoreInterrupted):
                tenure.restore(lambda: self._restoring(tenure.share))
        return tenure.restored

    def _restoring(self, share: SlotAssignment) -> None:
        self._require(share)
        self._renew_allowance()

    def _require(self, share: SlotAssignment) -> None:
        self._membership.poll()
        if self._stop.is_set() or self._membership.share is not share:
            raise _RestoreInterrupted

    def _end_tenure(self) -> None:
        if self._tenure:
            self._tenure.writer.close()
            self._intake.rewind({})
        self._tenure, self._taken, self._reading = None, None, False

    def _tidy(self, tenure: ActiveTasks) -> None:
        """Trims the inbox behind us, and state behind the slowest input of any worker."""
        self._tidied, topology = time.monotonic(), tenure.topology
        try:
            read = {p: offset for p, offset in tenure.offsets.items() if p.topic == topology.inbox.name}
            if (topology.inbox.id, read) != self._trimmed:
                self._cluster.trim(read)
                self._trimmed = topology.inbox.id, read
            if self._horizon and self.has_passed(self._horizon):
                self._plan.settle(self._horizon.time - self.tuning.skew_ms)
                self._horizon = None
            self._horizon = self._horizon or OffsetBarrier(self._cluster, [*topology.feeders, topology])
            self._stores.expire(topology, self._plan.needed_since)
        except Unreachable as error:
            log.warning("%s: cannot trim old state now: %s", topology.group, error)


_ASK_WHILE_BUSY = 1.0


class StreamProcessorJob:
    def __init__(self, loop: StreamProcessor) -> None:
        self._loop = loop
        self._horizon: OffsetBarrier | None = None
        self._stalls: DrainStallCheck | None = None
        self._asked = 0.0

    def step(self) -> int:
        return self._loop.step()

    def report_waiting(self, reason: str) -> None:
        self._loop.report_waiting(reason)

    def drained(self) -> bool:
        """Whether all that was there at the first call has an outcome, whichever worker holds it.

        Raises Refused behind a worker that waits for a person, or a transaction that stays open.
        """
        self._horizon = self._horizon or self._loop.horizon()
        if self._loop.behind and time.monotonic() - self._asked < _ASK_WHILE_BUSY:
            return False
        self._asked, self._horizon.lag = time.monotonic(), None
        if drained := self._loop.has_passed(self._horizon):
            self._loop.tidy_up()
        elif lag := self._horizon.lag:
            self._stalls = self._stalls or DrainStallCheck(self._horizon.cluster)
            self._stalls.require_progress(lag)
        return drained

    def close(self) -> None:
        self._loop.close()
