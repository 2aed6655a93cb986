"""The fast decoder: many records of one writer at once. What it cannot vouch for goes to the reference.

`LayoutScanner` picks the well-formed records, polars-avro reads them, and an adapter checks each column and
resolves it to the reader's type. polars-avro is used through a private API, so its version is pinned.
"""

import io
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from decimal import Decimal
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from polars_avro._avro_rs import AvroError, AvroSource

from headrace.schemas.avro.encoding import sized, varint
from headrace.schemas.avro.layout import LayoutScanner, fixed_width
from headrace.schemas.avro.reference import item_weight
from headrace.schemas.envelope import Positions
from headrace.schemas.model.columns import (
    BINARY,
    TEXT,
    Array,
    build,
    items_of,
    list_of,
    nulls_of,
    owners,
    raw,
    stored_type,
    struct_of,
)
from headrace.schemas.model.resolution import best_branch, sources
from headrace.schemas.model.types import COLUMN_DIGITS, NO_DEFAULT, Field, Type

_SYNC = bytes(16)
#: Takes a column as the native reader gives it, and adds to the list the rows that it cannot vouch for.
Adapt = Callable[[Array, list[Positions]], Array]
_UUID_SHAPE = b"00000000-0000-0000-0000-000000000000"
_HEX_AS_ZERO = bytes.maketrans(b"123456789abcdefABCDEF", b"0" * 21)
#: The native reader reserves a fixed's whole size even for a null.
_LARGEST_FIXED = 64
#: The native reader's offsets are 32-bit.
_LARGEST_BATCH = 2**30
#: The native reader's JSON parser refuses a schema that nests much deeper, and Arrow's C interface a column.
_DEEPEST = 20


class NotColumnar(Exception):
    """This pair of schemas is left to the reference decoder."""


class ColumnarReader:
    def __init__(self, writer: Type, reader: Type, start: int) -> None:
        """`start` is where in each value the record begins. Raises NotColumnar."""
        if not all(map(_supported, writer.walk())):
            raise NotColumnar
        self._adapt = adapter(writer, reader)
        self._layout, self._native, self._start = LayoutScanner(writer), NativeReader(writer, start), start

    def read(self, values: Sequence[bytes]) -> tuple[Positions, Array | None]:
        """The positions of the records that it took, and their stored column, if there are any."""
        sizes = np.fromiter(map(len, values), np.int64, len(values))
        ends = np.cumsum(sizes)
        if ends[-1] > _LARGEST_BATCH:
            return np.empty(0, np.intp), None
        data = b"".join([*values, LayoutScanner.PADDING])
        sound = self._layout.sound(data, ends - sizes + self._start, ends)
        taken = np.flatnonzero(sound)
        if not len(taken):
            return taken, None
        whole = len(taken) == len(values)
        body = memoryview(data)[: ends[-1]] if whole else b"".join(compress(values, sound.tolist()))
        written = self._native.read(body, len(taken))
        return (taken[:0], None) if written is None else self._checked(taken, written)

    def _checked(self, taken: Positions, written: Array) -> tuple[Positions, Array]:
        doubts: list[Positions] = []
        records = self._adapt(written, doubts)
        if not any(map(len, doubts)):
            return taken, records
        sure = np.ones(len(taken), bool)
        sure[np.concatenate(doubts)] = False
        return taken[sure], records.filter(sure)


def _supported(node: Type) -> bool:
    if sum(map(node.path.count, ".[{")) > _DEEPEST:
        return False
    match node.kind:
        case "union" | "recursion":
            return False
        case "optional":
            return len(node.members) == 2
        case "record":
            return fixed_width(node) != 0 and all(field.type.kind != "null" for field in node.fields)
        case "array" | "map":
            return fixed_width(node.inner) != 0 and item_weight(node) == 1
        case "fixed":
            return 0 < node.size <= (16 if node.logical else _LARGEST_FIXED)
    return True


