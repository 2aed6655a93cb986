"""What is open, as the gate has told the open topic."""

from array import array
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from functools import lru_cache
from typing import NamedTuple

import msgspec
from confluent_kafka import Message

from headrace.client import headers as h
from headrace.client.catalog import Catalog
from headrace.cluster import Cluster, Topic
from headrace.ops.quarantine.held import Held
from headrace.pipelines.gate.cells import CHUNK, HEAD, Head, unpack_chunk, unpack_entries
from headrace.scans import Scanner, offset_of, partition_of

_cells = lru_cache(maxsize=128)(unpack_chunk)


class Depth(NamedTuple):
    open: int
    #: When the oldest open record was first quarantined, in milliseconds.
    oldest: int | None


def depth(catalog: Catalog, name: str) -> Depth:
    """From each slot's last record, so it costs the same however much is open."""
    cluster, topic = catalog.cluster, catalog.get(name).topics.open
    spans = cluster.spans([p for found in cluster.topics([topic]).values() for p in found.partitions])
    if not any(spans.values()):
        return Depth(0, None)
    with closing(Scanner(cluster.env)) as scanner:
        last = [message for found in scanner.last(spans, 1, wait=False).values() for message in found]
    return depth_in(last)


def depth_in(last: list[Message]) -> Depth:
    """From the last record of each slot."""
    slots = [(h.text_of(headers, h.DEPTH) or "0,0").split(",") for headers in h.read_headers(last)[0]]
    times = [int(oldest) for count, oldest in slots if int(count)]
    return Depth(sum(int(count) for count, _ in slots), min(times, default=None))


def ends_of(
    cluster: Cluster, topic: Topic, entries: Collection[tuple[int, int]]
) -> dict[tuple[int, int], bytes]:
    """By slot and number: which of these entries were discarded, or replayed and found to be duplicates."""
    ends: dict[tuple[int, int], bytes] = {}
    for message in cluster.read(cluster.spans(topic.partitions)) if entries else ():
        end, listed, _ = (message.key() or b"").partition(b":")
        if listed:
            ends |= {entry: end for entry in unpack_entries(message.value() or b"") if entry in entries}
    return ends


class _Slot(msgspec.Struct):
    #: The offset in the open topic after its last head.
    read_to: int = 0
    head: Head | None = None
    chunks: dict[int, bytes] = {}


class Register(msgspec.Struct):
    """The open sets at one moment. What was quarantined later is not in them."""

    slots: dict[int, _Slot] = {}

    def catch_up(self, cluster: Cluster, topic: Topic, quarantine_id: str) -> bool:
        """Whether there was news. Chunks count only with the head that ends their transaction."""
        spans = cluster.spans(topic.partitions)
        for partition in spans:
            self.slots.setdefault(partition.number, _Slot())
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

    def mark(self, records: Iterable[Held]) -> None:
        """Gives each its cell."""
        slot = index = -1
        for held in records:
            if held.number // CHUNK != index or held.slot != slot:
                slot, index = held.slot, held.number // CHUNK
                cells = _cells(self.slots[slot].chunks.get(index) if slot in self.slots else None)
            held.cell = cells[held.number % CHUNK]

    def chunks(self) -> Iterator[tuple[int, int, "array[int]"]]:
        """The slot, index and cells of each chunk that has an open cell."""
        for slot, one in self.slots.items():
            for index, packed in one.chunks.items():
                yield slot, index, unpack_chunk(packed)

    def heads(self) -> dict[int, Head]:
        return {slot: one.head for slot, one in self.slots.items() if one.head}


def _take_in(slot: _Slot, message: Message, pending: dict[int, bytes], quarantine_id: str) -> None:
    head = Head.unpack(message.value() or b"")
    slot.read_to, slot.head = offset_of(message) + 1, head if head.of == quarantine_id else None
    chunks = slot.chunks | pending
    slot.chunks = {index: chunks[index] for index in head.live if slot.head and index in chunks}
    pending.clear()
