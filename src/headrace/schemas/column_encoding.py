"""Stored columns as Avro bytes: what `encoding` gives a value at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from headrace.schemas.arrays import BINARY, TEXT, Array, raw
from headrace.schemas.encoding import varint
from headrace.schemas.types import Type

_NOTHING = pa.scalar(b"", BINARY)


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
