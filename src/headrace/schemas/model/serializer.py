"""Turns each row of some Arrow columns into the bytes of a record.

The caller walks its type and says what a row consists of. That becomes a table of steps, which a kernel runs
for every row. The kernel trusts Arrow's offsets, and checks the room that is left for its output.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.core.kernels import (
    Bytes,
    Int64s,
    Table,
    Views,
    copy_bytes,
    kernel,
    subroutine,
    views,
)
from headrace.core.words import BLOCK_BYTES
from headrace.schemas.model.types import MAX_DEPTH

#: How a value is written. Numbers are little-endian unless it says otherwise.
(
    AS_STORED,  # A boolean as one byte, and text or bytes with no size.
    VARINT,  # In zigzag form.
    SIZED_BY_VARINT,
    BIG_ENDIAN,  # A decimal in `size` bytes, or with -1 in as few as it needs after a VARINT of how many.
    ITEM_COUNT,  # A VARINT of a list's length, unless it is empty.
) = range(5)
_BOOLEAN, _BYTES, _JUMP, _IF_NULL, _OPEN, _ITEM, _CALL, _RETURN = range(5, 13)
#: The members of a step. It writes its constant, and then does its action. Row 0 is at `_VALUES`.
_ACTION, _CONSTANT, _CONSTANT_SIZE, _VALUES, _WIDTH, _OPERAND = range(6)
_TEXTS = pa.large_string(), pa.large_binary()
#: Rows are written in runs of this size, which stay in the processor's cache.
_RUN_BYTES = 2**17
#: The most that a step writes besides its constant and its text: a number, and the rest of a copied block.
_SPARE_BYTES = 24 + BLOCK_BYTES


class Serializer:
    """Describe a row by calling these in order, and then take `rows`. Only `unless_null` looks at nulls."""

    def __init__(self) -> None:
        self._steps: list[list[int]] = []
        self._buffers: list[Any] = []
        self._size, self._constant = 0, b""
        self._pool: Any = None
        self._calls: list[tuple[list[int], Hashable, Callable[[Any], None]]] = []

    def constant(self, data: bytes) -> None:
        self._constant += data

    def value(self, how: int, array: Any, size: int = 0) -> None:
        kind, (_, values, *text) = array.type, array.buffers()
        if kind in _TEXTS:
            action = _BYTES if how == AS_STORED else how
            self._add(action, self._place(values) // 8 + array.offset, 8, self._place(text[0]))
        elif kind == pa.bool_():
            self._add(_BOOLEAN, self._place(values) * 8 + array.offset)
        else:
            width = 8 if how in (ITEM_COUNT, _OPEN) else kind.byte_width
            self._add(how, self._place(values) // width + array.offset, width, size)

    @contextmanager
    def unless_null(self, array: Any, otherwise: bytes = b"") -> Iterator[None]:
        if not array.null_count:
            yield
            return
        last = self._add(_IF_NULL, self._place(array.buffers()[0]) * 8 + array.offset)
        yield
        if otherwise:
            test, last = last, self._add(_JUMP)
            test[_OPERAND], self._constant = self._label(), otherwise
        last[_OPERAND] = self._label()

    @contextmanager
    def each_item(self, lists: Any) -> Iterator[None]:
        """Within it, a row is one of `lists.values`."""
        assert pa.types.is_large_list(lists.type)
        self.value(_OPEN, lists)
        loop, step = len(self._steps), self._add(_ITEM)
        yield
        self._add(_JUMP, operand=loop)
        step[_OPERAND] = len(self._steps)

    def recursion(self, array: Any, key: Hashable, describe: Callable[[Any], None]) -> None:
        """For a pooled column; all must share one pool. `describe` is given that, once for each `key`."""
        if pa.types.is_dictionary(array.type):
            self._pool, array = array.dictionary, array.indices
        self.value(_CALL, array)
        self._calls.append((self._steps[-1], key, describe))

    def rows(self, count: int) -> Iterator[bytes]:
        self._add(_RETURN)
        entries: dict[Hashable, int] = {}
        for step, key, describe in self._calls:  # The list grows.
            if key not in entries:
                entries[key] = len(self._steps)
                describe(self._pool)
                self._add(_RETURN)
            step[_OPERAND] = entries[key]
        self._calls.clear()  # They refer to this object, whose buffers must not wait for the collector.
        return chain.from_iterable(self._runs(count))

    def _runs(self, count: int) -> Iterator[NDArray[Any]]:
        data = np.empty(self._size + BLOCK_BYTES, np.uint8)
        for at, buffer in self._buffers:
            data.data[at : at + len(buffer)] = buffer
        inputs = np.array(self._steps), views(data)
        stack, offsets = np.empty((4 * MAX_DEPTH, 3), np.int64), np.zeros(count + 1, np.int64)
        done, out = 0, np.empty(_RUN_BYTES, np.uint8)
        while done < count:
            if written := _serialize(*inputs, stack, done, count, out, offsets):
                buffers = [None, pa.py_buffer(offsets), pa.py_buffer(out)]
                yield pa.Array.from_buffers(_TEXTS[1], written, buffers).to_numpy(zero_copy_only=False)
                done += written
            else:
                out = np.empty(4 * len(out), np.uint8)

    def _place(self, buffer: Any) -> int:
        """Where the kernel will find it. Each buffer starts on a multiple of the widest value's size."""
        at = self._size
        if buffer:
            self._buffers.append((at, memoryview(buffer).cast("B")))
            self._size += len(buffer) + 15 & -16
        return at

    def _add(self, action: int, values: int = 0, width: int = 0, operand: int = 0) -> list[int]:
        constant, self._constant = self._constant, b""
        self._steps.append([action, self._place(constant), len(constant), values, width, operand])
        return self._steps[-1]

    def _label(self) -> int:
        """The next step, as the target of a jump. A constant that is waiting belongs before it."""
        if self._constant:
            self._add(_JUMP, operand=len(self._steps) + 1)
        return len(self._steps)


