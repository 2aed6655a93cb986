"""The kernel that writes Avro rows as Protobuf. Headrace wrote the rows, so each list is one block."""

import numpy as np

from headrace.core.kernels import Bytes, Int64s, ReadOnlyBytes, Table, brief_kernel, copy_bytes, subroutine
from headrace.core.words import load_word, store_word
from headrace.schemas.avro.primitives import read_varint
from headrace.schemas.protobuf import wire as w
from headrace.schemas.protobuf.scalars import write_time


@brief_kernel
def from_rows(
    data: ReadOnlyBytes,
    offsets: Int64s,
    first: int,
    tables: w.Tables,
    out: Bytes,
    results: Table,
    prefix: ReadOnlyBytes,
    stack: Table,
) -> int:
    """Returns the first job from `first` on for which there was no room."""
    for job in range(first, len(offsets) - 1):
        to = results[job, w.END]
        if to + len(prefix) > len(out):
            return job
        for place in range(len(prefix)):
            out[to + place] = prefix[place]
        end, step = _write(data, offsets[job], offsets[job + 1], tables, stack, out, to + len(prefix))
        if end == w.NO_ROOM:
            return job
        result = results[job + 1]
        result[w.END], result[w.FAULT], result[w.STEP] = max(to, end), min(end, 0), step
    return len(offsets) - 1


@subroutine
def _write(
    data: ReadOnlyBytes, at: int, end: int, tables: w.Tables, stack: Table, out: Bytes, to: int
) -> tuple[int, int]:
    """Where the record ends, or a fault and its step. `left` items remain, or -1 before a field begins."""
    steps = tables[0]
    here, last, left = steps[0, w.FIRST], steps[0, w.FIRST] + steps[0, w.COUNT], -1
    holder = depth = oneof = began = packed = 0
    while here < last or depth:
        if to + w.SPARE_BYTES > len(out):
            return w.NO_ROOM, 0
        if here == last:
            step, depth = steps[np.uint64(holder)], depth - 1
            is_group = step[w.WIRE] == w.GROUP
            to = _tag(step, w.END_GROUP, out, to) if is_group else _close(out, began, to)
            here, frame = holder, stack[np.uint64(depth)]
            holder, last, left, oneof, began = frame[0], frame[1], frame[2], frame[3], frame[4]
            continue
        step = steps[np.uint64(here)]
        action, label, is_packed = step[w.ACTION], step[w.LABEL], step[w.FLAGS] & w.PACKED
        if left < 0:
            left, at = read_varint(data, at, end, 64) if label in (w.OPTIONAL, w.REPEATED) else (1, at)
            if not left:
                here, left = here + 1, -1
                continue
            if step[w.ONEOF] and step[w.ONEOF] == oneof:
                return w.SECOND_MEMBER, here
            oneof = step[w.ONEOF]  # The members of one are declared together.
            if is_packed:
                to = packed = _tag(step, w.SIZED, out, to) + 1
        start, left = to, left - 1
        if left >= 0:
            to = to if is_packed else _tag(step, step[w.WIRE], out, to)
            if action == w.DECIMAL:
                size, at = read_varint(data, at, end, 64)
                if to + size + w.SPARE_BYTES > len(out):
                    return w.NO_ROOM, 0
                out[to + 1], begin = 1 << 3 | w.SIZED, to + 1
                to, at = copy_bytes(data, at, size, out, w.write_varint(size, out, to + 2)), at + size
                out[to] = 3 << 3 | w.VARINT
                to = _close(out, begin, w.write_varint(step[w.SCALE], out, to + 1))
            elif action >= w.TIMESTAMP:
                number, at = read_varint(data, at, end, 64)
                to = _close(out, to + 1, write_time(action, number, out, to + 1))
            elif action >= w.MESSAGE:
                if depth == len(stack):
                    return w.TOO_DEEP, here
                frame, depth, to = stack[np.uint64(depth)], depth + 1, to + (step[w.WIRE] == w.SIZED)
                frame[0], frame[1], frame[2], frame[3], frame[4] = holder, last, left, oneof, began
                holder, here, last = here, step[w.FIRST], step[w.FIRST] + step[w.COUNT]
                left, oneof, began = -1, 0, to
                continue
            else:
                raw, at = (
                    read_varint(data, at, end, 64) if action >= w.BYTES else _raw(data, at, end, step, tables)
                )
                if at < 0 or (action >= w.BYTES and not 0 <= raw <= end - at):
                    return w.BAD_VALUE, here
                if step[w.WIRE] in (w.FIXED32, w.FIXED64):
                    store_word(out, to, raw)
                    to += 4 if step[w.WIRE] == w.FIXED32 else 8
                else:
                    to = w.write_varint(raw, out, to)
                if action >= w.BYTES:
                    if to + raw + w.SPARE_BYTES > len(out):
                        return w.NO_ROOM, 0
                    to, at = copy_bytes(data, at, raw, out, to), at + raw
                if label == w.IMPLICIT and not raw and steps[np.uint64(holder), w.ACTION] != w.ENTRY:
                    to = start
        if left <= 0:
            to = _close(out, packed, to) if is_packed else to
            here, left, at = here + 1, -1, at + (label == w.REPEATED)
    return to, 0


