"""Reading a stream's quarantine topic, and the open topic that says which of its records are unresolved."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import islice
from typing import TYPE_CHECKING

import msgspec

from headrace.catalog.catalog import Catalog
from headrace.catalog.manifest import Manifest
from headrace.catalog.quarantine import CHUNK, HEAD, OpenSetHead, unpack_chunk, unpack_entries
from headrace.contracts.workspace import Workspace
from headrace.governance.audit_log import AuditNotes
from headrace.kafka import headers as h
from headrace.kafka.cluster import Cluster, Topic, applied_topics
from headrace.kafka.records import Partition, offset_of, partition_of, spans_from
from headrace.kafka.scanner import Scanner
from headrace.ops.quarantine.record import QuarantinedBatch, QuarantinedRecord, parse_quarantined

if TYPE_CHECKING:
    from headrace.contracts.stream import Stream
    from headrace.pipelines.gate.stages.decode import MajorVersionDetector
    from headrace.schemas.decoder import DecodedBatch, Decoder
    from headrace.schemas.registry import Registry

#: How far a worker's clock may be ahead of the brokers'.
_SKEW_MS = 86_400_000
#: The `headrace.` headers that a producer may set.
_PRODUCER_HEADERS = (h.PRODUCER, h.BUILD, h.VERSION, h.TYPE, h.UNKNOWN_FIELDS)

_Values = Sequence[bytes | None]
_Headers = Sequence[h.Headers | None]
_cached_chunk = lru_cache(maxsize=128)(unpack_chunk)


@dataclass(eq=False)
class Quarantine:
    """One stream's quarantine. The contract and the registry are loaded at first use, since that is slow."""

    workspace: Workspace
    catalog: Catalog
    name: str
    #: The major version in which values are decoded, searched and repaired. None for the current one.
    version: int | None = None
    #: Whom the audit topic names as acting. None for this process's user.
    by: str | None = None

    def __post_init__(self) -> None:
        self.cluster = self.catalog.cluster
        self._applied = applied = self.catalog.get(self.name)
        names = applied.topics.quarantine, applied.topics.open
        self.topic, self.open_topic = applied_topics(self.cluster, applied.topic_ids, *names)

    @cached_property
    def current(self) -> Stream:
        """The stream's current major version, which leads to any previous one."""
        return self._applied.settled(self.workspace.stream(self.name))

    @cached_property
    def stream(self) -> Stream:
        return self.current.at(self.version)

    @cached_property
    def manifest(self) -> Manifest:
        return self._applied.of(self.stream)

    @cached_property
    def registry(self) -> Registry:
        from headrace.schemas.registry import Registry

        return Registry(self.cluster.env.registry)

    @cached_property
    def versions(self) -> list[Quarantine]:
        """This quarantine as each major version reads it, the current one first."""
        return [self if v is self.stream else replace(self, version=v.major) for v in self.current.versions]

    def audit(self, action: str, **details: object) -> None:
        AuditNotes(self.cluster).record(f"quarantine.{action}", self.name, by=self.by, **details)

    def open_set(self) -> OpenSetSnapshot:
        open_set = OpenSetSnapshot()
        open_set.catch_up(self.cluster, self.open_topic, self.topic.id)
        return open_set

    def close_reasons(self, entries: Collection[tuple[int, int]]) -> dict[tuple[int, int], bytes]:
        """DISCARDED or DUPLICATED, for those of these (slot, number) entries that were closed so."""
        reasons: dict[tuple[int, int], bytes] = {}
        for message in self.cluster.read(self.cluster.spans(self.open_topic.partitions)) if entries else ():
            reason, listed, _ = (message.key() or b"").partition(b":")
            if listed:
                reasons |= {one: reason for one in unpack_entries(message.value() or b"") if one in entries}
        return reasons

    def spans(self, open_set: OpenSetSnapshot | None = None) -> dict[Partition, range]:
        """The offsets that the topic holds now; with an open set, only those that may hold its records."""
        spans = self.cluster.spans(self.topic.partitions)
        if open_set is None:
            return spans
        oldest = {slot: head.summary.oldest for slot, head in open_set.heads().items() if head.live}
        spans = {partition: span for partition, span in spans.items() if partition.number in oldest}
        since = min(oldest.values(), default=0) - _SKEW_MS
        return spans_from(spans, self.cluster.offsets_at(list(spans), since))

    def read(self, open_set: OpenSetSnapshot, spans: Mapping[Partition, range]) -> Iterator[QuarantinedBatch]:
        """Open and closed records, each with its `cell`. One that `erase` is moving may come twice."""
        for batch in parse_quarantined(self.cluster.read(spans)):
            open_set.mark(batch)
            yield batch

    def load_referenced(self, records: QuarantinedBatch) -> None:
        """Fills in each record that was quarantined by reference, if its source topic still has it."""
        if not (wanted := [record for record in records if not record.loaded]):
            return
        topics = self.cluster.topics({record.source[0] for record in wanted}).values()
        applied = [topic for topic in topics if topic.id == self.manifest.topic_ids.get(topic.name)]
        spans = self.cluster.spans([partition for topic in applied for partition in topic.partitions])
        with closing(Scanner(self.cluster.env)) as scanner:
            for record in wanted:
                partition, offset = Partition(*record.source[:2]), record.source[2]
                if offset not in spans.get(partition, ()):
                    continue
                for message in islice(scanner.read({partition: range(offset, offset + 1)}), 1):
                    if message.timestamp()[1] == record.timestamp:  # Otherwise the topic was created again.
                        record.key, record.value, record.loaded = message.key(), message.value(), True
                        record.headers = _producer_headers(h.read_headers([message])[0][0])
                        record.named = dict(record.headers) | record.named

    def decode(self, records: QuarantinedBatch) -> DecodedBatch:
        """A record of another major version gets no row."""
        values, headers = [one.value for one in records], [one.headers for one in records]
        return self.decode_raw(values, headers, [one.key for one in records])

    def decode_raw(self, values: _Values, headers: _Headers, keys: _Values = ()) -> DecodedBatch:
        from headrace.catalog.validated import decode_present

        return decode_present(self.decoder, values, headers, self.own_positions(values, headers), keys)

    def homes(self, decoded: DecodedBatch, keys: _Values, headers: _Headers) -> list[bytes | None]:
        """Each record's home key, as the gate finds it. That of a change event is its row's primary key."""
        from headrace.catalog.inferred_home import home_of
        from headrace.pipelines.gate.stages.route import change_homes

        if self.stream.pipeline.cdc:
            return change_homes(self.decoder, decoded, keys, headers)
        return home_of(self.catalog, self.manifest).keys(decoded, keys)

    def own_positions(self, values: _Values, headers: _Headers) -> Sequence[int]:
        """Which raw records are of this major version. One of an unclear or retired version is of none."""
        if not self.manifest.has_migrated:
            return range(len(values))
        majors = self._detector.detect(values, headers)
        return [at for at, major in enumerate(majors) if major == self.stream.major]

    @cached_property
    def decoder(self) -> Decoder:
        return self.stream.decoder(self.manifest.ids, self.registry.schema)

    @cached_property
    def _detector(self) -> MajorVersionDetector:
        from headrace.pipelines.gate.stages.decode import MajorVersionDetector

        return MajorVersionDetector(self.current, self.manifest, self.registry.schema)


