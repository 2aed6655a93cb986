"""Schema resolution for a stored column, as `resolution.resolver` does it for one value."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.schemas.model import columns
from headrace.schemas.model.columns import Array, build, values_of
from headrace.schemas.model.resolution import Convert, resolver, sources
from headrace.schemas.model.types import COLUMN_DIGITS, FieldError, Type

#: A stored column, and by row, why a value could not be made. What the column holds there is not to be used.
PartialColumn = tuple[Array, dict[int, FieldError]]


def resolved(writer: Type, reader: Type, column: Array) -> PartialColumn:
    """What `resolver` makes of each value. Python runs for each only in the parts that Arrow cannot cast."""
    if (convert := _resolver(writer, reader)) is None:
        return column, {}
    written, read = writer.present, reader.present
    if _is_by_parts(written, read):
        return _record(written, read, column) if read.kind == "record" else _items(written, read, column)
    decimals = all(0 < one.precision <= COLUMN_DIGITS for one in (written, read))
    if decimals or (str(written), str(read)) in (("int", "long"), ("long", "double"), ("float", "double")):
        with suppress(pa.ArrowInvalid):  # A value would change.
            # Arrow misses an overflow when it rescales a decimal, so that is done where there is room.
            wide = column.cast(pa.decimal256(2 * COLUMN_DIGITS, read.scale)) if decimals else column
            return wide.cast(columns.stored_type(read)), {}
    values, errors = values_of(writer, column), {}
    for row, value in enumerate(values):
        try:
            values[row] = None if value is None else convert(value)
        except FieldError as error:
            values[row], errors[row] = None, error.with_traceback(None)
    return build(reader, values), errors


def repeated(node: Type, value: Any, count: int) -> Array:
    return build(node, [value]).take(np.zeros(count, int))


def _record(writer: Type, reader: Type, column: Array) -> PartialColumn:
    written, children, errors = columns.children_of(column), {}, dict[int, FieldError]()
    for field, source in zip(reader.fields, sources(writer, reader), strict=True):
        if source:
            children[field.name], more = resolved(source.type, field.type, written[source.name])
            errors = more | errors
        else:
            children[field.name] = repeated(field.type, field.default, len(column))
    return columns.struct_of(children, len(column), columns.nulls_of(column)), errors


def _items(writer: Type, reader: Type, column: Array) -> PartialColumn:
    offsets, items = columns.items_of(column)
    made, errors = resolved(writer.inner, reader.inner, items)
    by_row = {int(offsets.searchsorted(at, "right")) - 1: errors[at] for at in sorted(errors, reverse=True)}
    return columns.list_of(offsets, made, columns.nulls_of(column)), by_row


@lru_cache(maxsize=4096)
def _is_by_parts(writer: Type, reader: Type) -> bool:
    """Not if a part may be null where the reader's may not: `resolved` lets a null pass."""
    if writer.kind != reader.kind or reader.kind not in ("record", "array"):
        return False
    try:
        resolver(writer, reader)
    except FieldError:
        return False
    pairs = [
        (one.type, own.type) for one, own in zip(sources(writer, reader), reader.fields, strict=True) if one
    ]
    pairs += zip(writer.members, reader.members, strict=True)
    return all(read.nullable or not written.nullable for written, read in pairs)


@lru_cache(maxsize=4096)
def _resolver(writer: Type, reader: Type) -> Convert | None:
    """A recursion's column is tied to its own type, so it is always made again."""
    recurs = any(node.target for node in reader.walk())
    differs = recurs or _layout(writer.present) != _layout(reader.present)
    return resolver(writer, reader) if differs else None


def _layout(root: Type) -> list[Any]:
    return [
        (node.kind, str(node), node.size, node.symbols, node.added_symbols, [one.name for one in node.fields])
        for node in root.walk()
    ]