class NativeReader:
    """Reads text as bytes, times as numbers and decimals unscaled, so that no value can fail a batch."""

    def __init__(self, writer: Type, start: int) -> None:
        names = (f"n{number}" for number in itertools.count())
        prefix = [Type("fixed", "", size=start)] if start else []
        schema = _native_record([*prefix, writer], names)
        metadata = varint(1) + sized(b"avro.schema") + sized(json.dumps(schema).encode()) + varint(0)
        self._header = b"Obj\x01" + metadata + _SYNC

    def read(self, data: bytes | memoryview, count: int) -> Array | None:
        """None if the library refuses them.

        `data` must be exactly `count` well-formed records: other bytes can make the library panic or spin.
        """
        file = b"".join([self._header, varint(count), varint(len(data)), data, _SYNC])
        source = AvroSource([lambda: nullcontext(io.BytesIO(file))], False, False)
        try:
            # The iterator needs a name: dropped while an error is in flight, it erases that error.
            batches = source.batch_iter(count, None)
            return pa.record_batch(next(batches)).columns[-1]
        except AvroError:
            return None


def _native_record(types: list[Type], names: Iterator[str]) -> Any:
    fields = [{"name": next(names), "type": _native_schema(each, names)} for each in types]
    return {"type": "record", "name": next(names), "fields": fields}


def _native_schema(node: Type, names: Iterator[str]) -> Any:
    decimal = {"logicalType": "decimal", "precision": node.precision, "scale": 0}
    match node.kind:
        case "record":
            return _native_record([field.type for field in node.fields], names)
        case "optional":
            return [_native_schema(branch, names) for branch in node.members]
        case "array":
            return {"type": "array", "items": _native_schema(node.inner, names)}
        case "map":
            return {"type": "array", "items": _native_record([Type("bytes", ""), node.inner], names)}
        case "fixed":
            plain = {"type": "fixed", "name": next(names), "size": node.size}
            return plain | decimal if node.logical == "decimal" else plain
        case "bytes" if node.logical:
            return {"type": "bytes", **decimal}
    return {"string": "bytes", "enum": "int"}.get(node.kind, node.kind)


def adapter(writer: Type, reader: Type) -> Adapt:
    if writer.kind == "optional":
        present = adapter(writer.inner, reader)
        return present if reader.nullable else partial(_never_null, present)
    index = best_branch(writer, reader)
    if index is None or reader.kind == "union" or reader.branches[index].kind == "recursion":
        raise NotColumnar
    reader = reader.branches[index]
    if reader.kind == "record":
        return _record(writer, reader)
    if reader.kind == "array":
        return partial(_list, adapter(writer.inner, reader.inner), False)
    if reader.kind == "map":
        return partial(_list, partial(_entries, adapter(writer.inner, reader.inner)), True)
    return _scalar(writer, reader)


def _doubt(wrong: Array, doubts: list[Positions]) -> None:
    if wrong.true_count:
        doubts.append(pc.indices_nonzero(wrong).to_numpy().astype(np.intp))


def _never_null(present: Adapt, array: Array, doubts: list[Positions]) -> Array:
    _doubt(array.is_null(), doubts)
    return present(array, doubts)


def _record(writer: Type, reader: Type) -> Adapt:
    fields = {
        field.name: (writer.fields.index(source), adapter(source.type, field.type))
        if source
        else (0, _default(field))
        for field, source in zip(reader.fields, sources(writer, reader), strict=True)
    }

    def adapt(array: Array, doubts: list[Positions]) -> Array:
        written = array.flatten()
        children = {name: each(written[index], doubts) for name, (index, each) in fields.items()}
        return struct_of(children, len(array), nulls_of(array))

    return adapt


def _default(field: Field) -> Adapt:
    if field.default is NO_DEFAULT:
        raise NotColumnar
    default = build(field.type, [field.default])
    return lambda array, doubts: default.take(np.zeros(len(array), np.int32))


