"""What is open, as the gate has told the open topic.

One stream's quarantine, and the ways to read it.
"""

from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import msgspec
from confluent_kafka import Message

from headrace.catalog.catalog import Catalog
from headrace.catalog.manifest import Manifest
from headrace.catalog.quarantine import CHUNK, HEAD, OpenSetHead, unpack_chunk, unpack_entries
from headrace.contracts.workspace import Workspace
from headrace.governance.audit_log import AuditNotes
from headrace.kafka import headers as h
from headrace.kafka.cluster import Cluster, Topic, applied_topics
from headrace.kafka.records import Partition, offset_of, partition_of
from headrace.kafka.scanner import Scanner
from headrace.ops.quarantine.record import QuarantinedRecord, parse_quarantined, producer_headers

if TYPE_CHECKING:
    from headrace.contracts.stream import Stream
    from headrace.pipelines.gate.stages.decode import MajorVersionDetector
    from headrace.schemas.decoder import DecodedBatch, Decoder
    from headrace.schemas.registry import Registry

_cells = lru_cache(maxsize=128)(unpack_chunk)


def close_reasons(
    cluster: Cluster, topic: Topic, entries: Collection[tuple[int, int]]
) -> dict[tuple[int, int], bytes]:
    """By slot and number: which of these entries were discarded, or replayed and found to be duplicates."""
    ends: dict[tuple[int, int], bytes] = {}
    for message in cluster.read(cluster.spans(topic.partitions)) if entries else ():
        end, listed, _ = (message.key() or b"").partition(b":")
        if listed:
            ends |= {entry: end for entry in unpack_entries(message.value() or b"") if entry in entries}
    return ends


class _SlotOpenSet(msgspec.Struct):
    #: The offset in the open topic after its last head.
    read_to: int = 0
    head: OpenSetHead | None = None
    chunks: dict[int, bytes] = {}


class OpenSetSnapshot(msgspec.Struct):
    """The open sets at one moment. What was quarantined later is not in them."""

    slots: dict[int, _SlotOpenSet] = {}

    def catch_up(self, cluster: Cluster, topic: Topic, quarantine_id: str) -> bool:
        """Whether there was news. Chunks count only with the head that ends their transaction."""
        spans = cluster.spans(topic.partitions)
        for partition in spans:
            self.slots.setdefault(partition.number, _SlotOpenSet())
        pending: dict[int, dict[int, bytes]] = {slot: {} for slot in self.slots}
        unread = {p: range(max(s.start, self.slots[p.number].read_to), s.stop) for p, s in spans.items()}
        news = False
        for message in cluster.read(unread):
            slot, news = partition_of(message).number, True
            if message.key() == HEAD:
                _take_in(self.slots[slot], message, pending[slot], quarantine_id)
            elif (message.key() or b"").isdigit():
                pending[slot][int(message.key() or b"")] = message.value() or b""
        return news

    def mark(self, records: Iterable[QuarantinedRecord]) -> None:
        """Gives each its cell."""
        slot = index = -1
        for record in records:
            if record.number // CHUNK != index or record.slot != slot:
                slot, index = record.slot, record.number // CHUNK
                cells = _cells(self.slots[slot].chunks.get(index) if slot in self.slots else None)
            record.cell = cells[record.number % CHUNK]

    def chunks(self) -> Iterator[tuple[int, int, "array[int]"]]:
        """The slot, index and cells of each chunk that has an open cell."""
        for slot, one in self.slots.items():
            for index, packed in one.chunks.items():
                yield slot, index, unpack_chunk(packed)

    def heads(self) -> dict[int, OpenSetHead]:
        return {slot: one.head for slot, one in self.slots.items() if one.head}


def _take_in(slot: _SlotOpenSet, message: Message, pending: dict[int, bytes], quarantine_id: str) -> None:
    head = OpenSetHead.unpack(message.value() or b"")
    slot.read_to, slot.head = offset_of(message) + 1, head if head.of == quarantine_id else None
    chunks = slot.chunks | pending
    slot.chunks = {index: chunks[index] for index in head.live if slot.head and index in chunks}
    pending.clear()


#: How far a worker's clock may be ahead of the brokers'.
_SKEW_MS = 86_400_000


