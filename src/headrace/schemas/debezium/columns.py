"""From a column as an event holds it to the row's column. A value that does not fit becomes null."""

import base64
import hashlib
from functools import lru_cache
from typing import Any
from uuid import UUID

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from headrace.schemas.debezium.logical import Annotation, Annotations, column_path
from headrace.schemas.debezium.rows import FINEST_SCALE, is_variable_decimal
from headrace.schemas.model import columns as c
from headrace.schemas.model.columns import Array
from headrace.schemas.model.json_data import to_json
from headrace.schemas.model.types import COLUMN_DIGITS, UUID_TEXT, Type

Marks = NDArray[np.bool_]
_DAY_MICROS = 86_400 * 10**6
#: Debezium writes an infinite timestamp as a number near either end of a long, in any unit.
_INFINITE = 9_223 * 10**15
#: As `decimal.handling.mode=string` spells them.
_INFINITIES = {"POSITIVE_INFINITY": np.inf, "NEGATIVE_INFINITY": -np.inf}
_FINEST = pl.Decimal(COLUMN_DIGITS, FINEST_SCALE)


def converted(wire: Type, array: Array, target: Type, annotations: Annotations) -> Array:
    """The stored column of `target`. A record, array or map is null if any of its values does not fit."""
    wire, target, count = wire.present, target.present, len(array)
    if wire.kind == target.kind == "record":
        given, children = c.children_of(array), {}
        types, bad = {one.name: one.type for one in wire.fields}, marks(array.is_null())
        for one in target.fields:
            children[one.name] = nulls(one.type, count)
            if one.name in given:
                children[one.name] = converted(types[one.name], given[one.name], one.type, annotations)
                bad = bad | misfits(given[one.name], children[one.name])
        return c.struct_of(children, count, pa.array(bad))
    if wire.kind == target.kind and wire.kind in ("array", "map"):
        offsets, items = c.items_of(array)
        given = items if wire.kind == "array" else items.field(1)
        made = converted(wire.inner, given, target.inner, annotations)
        bad = marks(array.is_null()) | (np.bincount(c.owners(offsets), misfits(given, made), count) > 0)
        made = (
            made if wire.kind == "array" else c.struct_of({"key": items.field(0), "value": made}, len(made))
        )
        return c.list_of(offsets, made, pa.array(bad))
    if target.children or (wire.children and not is_variable_decimal(wire)) or array.null_count == count:
        return nulls(target, count)
    if not (target.logical or wire.logical) and array.type == c.stored_type(target):
        return array
    note = annotations.get(column_path(target.path), Annotation())
    column = _scalar(wire, pl.Series(array), target, note)
    return nulls(target, count) if column is None else column.rechunk().to_arrow().cast(c.stored_type(target))


def why_misfit(target: Type, annotations: Annotations) -> str:
    node = next(one for one in target.walk() if not one.members and one.kind != "null")
    note, lead = (
        annotations.get(column_path(node.path), Annotation()),
        f"cannot be read as {node.meaning or node}",
    )
    if node.meaning in ("time", "timestamp", "local-timestamp") and (note.is_declared or not note.logical):
        kind = node.meaning.removeprefix("local-")
        return f"{lead}; if it is a number, give its unit as physicalType: {kind}-millis, -micros or -nanos"
    if node.logical == "decimal":
        lead += f" with {node.scale} places; allow more in its physicalType, or leave that out to allow NaN"
    if node.logical == "decimal" and note.scale == 0 and not note.spelling:
        return f"{lead}; where digits could also be base64, set cdc.decimals to precise or string"
    if node.kind == "double" and not note.spelling:
        return f"{lead}; if it is base64, give its scale as physicalType, such as numeric(12,2)"
    return lead


def nulls(node: Type, count: int) -> Array:
    return pa.nulls(count, _arrow_type(node))


def marks(flags: Array) -> Marks:
    return np.asarray(flags.fill_null(False).to_numpy(zero_copy_only=False))


def misfits(given: Array, made: Array) -> Marks:
    if made.null_count == given.null_count:
        return np.zeros(len(made), bool)
    return marks(pc.and_(given.is_valid(), made.is_null()))


def without(array: Array, dropped: Marks) -> Array:
    return array.take(pa.array(np.arange(len(array)), mask=dropped)) if dropped.any() else array


def written_nulls(wire: Type, array: Array, target: Type) -> Marks | bool:
    """Protobuf's converter writes null as empty text, which no time, number or UUID is."""
    return (
        wire.kind == "string"
        and (target.present.kind, target.present.logical) != ("string", "")
        and marks(pc.equal(array, ""))
    )


