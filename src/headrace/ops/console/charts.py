"""A stream at past times, from the hour of its ledger and open topic that compaction spares.

The series behind the charts. Nothing is stored for them, and every worker gives the same.

Where a stream's newest records are, by the geohash that the gate gave them.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from typing import Any, Generic, NamedTuple, TypeVar

import pygeohash
from cachetools import LRUCache
from confluent_kafka import Message
from msgspec.structs import replace

from headrace.catalog.catalog import Catalog
from headrace.catalog.ledger import VERSION, LedgerEntry, next_offsets
from headrace.catalog.manifest import Manifest
from headrace.catalog.monitor import read_acks
from headrace.catalog.quarantine_depth import QuarantineDepth, depth_in
from headrace.contracts.rules.objectives import Objective
from headrace.contracts.stream import Stream
from headrace.core.clock import now_ms
from headrace.core.stored import load_json
from headrace.kafka import headers as h
from headrace.kafka.cluster import Cluster
from headrace.kafka.records import Partition
from headrace.kafka.scanner import Scanner

T = TypeVar("T")

_NEWEST = ("accepted", "event")


class StreamSnapshot(NamedTuple):
    time: int
    counts: Counter[str]
    newest: dict[str, int]
    lag: int
    #: None if the time fell between the records of a transaction.
    depth: QuarantineDepth | None


def moments(cluster: Cluster, manifest: Manifest, times: Sequence[int]) -> Iterator[StreamSnapshot]:
    topics, raw = manifest.topics, cluster.topic(manifest.topics.raw).partitions
    kept = [*cluster.topic(topics.ledger).partitions, *cluster.topic(topics.open).partitions]
    starts = cluster.starts([*raw, *kept])
    with closing(Scanner(cluster.env)) as scanner:
        ledger, open_set = (
            _LastRecords(scanner, topics.ledger, _entry),
            _LastRecords(scanner, topics.open, lambda one: one),
        )
        for time in times:
            spans = {p: range(starts[p], end) for p, end in cluster.offsets_at([*raw, *kept], time).items()}
            entries, heads = ledger.within(spans), list(open_set.within(spans).values())
            moves = tuple(move for move in manifest.moves if move.time <= time)
            places = next_offsets(replace(manifest, moves=moves), entries, {p: spans[p] for p in raw})
            totals = [entry.totals for entry in entries.values()]
            yield StreamSnapshot(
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


def _entry(message: Message) -> LedgerEntry:
    return load_json(message.value(), LedgerEntry, VERSION, f"an entry of {message.topic()}")


class _LastRecords(Generic[T]):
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


STEPS = 60
#: A moment this old has no transaction left to end, as a rule, and is not read again.
_SETTLED_MS = 3_000


class StreamHistory:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._lock = catalog, threading.Lock()
        self._known: LRUCache[tuple[str | None, int], StreamSnapshot] = LRUCache(10_000)

    def of(self, stream: Stream, minutes: int) -> dict[str, Any]:
        """Ready for JSON. Times are milliseconds. The last step ends now, and so is shorter than the rest."""
        manifest, now, step = self._catalog.get(stream.name), now_ms(), minutes * 60_000 // STEPS
        start = (now // step - STEPS + 1) * step
        times = [time for time in range(start, now, step) if time + step > manifest.moves[0].time]
        found = self._moments(manifest, [*times, now], now)
        return {
            "start": start,
            "end": now,
            "step": step,
            "points": [point(*pair, by_event=bool(stream.pipeline.event_time)) for pair in pairwise(found)],
            "objectives": [bounded(one) for one in stream.contract.objectives],
            "acknowledgements": list(read_acks(self._catalog.cluster, stream.name).values()),
        }

    def _moments(self, manifest: Manifest, times: list[int], now: int) -> list[StreamSnapshot]:
        ledger = manifest.topic_ids.get(manifest.topics.ledger)
        with self._lock:
            found = {time: known for time in times if (known := self._known.get((ledger, time)))}
            for moment in moments(
                self._catalog.cluster, manifest, [one for one in times if one not in found]
            ):
                found[moment.time] = moment
                if now - moment.time > _SETTLED_MS:
                    self._known[ledger, moment.time] = moment
        return [found[time] for time in times]


def bounded(objective: Objective) -> dict[str, Any]:
    return {
        "name": objective.name,
        "kind": objective.kind,
        "bounds": dict(objective.bounds),
        "unit": objective.unit,
        "window_seconds": objective.window_ms // 1_000,
    }


def point(before: StreamSnapshot, after: StreamSnapshot, *, by_event: bool) -> dict[str, Any]:
    """Shares are reckoned as the monitor reckons them, but over this step alone."""
    gained, depth = after.counts - before.counts, after.depth
    received, accepted = gained["received"], after.newest.get("accepted")
    return {
        "from": before.time,
        "time": after.time,
        **{count: gained[count] for count in ("received", "accepted", "quarantined", "duplicates")},
        "violation_percent": _percent(
            gained["quarantined"] - gained["failed_again"] + gained["waived"], received
        ),
        "completeness_percent": _percent(received - gained["incomplete"], received),
        "freshness_seconds": _age(after.time, after.newest.get("event") if by_event else accepted),
        "lag": after.lag,
        "quarantine_open": depth and depth.open,
        "quarantine_age_seconds": depth and (_age(after.time, depth.oldest) or 0),
        "replay_success_percent": _percent(after.counts["recovered"], after.counts["replayed"]),
    }


def _percent(part: int, whole: int) -> float | None:
    return 100 * min(max(part, 0), whole) / whole if whole else None


def _age(now: int, then: int | None) -> float | None:
    return None if then is None else max(0, now - then) / 1_000


MOST_RECORDS, MOST_CELLS = 2_000, 800


def recent_cells(stream: Stream, catalog: Catalog) -> dict[str, Any]:
    """Ready for JSON. A personal position is not read at all, however coarse its cell would be."""
    if not stream.pipeline.geohash:
        return {"withheld": "no-position", "records": 0, "cells": []}
    if any(version.has_personal_position for version in stream.versions):
        return {"withheld": "personal", "records": 0, "cells": []}
    cluster = catalog.cluster
    spans = cluster.spans(cluster.topic(catalog.version_manifest(stream).topics.validated).partitions)
    with closing(Scanner(cluster.env)) as scanner:
        found = scanner.last(spans, max(1, MOST_RECORDS // len(spans)), wait=False)
    headers, _ = h.read_headers([message for last in found.values() for message in last])
    counts = _coarse([cell for one in headers if (cell := h.text_of(one, h.GEOHASH))])
    return {
        "withheld": None,
        "records": counts.total(),
        "cells": [_cell(*pair) for pair in counts.most_common()],
    }


def _coarse(cells: list[str]) -> Counter[str]:
    """At the finest precision that gives no more cells than a map can show."""
    length = min(map(len, cells), default=0)
    while len(counts := Counter(cell[:length] for cell in cells)) > MOST_CELLS and length > 1:
        length -= 1
    return counts


def _cell(name: str, count: int) -> dict[str, Any]:
    lat, lon, up, across = pygeohash.decode_exactly(name)
    return {
        "geohash": name,
        "count": count,
        "south": lat - up,
        "north": lat + up,
        "west": lon - across,
        "east": lon + across,
    }
