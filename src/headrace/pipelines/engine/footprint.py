"""How much memory it takes to process records, estimated from their size and schemas before decoding."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from headrace.client.sizes import record_bytes
from headrace.pipelines.engine.batch import Batch

if TYPE_CHECKING:  # Commands that only read the ledger must not wait for Polars to load.
    from headrace.schemas.avro import AvroSchema
    from headrace.schemas.types import Type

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


class Underestimated(Exception):
    """A schema was met that takes more memory than the batch was sized for. Size the batch again."""


class Footprint:
    """An upper estimate for the costliest schema seen so far."""

    def __init__(self, *schemas: AvroSchema) -> None:
        self.per_record, self.per_byte = _RECORD_BYTES, _COPIES
        for schema in schemas:
            self._include(schema)

    def of(self, records: int, size: float) -> int:
        return int(records * self.per_record + size * self.per_byte)

    def fitting(self, batch: Batch, memory: int) -> int:
        """How many of the batch's first records can be processed in that much memory. It may be none."""
        if self.of(len(batch), batch.size) <= memory * _TOLERANCE:
            return len(batch)
        sizes = np.fromiter(map(record_bytes, batch.keys, batch.values, batch.headers), np.int64, len(batch))
        return int(np.searchsorted(np.cumsum(sizes * self.per_byte + self.per_record), memory, side="right"))

    def watching(self, lookup: Callable[[Ref], AvroSchema]) -> Callable[[Ref], AvroSchema]:
        """As `lookup`, but it raises Underestimated, once, for a writer's schema that is far costlier."""

        def watched(ref: Ref) -> AvroSchema:
            per_record, per_byte = self.per_record, self.per_byte
            self._include(schema := lookup(ref))
            if self.per_record > 1.5 * per_record or self.per_byte > 1.5 * per_byte:
                raise Underestimated
            return schema

        return watched

    def _include(self, schema: AvroSchema) -> None:
        """Items expand the most: one of a single byte still has a place in each of its columns."""
        nodes = list(schema.root.walk())
        value = _OBJECT_BYTES if any(one.kind in ("union", "recursion") for one in nodes) else _COLUMN_BYTES
        items = [one.inner for one in nodes if one.kind in ("array", "map", "recursion")]
        expansion = max((_decoded(one, value) // max(1, _least_encoded(one)) for one in items), default=0)
        self.per_record = max(
            self.per_record, _RECORD_BYTES + _decoded(schema.root, value + _VIOLATION_BYTES)
        )
        self.per_byte = max(self.per_byte, _COPIES + expansion)


def _decoded(node: Type, value_bytes: int) -> int:
    """The bytes of one value, without the items of its arrays and maps."""
    return sum(value_bytes + max(map(len, one.symbols), default=0) for one in _columns(node))


def _columns(node: Type) -> Iterator[Type]:
    if node.kind not in ("null", "optional"):
        yield node
    if node.kind not in ("array", "map"):
        for child in (*node.members, *(field.type for field in node.fields)):
            yield from _columns(child)


def _least_encoded(node: Type) -> int:
    if node.kind == "record":
        return sum(_least_encoded(field.type) for field in node.fields)
    return node.size if node.kind == "fixed" else _LEAST_ENCODED.get(node.kind, 1)
