"""The ledger: for each partition, where it has read to and what became of the records."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from headrace.catalog.join_manifest import JoinManifest
from headrace.catalog.manifest import OLDEST, Manifest, OffsetMove, TopicOffset
from headrace.core.clock import show_time
from headrace.core.errors import Unreachable
from headrace.core.stored import StoredJson, load_json
from headrace.kafka.cluster import Cluster, applied_topics
from headrace.kafka.records import Partition, offset_of
from headrace.kafka.scanner import Scanner

VERSION = 1

#: Labels kept for each dimension. Those seen longest ago are folded into `other`.
MOST_LABELS = 64
OTHER = "other"
UNNAMED = "unnamed"
_LONGEST_LABEL = 80

Counts = dict[str, int]


def label_of(name: bytes | None) -> str:
    return name[:_LONGEST_LABEL].decode(errors="replace") if name else UNNAMED


@dataclass
class Tally:
    """What one batch adds to one partition's totals."""

    counts: Counter[str] = field(default_factory=Counter)
    #: By dimension (`rule`, `producer`, ...) and label, then by outcome.
    labelled: defaultdict[tuple[str, str], Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    newest: dict[str, int] = field(default_factory=dict)


class LedgerTotals(Struct, frozen=True):
    counts: Counts = {}
    by: dict[str, dict[str, Counts]] = {}
    newest: dict[str, int] = {}

    def plus(self, tally: Tally) -> "LedgerTotals":
        by = {dimension: dict(labels) for dimension, labels in self.by.items()}
        folded = []
        for (dimension, label), counts in tally.labelled.items():
            labels = by.setdefault(dimension, {})
            labels[label] = _add(labels.pop(label, {}), counts)
            if len(labels) - (OTHER in labels) > MOST_LABELS:
                stalest = next(name for name in labels if name != OTHER)
                labels[OTHER] = _add(labels.pop(stalest), labels.get(OTHER, {}))
                folded.append(newest_key(dimension, stalest))
        newest = {
            **self.newest,
            **{k: max(time, self.newest.get(k, time)) for k, time in tally.newest.items()},
        }
        for key in folded:
            newest.pop(key, None)
        return LedgerTotals(_add(self.counts, tally.counts), by, newest)

    @classmethod
    def of_all(cls, parts: Iterable["LedgerTotals"]) -> "LedgerTotals":
        whole = cls()
        for part in parts:
            tally = Tally(Counter(part.counts), newest=part.newest)
            for dimension, labels in part.by.items():
                tally.labelled.update(
                    {(dimension, label): Counter(counts) for label, counts in labels.items()}
                )
            whole = whole.plus(tally)
        return whole


class LedgerEntry(StoredJson, frozen=True, kw_only=True):
    """Whole in itself: the last entry of a partition is all that a worker or `status` needs."""

    time: int = 0
    worker: str = ""
    #: The next offset to read in each input.
    positions: tuple[TopicOffset, ...] = ()
    #: How many of the manifest's moves those positions have taken in.
    moves: int = 0
    #: Why the partition cannot go on, while it cannot.
    waiting: str | None = None
    #: During a rollout, how far its worker has followed that.
    stage: str = ""
    totals: LedgerTotals = LedgerTotals()

    @property
    def offsets(self) -> dict[Partition, int]:
        return self.moved(())

    def moved(self, moves: Sequence[OffsetMove]) -> dict[Partition, int]:
        """The offsets, after those of the manifest's moves that they have not taken in."""
        places = (*self.positions, *(place for move in moves[self.moves :] for place in move.places))
        return {Partition(topic, number): offset for topic, number, offset in places}


def newest_key(dimension: str, label: str) -> str:
    """Under which `newest` may hold a label's time, for as long as the label is kept."""
    return f"{dimension}/{label}"


def last_entries(
    cluster: Cluster,
    partitions: list[Partition],
    tick: Callable[[], None] | None = None,
    *,
    wait: bool = True,
) -> dict[int, LedgerEntry]:
    """By partition number. Without `wait`, what lies behind an open transaction is not seen."""
    return _last_in(cluster, cluster.spans(partitions), tick, wait)


def entries_at(cluster: Cluster, partitions: list[Partition], time_ms: int) -> dict[int, LedgerEntry]:
    """As they stood at that time, which must be within the hour that compaction spares."""
    starts, ends = cluster.starts(partitions), cluster.offsets_at(partitions, time_ms)
    return _last_in(cluster, {p: range(starts[p], ends[p]) for p in partitions}, None, False)


def _last_in(
    cluster: Cluster, spans: Mapping[Partition, range], tick: Callable[[], None] | None, wait: bool
) -> dict[int, LedgerEntry]:
    with closing(Scanner(cluster.env)) as scanner:
        last = scanner.last(spans, 1, tick, wait=wait)
    return {
        partition.number: load_json(
            message.value(), LedgerEntry, VERSION, f"{partition}:{offset_of(message)}"
        )
        for partition, messages in last.items()
        for message in messages
    }


def _add(counts: Counts, more: Counts) -> Counts:
    return {**counts, **{name: counts.get(name, 0) + count for name, count in more.items() if count}}


def processor_status(
    cluster: Cluster, manifest: Manifest | JoinManifest
) -> tuple[LedgerTotals, dict[str, Any]]:
    """A loop's totals; and its gate's state, lag and moves, ready for JSON."""
    found = cluster.topics([manifest.topics.ledger, *manifest.sources])
    ledger = found.pop(manifest.topics.ledger, None)
    entries = last_entries(cluster, ledger.partitions, wait=False) if ledger else {}
    spans = cluster.spans([partition for topic in found.values() for partition in topic.partitions])
    lag = sum(max(0, spans[p].stop - offset) for p, offset in next_offsets(manifest, entries, spans).items())
    waiting = {entry.waiting for entry in entries.values() if entry.waiting}
    try:  # A worker that lacks one of these cannot write its reason into the ledger.
        applied_topics(cluster, manifest.topic_ids, *manifest.sources, *manifest.topics.internal)
    except Unreachable as error:
        waiting.add(str(error))
    workers = cluster.members(manifest.group)
    return LedgerTotals.of_all(entry.totals for entry in entries.values()), {
        "gate": "waiting" if waiting else "unattended" if lag and not workers else "ok",
        "waiting": sorted(waiting),
        "workers": workers,
        "lag": lag,
        "moves": [
            {"time": show_time(move.time), "by": move.by, "reason": move.reason, "places": move.places}
            for move in manifest.moves
        ],
    }


def next_offsets(
    manifest: Manifest | JoinManifest, entries: Mapping[int, LedgerEntry], spans: Mapping[Partition, range]
) -> dict[Partition, int]:
    """Where each source partition will be read next, counting moves that no worker has taken in yet."""
    positions = {}
    for partition, span in spans.items():
        entry = entries.get(partition.number % manifest.partitions, LedgerEntry())
        offset = entry.moved(manifest.moves).get(partition, 0)
        positions[partition] = span.start if offset == OLDEST else offset
    return positions
