"""Stage: charge the rate limits for the records that pass, and for no others.

Whether a record is a duplicate or an illegal move depends on which records before it got past the limits.
So a batch is first judged as if there were room for all of it, and Redis charges all of it or nothing. If
there is no room, the batch is judged again, in order, against the room that Redis reported.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from headrace.contracts.home_key import key_of
from headrace.contracts.pipeline import RateLimit
from headrace.kafka import headers as h
from headrace.kafka.records import Partition
from headrace.pipelines.gate.batch import ACCEPTED, QUARANTINED, Admit, Arrivals, BatchVerdicts
from headrace.pipelines.limits.claims import Charge, ChargeOutcome, LimitClaims, LimitShortage
from headrace.pipelines.state.changes import StateTransaction
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.model.violations import Violation

_RULE = "rate_limit"
_UNCOUNTED = Violation(_RULE, "", "Redis was out of reach, so the record passed uncounted")
#: No UTF-8 text is this, so nulls have a bucket of their own.
_NULL = b"\xff"
_UNITS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1_000, "ms": 1}
#: After this many charges that other workers got ahead of, the batch is halved for each further try.
_FULL_TRIES = 3


class BatchQuota:
    """One version's rate limits over the records at `places`. Its refusals go into `verdicts`."""

    def __init__(
        self,
        limits: Sequence[RateLimit],
        charge: Charge,
        arrivals: Arrivals,
        decoded: DecodedBatch,
        places: NDArray[np.intp],
        verdicts: BatchVerdicts,
    ) -> None:
        self._limits, self._charge, self._places, self._verdicts = limits, charge, places, verdicts
        buckets = [_buckets(limit, arrivals, decoded)[places].tolist() for limit in limits]
        self._claims = _claims(arrivals, places, buckets)
        self.shortage: LimitShortage | None = None
        self._uncounted = False
        self.reset()

    def reset(self) -> None:
        """Starts again from the room that Redis last reported."""
        self._refused: list[int] = []
        self._room = self.shortage.room.tolist() if self.shortage else []
        #: By position: each cell that may run out, with the violation for going over it.
        self._contested: dict[int, list[tuple[int, Violation]]] = {}
        for limit, cells, room in self._cells(throttles=False):
            short, violation = (np.bincount(cells, minlength=len(room)) > room)[cells], over_limit(limit)
            for position, cell in zip(self._places[short].tolist(), cells[short].tolist(), strict=True):
                self._contested.setdefault(position, []).append((cell, violation))

    def take(self, position: int) -> bool:
        """Sets room aside for a record under every limit, or refuses it and sets none aside."""
        cells, room = self._contested.get(position, ()), self._room
        for cell, violation in cells:
            if room[cell] <= 0:
                self._refused.append(position)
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
            waiting += self._places[counted & (np.cumsum(counted) > room[cells])][:1].tolist()
        return waiting

    def charge(self, offered: NDArray[np.bool_]) -> bool:
        """False if there was no room, and so nothing was charged."""
        passing = self._passing(offered)
        answer = self._charge(self._claims, passing) if passing.any() else ChargeOutcome.CHARGED
        if isinstance(answer, LimitShortage):
            self.shortage = answer
            return False
        self._uncounted = answer is ChargeOutcome.UNCOUNTED
        return True

    def mark_uncounted(self) -> None:
        for position in self._places.tolist() if self._uncounted else ():
            if self._verdicts.outcomes[position] == ACCEPTED:
                self._verdicts.warnings[position].append(_UNCOUNTED)

    def _passing(self, offered: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return offered[self._places] & ~np.isin(self._places, self._refused)

    def _cells(self, *, throttles: bool) -> list[tuple[RateLimit, NDArray[np.intp], NDArray[np.int64]]]:
        if self.shortage is None:
            return []
        each = zip(self._limits, self.shortage.cells, strict=True)
        return [(limit, cells, self.shortage.room) for limit, cells in each if limit.throttles == throttles]


def apply_limits(
    quotas: Sequence[BatchQuota],
    identify: Callable[[Admit | None], None],
    states: Mapping[int, StateTransaction],
    verdicts: BatchVerdicts,
    *others: BatchVerdicts,
) -> None:
    """Runs `identify` until the records that it accepts are paid for. It may write to `others` too."""
    if not quotas:
        return identify(None)
    tries = 0
    while True:
        undo = [one.checkpoint() for one in (verdicts, *others)]
        changes = [(state, dict(state.changes)) for state in states.values()]
        offered = _offer(quotas, identify, verdicts)
        waiting = [position for quota in quotas for position in quota.throttled(offered)]
        if not waiting and all(quota.charge(offered) for quota in quotas):
            break
        for restore in undo:
            restore()
        for state, before in changes:
            state.changes = before
        tries += not waiting
        if not waiting and tries > _FULL_TRIES and offered.sum() > 1:
            waiting = [int(np.flatnonzero(offered)[offered.sum() // 2])]
        if waiting:
            verdicts.defer_from(min(waiting))
        for quota in quotas:
            quota.reset()
    for quota in quotas:
        quota.mark_uncounted()


def _offer(
    quotas: Sequence[BatchQuota], identify: Callable[[Admit | None], None], verdicts: BatchVerdicts
) -> NDArray[np.bool_]:
    """Judges the batch. Marks the records that nothing but a rate limit stood in the way of."""
    offered = np.zeros(len(verdicts.outcomes), dtype=bool)
    if any(quota.shortage for quota in quotas):
        admit = partial(_admit, quotas, offered, verdicts)
        identify(admit)
        for position in np.flatnonzero((verdicts.outcomes == ACCEPTED) & ~offered).tolist():
            admit(position)  # It has no identity and no state.
    else:
        identify(None)
    return np.asarray(offered | (verdicts.outcomes == ACCEPTED))


def _admit(
    quotas: Sequence[BatchQuota], offered: NDArray[np.bool_], verdicts: BatchVerdicts, position: int
) -> bool:
    """Every quota is asked, so that a rollout learns what each version alone would do."""
    offered[position], admitted = True, True
    for quota in quotas:
        admitted &= quota.take(position)
    if not admitted:
        verdicts.outcomes[position] = QUARANTINED
    return admitted


def _buckets(limit: RateLimit, arrivals: Arrivals, decoded: DecodedBatch) -> NDArray[np.object_]:
    """None for a record that is not counted: one that has paid, or a tombstone under a field's limit."""
    buckets = np.full(len(arrivals.slots), None, dtype=object)
    if limit.path:
        buckets[decoded.rows] = np.array(
            key_of(decoded.frame, [limit.path]).fill_null(_NULL).to_list(), object
        )
    elif limit.scope == "producer":
        buckets[:] = np.array([dict(own or ()).get(h.PRODUCER) or b"" for own in arrivals.headers], object)
    else:
        buckets.fill(b"")
    if not limit.throttles:
        buckets[arrivals.paid] = None
    return buckets


def _claims(
    arrivals: Arrivals, places: NDArray[np.intp], buckets: list[Sequence[bytes | None]]
) -> LimitClaims:
    batch, known = arrivals.batch, dict[tuple[str, int], int]()
    owners = np.array(
        [known.setdefault(p, len(known)) for p in zip(batch.topics, batch.partitions, strict=True)], np.intp
    )
    offsets = np.array(batch.offsets, dtype=np.int64)
    firsts = offsets[np.unique(owners, return_index=True)[1]].tolist()
    committed = [batch.ahead[Partition(*one)] for one in known] if batch.ahead else firsts
    sources = [(f"{topic}:{number}", at) for (topic, number), at in zip(known, committed, strict=True)]
    return LimitClaims(sources, owners[places], offsets[places], arrivals.placed[places], buckets)


def over_limit(limit: RateLimit) -> Violation:
    length = limit.window_ms
    window = next(f"{length // size}{unit}" for unit, size in _UNITS.items() if length % size == 0)
    message = f"over the limit of {limit.limit:,} in {window} for this {limit.path or limit.scope}"
    return Violation(_RULE, limit.path or "", message)
