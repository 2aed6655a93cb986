"""Finds the records of a batch whose bytes are well formed, by walking all of them at once in NumPy.

polars-avro is lenient, and one bad record fails or hangs its whole batch, so it is given only these. The scan
may also hold back a valid record with an unusual encoding: the reference decoder reads what it holds back.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from headrace.schemas.model.types import Type

_Offsets = NDArray[np.int64]
#: The offset of a record that has gone wrong: past every end, and far from overflow.
_LOST = 2**48
_HIGH_BITS = np.uint64(0x8080808080808080)
_FIXED_WIDTH = {"null": 0, "float": 4, "double": 8}
#: A step through arrays costs as much as decoding this many items one by one. Only so many steps are spent
#: on fewer records than that; then those records are held back.
_FEW_RECORDS, _SPARE_STEPS = 32, 128


class _BatchBytes:
    """The records end to end. Reading past the last gives zeros."""

    def __init__(self, data: bytes) -> None:
        self._bytes = np.frombuffer(data, np.uint8)
        self._words = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
        self._spare_steps = _SPARE_STEPS

    def worth_a_step(self, records: int) -> bool:
        if 0 < records < _FEW_RECORDS:
            self._spare_steps -= 1
            return self._spare_steps > 0
        return records > 0

    def byte(self, at: _Offsets) -> NDArray[np.uint8]:
        return self._bytes.take(at, mode="clip")

    def varint_width(self, at: _Offsets) -> NDArray[np.uint8]:
        """From 1 to 8, or 9 for any longer."""
        stops = ~self._words[np.minimum(at, len(self._words) - 1)] & _HIGH_BITS
        widths: NDArray[np.uint8] = (np.bitwise_count(stops ^ (stops - np.uint64(1))) >> 3) + (stops == 0)
        return widths

    def unsigned(self, at: _Offsets) -> tuple[_Offsets, _Offsets]:
        """A varint of up to four bytes, still in zigzag form, and where it ends."""
        byte = self.byte(at)
        value, more, at = (byte & 127).astype(np.int64), byte > 127, at + 1
        for shift in (7, 14, 21):
            if not more.any():
                return value, at
            byte = self.byte(at) * more
            value |= (byte & 127).astype(np.int64) << shift
            at += more
            more = byte > 127
        return value, _lose(at, more)


_Skip = Callable[[_BatchBytes, _Offsets, _Offsets], _Offsets]


class LayoutScanner:
    """For writers with no recursion, no union of several types, and no array of items that take no bytes."""

    PADDING = bytes(8)

    def __init__(self, writer: Type) -> None:
        self._skip = _compile(writer)

    def sound(self, data: bytes, starts: _Offsets, ends: _Offsets) -> NDArray[np.bool_]:
        """`data` holds the records, and then PADDING."""
        sound: NDArray[np.bool_] = self._skip(_BatchBytes(data), starts, ends) == ends
        return sound


def fixed_width(node: Type) -> int | None:
    """The size of a type of which any bytes are a value."""
    if node.kind == "record":
        widths = [fixed_width(field.type) for field in node.fields]
        return None if None in widths else sum(filter(None, widths))
    return node.size if node.kind == "fixed" else _FIXED_WIDTH.get(node.kind)


def _compile(node: Type) -> _Skip:
    """The function takes where the value starts in each record and where each record ends."""
    if (width := fixed_width(node)) is not None:
        return lambda data, at, ends: at + width
    match node.kind:
        case "record":
            return partial(_sequence, [_compile(field.type) for field in node.fields])
        case "optional":
            return partial(_optional, 2 * node.members.index(node.inner), _compile(node.inner))
        case "array":
            return partial(_blocks, _compile(node.inner), fixed_width(node.inner))
        case "map":
            return partial(_blocks, partial(_sequence, [_sized, _compile(node.inner)]), None)
        case "enum":
            return partial(_enum, len(node.symbols))
        case "bytes" if node.logical:
            return _decimal
    return {"boolean": _boolean, "int": _int, "long": _long, "string": _sized, "bytes": _sized}[node.kind]


def _lose(at: _Offsets, wrong: NDArray[np.bool_]) -> _Offsets:
    at[wrong] = _LOST
    return at


def _sequence(steps: list[_Skip], data: _BatchBytes, at: _Offsets, ends: _Offsets) -> _Offsets:
    for step in steps:
        at = step(data, at, ends)
    return at


def _boolean(data: _BatchBytes, at: _Offsets, ends: _Offsets) -> _Offsets:
    return _lose(at + 1, data.byte(at) > 1)


def _int(data: _BatchBytes, at: _Offsets, ends: _Offsets) -> _Offsets:
    width = data.varint_width(at)
    return _lose(at + width, (width > 4) & (data.byte(at + 4) > 15))


def _long(data: _BatchBytes, at: _Offsets, ends: _Offsets) -> _Offsets:
    width = data.varint_width(at)
    if width.max() < 9:
        return at + width
    tenth = (width == 9) & (data.byte(at + 8) > 127)
    return _lose(at + width + tenth, tenth & (data.byte(at + 9) > 1))


def _enum(symbols: int, data: _BatchBytes, at: _Offsets, ends: _Offsets) -> _Offsets:
    index, at = data.unsigned(at)
    return _lose(at, (index & 1 == 1) | (index >= 2 * symbols))


def _sized(data: _BatchBytes, at: _Offsets, ends: _Offsets) -> _Offsets:
    size, at = data.unsigned(at)
    return _lose(at + (size >> 1), size & 1 == 1)


def _decimal(data: _BatchBytes, at: _Offsets, ends: _Offsets) -> _Offsets:
    size = data.byte(at)
    return _lose(at + 1 + (size >> 1), (size & 1 == 1) | (size == 0) | (size > 32))


def _optional(tag: int, inner: _Skip, data: _BatchBytes, at: _Offsets, ends: _Offsets) -> _Offsets:
    byte = data.byte(at)
    present = np.flatnonzero(byte == tag)
    if len(present) == len(at):
        return inner(data, at + 1, ends)
    at = _lose(at + 1, byte | 2 != 2)
    if len(present):
        at[present] = inner(data, at[present], ends[present])
    return at


def _blocks(item: _Skip, width: int | None, data: _BatchBytes, at: _Offsets, ends: _Offsets) -> _Offsets:
    at, unfinished = at.copy(), np.arange(len(at))
    while data.worth_a_step(len(unfinished)):
        count, after = _block(item, width, data, at[unfinished], ends[unfinished])
        at[unfinished] = after
        unfinished = unfinished[(count > 0) & (after <= ends[unfinished])]
    at[unfinished] = _LOST
    return at


def _block(
    item: _Skip, width: int | None, data: _BatchBytes, at: _Offsets, ends: _Offsets
) -> tuple[_Offsets, _Offsets]:
    """The number of items in the next block, and where it ends. A negative count is followed by a size."""
    count, at = data.unsigned(at)
    sized = np.flatnonzero(count & 1)
    size, at[sized] = data.unsigned(at[sized])
    stated = _lose(at[sized] + (size >> 1), size & 1 == 1)
    count = (count + 1) >> 1
    at = _lose(at, count > ends - at)
    at = _items(item, count, data, at, ends) if width is None else at + count * width
    at[sized[at[sized] != stated]] = _LOST
    return count, at


def _items(item: _Skip, count: _Offsets, data: _BatchBytes, at: _Offsets, ends: _Offsets) -> _Offsets:
    unfinished, step = np.flatnonzero((count > 0) & (at <= ends)), 0
    while data.worth_a_step(len(unfinished)):
        limit, step = ends[unfinished], step + 1
        at[unfinished] = after = item(data, at[unfinished], limit)
        unfinished = unfinished[(count[unfinished] > step) & (after <= limit)]
    at[unfinished] = _LOST
    return at
