"""The ledger's counts behind completeness and the violation rate.

Both are shares of what was received, so a replay counts in neither.

The ledger's counts of fields that the schema lacks, and that accepted records keep in a header.

Stage: count what became of the records, for the ledger.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from headrace.catalog.ledger import MOST_LABELS, UNNAMED, Tally, label_of, newest_key
from headrace.catalog.quarantine import QuarantineEvent
from headrace.contracts.stream import Stream
from headrace.kafka import headers as h
from headrace.pipelines.gate.batch import (
    ACCEPTED,
    DEFERRED,
    DUPLICATE,
    FORWARDED,
    OUTCOMES,
    QUARANTINED,
    Arrivals,
    BatchVerdicts,
)
from headrace.pipelines.gate.stages.forms import VersionRecords
from headrace.schemas.decoder import DecodedBatch


def count_quality(
    stream: Stream,
    arrivals: Arrivals,
    decoded: DecodedBatch,
    verdicts: BatchVerdicts,
    tallies: Mapping[int, Tally],
) -> None:
    """Adds `incomplete`, and `waived` for records that broke a rule and were not quarantined for it."""
    if not (verdicts.violations or verdicts.observed or verdicts.overridden):
        return
    outcomes = verdicts.outcomes
    passed, refused = np.isin(outcomes, (ACCEPTED, DUPLICATE)), outcomes == QUARANTINED
    passed[list(arrivals.replays)] = refused[list(arrivals.replays)] = False
    waived = np.zeros_like(passed)
    waived[[*verdicts.observed, *verdicts.overridden]] = True
    lacking = refused.copy()  # Unless it decoded, under the current version or the previous one.
    lacking[decoded.rows] = lacking[list(arrivals.majors)] = False
    lacking[_without_required(stream, decoded, verdicts)] = True
    for name, marked in ("incomplete", lacking & (passed | refused)), ("waived", waived & passed):
        for slot, records in zip(*np.unique(arrivals.slots[marked], return_counts=True), strict=True):
            tallies[int(slot)].counts[name] += int(records)


def _without_required(stream: Stream, decoded: DecodedBatch, verdicts: BatchVerdicts) -> list[int]:
    """The positions with a required field that is missing, or whose JSON value does not fit the schema."""
    required = {rule.field.path for rule in stream.contract.rules if rule.name == "required"}
    judged = chain(verdicts.violations.items(), verdicts.observed.items(), verdicts.overridden.items())
    missing = [at for at, broken in judged for one in broken if one.rule == "required"]
    return missing + [
        at for at, found in decoded.violations.items() for one in found if one.field in required
    ]


#: The ledger's dimension. A label is a path, with `*` for a key that may be personal.
UNKNOWN_FIELD = "unknown_field"


def count_unknown_fields(
    forms: Sequence[VersionRecords], arrivals: Arrivals, verdicts: BatchVerdicts, tallies: Mapping[int, Tally]
) -> None:
    seen = Counter(
        (arrivals.slots.item(at), form.decoded.unknown.get(at, ()))
        for form in forms
        for at in form.decoded.kept
        if verdicts.outcomes.item(at) == ACCEPTED
    )
    for (slot, paths), records in seen.items():
        for label in dict.fromkeys(label_of(path.encode()) for path in paths[:MOST_LABELS]):
            tallies[slot].labelled[UNKNOWN_FIELD, label]["accepted"] += records


#: The ledger's dimension for writers of a previous version. A label is JSON: major, producer and build.
WRITER = "writer"
_OF_REPLAYS = {ACCEPTED: "recovered", QUARANTINED: "failed_again"}
_NEVER = np.iinfo(np.int64).min


def count(
    stream: Stream,
    arrivals: Arrivals,
    decoded: DecodedBatch,
    verdicts: BatchVerdicts,
    closed: Mapping[int, Counter[QuarantineEvent]],
) -> defaultdict[int, Tally]:
    tallies: defaultdict[int, Tally] = defaultdict(Tally)
    events = _event_times(stream, arrivals, decoded)
    handled = verdicts.outcomes != DEFERRED
    for slot in np.unique(arrivals.slots[handled]).tolist():
        here, tally = handled & (arrivals.slots == slot), tallies[slot]
        outcomes = dict(
            zip(OUTCOMES, np.bincount(verdicts.outcomes[here], minlength=4).tolist(), strict=True)
        )
        tally.counts.update(outcomes, received=int((here & ~arrivals.from_inbox).sum()))
        del outcomes[OUTCOMES[FORWARDED]]
        tally.labelled["contract", stream.contract.label].update(outcomes)
        tally.labelled["producer", UNNAMED].update(outcomes)
        accepted = here & (verdicts.outcomes == ACCEPTED)
        newest = {
            "arrival": arrivals.times[here],
            "accepted": arrivals.times[accepted],
            "event": events[accepted],
        }
        tally.newest = {name: int(times.max()) for name, times in newest.items() if (times > _NEVER).any()}
    _count_senders(arrivals, verdicts, tallies)
    _count_rules(arrivals, verdicts, tallies)
    count_quality(stream, arrivals, decoded, verdicts, tallies)
    if stream.previous:
        _count_writers(stream.previous.major, arrivals, verdicts, tallies)
        _count_versions(stream.contract.label, arrivals, verdicts, tallies)
    for happened in closed, _replay_outcomes(arrivals, verdicts):
        _count_events(happened, tallies)
    return tallies


def _replay_outcomes(arrivals: Arrivals, verdicts: BatchVerdicts) -> dict[int, Counter[QuarantineEvent]]:
    events: defaultdict[int, Counter[QuarantineEvent]] = defaultdict(Counter)
    if arrivals.replays:
        slots, outcomes, headers = arrivals.slots.tolist(), verdicts.outcomes.tolist(), arrivals.headers
        seen = Counter(
            (
                slots[at],
                outcomes[at],
                dict(own).get(h.PRODUCER) if (own := headers[at]) else None,
                one.contract,
            )
            for at, one in arrivals.replays.items()
        )
        for (slot, outcome, producer, contract), records in seen.items():
            if outcome in _OF_REPLAYS:
                events[slot][QuarantineEvent(_OF_REPLAYS[outcome], producer, contract)] = records
    return events


def _count_events(events: Mapping[int, Counter[QuarantineEvent]], tallies: defaultdict[int, Tally]) -> None:
    for slot, seen in events.items():
        for (name, producer, label), records in seen.items():
            tallies[slot].counts[name] += records
            tallies[slot].labelled["contract", label][name] += records
            tallies[slot].labelled["producer", label_of(producer)][name] += records


def _count_senders(arrivals: Arrivals, verdicts: BatchVerdicts, tallies: defaultdict[int, Tally]) -> None:
    if not any(arrivals.headers):
        return
    seen: defaultdict[tuple[int, int, bytes | None, bytes | None], int] = defaultdict(int)
    for slot, outcome, headers in zip(
        arrivals.slots.tolist(), verdicts.outcomes.tolist(), arrivals.headers, strict=True
    ):
        if headers and outcome not in (FORWARDED, DEFERRED):
            named = dict(headers)
            seen[slot, outcome, named.get(h.PRODUCER), named.get(h.BUILD)] += 1
    for (slot, outcome, producer, build), records in seen.items():
        labelled, name = tallies[slot].labelled, OUTCOMES[outcome]
        labelled["producer", UNNAMED][name] -= records
        labelled["producer", label_of(producer)][name] += records
        if build:
            labelled["build", f"{label_of(producer)}@{label_of(build)}"][name] += records


def _count_rules(arrivals: Arrivals, verdicts: BatchVerdicts, tallies: defaultdict[int, Tally]) -> None:
    alike = Counter(
        (arrivals.slots.item(at), at in arrivals.replays, tuple(broken))
        for at, broken in verdicts.violations.items()
    )
    for (slot, replayed, violations), records in alike.items():
        # Completeness is a share of what was received, and a replay is not received again.
        missing = {one.field for one in violations if one.rule == "required" and not replayed}
        for label in {("rule", one.rule) for one in violations} | {("missing", path) for path in missing}:
            tallies[slot].labelled[label]["quarantined"] += records
    passing = {
        "degraded": verdicts.warnings,
        "observed": verdicts.observed,
        "overridden": verdicts.overridden,
    }
    for name, marks in passing.items():
        for position, broken in marks.items():
            if verdicts.outcomes[position] == ACCEPTED:
                tally = tallies[int(arrivals.slots[position])]
                tally.counts[name] += 1
                for rule in {one.rule for one in broken}:
                    tally.labelled["rule", rule][name] += 1
                if name != "degraded" and position not in arrivals.replays:
                    for path in {one.field for one in broken if one.rule == "required"}:
                        tally.labelled["missing", path][name] += 1


def _count_versions(
    current: str, arrivals: Arrivals, verdicts: BatchVerdicts, tallies: defaultdict[int, Tally]
) -> None:
    """Moves each record to the contract that it was written for, under which its quarantine entry closes."""
    slots, outcomes = arrivals.slots.tolist(), verdicts.outcomes.tolist()
    seen = Counter((slots[at], outcomes[at], label) for at, label in verdicts.labels.items())
    for (slot, outcome, label), records in seen.items():
        if outcome not in (FORWARDED, DEFERRED):
            tallies[slot].labelled["contract", current][OUTCOMES[outcome]] -= records
            tallies[slot].labelled["contract", label][OUTCOMES[outcome]] += records


def _count_writers(
    major: int, arrivals: Arrivals, verdicts: BatchVerdicts, tallies: defaultdict[int, Tally]
) -> None:
    """Who writes the previous version, and when they last did. Each record counts once, as it comes in."""
    for position in np.flatnonzero(~arrivals.from_inbox & (verdicts.outcomes != DEFERRED)).tolist():
        if arrivals.majors.get(position) == major:
            named, tally = dict(arrivals.headers[position] or ()), tallies[arrivals.slots.item(position)]
            build = label_of(named[h.BUILD]) if named.get(h.BUILD) else None
            label = msgspec.json.encode([major, label_of(named.get(h.PRODUCER)), build]).decode()
            tally.labelled[WRITER, label]["received"] += 1
            key = newest_key(WRITER, label)
            tally.newest[key] = max(arrivals.times.item(position), tally.newest.get(key, 0))


def _event_times(stream: Stream, arrivals: Arrivals, decoded: DecodedBatch) -> NDArray[np.int64]:
    """No later than arrival, so that one record from the future cannot make a stream look fresh for ever."""
    times = np.full(len(arrivals.times), _NEVER)
    if stream.pipeline.event_time:
        moments = decoded.frame.select(stream.event_ms.fill_null(pl.lit(_NEVER, pl.Int64)))
        times[decoded.rows] = moments.to_series().to_numpy()
    return times.clip(max=arrivals.times)
