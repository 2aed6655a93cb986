"""Decoded values as columns.

A codec gives a *stored column*: Arrow, with times as numbers, and with any fields that only the writer has.
`visible` turns it into the reader's columns, which rules see as a Polars frame.

An Arrow type cannot hold itself, so a recursion's column has one of two layouts. `build` keeps each value
whole, as bytes. A codec may give a *pooled* column instead: a dictionary array, whose dictionary is the pool.
The pool has a row for each record inside a recursion, in the struct that `pool_name` names, and in there a
recursion is a row number. A pooled column can be sliced and filtered, but not concatenated.
"""

import marshal
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from headrace.schemas.model.json_data import plain
from headrace.schemas.model.types import COLUMN_DIGITS, Field, Type, decimal_text

#: An Arrow array. pyarrow has no type annotations.
Array = Any
TEXT, BINARY = pa.large_string(), pa.large_binary()
_STORED = {
    "null": pa.null(),
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "string": TEXT,
    "enum": TEXT,
    "bytes": BINARY,
    "fixed": BINARY,
}
_UNITS = {"millis": "ms", "micros": "us", "nanos": "ns"}
_TEMPORAL = {
    "date": pa.date32(),
    "time-millis": pa.time32("ms"),
    "time-micros": pa.time64("us"),
    **{f"timestamp-{name}": pa.timestamp(unit, "UTC") for name, unit in _UNITS.items()},
    **{f"local-timestamp-{name}": pa.timestamp(unit) for name, unit in _UNITS.items()},
}


def build(node: Type, values: Sequence[Any]) -> Array:
    """The stored column of decoded values. None is null, whatever the type."""
    match node.kind:
        case "optional":
            return build(node.inner, values)
        case "record":
            children = {f.name: build(f.type, _field_values(f, values)) for f in node.fields}
            return struct_of(children, len(values), _nones(values))
        case "union":
            children = {
                label: build(branch, [v[1] if v and v[0] == index else None for v in values])
                for label, (index, branch) in branch_columns(node).items()
            }
            return struct_of(children, len(values), _nones(values))
        case "array" | "map":
            offsets = np.cumsum([0, *(len(value or ()) for value in values)], dtype=np.int64)
            return list_of(offsets, _items(node, [value for value in values if value]), _nones(values))
        case "recursion":
            return pa.array([None if value is None else marshal.dumps(value) for value in values], BINARY)
    return _decimals(node, values) if node.logical == "decimal" else pa.array(values, stored_type(node))


def empty_frame(root: Type) -> pl.DataFrame:
    """A frame of no records of that type."""
    return to_frame(visible(root, root, build(root, [])))


def _field_values(field: Field, records: Sequence[Any]) -> list[Any]:
    """A record that came from the reader's default lacks the fields that only the writer has."""
    name, blank = field.name, field.blank
    return [None if record is None else record.get(name, blank) for record in records]


def _nones(values: Sequence[Any]) -> Array | None:
    return pa.array([value is None for value in values]) if None in values else None


def _items(node: Type, values: Sequence[Any]) -> Array:
    if node.kind == "array":
        return build(node.inner, [item for value in values for item in value])
    keys = pa.array([key for value in values for key in value], TEXT)
    items = build(node.inner, [item for value in values for item in value.values()])
    return struct_of({"key": keys, "value": items}, len(keys))


def _decimals(node: Type, values: Sequence[int | None]) -> Array:
    if node.precision > COLUMN_DIGITS:
        return pa.array([None if one is None else decimal_text(one, node.scale) for one in values], TEXT)
    packed = [None if value is None else value.to_bytes(16, "little", signed=True) for value in values]
    return pa.array(packed, pa.binary(16)).view(stored_type(node))


def stored_type(scalar: Type) -> Any:
    if scalar.logical == "decimal":
        return pa.decimal128(scalar.precision, scalar.scale) if scalar.precision <= COLUMN_DIGITS else TEXT
    return TEXT if scalar.logical == "uuid" else _STORED[scalar.kind]


def branch_columns(union: Type) -> dict[str, tuple[int, Type]]:
    """The fields of a union's struct: each non-null branch and its index, under its label."""
    return {b.step: (index, b) for index, b in enumerate(union.members) if b.kind != "null"}


def pool_name(record: Type) -> str:
    """A widened type may repeat both the reader's and the writer's record of one name and path."""
    return str(id(record))


def is_pooled(recursion: Array) -> bool:
    return bool(recursion.type != BINARY)


def values_of(node: Type, array: Array, pooled: Sequence[Any] = ()) -> list[Any]:
    """The decoded values in a stored column: the inverse of `build`."""
    if array.null_count == len(array):
        return [None] * len(array)
    node = node.present
    values: list[Any]
    match node.kind:
        case "record":
            names = [field.name for field in node.fields]
            fields = [values_of(child, array.field(i), pooled) for i, child in enumerate(node.children)]
            rows = zip(*fields, strict=True) if fields else [()] * len(array)
            values = [dict(zip(names, row, strict=True)) for row in rows]
        case "union":
            values = [None] * len(array)
            for label, (index, branch) in branch_columns(node).items():
                held = zip(values, values_of(branch, array.field(label), pooled), strict=True)
                values = [other if value is None else (index, value) for other, value in held]
        case "array" | "map":
            offsets, column = items_of(array)
            items = values_of(node.inner, column if node.kind == "array" else column.field(1), pooled)
            if node.kind == "map":
                items = list(zip(column.field(0).to_pylist(), items, strict=True))
            values = [items[begin:end] for begin, end in pairwise(offsets.tolist())]
            values = values if node.kind == "array" else list(map(dict, values))
        case "recursion":
            return _recurring(node, array, pooled)
        case _ if node.logical == "decimal":
            texts = (f"{each:f}" if isinstance(each, Decimal) else each for each in array.to_pylist())
            return [text and int(text.replace(".", "")) for text in texts]
        case _:
            return list(array.to_pylist())
    for row in pc.indices_nonzero(array.is_null()).to_pylist() if array.null_count else ():
        values[row] = None
    return values


