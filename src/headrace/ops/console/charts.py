"""The data behind the console's charts and map.

Nothing is stored for the charts. They come from the last hour of the ledger and of the open topic, which
compaction spares, so every worker shows the same.
"""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain, pairwise
from typing import Any, NamedTuple

import pygeohash
from cachetools import LRUCache
from confluent_kafka import Message
from msgspec.structs import replace

from headrace.catalog.catalog import Catalog
from headrace.catalog.ledger import LedgerEntry, next_offsets
from headrace.catalog.manifest import Manifest
from headrace.catalog.monitor import read_acks
from headrace.catalog.quarantine import QuarantineDepth
from headrace.catalog.validated import ValidatedTopic
from headrace.contracts.stream import Stream
from headrace.core.clock import now_ms
from headrace.kafka import headers as h
from headrace.kafka.cluster import Cluster
from headrace.kafka.latest import last_records
from headrace.kafka.records import Partition
from headrace.kafka.scanner import Scanner
from headrace.ops.console.contract import describe_objective

_STEPS = 60
#: A snapshot this old is cached, since as a rule every transaction before it has ended.
_SETTLED_MS = 3_000
_MAP_RECORDS, _MAP_CELLS = 2_000, 800


class StreamSnapshot(NamedTuple):
    time: int
    counts: Counter[str]
    #: When the newest accepted record arrived, and the newest event time.
    newest: dict[str, int | None]
    lag: int
    #: None if the time fell between the records of a transaction.
    depth: QuarantineDepth | None


class StreamHistory:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._lock = catalog, threading.Lock()
        #: By the ledger topic's id, and time.
        self._cache: LRUCache[tuple[str | None, int], StreamSnapshot] = LRUCache(10_000)

    def of(self, stream: Stream, minutes: int) -> dict[str, Any]:
        """For JSON, with times in milliseconds. The last step ends now, so it is shorter than the rest."""
        manifest, now, step = self._catalog.get(stream.name), now_ms(), minutes * 60_000 // _STEPS
        start, ledger = (now // step - _STEPS + 1) * step, manifest.topic_ids.get(manifest.topics.ledger)
        times = [*(time for time in range(start, now, step) if time + step > manifest.moves[0].time), now]
        with self._lock:
            found = {time: cached for time in times if (cached := self._cache.get((ledger, time)))}
            for snapshot in _snapshots(self._catalog.cluster, manifest, [t for t in times if t not in found]):
                found[snapshot.time] = snapshot
                if now - snapshot.time > _SETTLED_MS:
                    self._cache[ledger, snapshot.time] = snapshot
        fresh_by = "event" if stream.pipeline.event_time else "accepted"
        return {
            "start": start,
            "end": now,
            "step": step,
            "points": [_point(found[before], found[after], fresh_by) for before, after in pairwise(times)],
            "objectives": [describe_objective(one) for one in stream.contract.objectives],
            "acknowledgements": list(read_acks(self._catalog.cluster, stream.name).values()),
        }


def _snapshots(cluster: Cluster, manifest: Manifest, times: Sequence[int]) -> Iterator[StreamSnapshot]:
    """`times` must ascend. A partition that has not grown since the time before is not read again."""
    topics, raw = manifest.topics, cluster.topic(manifest.topics.raw).partitions
    compacted = [*cluster.topic(topics.ledger).partitions, *cluster.topic(topics.open).partitions]
    starts, previous = cluster.starts([*raw, *compacted]), dict[Partition, range]()
    entries, heads = dict[int, LedgerEntry](), dict[int, Message]()
    with closing(Scanner(cluster.env)) as scanner:
        for time in times:
            spans = {p: range(starts[p], end) for p, end in cluster.offsets_at(list(starts), time).items()}
            grown, previous = {p: spans[p] for p in compacted if spans[p] != previous.get(p)}, spans
            for partition, last in scanner.last(grown, 1, wait=False).items():
                if last and partition.topic == topics.open:
                    heads[partition.number] = last[0]
                elif last:
                    what = f"an entry of {topics.ledger}"
                    entries[partition.number] = LedgerEntry.load(last[0].value(), what)
            moves = tuple(move for move in manifest.moves if move.time <= time)
            offsets = next_offsets(replace(manifest, moves=moves), entries, {p: spans[p] for p in raw})
            totals = [entry.totals for entry in entries.values()]
            whole = all(h.DEPTH in dict(head.headers() or ()) for head in heads.values())
            yield StreamSnapshot(
                time,
                sum((Counter(one.counts) for one in totals), Counter()),
                {
                    k: max((t.newest[k] for t in totals if k in t.newest), default=None)
                    for k in ("accepted", "event")
                },
                sum(max(0, spans[p].stop - offset) for p, offset in offsets.items()),
                QuarantineDepth.of(heads.values()) if whole else None,
            )


def _point(before: StreamSnapshot, after: StreamSnapshot, fresh_by: str) -> dict[str, Any]:
    """Shares are computed as the monitor computes them, but over this one step."""
    gained, depth = after.counts - before.counts, after.depth
    received = gained["received"]
    violating = gained["quarantined"] - gained["failed_again"] + gained["waived"]
    return {
        "from": before.time,
        "time": after.time,
        **{count: gained[count] for count in ("received", "accepted", "quarantined", "duplicates")},
        "violation_percent": _percent(violating, received),
        "completeness_percent": _percent(received - gained["incomplete"], received),
        "freshness_seconds": _age(after.time, after.newest[fresh_by]),
        "lag": after.lag,
        "quarantine_open": depth and depth.open,
        "quarantine_age_seconds": depth and (_age(after.time, depth.oldest) or 0),
        "replay_success_percent": _percent(after.counts["recovered"], after.counts["replayed"]),
    }


def _percent(part: int, whole: int) -> float | None:
    return 100 * min(max(part, 0), whole) / whole if whole else None


def _age(now: int, then: int | None) -> float | None:
    return None if then is None else max(0, now - then) / 1_000


def recent_cells(stream: Stream, catalog: Catalog) -> dict[str, Any]:
    """For JSON: the newest records, counted by geohash. A personal position is not read, however coarse."""
    if not stream.pipeline.geohash:
        return {"withheld": "no-position", "records": 0, "cells": []}
    if any(version.has_personal_position for version in stream.versions):
        return {"withheld": "personal", "records": 0, "cells": []}
    spans = ValidatedTopic(stream, catalog).spans()
    found = last_records(catalog.cluster, spans, max(1, _MAP_RECORDS // len(spans)), wait=False)
    headers = h.read_headers(list(chain.from_iterable(found.values())))[0]
    cells = [cell for one in headers if (cell := h.text_of(one, h.GEOHASH))]
    # The finest precision that gives no more cells than a map can show.
    length = min(map(len, cells), default=0)
    while len(counts := Counter(cell[:length] for cell in cells)) > _MAP_CELLS and length > 1:
        length -= 1
    return {"withheld": None, "records": len(cells), "cells": [_cell(*pair) for pair in counts.most_common()]}


def _cell(geohash: str, count: int) -> dict[str, Any]:
    lat, lon, up, across = pygeohash.decode_exactly(geohash)
    edges = {"south": lat - up, "north": lat + up, "west": lon - across, "east": lon + across}
    return {"geohash": geohash, "count": count, **edges}