@kernel
def _serialize(
    steps: Table, inputs: Views, stack: Table, first: int, count: int, out: Bytes, offsets: Int64s
) -> int:
    """Writes the rows from `first` on, and returns how many fitted."""
    (data, ints, words), at = inputs, 0
    for done in range(count - first):
        row, next_step, top = first + done, 0, 0
        while True:
            step, next_step = steps[np.uint64(next_step)], next_step + 1
            action, width, operand, place = step[_ACTION], step[_WIDTH], step[_OPERAND], step[_VALUES] + row
            if at + step[_CONSTANT_SIZE] + _SPARE_BYTES > len(out):
                return done
            if top + 1 == len(stack):
                raise OverflowError("a value is nested too deeply")
            at = copy_bytes(data, step[_CONSTANT], step[_CONSTANT_SIZE], out, at)
            if action in (SIZED_BY_VARINT, _BYTES):
                begin = words[np.uint64(place)]
                size = words[np.uint64(place + 1)] - begin
                if at + size + _SPARE_BYTES > len(out):
                    return done
                if action != _BYTES:
                    at = _varint(size, out, at)
                at = copy_bytes(data, operand + begin, size, out, at)
            elif action == VARINT:
                at = _varint(int(ints[np.uint64(place)] if width == 4 else words[np.uint64(place)]), out, at)
            elif action in (_IF_NULL, _BOOLEAN):
                bit = np.int64(data[np.uint64(place >> 3)]) >> (place & 7) & 1
                if action == _BOOLEAN:
                    out[at], at = bit, at + 1
                elif not bit:
                    next_step = operand
            elif action == _JUMP:
                next_step = operand
            elif action == AS_STORED:
                at = copy_bytes(data, place * width, width, out, at)
            elif action == BIG_ENDIAN:
                if at + operand > len(out):
                    return done
                at = _big_endian(words[2 * place + 1], words[2 * place], operand, out, at)
            elif action == ITEM_COUNT:
                if words[place + 1] > words[place]:
                    at = _varint(words[place + 1] - words[place], out, at)
            elif action == _OPEN:
                top += 1
                stack[top, 0], stack[top, 1], stack[top, 2] = row, words[place], words[place + 1]
            elif action == _ITEM:
                row = stack[top, 1]
                stack[top, 1] += 1
                if row == stack[top, 2]:
                    row, top, next_step = stack[top, 0], top - 1, operand
            elif action == _CALL:
                top += 1
                stack[top, 0], stack[top, 1] = row, next_step
                row, next_step = words[place], operand
            elif top:
                row, next_step, top = stack[top, 0], stack[top, 1], top - 1
            else:
                break
        offsets[done + 1] = at
    return count - first


@subroutine
def _varint(number: int, out: Bytes, at: int) -> int:
    rest = number << 1 ^ number >> 63
    while rest >> 7:
        out[np.uint64(at)] = rest | 128
        rest, at = rest >> 7 & 2**57 - 1, at + 1
    out[np.uint64(at)] = rest
    return at + 1


@subroutine
def _big_endian(high: int, low: int, size: int, out: Bytes, at: int) -> int:
    if size < 0:
        # The bits of its magnitude, and one for the sign.
        upper, lower, bits = high, low, 0
        if high < 0:
            upper, lower = ~high + (low == 0), int(np.int64(~np.uint64(low) + np.uint64(1)))
        while upper or lower:
            upper, lower, bits = upper >> 1, upper << 63 | lower >> 1 & 2**63 - 1, bits + 1
        size = bits // 8 + 1
        at = _varint(size, out, at)
    for place in range(size - 1, -1, -1):
        out[at + place] = low
        high, low = high >> 8, high << 56 | low >> 8 & 2**56 - 1
    return at + size
