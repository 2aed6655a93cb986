"""Writes Avro, from decoded values or from stored columns. The values are trusted, and are not checked.

An enum with `numbers`, which no Avro schema has, is text in a row: its value may be any number.
"""

import struct
import uuid
from collections.abc import Callable
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from headrace.schemas.model import serializer as s
from headrace.schemas.model.columns import (
    BINARY,
    TEXT,
    Array,
    branch_columns,
    is_pooled,
    pool_name,
    values_of,
    with_fallback,
)
from headrace.schemas.model.resolution import resolver
from headrace.schemas.model.types import COLUMN_DIGITS, Type, deferred

Encode = Callable[[Any], bytes]
_ONE_BYTE = [bytes([number]) for number in range(128)]
_WRITTEN_AS = {"int": s.VARINT, "long": s.VARINT, "string": s.SIZED_BY_VARINT, "bytes": s.SIZED_BY_VARINT}


def encoder(node: Type, records: dict[Type, Encode] | None = None) -> Encode:
    known = {} if records is None else records
    match node.kind:
        case "record":
            fields = [(field.name, encoder(field.type, known)) for field in node.fields]
            known[node] = lambda record: b"".join([field(record[name]) for name, field in fields])
            return known[node]
        case "recursion":
            return deferred(lambda: known.get(node.inner) or encoder(node.inner, known))
        case "optional" | "union":
            return _union(node, [encoder(branch, known) for branch in node.members])
        case "array":
            item = encoder(node.inner, known)
            return lambda items: _block([item(each) for each in items])
        case "map":
            item = encoder(node.inner, known)
            return lambda items: _block([_string(key) + item(each) for key, each in items.items()])
    return _scalar(node)


def varint(number: int) -> bytes:
    rest = (number << 1) ^ (number >> 63)
    if rest < 128:
        return _ONE_BYTE[rest]
    digits = bytearray()
    while rest > 127:
        digits.append(rest & 127 | 128)
        rest >>= 7
    digits.append(rest)
    return bytes(digits)


def sized(data: bytes) -> bytes:
    return varint(len(data)) + data


def _string(text: str) -> bytes:
    data = text.encode()
    return varint(len(data)) + data


def _block(items: list[bytes]) -> bytes:
    return b"".join([varint(len(items)), *items, b"\0"]) if items else b"\0"


def _null(union: Type) -> bytes:
    return b"".join(varint(index) for index, branch in enumerate(union.members) if branch.kind == "null")


def _union(node: Type, branches: list[Encode]) -> Encode:
    null = _null(node)
    if node.kind == "union":
        return lambda value: null if value is None else varint(value[0]) + branches[value[0]](value[1])
    index = node.members.index(node.inner)
    tag, present = varint(index), branches[index]
    return lambda value: null if value is None else tag + present(value)


def _scalar(node: Type) -> Encode:
    match node.kind, node.logical:
        case "null", _:
            return lambda value: b""
        case "boolean", _:
            return _ONE_BYTE.__getitem__
        case "int" | "long", _:
            return varint
        case "float" | "double", _:
            return struct.Struct("<f" if node.kind == "float" else "<d").pack
        case "enum", _ if not node.numbers:
            return {symbol: varint(index) for index, symbol in enumerate(node.symbols)}.__getitem__
        case "string" | "enum", _:
            return _string
        case "bytes", "decimal":
            return lambda number: sized(number.to_bytes(number.bit_length() // 8 + 1, signed=True))
        case "fixed", "decimal":
            return lambda number: number.to_bytes(node.size, signed=True)
        case "fixed", "uuid":
            return lambda text: uuid.UUID(text).bytes
    return sized if node.kind == "bytes" else bytes


def describe(out: s.Serializer, node: Type, stored: Type, array: Array) -> None:
    """Has `out` write each value of a column as a `node`. `stored` is that type, perhaps widened."""
    if node.kind in ("optional", "union"):
        return _describe_union(out, node, stored, array)
    if array.null_count == len(array) and node.kind != "string":  # A null there is written as no text.
        return None
    match node.kind:
        case "record":
            for index, (field, wide) in enumerate(zip(node.fields, stored.fields, strict=False)):
                describe(out, field.type, wide.type, array.field(index))
        case "array" | "map":
            out.value(s.ITEM_COUNT, array)
            with out.each_item(array):
                if node.kind == "map":
                    out.value(s.SIZED_BY_VARINT, array.values.field(0))
                items = array.values if node.kind == "array" else array.values.field(1)
                describe(out, node.inner, stored.inner, items)
            out.constant(b"\0")
        case "recursion" if is_pooled(array):
            name = pool_name(stored.inner)
            out.recursion(array, name, lambda pool: describe(out, node.inner, stored.inner, pool.field(name)))
        case "recursion":
            narrow = resolver(stored, node)
            _describe_values(out, node, [value and narrow(value) for value in values_of(stored, array)])
        case _:
            _describe_scalar(out, node, with_fallback(stored, array))


def _describe_union(out: s.Serializer, node: Type, stored: Type, array: Array) -> None:
    null = _null(node)
    if array.null_count == len(array):
        return out.constant(null)
    with out.unless_null(array, null):
        if node.kind == "optional":
            out.constant(varint(node.members.index(node.inner)))
            return describe(out, node.inner, stored.inner, array)
        for label, (index, branch) in branch_columns(node).items():
            with out.unless_null(child := array.field(label)):
                out.constant(varint(index))
                describe(out, branch, stored.members[index], child)


def _describe_values(out: s.Serializer, node: Type, values: list[Any]) -> None:
    encode = encoder(node)
    out.value(s.AS_STORED, pa.array([None if value is None else encode(value) for value in values], BINARY))


def _describe_scalar(out: s.Serializer, node: Type, array: Array) -> None:
    if node.precision > COLUMN_DIGITS:
        _describe_values(out, node, values_of(node, array))
    elif node.logical == "decimal":
        out.value(s.BIG_ENDIAN, array, node.size or -1)
    elif node.kind == "enum" and node.numbers:
        out.value(s.SIZED_BY_VARINT, array)
    elif node.kind == "enum":
        out.value(s.VARINT, pc.index_in(array, pa.array(node.symbols, TEXT)))
    elif node.kind == "fixed" and node.logical:
        digits = pl.Series(array).str.replace_all("-", "", literal=True)
        out.value(s.AS_STORED, digits.str.decode("hex").to_arrow().cast(BINARY))
    else:
        out.value(_WRITTEN_AS.get(node.kind, s.AS_STORED), array)