def _recurring(node: Type, array: Array, pooled: Sequence[Any]) -> list[Any]:
    if not is_pooled(array):
        return [value and marshal.loads(value) for value in array.to_pylist()]
    if pa.types.is_dictionary(array.type):
        pooled = [{} for _ in range(len(array.dictionary))]
        pool, array = children_of(array.dictionary), array.indices
        for record in repeated_records(node):
            values = values_of(record, pool.get(pool_name(record), pa.nulls(0)), pooled)
            for row, value in zip(pooled, values, strict=False):
                row.update(value or {})
    return [None if row is None else pooled[row] for row in array.to_pylist()]


@lru_cache(maxsize=1024)
def repeated_records(*recursions: Type) -> list[Type]:
    """The records that they repeat, themselves or by further recursions."""
    records = list(dict.fromkeys(each.inner for each in recursions))
    for record in records:  # The list grows.
        records += dict.fromkeys(n.inner for n in record.walk() if n.target and n.inner not in records)
    return records


def visible(reader: Type, stored: Type, array: Array, fallbacks: bool = False) -> Array:
    """The reader's column, from a column of `stored`: the reader's type, perhaps widened.

    An enum has its writer's symbol, or with `fallbacks` the reader's default for one that it lacks.
    """
    match reader.kind:
        case "optional":
            return visible(reader.inner, stored.inner, array, fallbacks)
        case "record":
            fields = zip(reader.fields, stored.fields, array.flatten(), strict=False)
            children = {
                field.name: visible(field.type, wide.type, child, fallbacks) for field, wide, child in fields
            }
            return struct_of(children, len(array), nulls_of(array))
        case "union":
            branches = children_of(array)
            for label, (index, branch) in branch_columns(reader).items():
                branches[label] = visible(branch, stored.members[index], branches[label], fallbacks)
            return struct_of(branches, len(array), nulls_of(array))
        case "array" | "map":
            offsets, items = items_of(array)
            if reader.kind == "array":
                items = visible(reader.inner, stored.inner, items, fallbacks)
                return list_of(offsets, items, nulls_of(array))
            entries = children_of(items)
            entries["value"] = visible(reader.inner, stored.inner, entries["value"], fallbacks)
            return list_of(offsets, struct_of(entries, len(items)), nulls_of(array))
        case "recursion":
            values = values_of(stored, array)
            if not (is_pooled(array) and _is_plain(reader, stored)):
                values = [plain(reader, value, fallbacks) for value in values]
            return pa.array([None if value is None else msgspec.json.encode(value) for value in values], TEXT)
        case "enum" if fallbacks:
            return with_fallback(stored, array)
    if reader.logical == "uuid":
        return pc.ascii_lower(array)
    return array.view(_TEMPORAL[reader.logical]) if reader.logical in _TEMPORAL else array


@lru_cache(maxsize=1024)
def _is_plain(reader: Type, stored: Type) -> bool:
    """Whether `json_data.plain` would leave every value of a pooled recursion as it is."""
    own, wide = (
        [node for record in repeated_records(each) for node in record.walk()] for each in (reader, stored)
    )
    changed = (n.added_symbols or n.kind == "union" or n.logical in ("uuid", "decimal") for n in wide)
    return len(own) == len(wide) and not any(changed)


def with_fallback(enum: Type, array: Array) -> Array:
    """The column with the enum's default in place of each symbol that only the writer has."""
    if not enum.added_symbols:
        return array
    added = pc.is_in(array, pa.array(enum.added_symbols, TEXT))
    return pc.if_else(added, pa.scalar(enum.fallback, TEXT), array)


def to_frame(records: Array) -> pl.DataFrame:
    return pl.DataFrame(pa.RecordBatch.from_struct_array(records))


def nulls_of(array: Array) -> Array | None:
    return array.is_null() if array.null_count else None


def struct_of(children: Mapping[str, Array], length: int, nulls: Array | None = None) -> Array:
    if children:
        return pa.StructArray.from_arrays(list(children.values()), names=list(children), mask=nulls)
    absent = [False] * length if nulls is None else nulls.to_pylist()
    return pa.array([None if null else {} for null in absent], pa.struct([]))


def children_of(struct: Array) -> dict[str, Array]:
    """A child is null wherever its parent is."""
    return dict(zip(struct.type.names, struct.flatten(), strict=True))


def list_of(offsets: NDArray[np.int64], items: Array, nulls: Array | None) -> Array:
    return pa.LargeListArray.from_arrays(pa.array(offsets), items, mask=nulls)


def items_of(lists: Array) -> tuple[NDArray[np.int64], Array]:
    """Where each list starts among the items and where the last one ends, and the items."""
    offsets = lists.offsets.to_numpy().astype(np.int64)
    return offsets - offsets[0], lists.values[offsets[0] : offsets[-1]]


def owners(offsets: NDArray[np.int64]) -> NDArray[np.intp]:
    """For each item, the list that holds it."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
