"""Stage: count what became of the records, for each slot's ledger entry."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from headrace.catalog.ledger import MOST_LABELS, UNNAMED, WRITER, label_of, newest_key
from headrace.catalog.quarantine import COMMAND_VERSION, InboxCommand
from headrace.contracts.rules.violation_table import LabelledViolations
from headrace.contracts.stream import Stream
from headrace.kafka import headers as h
from headrace.pipelines.gate.batch import ACCEPTED, DEFERRED, DUPLICATE, FORWARDED, QUARANTINED, GateBatch
from headrace.pipelines.gate.quarantine_commands import count_event

#: The ledger's names, by outcome.
_OUTCOMES = ("accepted", "quarantined", "duplicates", "forwarded")
_REPLAY_OUTCOMES = {ACCEPTED: "recovered", QUARANTINED: "failed_again"}
_NEVER = np.iinfo(np.int64).min


def count(batch: GateBatch) -> None:
    """Fills `batch.result.tallies`."""
    _count_outcomes(batch)
    _count_producers(batch)
    _count_rules(batch)
    _count_quality(batch)
    if batch.stream.previous:
        _count_old_writers(batch, batch.stream.previous.major)
        _count_versions(batch)
    _count_replays(batch)
    _count_unknown_fields(batch)


def count_stale(batch: GateBatch) -> None:
    """Stores a table's stale rows, once quarantined records have numbers. Tells all slots of a truncate."""
    manifest = batch.manifest
    for slot, stale in batch.stale.items():
        stale.save(batch.open_sets[slot], batch.result.tallies[slot], batch.entries.item)
        if stale.is_truncated:
            command = InboxCommand(COMMAND_VERSION, "truncate", slot, 0, ("", 0, 0), 0, 0, 0, False, "")
            value, others = msgspec.msgpack.encode(stale.truncate), set(range(manifest.partitions)) - {slot}
            batch.result.outputs[manifest.topics.inbox] += [
                (value, None, s, 0, [command.header]) for s in others
            ]


def _count_outcomes(batch: GateBatch) -> None:
    """Counts every record for the current contract and no producer. The functions below move exceptions."""
    stream, outcomes, events = batch.stream, batch.verdicts.outcomes, np.full(len(batch), _NEVER)
    for own, decoded in batch.versions[0].types:
        if path := own.pipeline.event_time:
            moments = decoded.columns([path]).select(own.event_ms.fill_null(pl.lit(_NEVER, pl.Int64)))
            events[decoded.rows] = moments.to_series().to_numpy()
    events = events.clip(max=batch.times)  # Or one record from the future would keep a stream fresh for ever.
    handled = outcomes != DEFERRED
    for slot in np.flatnonzero(np.bincount(batch.slots[handled])).tolist():
        here, tally = handled & (batch.slots == slot), batch.result.tallies[slot]
        counts = dict(zip(_OUTCOMES, np.bincount(outcomes[here], minlength=4).tolist(), strict=True))
        tally.counts.update(counts, received=int((here & ~batch.from_inbox).sum()))
        del counts[_OUTCOMES[FORWARDED]]
        tally.labelled["contract", stream.contract.label].update(counts)
        tally.labelled["producer", UNNAMED].update(counts)
        accepted = here & (outcomes == ACCEPTED)
        newest = {"arrival": batch.times[here], "accepted": batch.times[accepted], "event": events[accepted]}
        tally.newest = {name: int(times.max()) for name, times in newest.items() if (times > _NEVER).any()}


def _count_producers(batch: GateBatch) -> None:
    if {h.PRODUCER, h.BUILD}.isdisjoint(batch.headers.names):
        return
    outcomes = batch.verdicts.outcomes
    for slot, producer, build, outcome, records, _ in _by_writer(batch, outcomes < FORWARDED, outcomes):
        labelled, name = batch.result.tallies[slot].labelled, _OUTCOMES[outcome]
        labelled["producer", UNNAMED][name] -= records
        labelled["producer", label_of(producer)][name] += records
        if build:
            labelled["build", f"{label_of(producer)}@{label_of(build)}"][name] += records


def _count_rules(batch: GateBatch) -> None:
    """`missing` feeds completeness, a share of what was received. A replay is not received again."""
    verdicts = batch.verdicts
    kinds = verdicts.violations, verdicts.warnings, verdicts.observed, verdicts.overridden
    for name, marks in zip(("quarantined", "degraded", "observed", "overridden"), kinds, strict=True):
        if not marks:
            continue
        counted = batch.rejected if name == "quarantined" else verdicts.outcomes == ACCEPTED
        if name != "quarantined":
            _count_by_slot(batch, name, counted & (np.bincount(marks.positions, minlength=len(batch)) > 0))
        _count_labels(batch, "rule", name, marks.by(lambda rule, _: rule), counted)
        if name != "degraded":
            counted[list(batch.replays)] = False
            missing = marks.by(partial(_missing_field, _required_rules(batch)))
            _count_labels(batch, "missing", name, missing, counted)


def _required_rules(batch: GateBatch) -> dict[str, Stream]:
    """The name that each type's `required` has."""
    return {own.rule_name("required"): own for version in batch.versions for own in version.stream.types}


