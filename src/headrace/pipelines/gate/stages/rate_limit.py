"""Stage: charge the rate limits for the records that pass, and for no others. It does I/O, to Redis.

Whether a record is a duplicate or an illegal transition depends on which records before it got past the
limits, so this stage runs the dedupe stage itself. It first does so as if there were room for the whole
batch, and Redis charges all of it or nothing. If there is no room, it runs it again, in order, against the
room that Redis reported.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import polars as pl
from numpy.typing import NDArray

from headrace.catalog.inbox import PACK_RECORDS
from headrace.contracts.home_key import key_of
from headrace.contracts.pipeline import RateLimit
from headrace.kafka import headers as h
from headrace.kafka.records import Partition
from headrace.pipelines.gate.batch import ACCEPTED, QUARANTINED, Admit, BatchVerdicts, GateBatch
from headrace.pipelines.gate.inbox import UnpackedBatch
from headrace.pipelines.limits.claims import Charge, ChargeOutcome, LimitClaims, LimitShortage
from headrace.schemas.model.violations import Violation

RULE = "rate_limit"
_UNCOUNTED = Violation(RULE, "", "Redis was out of reach, so the record passed uncounted")
#: No UTF-8 text is this, so nulls have a bucket of their own.
_NULL = b"\xff"
_UNITS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1_000, "ms": 1}
#: After this many charges that other workers got ahead of, the batch is halved for each further try.
_FULL_TRIES = 3

_Dedupe = Callable[[GateBatch, Admit | None], None]


def rate_limit(batch: GateBatch, charge: Charge | None, dedupe: _Dedupe) -> None:
    charge_quotas(batch, quotas_of(batch, charge, batch.verdicts), dedupe)


def quotas_of(batch: GateBatch, charge: Charge | None, so_far: BatchVerdicts) -> list["BatchQuota"]:
    """One for the records that `so_far` accepts, if any. A forwarded record pays at its home slot."""
    if charge is None:
        return []
    batch.uncounted |= ~batch.paid
    return [BatchQuota(batch, charge, positions)] if len(positions := so_far.having(ACCEPTED)) else []


def charge_quotas(
    batch: GateBatch, quotas: Sequence["BatchQuota"], dedupe: _Dedupe, *others: BatchVerdicts
) -> None:
    """Runs `dedupe` until the records that it accepts are paid for. It may mark `others` too."""
    if not quotas:
        return dedupe(batch, None)
    tries = 0
    while True:
        undo = [one.checkpoint() for one in (batch.verdicts, *others)]
        undo += [state.checkpoint() for state in batch.states.values()]
        offered = _offer(batch, quotas, dedupe)
        waiting = [position for quota in quotas for position in quota.throttled(offered)]
        if not waiting and all(quota.charge(offered) for quota in quotas):
            break
        for restore in undo:
            restore()
        tries += not waiting
        if not waiting and tries > _FULL_TRIES and offered.sum() > 1:
            waiting = [int(np.flatnonzero(offered)[offered.sum() // 2])]
        if waiting:
            batch.verdicts.defer_from(min(waiting))
        for quota in quotas:
            quota.reset()
    for quota in quotas:
        quota.warn_if_uncounted()


def over_limit(limit: RateLimit) -> Violation:
    length = limit.window_ms
    window = next(f"{length // size}{unit}" for unit, size in _UNITS.items() if length % size == 0)
    message = f"over the limit of {limit.limit:,} in {window} for this {limit.path or limit.scope}"
    return Violation(RULE, limit.path or "", message)


def _offer(batch: GateBatch, quotas: Sequence["BatchQuota"], dedupe: _Dedupe) -> NDArray[np.bool_]:
    """Runs `dedupe`, and marks the records that passed all but perhaps a rate limit."""
    offered, verdicts = np.zeros(len(batch), dtype=bool), batch.verdicts
    doubtful = np.zeros_like(offered)
    doubtful[[position for quota in quotas for position in quota.contested]] = True
    dedupe(batch, admit := Admit(partial(_admit, quotas, offered, verdicts), doubtful))
    for position in np.flatnonzero((verdicts.outcomes == ACCEPTED) & doubtful & ~offered).tolist():
        admit.ask(position)  # It has no identity and no state, so `dedupe` did not ask.
    return np.asarray(offered | (verdicts.outcomes == ACCEPTED))


def _admit(
    quotas: Sequence["BatchQuota"], offered: NDArray[np.bool_], verdicts: BatchVerdicts, at: int
) -> bool:
    """Every quota is asked, so that a canary learns what each version alone would do."""
    offered[at], admitted = True, True
    for quota in quotas:
        admitted &= quota.take(at)
    if not admitted:
        verdicts.outcomes[at] = QUARANTINED
    return admitted


class BatchQuota:
    """One version's rate limits over the records at `positions`. It rejects in that batch's verdicts."""

    def __init__(self, batch: GateBatch, charge: Charge, positions: NDArray[np.intp]) -> None:
        self._limits, self._verdicts = batch.stream.pipeline.rate_limits, batch.verdicts
        self._charge, self._positions, self._claims = charge, positions, _claims(batch, positions)
        self.shortage: LimitShortage | None = None
        self._uncounted = False
        self.reset()

    def reset(self) -> None:
        """Starts again from the room that Redis last reported."""
        self._rejected: list[int] = []
        self._room = self.shortage.room.tolist() if self.shortage else []
        #: By position: each counter cell that may run out, with the violation for going over it.
        self.contested: dict[int, list[tuple[int, Violation]]] = {}
        for limit, cells, room in self._cells(throttles=False):
            short, violation = (np.bincount(cells, minlength=len(room)) > room)[cells], over_limit(limit)
            for position, cell in zip(self._positions[short].tolist(), cells[short].tolist(), strict=True):
                self.contested.setdefault(position, []).append((cell, violation))

    def take(self, position: int) -> bool:
        """Reserves room for a record under every limit, or rejects it and reserves none."""
        cells, room = self.contested.get(position, ()), self._room
        for cell, violation in cells:
            if room[cell] <= 0:
                self._rejected.append(position)
                self._verdicts.reject(position, [violation])
                return False
        for cell, _ in cells:
            room[cell] -= 1
        return True

    def throttled(self, offered: NDArray[np.bool_]) -> list[int]:
        """For each throttle that runs out, the first position that has to wait."""
        waiting = []
        for _, cells, room in self._cells(throttles=True):
            counted = self._passing(offered) & (cells > 0)
            waiting += self._positions[counted & (np.cumsum(counted) > room[cells])][:1].tolist()
        return waiting

    def charge(self, offered: NDArray[np.bool_]) -> bool:
        """Asks Redis. False if there was no room, and so nothing was charged."""
        passing = self._passing(offered)
        answer = self._charge(self._claims, passing) if passing.any() else ChargeOutcome.CHARGED
        if isinstance(answer, LimitShortage):
            self.shortage = answer
            return False
        self._uncounted = answer is ChargeOutcome.UNCOUNTED
        return True

    def warn_if_uncounted(self) -> None:
        for position in self._positions.tolist() if self._uncounted else ():
            if self._verdicts.outcomes[position] == ACCEPTED:
                self._verdicts.warnings.append(position, [_UNCOUNTED])

    def _passing(self, offered: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return offered[self._positions] & ~np.isin(self._positions, self._rejected)

    def _cells(self, *, throttles: bool) -> list[tuple[RateLimit, NDArray[np.intp], NDArray[np.int64]]]:
        if self.shortage is None:
            return []
        each = zip(self._limits, self.shortage.cells, strict=True)
        return [(limit, cells, self.shortage.room) for limit, cells in each if limit.throttles == throttles]


def _claims(batch: GateBatch, positions: NDArray[np.intp]) -> LimitClaims:
    """Records of a pack share its offset, so they are numbered apart from the rest of their partition."""
    records, offsets = batch.records, np.array(batch.records.offsets, dtype=np.int64)
    indexes = records.indexes if isinstance(records, UnpackedBatch) else np.full(len(batch), -1)
    packed = indexes >= 0
    offsets = np.where(packed, offsets * PACK_RECORDS + indexes, offsets)
    in_inbox = np.fromiter(map(batch.manifest.topics.inbox.__eq__, records.topics), bool)
    kinds = records.numbers * 3 + in_inbox + packed  # For each partition: raw, inbox, and packs.
    _, firsts, owners = np.unique(kinds, return_index=True, return_inverse=True)
    sources = []
    for at in firsts.tolist():
        partition = Partition(records.topics[at], records.partitions[at])
        name, scale = (f"{partition}:packs", PACK_RECORDS) if packed[at] else (str(partition), 1)
        committed = records.ahead[partition] * scale if records.ahead else offsets.item(at)
        sources.append((name, committed))
    buckets = [_buckets(batch, limit).gather(positions) for limit in batch.stream.pipeline.rate_limits]
    return LimitClaims(sources, owners[positions], offsets[positions], batch.window_times[positions], buckets)


def _buckets(batch: GateBatch, limit: RateLimit) -> pl.Series:
    """What each record is counted under. Null if it has paid, or has no such field as the limit's."""
    rows = np.arange(len(batch))
    if limit.path:
        buckets = key_of(batch.decoded.columns([limit.path]), [limit.path]).fill_null(_NULL)
        rows = np.full(len(batch), -1)
        rows[batch.decoded.rows] = np.arange(len(buckets))
        for own, decoded in batch.versions[0].types:
            if limit.path not in own.paths:
                rows[decoded.rows] = -1
    elif limit.scope == "producer":
        buckets = pl.Series(batch.headers.last(h.PRODUCER)).fill_null(b"")
    else:
        buckets, rows = pl.Series([b""]), np.zeros_like(rows)
    if not limit.throttles:
        rows[batch.paid] = -1
    return buckets.extend_constant(None, 1).gather(rows)
