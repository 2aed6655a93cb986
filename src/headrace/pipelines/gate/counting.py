"""Stage: count what became of the records, for the ledger."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from headrace.client import headers as h
from headrace.contracts.stream import Stream
from headrace.pipelines.gate.arrivals import Arrivals
from headrace.pipelines.gate.commands import Event
from headrace.pipelines.gate.quality import count_quality
from headrace.pipelines.gate.verdicts import ACCEPTED, DEFERRED, FORWARDED, OUTCOMES, QUARANTINED, Verdicts
from headrace.pipelines.ledger import UNNAMED, Tally, label_of, newest_key
from headrace.schemas.decoder import Decoded

#: The ledger's dimension for writers of a previous version. A label is JSON: major, producer and build.
WRITER = "writer"
_OF_REPLAYS = {ACCEPTED: "recovered", QUARANTINED: "failed_again"}
_NEVER = np.iinfo(np.int64).min


def count(
    stream: Stream,
    arrivals: Arrivals,
    decoded: Decoded,
    verdicts: Verdicts,
    closed: Mapping[int, Counter[Event]],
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


def _replay_outcomes(arrivals: Arrivals, verdicts: Verdicts) -> dict[int, Counter[Event]]:
    events: defaultdict[int, Counter[Event]] = defaultdict(Counter)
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
                events[slot][Event(_OF_REPLAYS[outcome], producer, contract)] = records
    return events


def _count_events(events: Mapping[int, Counter[Event]], tallies: defaultdict[int, Tally]) -> None:
    for slot, seen in events.items():
        for (name, producer, label), records in seen.items():
            tallies[slot].counts[name] += records
            tallies[slot].labelled["contract", label][name] += records
            tallies[slot].labelled["producer", label_of(producer)][name] += records


def _count_senders(arrivals: Arrivals, verdicts: Verdicts, tallies: defaultdict[int, Tally]) -> None:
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


def _count_rules(arrivals: Arrivals, verdicts: Verdicts, tallies: defaultdict[int, Tally]) -> None:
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
    current: str, arrivals: Arrivals, verdicts: Verdicts, tallies: defaultdict[int, Tally]
) -> None:
    """Moves each record to the contract that it was written for, under which its quarantine entry closes."""
    slots, outcomes = arrivals.slots.tolist(), verdicts.outcomes.tolist()
    seen = Counter((slots[at], outcomes[at], label) for at, label in verdicts.labels.items())
    for (slot, outcome, label), records in seen.items():
        if outcome not in (FORWARDED, DEFERRED):
            tallies[slot].labelled["contract", current][OUTCOMES[outcome]] -= records
            tallies[slot].labelled["contract", label][OUTCOMES[outcome]] += records


def _count_writers(
    major: int, arrivals: Arrivals, verdicts: Verdicts, tallies: defaultdict[int, Tally]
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


def _event_times(stream: Stream, arrivals: Arrivals, decoded: Decoded) -> NDArray[np.int64]:
    """No later than arrival, so that one record from the future cannot make a stream look fresh for ever."""
    times = np.full(len(arrivals.times), _NEVER)
    if stream.pipeline.event_time:
        moments = decoded.frame.select(stream.event_ms.fill_null(pl.lit(_NEVER, pl.Int64)))
        times[decoded.rows] = moments.to_series().to_numpy()
    return times.clip(max=arrivals.times)
