"""Writes Avro, from decoded values or from stored columns. The values are trusted, and are not checked."""

import struct
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from headrace.schemas.model.columns import BINARY, TEXT, Array, raw
from headrace.schemas.model.types import Type, deferred

Encode = Callable[[Any], bytes]
_ONE_BYTE = [bytes([number]) for number in range(128)]
_NOTHING = pa.scalar(b"", BINARY)


def encoder(node: Type, records: dict[Type, Encode] | None = None) -> Encode:
    known = {} if records is None else records
    match node.kind:
        case "record":
            fields = [(field.name, encoder(field.type, known)) for field in node.fields]
            known[node] = lambda record: b"".join([field(record[name]) for name, field in fields])
            return known[node]
        case "recursion":
            return deferred(lambda: known[node.inner])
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


def _union(node: Type, branches: list[Encode]) -> Encode:
    null = b"".join(varint(index) for index, branch in enumerate(node.members) if branch.kind == "null")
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
        case "enum", _:
            return {symbol: varint(index) for index, symbol in enumerate(node.symbols)}.__getitem__
        case "string", _:
            return _string
        case "bytes", "decimal":
            return lambda number: sized(number.to_bytes(number.bit_length() // 8 + 1, signed=True))
        case "fixed", "decimal":
            return lambda number: number.to_bytes(node.size, signed=True)
        case "fixed", "uuid":
            return lambda text: uuid.UUID(text).bytes
    return sized if node.kind == "bytes" else bytes


def encodes_as_column(node: Type) -> bool:
    if node.kind == "optional":
        return node.nullable and encodes_as_column(node.inner)
    return node.kind in ("string", "enum", "boolean", "int", "long", "float", "double")


def pieces_of(node: Type, column: Array) -> list[Any]:
    """Columns and constants which, joined row by row, encode the values."""
    match node.kind:
        case "optional":
            index = node.members.index(node.inner)
            present = [pa.scalar(varint(index), BINARY), *pieces_of(node.inner, column)]
            if column.null_count:
                return [pc.if_else(column.is_valid(), joined(present), pa.scalar(varint(1 - index), BINARY))]
            return present
        case "string":
            return [_varints(raw(pc.binary_length(column), "i8")), column.view(BINARY)]
        case "enum":
            return [_varints(raw(pc.index_in(column, pa.array(node.symbols, TEXT)), "i4"))]
        case "int" | "long":
            return [_varints(raw(column, f"i{column.type.byte_width}"))]
    numbers = column.cast(pa.uint8()) if node.kind == "boolean" else column
    width = numbers.type.byte_width
    return [_binary(raw(numbers, f"V{width}").view(np.uint8), np.full(len(column), width))]


def joined(pieces: Sequence[Any]) -> Array:
    return pc.binary_join_element_wise(*pieces, _NOTHING)


def _varints(numbers: NDArray[Any]) -> Array:
    numbers = numbers.astype(np.int64)
    zigzag = ((numbers << 1) ^ (numbers >> 63)).view(np.uint64)
    rests = zigzag[:, None] >> np.arange(0, int(zigzag.max()).bit_length() or 1, 7, dtype=np.uint64)
    used = rests > 0
    used[:, 0] = True
    digits = rests.astype(np.uint8) & 127 | (rests > 127).view(np.uint8) << 7
    return _binary(digits[used], used.sum(axis=1))


def _binary(data: NDArray[np.uint8], sizes: NDArray[Any]) -> Array:
    offsets = np.concatenate([[0], np.cumsum(sizes)], dtype=np.int64)
    return pa.Array.from_buffers(BINARY, len(sizes), [None, pa.py_buffer(offsets), pa.py_buffer(data)])
