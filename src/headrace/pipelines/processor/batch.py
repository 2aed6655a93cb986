"""A batch of consumed records, and an estimate of the memory that processing it takes."""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
from confluent_kafka import TIMESTAMP_LOG_APPEND_TIME, Message
from numpy.typing import NDArray

from headrace.core.clock import now_ms
from headrace.kafka.headers import Headers, read_headers
from headrace.kafka.records import OFFSET_BITS, Partition, record_bytes

if TYPE_CHECKING:  # Commands that only read the ledger must not wait for Polars to load.
    from headrace.schemas.format import RecordSchema
    from headrace.schemas.model.types import Type

Ref = TypeVar("Ref")

#: A record's Python objects, headers and state, and its entry in the producer's queue.
_RECORD_BYTES = 800
#: Each of its fields may also break a rule.
_VIOLATION_BYTES = 40
#: Copies of each byte: as read, as decoded, as hashed, and in the producer's queue.
_COPIES = 8
#: One value in a column, and one that is decoded to a Python object first.
_COLUMN_BYTES, _OBJECT_BYTES = 32, 128
#: The estimates are generous, and cutting a little off a batch would cost a whole transaction.
_TOLERANCE = 1.3
_LEAST_ENCODED = {"null": 0, "float": 4, "double": 8}


@dataclass
class RecordBatch:
    """Parallel lists. A record's *position* is its index in them."""

    topics: list[str]
    partitions: list[int]
    offsets: list[int]
    keys: list[bytes | None]
    values: list[bytes | None]
    headers: list[Headers | None]
    timestamps: list[int]
    #: True where the broker set the timestamp, and not a producer.
    stamped: NDArray[np.bool_]
    #: When the batch was read, in epoch milliseconds.
    time: int
    #: Positions whose headers the client cannot hand over: a header's name is not UTF-8.
    unreadable: list[int] = field(default_factory=list)
    #: The partitions whose end was reached, after any records of theirs in the batch.
    ended: frozenset[Partition] = frozenset()
    #: The committed offsets, set only while the previous batch is still being committed, which may fail.
    ahead: Mapping[Partition, int] | None = None
    #: The bytes that processing it may take, outputs included.
    memory: int = 2**27

    def __len__(self) -> int:
        return len(self.values)

    @classmethod
    def of(cls, messages: list[Message]) -> Self:
        return cls.of_chunks([messages])

    @classmethod
    def of_chunks(cls, chunks: Iterable[list[Message]]) -> Self:
        """A small chunk stays in the CPU's cache while it is taken apart, and the next reuses its memory."""
        batch, size = cls([], [], [], [], [], [], [], np.empty(0, bool), 0), 0
        stamps: list[NDArray[np.int64]] = [_int64s([])]
        for messages in chunks:
            topics: list[Any] = list(map(Message.topic, messages))
            keys, values = list(map(Message.key, messages)), list(map(Message.value, messages))
            headers, unreadable = read_headers(messages)
            timestamps = list(chain.from_iterable(map(Message.timestamp, messages)))
            batch.unreadable += [len(batch) + position for position in unreadable]
            same = list(map(sys.intern, topics[:1])) * len(topics)  # One object is quicker to compare.
            batch.topics += same if same == topics else topics
            batch.partitions += map(Message.partition, messages)  # type: ignore[arg-type]
            batch.offsets += map(Message.offset, messages)  # type: ignore[arg-type]
            batch.keys += keys
            batch.values += values
            batch.headers += headers
            batch.timestamps += timestamps[1::2]
            stamps.append(_int64s(timestamps))
            size += _size(keys, values, headers)
        kinds, times = np.concatenate(stamps).reshape(-1, 2).T
        batch.stamped, batch.stamps, batch.size = kinds == TIMESTAMP_LOG_APPEND_TIME, times.copy(), size
        batch.time = now_ms()
        return batch

    @cached_property
    def size(self) -> int:
        """The bytes of its keys, values and headers."""
        return _size(self.keys, self.values, self.headers)

    @cached_property
    def stamps(self) -> NDArray[np.int64]:
        return _int64s(self.timestamps)

    @cached_property
    def numbers(self) -> NDArray[np.int64]:
        """`partitions` as an array."""
        return _int64s(self.partitions)

    @property
    def arrivals(self) -> NDArray[np.int64]:
        """Each record's timestamp, or the batch's time where a producer set none or a future one."""
        times = self.stamps
        return np.where(self.stamped | ((times > 0) & (times <= self.time)), times, self.time)

    @cached_property
    def places(self) -> NDArray[np.int64]:
        """`offsets` as an array."""
        return _int64s(self.offsets)

    def changed(self, **fields: Any) -> Self:
        """As `dataclasses.replace`, for fields other than the records. It keeps the arrays made so far."""
        (changed := copy(self)).__dict__.update(fields)
        return changed

    @property
    def origins(self) -> NDArray[np.int64]:
        """Each record's partition and offset, as one number."""
        return self.numbers << OFFSET_BITS | self.places

    def only(self, positions: Sequence[int]) -> Self:
        """The records at these positions, in that order."""
        lists = ("topics", "partitions", "offsets", "keys", "values", "headers", "timestamps")
        chosen: Any = {name: list(map(getattr(self, name).__getitem__, positions)) for name in lists}
        unreadable = [new for new, old in enumerate(positions) if old in self.unreadable]
        return replace(self, **chosen, stamped=self.stamped[list(positions)], unreadable=unreadable)

    def source(self, position: int) -> str:
        return f"{self.topics[position]}:{self.partitions[position]}:{self.offsets[position]}"


