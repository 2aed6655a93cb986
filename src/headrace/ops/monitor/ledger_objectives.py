"""Measuring the objectives that the ledger can answer. No function here does I/O or reads the clock."""

from collections.abc import Callable

from headrace.contracts.rules.objectives import AT_LEAST, OPERATORS, Objective
from headrace.kafka.records import Partition
from headrace.ops.monitor.evidence import Entries, LedgerWindow, Measurement, ObjectiveEvidence, unknown

NO_WHOLE_WINDOW = unknown("the monitor has not yet seen a whole window")


def measure(objective: Objective, evidence: ObjectiveEvidence) -> Measurement:
    if objective.kind in _AT_AN_INSTANT:
        return _AT_AN_INSTANT[objective.kind](objective, evidence)
    window = evidence.windows.get(objective.window_ms)
    return _OVER_A_WINDOW[objective.kind](objective, evidence, window) if window else NO_WHOLE_WINDOW


def compared(objective: Objective, value: float, what: str) -> Measurement:
    """Compares the value with the objective's bounds. `what` describes it, with {} in its place."""
    unit = objective.unit
    bounds = (f"{OPERATORS[name][1]} {_amount(limit, unit)}" for name, limit in objective.bounds.items())
    what = what.replace("{}", _amount(value, unit), 1)
    return Measurement(objective.allows(value), value, f"{what}; it must be {' and '.join(bounds)}")


def too_few(objective: Objective, records: int) -> Measurement:
    return unknown(f"{records:,} records in the window; it takes {objective.least_records:,} to tell")


def show_length(seconds: float) -> str:
    for size, unit in (86_400, "d"), (3_600, "h"), (60, "m"):
        if seconds >= size:
            return f"{round(seconds / size, 1):g}{unit}"
    return f"{round(seconds, 1):g}s"


def _amount(value: float | list[float], unit: str) -> str:
    if isinstance(value, list):
        return " and ".join(_amount(one, unit) for one in value)
    if unit == "seconds":
        return show_length(value)
    return f"{value:.6g}%" if unit == "percent" else f"{value:,.0f}"


def _age(objective: Objective, evidence: ObjectiveEvidence, time: int | None, what: str) -> Measurement:
    """A stream that has had no record is late once the stream itself is older than the limit."""
    if time is not None:
        return compared(objective, max(0, evidence.now - time) / 1_000, what)
    empty = compared(objective, (evidence.now - evidence.since) / 1_000, "there has been no record in {}")
    return unknown("there has been no record yet") if empty.met else empty


def _freshness(objective: Objective, evidence: ObjectiveEvidence) -> Measurement:
    accepted = evidence.newest.get("accepted")
    event = evidence.newest.get("event") if evidence.has_event_time else accepted
    newest = accepted if event is None else event
    age = _age(objective, evidence, newest, "the newest accepted record is {} old")
    if age.met and event is None:
        return unknown("no accepted record has had a value for the pipeline's eventTime")
    return age


def _frequency(objective: Objective, evidence: ObjectiveEvidence) -> Measurement:
    times = filter(None, [evidence.newest.get("arrival"), *evidence.unread.values()])
    return _age(objective, evidence, max(times, default=None), "the last delivery was {} ago")


def _quarantine_age(objective: Objective, evidence: ObjectiveEvidence) -> Measurement:
    if evidence.oldest_quarantined is None:
        return Measurement(True, 0, "no record is open")
    return _age(objective, evidence, evidence.oldest_quarantined, "the oldest open record is {} old")


def _availability(objective: Objective, evidence: ObjectiveEvidence) -> Measurement:
    """Breached once outages have used up the window's allowance; unknown if unmonitored time could have."""
    start, length = evidence.now - objective.window_ms, objective.window_ms
    down, unwatched = (
        sum(end - max(begin, start) for begin, end in intervals if end > start)
        for intervals in (evidence.outages, evidence.unwatched)
    )
    measured = compared(objective, 100 * (length - down) / length, "the gate was up for {} of the window")
    if measured.met and evidence.watched_ms < length:
        return NO_WHOLE_WINDOW
    if measured.met and not objective.allows(100 * (length - down - unwatched) / length):
        return unknown(f"no monitor ran for {show_length(unwatched / 1_000)} of the window")
    return measured


def _completeness(objective: Objective, _: ObjectiveEvidence, window: LedgerWindow) -> Measurement:
    received = window.count("received")
    complete = max(0, received - window.count("incomplete"))
    return _share(objective, complete, received, "could be decoded and had the required fields")


def _violation_rate(objective: Objective, _: ObjectiveEvidence, window: LedgerWindow) -> Measurement:
    received, waived = window.count("received"), window.count("waived")
    rejected = window.count("quarantined") - window.count("failed_again")
    what = "were quarantined" + (", or broke a rule that is observed or overridden" if waived else "")
    return _share(objective, min(received, rejected + waived), received, what)


def _share(objective: Objective, part: int, whole: int, what: str) -> Measurement:
    if whole < objective.least_records:
        return too_few(objective, whole)
    return compared(objective, 100 * part / whole, f"{{}} of {whole:,} records {what}")


def _volume(objective: Objective, evidence: ObjectiveEvidence, window: LedgerWindow) -> Measurement:
    """A stream younger than the window can have too many records, but not yet too few."""
    records = round(window.count("accepted") * objective.window_ms / (evidence.now - window.start))
    what = f"{{}} records were accepted in {show_length(objective.window_ms / 1_000)}"
    measured, bounds = compared(objective, records, what), objective.bounds
    limits = (max(one) if isinstance(one, list) else one for name, one in bounds.items() if name != AT_LEAST)
    too_many = not measured.met and not objective.allows(float("inf")) and records > max(limits)
    return NO_WHOLE_WINDOW if evidence.since > window.start and not too_many else measured


def _silent_partition(objective: Objective, evidence: ObjectiveEvidence, window: LedgerWindow) -> Measurement:
    """By raw offsets, since a slot also gets other partitions' records. An unused one is not silent."""
    before, after = _raw_offsets(window.before, evidence.raw), _raw_offsets(window.after, evidence.raw)
    still = {partition for partition, offset in after.items() if offset == before.get(partition, 0)}
    still -= {partition for partition, time in evidence.unread.items() if time >= window.start}
    if not before or still == set(after):
        return unknown("too few partitions have had records to compare them")
    silent = tuple(sorted(partition.number for partition in still if after[partition] > 0))
    what = f"partitions with no record in {show_length(objective.window_ms / 1_000)} while others had some"
    return Measurement(not silent, len(silent), f"{what}: {', '.join(map(str, silent)) or 'none'}", silent)


def _raw_offsets(entries: Entries, raw: str) -> dict[Partition, int]:
    return {p: offset for entry in entries.values() for p, offset in entry.offsets.items() if p.topic == raw}


_AT_AN_INSTANT: dict[str, Callable[[Objective, ObjectiveEvidence], Measurement]] = {
    "freshness": _freshness,
    "frequency": _frequency,
    "quarantineAge": _quarantine_age,
    "availability": _availability,
}
_OVER_A_WINDOW: dict[str, Callable[[Objective, ObjectiveEvidence, LedgerWindow], Measurement]] = {
    "completeness": _completeness,
    "violationRate": _violation_rate,
    "volume": _volume,
    "silentPartition": _silent_partition,
}