def placeholders(array: Array, placeholder: str) -> Marks:
    """Marks the values that stand for a big column which did not change, in each type's spelling."""
    found = np.zeros(len(array), bool)
    if array.type in (c.TEXT, c.BINARY):
        spellings = _spellings(placeholder)
        if marks(pc.is_in(pc.binary_length(array), pa.array(map(len, spellings), pa.int64()))).any():
            found = marks(pc.is_in(array.view(c.BINARY), pa.array(spellings, c.BINARY)))
    elif pa.types.is_large_list(array.type):
        (offsets, items), codes = c.items_of(array), np.frombuffer(placeholder.encode(), np.uint8)
        items = items.field(0) if pa.types.is_struct(items.type) and items.type.num_fields else items
        is_numbers = pa.types.is_integer(items.type)
        rows = np.flatnonzero(np.diff(offsets) == (len(codes) if is_numbers else 1))
        if is_numbers:
            found[rows] = (
                np.asarray(items.fill_null(-1))[offsets[rows, None] + np.arange(len(codes))] == codes
            ).all(1)
        else:
            found[rows] = placeholders(items.take(offsets[rows]), placeholder)
    return found


@lru_cache(maxsize=1024)
def _arrow_type(node: Type) -> Any:
    return c.build(node, []).type


@lru_cache(maxsize=64)
def _spellings(placeholder: str) -> list[bytes]:
    """As text or bytes, bytes in each `binary.handling.mode`, a UUID and an hstore; and each as JSON text."""
    own = placeholder.encode()
    named = UUID(bytes=hashlib.md5(own, usedforsecurity=False).digest(), version=3)
    texts = [own, base64.b64encode(own), base64.urlsafe_b64encode(own), own.hex().encode()]
    texts += [str(named).encode(), to_json({placeholder: placeholder})]
    return [*texts, *(to_json(one.decode()) for one in texts), to_json([placeholder]), to_json(list(own))]


def _scalar(wire: Type, column: pl.Series, target: Type, note: Annotation) -> pl.Series | None:
    if target.logical == "decimal" or target.kind in ("float", "double"):
        if (number := _number(wire, column, note)) is None:
            return None
        return _decimal(number, target.scale) if target.logical else _float(number, target.kind)
    if target.logical == "uuid":
        return (
            _only(column, column.str.contains(f"^{UUID_TEXT.pattern}$"))
            if column.dtype == pl.String
            else None
        )
    if target.logical and wire.is_text:
        is_text = column.str.starts_with('"')
        numbers = (
            None if is_text.all() else _time_of_number(column.cast(pl.Int64, strict=False), target, note)
        )
        texts = _time_of_text(column.str.strip_chars('"'), target) if is_text.any() else None
        return texts if numbers is None else numbers if texts is None else texts.zip_with(is_text, numbers)
    if target.logical and wire.kind == "string":
        return _time_of_text(column, target)
    if target.logical:
        return _time_of_number(column.cast(pl.Int64), target, note) if column.dtype.is_integer() else None
    if (wire.kind, target.kind) == ("string", "bytes"):
        return column.str.decode("base64", strict=False)
    return (
        column
        if column.dtype
        == (pl.Int32 if target.kind == "long" else pl.String if target.kind == "string" else None)
        else None
    )


def _decimal(number: pl.Series, scale: int) -> pl.Series:
    """Null where a place would be lost, since rules must judge the value that consumers read."""
    made = number.cast(pl.Decimal(COLUMN_DIGITS, scale), strict=False)
    if scale >= FINEST_SCALE or made.dtype == number.dtype:
        return made
    return _only(made, made.cast(_FINEST, strict=False).eq_missing(number.cast(_FINEST, strict=False)))


def _float(number: pl.Series, kind: str) -> pl.Series:
    dtype = pl.Float32() if kind == "float" else pl.Float64()
    made = number.cast(dtype, strict=False)
    if made.null_count() > number.null_count():
        return made.fill_null(number.replace_strict(_INFINITIES, default=None, return_dtype=dtype))
    return made


def _only(column: pl.Series, kept: pl.Series) -> pl.Series:
    return column.zip_with(kept.fill_null(False), pl.Series([None], dtype=column.dtype))