def _int64s(numbers: list[int]) -> NDArray[np.int64]:
    """Several times as fast as NumPy's own conversion."""
    return np.frombuffer(bytearray(struct.pack(f"{len(numbers)}q", *numbers)), np.int64)


def _size(keys: list[bytes | None], values: list[bytes | None], headers: list[Headers | None]) -> int:
    names_and_values = chain.from_iterable(chain.from_iterable(filter(None, headers)))
    return sum(map(len, filter(None, chain(keys, values, names_and_values))))


class FootprintUnderestimated(Exception):
    """A schema was met that takes more memory than the batch was sized for. Size the batch again."""


class MemoryFootprint:
    """An upper estimate of the memory that processing takes, for the costliest schema seen so far."""

    def __init__(self, *schemas: RecordSchema) -> None:
        self.per_record, self.per_byte = _RECORD_BYTES, _COPIES
        for schema in schemas:
            self._include(schema)

    def of(self, records: int, size: float) -> int:
        return int(records * self.per_record + size * self.per_byte)

    def fitting(self, batch: RecordBatch, memory: int) -> int:
        """How many of the batch's first records can be processed in that much memory. It may be none."""
        if self.of(len(batch), batch.size) <= memory * _TOLERANCE:
            return len(batch)
        sizes = np.fromiter(map(record_bytes, batch.keys, batch.values, batch.headers), np.int64, len(batch))
        return int(np.searchsorted(np.cumsum(sizes * self.per_byte + self.per_record), memory, side="right"))

    def watching(self, lookup: Callable[[Ref], RecordSchema]) -> Callable[[Ref], RecordSchema]:
        """Wraps `lookup` to raise FootprintUnderestimated, once, for a schema that is far costlier."""

        def watched(ref: Ref) -> RecordSchema:
            per_record, per_byte = self.per_record, self.per_byte
            self._include(schema := lookup(ref))
            if self.per_record > 1.5 * per_record or self.per_byte > 1.5 * per_byte:
                raise FootprintUnderestimated
            return schema

        return watched

    def _include(self, schema: RecordSchema) -> None:
        """Array and map items expand the most: a one-byte item still takes a value in each column."""
        nodes = list(schema.root.walk())
        value = _OBJECT_BYTES if any(one.kind in ("union", "recursion") for one in nodes) else _COLUMN_BYTES
        items = [one.inner for one in nodes if one.kind in ("array", "map", "recursion")]
        expansion = max(
            (_decoded_bytes(one, value) // max(1, _least_encoded(one)) for one in items), default=0
        )
        fields = _decoded_bytes(schema.root, value + _VIOLATION_BYTES)
        self.per_record = max(self.per_record, _RECORD_BYTES + fields)
        self.per_byte = max(self.per_byte, _COPIES + expansion)


def _decoded_bytes(node: Type, value_bytes: int) -> int:
    """The bytes of one value, without the items of its arrays and maps."""
    return sum(value_bytes + max(map(len, one.symbols), default=0) for one in _columns(node))


def _columns(node: Type) -> Iterator[Type]:
    if node.kind not in ("null", "optional"):
        yield node
    if node.kind not in ("array", "map"):
        for child in (*node.members, *(one.type for one in node.fields)):
            yield from _columns(child)


def _least_encoded(node: Type) -> int:
    if node.kind == "record":
        return sum(_least_encoded(one.type) for one in node.fields)
    return node.size if node.kind == "fixed" else _LEAST_ENCODED.get(node.kind, 1)