class _SlotOpenSet(msgspec.Struct):
    #: The offset in the open topic after the slot's last head.
    read_to: int = 0
    head: OpenSetHead | None = None
    chunks: dict[int, bytes] = {}


class OpenSetSnapshot(msgspec.Struct):
    """Each slot's open set at one moment. A record that was quarantined later looks closed."""

    slots: dict[int, _SlotOpenSet] = {}

    def catch_up(self, cluster: Cluster, topic: Topic, quarantine_id: str) -> bool:
        """Reads what is new in the open topic, and says whether there was anything."""
        spans = cluster.spans(topic.partitions)
        starts = {p: self.slots.setdefault(p.number, _SlotOpenSet()).read_to for p in spans}
        # Chunks take effect only with the head that ends their transaction.
        pending, changed = defaultdict[int, dict[int, bytes]](dict), False
        for message in cluster.read(spans_from(spans, starts)):
            number, key, changed = partition_of(message).number, message.key() or b"", True
            if key.isdigit():
                pending[number][int(key)] = message.value() or b""
            elif key == HEAD:
                head, slot = OpenSetHead.unpack(message.value() or b""), self.slots[number]
                slot.read_to, slot.head = offset_of(message) + 1, head if head.of == quarantine_id else None
                chunks = slot.chunks | pending.pop(number, {})
                slot.chunks = {index: chunks[index] for index in head.live if slot.head and index in chunks}
        return changed

    def mark(self, records: Iterable[QuarantinedRecord]) -> None:
        """Sets each record's `cell`."""
        slot = index = -1
        for record in records:
            if record.number // CHUNK != index or record.slot != slot:
                slot, index = record.slot, record.number // CHUNK
                cells = _cached_chunk(self.slots[slot].chunks.get(index) if slot in self.slots else None)
            record.cell = cells[record.number % CHUNK]

    def heads(self) -> dict[int, OpenSetHead]:
        return {slot: one.head for slot, one in self.slots.items() if one.head}


def _producer_headers(headers: h.Headers | None) -> h.Headers:
    return [one for one in headers or () if not one[0].startswith(h.PREFIX) or one[0] in _PRODUCER_HEADERS]
