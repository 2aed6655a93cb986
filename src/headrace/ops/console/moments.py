"""A stream at past times, from the hour of its ledger and open topic that compaction spares."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Generic, NamedTuple, TypeVar

from confluent_kafka import Message
from msgspec.structs import replace

from headrace.client import headers as h
from headrace.client.manifest import Manifest
from headrace.cluster import Cluster
from headrace.formats import load_json
from headrace.ops.quarantine.register import Depth, depth_in
from headrace.ops.status import next_offsets
from headrace.pipelines.ledger import VERSION, Entry
from headrace.scans import Partition, Scanner

T = TypeVar("T")

_NEWEST = ("accepted", "event")


class Moment(NamedTuple):
    time: int
    counts: Counter[str]
    newest: dict[str, int]
    lag: int
    #: None if the time fell between the records of a transaction.
    depth: Depth | None


def moments(cluster: Cluster, manifest: Manifest, times: Sequence[int]) -> Iterator[Moment]:
    topics, raw = manifest.topics, cluster.topic(manifest.topics.raw).partitions
    kept = [*cluster.topic(topics.ledger).partitions, *cluster.topic(topics.open).partitions]
    starts = cluster.starts([*raw, *kept])
    with closing(Scanner(cluster.env)) as scanner:
        ledger, open_set = (
            _Lasts(scanner, topics.ledger, _entry),
            _Lasts(scanner, topics.open, lambda one: one),
        )
        for time in times:
            spans = {p: range(starts[p], end) for p, end in cluster.offsets_at([*raw, *kept], time).items()}
            entries, heads = ledger.within(spans), list(open_set.within(spans).values())
            moves = tuple(move for move in manifest.moves if move.time <= time)
            places = next_offsets(replace(manifest, moves=moves), entries, {p: spans[p] for p in raw})
            totals = [entry.totals for entry in entries.values()]
            yield Moment(
                time,
                sum((Counter(one.counts) for one in totals), Counter()),
                {
                    key: max(found)
                    for key in _NEWEST
                    if (found := [t.newest[key] for t in totals if key in t.newest])
                },
                sum(max(0, spans[p].stop - offset) for p, offset in places.items()),
                depth_in(heads) if all(h.DEPTH in dict(one.headers() or ()) for one in heads) else None,
            )


def _entry(message: Message) -> Entry:
    return load_json(message.value(), Entry, VERSION, f"an entry of {message.topic()}")


class _Lasts(Generic[T]):
    """The last record of each of a topic's spans, by slot. A span that has not grown is not read again."""

    def __init__(self, scanner: Scanner, topic: str, parse: Callable[[Message], T]) -> None:
        self._scanner, self._topic, self._parse = scanner, topic, parse
        self._read: dict[Partition, range] = {}
        self._found: dict[int, T] = {}

    def within(self, spans: dict[Partition, range]) -> dict[int, T]:
        """Spans must not shrink from one call to the next."""
        new = {p: span for p, span in spans.items() if p.topic == self._topic and span != self._read.get(p)}
        for partition, last in self._scanner.last(new, 1, wait=False).items():
            if last:
                self._found[partition.number] = self._parse(last[0])
        self._read |= new
        return self._found
