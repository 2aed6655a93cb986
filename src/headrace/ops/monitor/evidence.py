"""What objectives are judged on.

What waits on a raw topic. The ledger knows nothing of it, so a slow gate could pass for silence.

A reading, with all that it takes to find its cause.
"""

from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.catalog.health import ObjectiveResult, ObjectiveVerdict
from headrace.catalog.ledger import LedgerEntry, LedgerTotals, next_offsets
from headrace.catalog.manifest import Manifest
from headrace.contracts.contract import Contract
from headrace.contracts.rules.objectives import HOUR_MS, Objective
from headrace.kafka.cluster import Cluster
from headrace.kafka.records import Partition
from headrace.kafka.scanner import Scanner

#: By slot.
Entries = Mapping[int, LedgerEntry]
#: Stretches of time in milliseconds, oldest first.
Spans = tuple[tuple[int, int], ...]


class Measurement(NamedTuple):
    """What was measured, in words that hold no personal value. `met` is None for too little evidence."""

    met: bool | None
    value: float | None
    words: str
    #: Those at fault, where the measure itself can tell.
    partitions: tuple[int, ...] = ()


@dataclass(frozen=True)
class LedgerWindow:
    """The ledger at two times."""

    start: int
    before: Entries
    after: Entries

    def count(self, name: str) -> int:
        return self.by_slot(name).total()

    def by_slot(self, name: str) -> Counter[int]:
        return _by_slot(self.after, name) - _by_slot(self.before, name)

    def builds(self, name: str) -> Counter[str]:
        return _by_build(self.after, name) - _by_build(self.before, name)


@dataclass(frozen=True)
class ObjectiveEvidence:
    now: int
    #: When the stream was first applied.
    since: int
    raw: str
    entries: Entries
    #: By length. One is absent if its start is no longer known.
    windows: Mapping[int, LedgerWindow] = field(default_factory=dict)
    oldest_quarantined: int | None = None
    #: For how long the monitor has watched the gate, and from when to when it saw it down.
    watched_ms: int = 0
    outages: Spans = ()
    #: From when to when no monitor ran.
    unwatched: Spans = ()
    #: By raw partition: when the last record came that the gate has yet to read.
    unread: Mapping[Partition, int] = field(default_factory=dict)
    #: Whether the pipeline has `eventTime`. The ledger keeps the last event time even once it has none.
    has_event_time: bool = True

    @property
    def newest(self) -> dict[str, int]:
        return LedgerTotals.of_all(entry.totals for entry in self.entries.values()).newest


def _by_slot(entries: Entries, name: str) -> Counter[int]:
    return Counter({slot: entry.totals.counts.get(name, 0) for slot, entry in entries.items()})


def _by_build(entries: Entries, name: str) -> Counter[str]:
    found: Counter[str] = Counter()
    for entry in entries.values():
        found.update(
            {build: counts.get(name, 0) for build, counts in entry.totals.by.get("build", {}).items()}
        )
    return found


def unread(
    cluster: Cluster, manifest: Manifest, entries: Entries, before: int | None = None
) -> dict[Partition, int]:
    """The timestamp of each partition's last unread record; with `before`, of those older than that."""
    partitions = cluster.topic(manifest.topics.raw).partitions
    spans = cluster.spans(partitions)
    ends = (
        {p: spans[p].stop for p in partitions} if before is None else cluster.offsets_at(partitions, before)
    )
    places = next_offsets(manifest, entries, spans).items()
    if not (left := {p: span for p, at in places if (span := range(max(at, spans[p].start), ends[p]))}):
        return {}
    with closing(Scanner(cluster.env)) as scanner:
        return {p: last[0].timestamp()[1] for p, last in scanner.last(left, 1, wait=False).items() if last}


#: The ledger's count that points at the cause, where that is not `accepted`: for partitions, then builds.
_BLAME = {
    "completeness": ("incomplete", "quarantined"),
    "violationRate": ("quarantined", "quarantined"),
    "quarantineAge": ("quarantined", "quarantined"),
}
_MOST_BUILDS = 5


def result_of(
    objective: Objective, contract: str, reading: Measurement, evidence: ObjectiveEvidence
) -> ObjectiveResult:
    """Partitions and builds are those of the window, or of its last hour: the ledger keeps no more."""
    slots, builds = _BLAME.get(objective.kind, ("accepted", "accepted"))
    window = evidence.windows[HOUR_MS if reading.met is False and _is_quiet(objective) else recent(objective)]
    return ObjectiveResult(
        rule=objective.name,
        kind=objective.kind,
        verdict=_verdict(reading),
        value=reading.value,
        summary=reading.words,
        contract=contract,
        window=(evidence.now - objective.window_ms, evidence.now),
        partitions=reading.partitions or tuple(sorted(window.by_slot(slots))),
        builds=tuple(build for build, _ in window.builds(builds).most_common(_MOST_BUILDS)),
    )


def built_in_result(kind: str, contract: Contract, reading: Measurement, now: int) -> ObjectiveResult:
    """For a check that every stream has. It is named for its kind, unless an objective has that name."""
    taken = any(one.name == kind for one in contract.objectives)
    return ObjectiveResult(
        rule=f"headrace.{kind}" if taken else kind,
        kind=kind,
        verdict=_verdict(reading),
        value=reading.value,
        summary=reading.words,
        contract=contract.label,
        window=(now, now),
        partitions=reading.partitions,
    )


def _verdict(reading: Measurement) -> ObjectiveVerdict:
    return "unknown" if reading.met is None else "met" if reading.met else "breached"


def recent(objective: Objective) -> int:
    return min(objective.window_ms, HOUR_MS)


def _is_quiet(objective: Objective) -> bool:
    """Such a breach means that the window is empty, so whoever stopped is found before it."""
    return objective.kind in ("freshness", "frequency", "silentPartition")
