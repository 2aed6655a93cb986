"""Stage: charge valid records to the rate limits."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from headrace.client import headers as h
from headrace.client.homes import key_of
from headrace.contracts.limits import RateLimit
from headrace.pipelines.gate.arrivals import Arrivals
from headrace.pipelines.gate.verdicts import QUARANTINED, Verdicts
from headrace.pipelines.limits.claims import Charge, Claims
from headrace.scans import Partition
from headrace.schemas.decoder import Decoded
from headrace.schemas.violation import Violation

_RULE = "rate_limit"
_UNCOUNTED = Violation(_RULE, "", "Redis was out of reach, so the record passed uncounted")
#: No UTF-8 text is this, so nulls have a bucket of their own.
_NULL = b"\xff"
_UNITS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1_000, "ms": 1}


def apply_limits(
    limits: Sequence[RateLimit],
    charge: Charge | None,
    arrivals: Arrivals,
    decoded: Decoded,
    verdicts: Verdicts,
) -> None:
    if charge is not None:
        valid = verdicts.outcomes != QUARANTINED
        owing = [valid & _owes(limit, arrivals, verdicts) for limit in limits]
        places = np.flatnonzero(np.any(owing, axis=0))
        buckets = [
            np.where(owes, _buckets(limit, arrivals, decoded), None)[places].tolist()  # type: ignore[call-overload]
            for limit, owes in zip(limits, owing, strict=True)
        ]
        answers = charge(_claims(arrivals, places, buckets)) if len(places) else []
        if answers is None:
            arrivals.uncounted.update(places.tolist())
        else:
            _enforce(limits, places, answers, verdicts)
    for position in arrivals.uncounted:
        verdicts.warnings[position].append(_UNCOUNTED)


def _owes(limit: RateLimit, arrivals: Arrivals, verdicts: Verdicts) -> NDArray[np.bool_]:
    """A record pays a limit once, where it comes in. A throttle it pays at home, which is where it leaves."""
    return np.equal(verdicts.partitions, arrivals.slots) if limit.throttles else ~arrivals.paid


def _buckets(limit: RateLimit, arrivals: Arrivals, decoded: Decoded) -> NDArray[np.object_]:
    """A tombstone has no fields, and so no bucket under a field's limit."""
    buckets = np.full(len(arrivals.slots), None, dtype=object)
    if limit.path:
        buckets[decoded.rows] = np.array(
            key_of(decoded.frame, [limit.path]).fill_null(_NULL).to_list(), object
        )
    elif limit.scope == "producer":
        buckets[:] = np.array([dict(own or ()).get(h.PRODUCER) or b"" for own in arrivals.headers], object)
    else:
        buckets.fill(b"")
    return buckets


def _claims(arrivals: Arrivals, places: NDArray[np.intp], buckets: list[Sequence[bytes | None]]) -> Claims:
    batch, known = arrivals.batch, dict[tuple[str, int], int]()
    owners = np.array(
        [known.setdefault(p, len(known)) for p in zip(batch.topics, batch.partitions, strict=True)]
    )
    offsets = np.array(batch.offsets, dtype=np.int64)
    firsts = offsets[np.unique(owners, return_index=True)[1]].tolist()
    committed = [batch.ahead[Partition(*one)] for one in known] if batch.ahead else firsts
    sources = [(f"{topic}:{number}", at) for (topic, number), at in zip(known, committed, strict=True)]
    return Claims(sources, owners[places], offsets[places], arrivals.entered[places], buckets)


def _enforce(
    limits: Sequence[RateLimit], places: NDArray[np.intp], answers: list[int], verdicts: Verdicts
) -> None:
    violations = [over_limit(limit) for limit in limits]
    for index in np.flatnonzero(answers).tolist():
        position, number = int(places[index]), answers[index] - 1
        if limits[number].throttles:
            verdicts.defer_from(position)
        else:
            verdicts.refuse(position, [violations[number]])


def over_limit(limit: RateLimit) -> Violation:
    length = limit.window_ms
    window = next(f"{length // size}{unit}" for unit, size in _UNITS.items() if length % size == 0)
    message = f"over the limit of {limit.limit:,} in {window} for this {limit.path or limit.scope}"
    return Violation(_RULE, limit.path or "", message)