def _number(wire: Type, column: pl.Series, note: Annotation) -> pl.Series | None:
    """As numbers, or as their digits."""
    if wire.kind == "record":
        value = column.struct["value"]
        return _digits(value, column.struct["scale"]) if value.dtype == pl.Binary else None
    if column.dtype == pl.Binary:
        return None if note.scale is None else _digits(column, note.scale)
    if not wire.is_text:
        return (
            column.cast(pl.String)
            if column.dtype.is_float()
            else column
            if column.dtype != pl.Boolean
            else None
        )
    text = column.str.strip_chars('"')
    if (is_object := column.str.starts_with("{")).any():
        scale, value = column.str.extract_groups(r'^\{"scale":(-?\d+),"value":"(.*)"\}$').struct.unnest()
        own = _digits(value.str.decode("base64", strict=False), scale.cast(pl.Int32, strict=False))
        text = own.zip_with(is_object, text)
    if note.spelling != "string" and note.scale is not None and (quoted := column.str.starts_with('"')).any():
        data = text.str.decode("base64", strict=False)
        coded = _digits(data, note.scale)
        if not note.spelling and not note.scale:  # Digits with no point can be base64 too.
            coded = _only(coded, text.str.contains(r"\D"))
        text = coded.zip_with(quoted & data.is_not_null(), text)
    return text


def _digits(data: pl.Series, scale: pl.Series | int) -> pl.Series:
    """Big-endian two's complements, each with its scale, as text like `1250e-2`."""
    array = data.rechunk().to_arrow().cast(c.BINARY).fill_null(b"\0")
    offsets = np.frombuffer(array.buffers()[1], np.int64)[array.offset :][: len(array) + 1]
    held, sizes = np.frombuffer(array.buffers()[2].to_pybytes() + b"\0", np.int8), np.diff(offsets)
    words = np.repeat((held[offsets[:-1]] >> 7) * (sizes > 0), 16).reshape(-1, 16)
    for place in range(min(sizes.max(initial=0), 15)):
        words[:, place] = np.where(sizes > place, held[np.maximum(offsets[1:] - 1 - place, 0)], words[:, 15])
    whole = pa.Array.from_buffers(pa.decimal128(COLUMN_DIGITS), len(array), [None, pa.py_buffer(words)])
    text = pl.Series(whole).cast(pl.String)
    if len(wide := np.flatnonzero(sizes > 15)):
        given = data.gather(wide).to_list()
        text = text.scatter(
            wide, [str(int.from_bytes(one, signed=True)) if len(one) < 999 else None for one in given]
        )
    exponent = (-scale.cast(pl.Int64)).cast(pl.String) if isinstance(scale, pl.Series) else str(-scale)
    return _only(text + "e" + exponent, data.bin.size() > 0)


def _time_of_number(numbers: pl.Series, target: Type, note: Annotation) -> pl.Series | None:
    """Infinity, and the end of a day, become the last value that the column holds."""
    low, high = target.bounds
    if target.logical == "date":
        return numbers.clip(low, high) if note.logical in ("", "date") else None
    unit = Type("long", "", logical=note.logical)
    if unit.meaning.removeprefix("local-") != target.meaning.removeprefix("local-") or note.spelling:
        return None
    made = numbers // 1000 if unit.ticks > target.ticks else numbers.clip(-(2**52), 2**52) * 1000
    made = numbers if unit.ticks == target.ticks else made
    if target.meaning == "time":
        return _only(made, made.is_between(0, _DAY_MICROS)).clip(low, high)
    infinite = ~numbers.is_between(-_INFINITE, _INFINITE)
    made = numbers.zip_with(infinite, made)
    return (_only(made, infinite | made.is_between(low, high)) if note.is_declared else made).clip(low, high)


def _time_of_text(text: pl.Series, target: Type) -> pl.Series:
    low, high = target.bounds
    if target.logical == "date":
        made = (
            text.str.strip_suffix("Z")
            .str.to_date("%F", strict=False, cache=False)
            .to_physical()
            .cast(pl.Int64)
        )
    else:
        whole = "1970-01-01T" + text if target.meaning == "time" else text
        made = _micros(whole, "%FT%T%.f%#z")
        if made.null_count() > text.null_count():
            made = made.fill_null(_micros(whole, "%FT%T%.f"))
    if target.meaning == "time":
        return made % _DAY_MICROS
    if made.null_count() > text.null_count():
        ends = text.str.extract(r"^([-+]|)(?:infinity$|\d{5,}-\d\d-\d\d)")
        made = made.fill_null(ends.replace_strict({"": high, "+": high, "-": low}, return_dtype=pl.Int64))
    return made.clip(low, high)


def _micros(text: pl.Series, layout: str) -> pl.Series:
    return text.str.to_datetime(layout, time_unit="us", strict=False, cache=False).to_physical()
