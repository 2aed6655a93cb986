"""What objectives are judged on."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.pipelines.ledger import Entry, Totals
from headrace.scans import Partition

#: By slot.
Entries = Mapping[int, Entry]
#: Stretches of time in milliseconds, oldest first.
Spans = tuple[tuple[int, int], ...]


class Reading(NamedTuple):
    """What was measured, in words that hold no personal value. `met` is None for too little evidence."""

    met: bool | None
    value: float | None
    words: str
    #: Those at fault, where the measure itself can tell.
    partitions: tuple[int, ...] = ()


@dataclass(frozen=True)
class Window:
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
class Evidence:
    now: int
    #: When the stream was first applied.
    since: int
    raw: str
    entries: Entries
    #: By length. One is absent if its start is no longer known.
    windows: Mapping[int, Window] = field(default_factory=dict)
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
        return Totals.of_all(entry.totals for entry in self.entries.values()).newest


def _by_slot(entries: Entries, name: str) -> Counter[int]:
    return Counter({slot: entry.totals.counts.get(name, 0) for slot, entry in entries.items()})


def _by_build(entries: Entries, name: str) -> Counter[str]:
    found: Counter[str] = Counter()
    for entry in entries.values():
        found.update(
            {build: counts.get(name, 0) for build, counts in entry.totals.by.get("build", {}).items()}
        )
    return found