def _missing_field(required: Mapping[str, Stream], rule: str, field: str) -> str | None:
    return required[rule].rule_name(field) if rule in required else None


def _count_labels(
    batch: GateBatch, dimension: str, name: str, found: LabelledViolations, among: NDArray[np.bool_]
) -> None:
    cells = (batch.slots[found.positions] * len(found.labels) + found.codes)[among[found.positions]]
    for cell in np.flatnonzero(counts := np.bincount(cells)).tolist():
        slot, code = divmod(cell, len(found.labels))
        batch.result.tallies[slot].labelled[dimension, found.labels[code]][name] += counts.item(cell)


def _count_quality(batch: GateBatch) -> None:
    """`incomplete` records, and `waived` ones, which broke a rule and passed. Replays count in neither."""
    verdicts, decoded = batch.verdicts, batch.decoded
    if not (verdicts.violations or verdicts.observed or verdicts.overridden):
        return
    passed, rejected = np.isin(verdicts.outcomes, (ACCEPTED, DUPLICATE)), batch.rejected
    passed[list(batch.replays)] = rejected[list(batch.replays)] = False
    waived = np.zeros_like(passed)
    waived[verdicts.observed.positions] = waived[verdicts.overridden.positions] = True
    # Incomplete: it decoded under no version, or a required field is missing or has the wrong JSON type.
    lacking = rejected.copy()
    lacking[decoded.rows] = lacking[batch.majors >= 0] = False
    for marks in filter(None, (verdicts.violations, verdicts.observed, verdicts.overridden)):
        lacking[marks.by(partial(_missing_field, _required_rules(batch))).positions] = True
    for own, records in batch.versions[0].types:
        required = {rule.field.path for rule in own.contract.rules if rule.name == "required"}
        faults = records.violations.items()
        lacking[[at for at, each in faults for one in each if one.field in required]] = True
    _count_by_slot(batch, "incomplete", lacking & (passed | rejected))
    _count_by_slot(batch, "waived", waived & passed)


def _count_by_slot(batch: GateBatch, name: str, counted: NDArray[np.bool_]) -> None:
    for slot, records in enumerate(np.bincount(batch.slots[counted]).tolist()):
        if records:
            batch.result.tallies[slot].counts[name] += records


def _count_old_writers(batch: GateBatch, major: int) -> None:
    """Who writes the previous version, and when they last did. Each record counts once, as it comes in."""
    coming = ~batch.from_inbox & (batch.verdicts.outcomes != DEFERRED) & (batch.majors == major)
    for slot, producer, build, records, latest in _by_writer(batch, coming):
        label = msgspec.json.encode([major, label_of(producer), label_of(build) if build else None]).decode()
        tally, key = batch.result.tallies[slot], newest_key(WRITER, label)
        tally.labelled[WRITER, label]["received"] += records
        tally.newest[key] = max(latest, tally.newest.get(key, 0))


def _count_versions(batch: GateBatch) -> None:
    """Moves each record to the contract that it was written for, under which its quarantine entry closes."""
    outcomes, old = batch.verdicts.outcomes, batch.versions[-1].stream.contract.label
    for slot, _, _, outcome, records, _ in _by_writer(batch, batch.of_old & (outcomes < FORWARDED), outcomes):
        labelled = batch.result.tallies[slot].labelled
        labelled["contract", batch.stream.contract.label][_OUTCOMES[outcome]] -= records
        labelled["contract", old][_OUTCOMES[outcome]] += records


def _count_replays(batch: GateBatch) -> None:
    if not batch.replays:
        return
    slots, outcomes, headers = batch.slots.tolist(), batch.verdicts.outcomes.tolist(), batch.headers
    seen = Counter(
        (slots[at], outcomes[at], dict(own).get(h.PRODUCER) if (own := headers[at]) else None, one.contract)
        for at, one in batch.replays.items()
    )
    for (slot, outcome, producer, contract), records in seen.items():
        if outcome in _REPLAY_OUTCOMES:
            count_event(batch.result.tallies[slot], _REPLAY_OUTCOMES[outcome], producer, contract, records)


def _count_unknown_fields(batch: GateBatch) -> None:
    """Fields that the schema lacks, and that accepted records keep in a header. The label is the path."""
    seen = Counter(
        (batch.slots.item(at), version.decoded.unknown.get(at, ()))
        for version in batch.versions
        for at in version.decoded.kept
        if batch.verdicts.outcomes.item(at) == ACCEPTED
    )
    for (slot, paths), records in seen.items():
        for label in dict.fromkeys(label_of(path.encode()) for path in paths[:MOST_LABELS]):
            batch.result.tallies[slot].labelled["unknown_field", label]["accepted"] += records


def _by_writer(batch: GateBatch, among: NDArray[np.bool_], *more: NDArray[Any]) -> list[tuple[Any, ...]]:
    """Those records by slot, producer, build and `more`: how many they are, and when the last arrived."""
    columns = batch.slots, batch.headers.last(h.PRODUCER), batch.headers.last(h.BUILD), *more
    keys = {str(index): pl.Series(column) for index, column in enumerate(columns)}
    frame = pl.DataFrame({**keys, "time": batch.times}).filter(pl.Series(among))
    return frame.group_by(*keys, maintain_order=True).agg(pl.len(), pl.col("time").max()).rows()