class Quarantine:
    """The contract and the registry are loaded at first use, since `list` is quicker without them."""

    def __init__(
        self,
        workspace: Workspace,
        catalog: Catalog,
        name: str,
        version: int | None = None,
        *,
        by: str | None = None,
    ) -> None:
        """Values are read, searched and repaired in one major version: the current one, or `version`."""
        self._by = by
        self.workspace, self.catalog, self.cluster = workspace, catalog, catalog.cluster
        self.name, self._version, self._applied = name, version, catalog.get(name)
        topics = self._applied.topics
        self.topic, self.open_topic = applied_topics(
            self.cluster, self._applied.topic_ids, topics.quarantine, topics.open
        )

    @cached_property
    def loaded(self) -> "Stream":
        return self.workspace.stream(self.name)

    @cached_property
    def stream(self) -> "Stream":
        return self.loaded.at(self._version)

    @cached_property
    def manifest(self) -> Manifest:
        return self._applied.of(self.stream)

    @cached_property
    def registry(self) -> "Registry":
        from headrace.schemas.registry import Registry

        return Registry(self.cluster.env.registry)

    @cached_property
    def decoder(self) -> "Decoder":
        return self.stream.decoder(self.manifest.schema_id, self.registry.schema)

    def decode(self, records: Sequence[QuarantinedRecord]) -> "DecodedBatch":
        """A record of the other major version has no row."""
        return self.decode_raw([one.value for one in records], [one.headers for one in records])

    def decode_raw(
        self, values: Sequence[bytes | None], headers: Sequence[h.Headers | None]
    ) -> "DecodedBatch":
        others = self.of_other_version(values, headers)
        present = [value or b"" for value in values]
        if not others:
            return self.decoder.decode(present, headers)
        return self.decoder.decode_among(
            present, headers, [at for at in range(len(values)) if at not in others]
        )

    def of_other_version(
        self, values: Sequence[bytes | None], headers: Sequence[h.Headers | None]
    ) -> set[int]:
        """The positions. One that cannot be told, or whose version is gone, is no version's own."""
        if self._teller is None:
            return set()
        return {
            at for at, told in enumerate(self._teller.detect(values, headers)) if told != self.stream.major
        }

    @cached_property
    def versions(self) -> list["Quarantine"]:
        """This quarantine as each major version reads it."""
        return [
            self if one is self.stream else Quarantine(self.workspace, self.catalog, one.name, one.major)
            for one in self.loaded.versions
        ]

    @cached_property
    def _teller(self) -> "MajorVersionDetector | None":
        from headrace.pipelines.gate.stages.decode import MajorVersionDetector

        several = self.manifest.has_migrated
        return MajorVersionDetector(self.loaded, self.manifest, self.registry.schema) if several else None

    def audit(self, action: str, **details: object) -> None:
        AuditNotes(self.cluster).record(f"quarantine.{action}", self.name, by=self._by, **details)

    def open_set(self) -> OpenSetSnapshot:
        open_set = OpenSetSnapshot()
        open_set.catch_up(self.cluster, self.open_topic, self.topic.id)
        return open_set

    def spans(self, open_set: OpenSetSnapshot | None = None) -> dict[Partition, range]:
        """All that the topic holds now; with a register, only from where its open records can begin."""
        spans = self.cluster.spans(self.topic.partitions)
        if open_set is None:
            return spans
        oldest = {slot: head.summary.oldest for slot, head in open_set.heads().items() if head.live}
        wanted = [partition for partition in spans if partition.number in oldest]
        starts = self.cluster.offsets_at(wanted, min(oldest.values(), default=0) - _SKEW_MS)
        return {p: range(max(start, spans[p].start), spans[p].stop) for p, start in starts.items()}

    def read(
        self, open_set: OpenSetSnapshot, spans: Mapping[Partition, range]
    ) -> Iterator[list[QuarantinedRecord]]:
        """Open and closed records alike. One that `erase` is moving may come twice."""
        for portion in parse_quarantined(self.cluster.read(spans)):
            open_set.mark(portion)
            yield portion

    def load_referenced(self, records: Sequence[QuarantinedRecord]) -> None:
        """Reads those that were quarantined by reference from their source, if it still has them."""
        if not (wanted := [record for record in records if not record.loaded]):
            return
        topics = self.cluster.topics({record.source[0] for record in wanted}).values()
        ours = [topic for topic in topics if topic.id == self.manifest.topic_ids.get(topic.name)]
        spans = self.cluster.spans([partition for topic in ours for partition in topic.partitions])
        with closing(Scanner(self.cluster.env)) as scanner:
            for record in wanted:
                partition, offset = Partition(*record.source[:2]), record.source[2]
                if offset in spans.get(partition, ()):
                    with suppress(StopIteration):
                        _fill(record, next(scanner.read({partition: range(offset, offset + 1)})))


def _fill(record: QuarantinedRecord, message: Message) -> None:
    """Another timestamp means another record, in a topic that was made again."""
    if message.timestamp()[1] == int(record.named[h.TIMESTAMP]):
        record.key, record.value, record.loaded = message.key(), message.value(), True
        record.headers = producer_headers(h.read_headers([message])[0][0])
        record.named = dict(record.headers) | record.named
