"""The fast path's columns, checked and resolved from the writer's type to the reader's."""

from collections.abc import Callable
from decimal import Decimal
from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from headrace.schemas.arrays import BINARY, TEXT, Array, items_of, list_of, nulls_of, owners, raw, struct_of
from headrace.schemas.columns import build, stored_type
from headrace.schemas.framing import Positions
from headrace.schemas.matching import best_branch, sources
from headrace.schemas.types import COLUMN_DIGITS, NO_DEFAULT, Field, Type

#: Takes a column as the native reader gives it, and adds to the list the rows that it cannot vouch for.
Adapt = Callable[[Array, list[Positions]], Array]

_UUID_SHAPE = b"00000000-0000-0000-0000-000000000000"
_HEX_AS_ZERO = bytes.maketrans(b"123456789abcdefABCDEF", b"0" * 21)


class NotColumnar(Exception):
    """This pair of schemas is left to the reference decoder."""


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