def _list(item: Adapt, keyed: bool, array: Array, doubts: list[Positions]) -> Array:
    offsets, written = items_of(array)
    doubted: list[Positions] = []
    items = item(written, doubted)
    if keyed and len(items):
        keys = (
            owners(offsets) * len(items) + items.field("key").dictionary_encode("encode").indices.to_numpy()
        )
        keys.sort()
        doubts.append(keys[1:][keys[1:] == keys[:-1]] // len(items))
    doubts += [np.searchsorted(offsets, each, "right") - 1 for each in doubted]
    return list_of(offsets, items, nulls_of(array))


def _entries(value: Adapt, array: Array, doubts: list[Positions]) -> Array:
    keys, values = array.flatten()
    return struct_of({"key": _text(keys, doubts), "value": value(values, doubts)}, len(array))


def _scalar(writer: Type, reader: Type) -> Adapt:
    if reader.kind == "enum":
        known = {*reader.symbols, *reader.added_symbols}
        symbols = [symbol if symbol in known else reader.fallback for symbol in writer.symbols]
        return partial(_symbols, pa.array(symbols, TEXT))
    if reader.logical == "decimal":
        return _decimal(writer, reader)
    if reader.kind in ("int", "long") and (writer.logical or reader.logical):
        if writer.logical and reader.logical and writer.ticks != reader.ticks:
            raise NotColumnar
        return partial(_bounded, (writer if writer.logical else reader).bounds, stored_type(reader))
    if "uuid" in (writer.logical, reader.logical):
        return _uuid(writer, reader)
    if "string" in (writer.kind, reader.kind):
        return _text if reader.kind == "string" else lambda array, doubts: _text(array, doubts).view(BINARY)
    stored = stored_type(reader)
    if reader.kind == "float" and writer.kind != "float":
        return lambda array, doubts: array.cast(pa.float64(), safe=False).cast(stored)
    return lambda array, doubts: array if array.type == stored else array.cast(stored, safe=False)


def _symbols(symbols: Array, array: Array, doubts: list[Positions]) -> Array:
    texts = symbols.take(array)
    if symbols.null_count:
        _doubt(pc.and_(texts.is_null(), array.is_valid()), doubts)
    return texts


def _bounded(bounds: tuple[int, int], stored: object, array: Array, doubts: list[Positions]) -> Array:
    array = array if array.type == stored else array.cast(stored)
    numbers = raw(array, f"i{array.type.byte_width}")
    doubts.append(np.flatnonzero((numbers < bounds[0]) | (numbers > bounds[1])))
    return array


def _decimal(writer: Type, reader: Type) -> Adapt:
    if writer.scale != reader.scale or max(writer.precision, reader.precision) > COLUMN_DIGITS:
        raise NotColumnar
    most, stored = min(writer.bounds[1], reader.bounds[1]), stored_type(reader)
    low, high = (pa.scalar(Decimal(bound), pa.decimal128(COLUMN_DIGITS)) for bound in (-most, most))

    def adapt(array: Array, doubts: list[Positions]) -> Array:
        unscaled = array.view(low.type)
        _doubt(pc.or_(pc.less(unscaled, low), pc.greater(unscaled, high)), doubts)
        return array.view(stored)

    return adapt


def _text(array: Array, doubts: list[Positions]) -> Array:
    try:
        return array.cast(TEXT)
    except pa.ArrowInvalid:
        values = array.to_pylist()
        wrong = [row for row, v in enumerate(values) if v and not v.isascii() and not _is_utf8(v)]
    doubts.append(np.array(wrong, np.intp))
    for row in wrong:
        values[row] = b""
    return pa.array(values, BINARY).view(TEXT)


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def _uuid(writer: Type, reader: Type) -> Adapt:
    if writer.kind == "fixed" and reader.logical:
        return _uuid_of_bytes
    if reader.kind != "string":
        raise NotColumnar
    return _uuid_text


def _uuid_text(array: Array, doubts: list[Positions]) -> Array:
    """A regular expression would be compiled anew for each batch, which would double a small batch's cost."""
    texts = _text(array, doubts)
    whole = pc.equal(pc.binary_length(texts), len(_UUID_SHAPE))
    _doubt(pc.invert(whole), doubts)
    shapes = raw(texts.filter(whole).cast(pa.binary(36)), "V36").tobytes().translate(_HEX_AS_ZERO)
    if shapes != _UUID_SHAPE * whole.true_count:
        wrong = np.frombuffer(shapes, "S36") != _UUID_SHAPE
        doubts.append(pc.indices_nonzero(whole).to_numpy()[wrong].astype(np.intp))
    return texts


def _uuid_of_bytes(array: Array, doubts: list[Positions]) -> Array:
    digits = pl.Series(array.cast(BINARY)).bin.encode("hex")
    return digits.str.replace("^(.{8})(.{4})(.{4})(.{4})", "$1-$2-$3-$4-").to_arrow().cast(TEXT)
