"""The reference decoder, to which the tests hold the kernel: one record at a time, in plain Python.

fastavro cannot serve, since it accepts bytes that other readers refuse, and bounds neither time nor memory.
"""

import struct
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

from headrace.schemas.avro import codec
from headrace.schemas.avro.columnar import ColumnarReader, RereadValues
from headrace.schemas.avro.parsing import MAX_TYPES
from headrace.schemas.avro.walk import EMPTY_FIELDS_A_BYTE, MAX_EMPTY_ITEMS
from headrace.schemas.model.types import MAX_DEPTH, FieldError, Type, bounded, deferred, utf8, uuid_text

_SHORT = "runs past the end of the record"


def item_weight(collection: Type) -> int:
    """How many items each of its own counts as: even a null item takes room in all of its columns."""
    columns = sum(not each.members and each.kind != "null" for each in collection.inner.walk())
    return max(1, columns // 64)


def empty_fields(record: Type) -> int:
    """How many of its fields take no bytes."""
    return sum(map(_is_empty, record.children))


def _is_empty(node: Type) -> bool:
    return node.kind in ("null", "fixed", "record") and not node.size and all(map(_is_empty, node.children))


class _RecordCursor:
    __slots__ = ("at", "data", "depth", "empty_fields", "items_left")

    def __init__(self, data: bytes, at: int) -> None:
        self.data, self.at, self.depth, self.empty_fields = data, at, 0, 0
        self.items_left = len(data) - at + MAX_EMPTY_ITEMS

    def number(self, path: str, bits: int = 64) -> int:
        data, at, value, shift = self.data, self.at, 0, 0
        try:
            while (byte := data[at]) > 127 and shift < bits:
                value |= (byte & 127) << shift
                at += 1
                shift += 7
        except IndexError:
            raise FieldError(path, _SHORT) from None
        value |= byte << shift
        if shift >= bits or value >> bits:
            raise FieldError(path, f"holds a number of more than {bits} bits")
        self.at = at + 1
        return (value >> 1) ^ -(value & 1)

    def take(self, path: str, size: int) -> bytes:
        start = self.at
        self.at = start + size
        if size < 0 or self.at > len(self.data):
            raise FieldError(path, "has a negative length" if size < 0 else _SHORT)
        return self.data[start : self.at]

    def enter(self, path: str) -> None:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise FieldError(path, f"is nested more than {MAX_DEPTH} levels deep")


_Read = Callable[[_RecordCursor], Any]


class ReferenceReader:
    def __init__(self, writer: Type) -> None:
        self._records: dict[Type, _Read] = {}
        self._read = self._compile(writer)

    def read(self, data: bytes, start: int) -> Any:
        """The record that fills `data` from `start` on. Raises FieldError."""
        cursor = _RecordCursor(data, start)
        record = self._read(cursor)
        if cursor.at < len(data):
            raise FieldError("", f"is followed by {len(data) - cursor.at} more bytes")
        return record

    def _compile(self, node: Type) -> _Read:
        match node.kind:
            case "record":
                self._records[node] = _record(node, [(f.name, self._compile(f.type)) for f in node.fields])
                return self._records[node]
            case "recursion":
                return deferred(lambda: self._records[node.inner])
            case "optional" | "union":
                return _union(node, [self._compile(branch) for branch in node.members])
            case "array":
                return _blocks(node, self._compile(node.inner))
            case "map":
                key, value = _sized(Type("string", node.path)), self._compile(node.inner)
                return _blocks(node, lambda cursor: (key(cursor), value(cursor)))
        return _scalar(node)


def _record(node: Type, fields: list[tuple[str, _Read]]) -> _Read:
    def read(cursor: _RecordCursor) -> Any:
        cursor.enter(node.path)
        record = {name: field(cursor) for name, field in fields}
        cursor.depth -= 1
        return record

    def read_counting(cursor: _RecordCursor) -> Any:
        cursor.empty_fields += empty
        if cursor.empty_fields > MAX_TYPES + EMPTY_FIELDS_A_BYTE * len(cursor.data):
            raise FieldError(node.path, "claims more empty fields than the record can hold")
        return read(cursor)

    empty = empty_fields(node)
    return read_counting if empty else read


def _union(node: Type, branches: list[_Read]) -> _Read:
    tagged = node.kind == "union"

    def read(cursor: _RecordCursor) -> Any:
        index = cursor.number(node.path, 32)
        if not 0 <= index < len(branches):
            raise FieldError(node.path, "names a branch that its union does not have")
        value = branches[index](cursor)
        return (index, value) if tagged and value is not None else value

    return read


def _blocks(node: Type, item: _Read) -> _Read:
    weight = item_weight(node)

    def read(cursor: _RecordCursor) -> Any:
        cursor.enter(node.path)
        items = []
        while count := cursor.number(node.path):
            end = cursor.number(node.path) + cursor.at if count < 0 else None
            cursor.items_left -= abs(count) * weight
            if cursor.items_left < 0:
                raise FieldError(node.path, "claims more items than the record can hold")
            items += [item(cursor) for _ in range(abs(count))]
            if end is not None and end != cursor.at:
                raise FieldError(node.path, "has a block that is not of its stated size")
        cursor.depth -= 1
        return items if node.kind == "array" else dict(items)

    return read


def _scalar(node: Type) -> _Read:
    path = node.path
    match node.kind:
        case "null":
            return lambda cursor: None
        case "boolean":
            return lambda cursor: _pick(node, (False, True), cursor.take(path, 1)[0])
        case "enum":
            return lambda cursor: _pick(node, node.symbols, cursor.number(path, 32))
        case "int" | "long":
            bits = 32 if node.kind == "int" else 64
            if node.logical:
                return lambda cursor: bounded(node, cursor.number(path, bits))
            return lambda cursor: cursor.number(path, bits)
        case "float" | "double":
            layout = struct.Struct("<f" if node.kind == "float" else "<d")
            return lambda cursor: layout.unpack(cursor.take(path, layout.size))[0]
    return _sized(node)


def _pick(node: Type, choices: tuple[Any, ...], index: int) -> Any:
    if not 0 <= index < len(choices):
        raise FieldError(node.path, f"is not a value of {node}")
    return choices[index]


def _sized(node: Type) -> _Read:
    def data(cursor: _RecordCursor) -> bytes:
        return cursor.take(node.path, node.size if node.kind == "fixed" else cursor.number(node.path))

    match node.kind, node.logical:
        case _, "decimal":
            return lambda cursor: _decimal(node, data(cursor))
        case "fixed", "uuid":
            return lambda cursor: str(uuid.UUID(bytes=data(cursor)))
        case "string", "uuid":
            return lambda cursor: uuid_text(node, utf8(node, data(cursor)))
        case "string", _:
            return lambda cursor: utf8(node, data(cursor))
    return data


def _decimal(node: Type, data: bytes) -> int:
    if not data:
        raise FieldError(node.path, "is a decimal of no bytes")
    return bounded(node, int.from_bytes(data, signed=True))


@contextmanager
def in_place_of_the_kernel() -> Iterator[None]:
    """Within it, each Avro record is read by the reference, and its columns and form are made in Python."""
    references = cache(ReferenceReader)

    def value(reader, data):
        return references(reader._writer).read(data, reader._start)

    def faults(reader, values, positions):
        errors = {}
        for at in positions.tolist():
            try:
                value(reader, values[at])
            except FieldError as error:
                errors[at] = error
        return errors

    with (
        patch.multiple(ColumnarReader, read=lambda _, __, at: (at[:0], None), faults=faults, value=value),
        patch.object(codec, "RereadValues", lambda *given: list(RereadValues(*given))),
    ):
        yield