@subroutine
def _raw(data: ReadOnlyBytes, at: int, end: int, step: Int64s, tables: w.Tables) -> tuple[int, int]:
    """A number as it is on the wire, and where it ends in the row; or a fault if its type cannot hold it."""
    action = step[w.ACTION]
    if action == w.REAL:
        return w.read_value(data, at, end, step[w.WIRE])
    if action == w.BOOL:
        word = load_word(data, at)
        if not step[w.FLAGS] & w.KEY:
            return word & 1, at + 1
        true = word & 2**40 - 1 == w.TRUE
        return int(true), at + 5 if true else at + 6 if word & 2**48 - 1 == w.FALSE else w.BAD_VALUE
    begin = at
    number, at = read_varint(data, at, end, 64)
    if action == w.ENUM:
        for symbol in tables[0][step[w.FIRST] : step[w.FIRST] + step[w.COUNT]]:
            if symbol[w.COUNT] == at + number - begin and _starts(data, begin, tables[2], symbol):
                return int(symbol[w.NUMBER]), at + number
    if action == w.ENUM or step[w.FLAGS] & w.KEY:
        number, at = _from_text(data, at, at + number, action == w.UINT64)
    elif action == w.UINT64:
        size, number, fits = number, 0, data[at] < 128
        for place in range(at, at + size):
            number, fits = number << 8 | int(np.int64(data[place])), fits and not number >> 56
        at = at + size if fits else w.BAD_VALUE
    narrow = action in (w.INT32, w.SINT32, w.ENUM) and not -(2**31) <= number < 2**31
    if narrow or (action == w.UINT32 and number >> 32) or step[w.FLAGS] & w.CLOSED:
        return 0, w.BAD_VALUE
    return w.zigzag(number) if action in (w.SINT32, w.SINT64) else number, at


@subroutine
def _starts(data: ReadOnlyBytes, at: int, symbols: ReadOnlyBytes, symbol: Int64s) -> bool:
    for done in range(0, symbol[w.COUNT], 8):
        different = load_word(data, at + done) ^ load_word(symbols, symbol[w.FIRST] + done)
        if different << 8 * max(done + 8 - symbol[w.COUNT], 0):
            return False
    return True


@subroutine
def _from_text(data: ReadOnlyBytes, at: int, end: int, unsigned: bool) -> tuple[int, int]:
    """Only as a number is written, so that two keys of a map are never one number."""
    negative = int(data[at] == w.MINUS and not unsigned)
    number, most = np.uint64(0), ~np.uint64(0) if unsigned else np.uint64(2**63 - 1) + np.uint64(negative)
    fits = at + negative < end and (data[at + negative] != w.ZERO or end - at == 1)
    for place in range(at + negative, end):
        digit = np.uint64(data[place]) - np.uint64(w.ZERO)
        fits &= digit <= np.uint64(9) and number <= (most - digit) // np.uint64(10)
        number = number * np.uint64(10) + digit
    return int(np.int64(~number + np.uint64(1) if negative else number)), end if fits else w.BAD_VALUE


@subroutine
def _tag(step: Int64s, wire: int, out: Bytes, to: int) -> int:
    return w.write_varint(step[w.NUMBER] << 3 | wire, out, to)


@subroutine
def _close(out: Bytes, begin: int, end: int) -> int:
    """Writes the size of some bytes, for which one byte was left before them."""
    more = 0
    while end - begin >> 7 * more + 7:
        more += 1
    for place in range(end - 1 if more else 0, begin - 1, -1):
        out[np.uint64(place + more)] = out[np.uint64(place)]
    w.write_varint(end - begin, out, begin - 1)
    return end + more
