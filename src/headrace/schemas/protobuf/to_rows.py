"""The kernel that checks Protobuf records and writes them as Avro rows.

Fields come in any order, and again, so it first parses a record into *cells*, as a stock parser would into
objects. A message's first cell links its unknown fields. A field has two: its value or where its bytes begin,
and where it ends. Those of a repeated field are its first and last item. The first cells of all stay zero, as
an empty message.

What counts in a fingerprint and has no place in a row becomes an *extra*. Their hashes are stored, as part of
fingerprints, so a change to them needs a new version.
"""

import numpy as np

from headrace.core.kernels import Bytes, Int64s, ReadOnlyBytes, Table, copy_bytes, kernel, subroutine
from headrace.core.words import load_word, store_word
from headrace.schemas.avro.primitives import UTF8, check_text, is_utf8
from headrace.schemas.model.types import MAX_DEPTH
from headrace.schemas.protobuf import wire as w
from headrace.schemas.protobuf.scalars import DECIMAL_BYTES, partial_date, read_decimal, read_time

#: The members of an extra. Its NUMBER is that of an unknown field in the step's message, or one of the next.
STEP, NUMBER, HASH = range(3)
#: The step is a date that lacks a part; an added field that is present; or a value with more than its column.
PARTIAL, ADDED, DETAIL = -2, -1, 0
#: The cells of an item, after its two; and of an unknown field, which has its number and hash as those.
_NEXT, _INDEX, _ITEM_CELLS = 2, 3, 4
#: Each further byte of a symbol or a default counts as a cell, since the record does not pay for it.
_FREE_SYMBOL_BYTES = 128
STACK_SHAPE = MAX_DEPTH + 2, 8
#: The counters of a message's unknown fields, by the last bits of their numbers.
COUNTERS = 4096
#: The cells, how many of them stay zero, the stack, and the counters.
_Memory = tuple[Int64s, int, Table, Int64s]


@subroutine
def most_cells(size: int) -> int:
    """For a record of that many bytes: an empty message of two bytes takes cells for all its fields."""
    return 2**17 + min(128 * size, 2**22 + 4 * size)


@kernel
def to_rows(
    data: ReadOnlyBytes,
    spans: Table,
    first: int,
    tables: w.Tables,
    out: Bytes,
    results: Table,
    extras: Table,
    memory: _Memory,
) -> int:
    """Returns the first job from `first` on for which there was no room."""
    for job in range(first, len(spans)):
        to, count = results[job, w.END], results[job, w.EXTRAS_END]
        most = most_cells(spans[job, 1] - spans[job, 0])
        fault, step = _parse(data, spans[job, 0], spans[job, 1], tables, memory, memory[1] + most)
        if not fault:
            results[job + 1, w.UNDECLARED] = step
            end, step, counted = _write(data, tables, memory, most, out, to, extras, count)
            if end == w.NO_ROOM or counted >= len(extras):
                return job
            fault, to, count = (end, to, count) if end < 0 else (0, end, counted)
        result = results[job + 1]
        result[w.END], result[w.EXTRAS_END], result[w.FAULT], result[w.STEP] = to, count, fault, step
    return len(spans)


@subroutine
def _parse(
    data: ReadOnlyBytes, at: int, end: int, tables: w.Tables, memory: _Memory, limit: int
) -> tuple[int, int]:
    """A fault and its step; or 0, and whether it met a field that the reader does not declare."""
    (steps, slots, _), (cells, block, stack, _) = tables, memory
    holder = depth = undeclared = 0
    used = block + steps[0, w.CELLS]
    _clear(cells, block, used)
    while at < end or depth:
        message, wire, number = steps[np.uint64(holder)], w.END_GROUP, 0
        if at < end:
            number, wire, at = w.read_tag(data, at, end)
        if at < 0 or used > limit:
            return at if at < 0 else w.TOO_MANY_FIELDS, holder
        if wire == w.END_GROUP:
            if number != (message[w.NUMBER] if message[w.WIRE] == w.GROUP else 0):
                return w.BAD_GROUP if number else w.SHORT, holder
            depth -= 1
            holder, block, end = stack[depth, 0], stack[depth, 1], stack[depth, 2]
            continue
        here = message[w.FIRST] + number - 1  # Most messages number their fields from 1, in order.
        if number > message[w.COUNT] or steps[np.uint64(here), w.NUMBER] != number:
            here = w.step_of(slots, message[w.FIRST], number)
        step, stop = steps[np.uint64(here)], -1
        action = step[w.ACTION]
        if step[w.PLAIN] == wire + 1:
            value, at = w.read_value(data, at, end, wire)
            if at < 0 or (action == w.STRING and check_text(data, value, at, UTF8) < 0):
                return at if at < 0 else w.NOT_UTF8, here
            slot = block + step[w.SLOT]
            cells[np.uint64(slot)], cells[np.uint64(slot + 1)] = value, at
            continue
        undeclared |= (here == 0) | step[w.FLAGS] & w.ADDED
        if here and wire == w.SIZED and step[w.LABEL] == w.REPEATED and action <= w.ENUM:
            at, stop = w.read_value(data, at, end, wire)
            if stop < 0:
                return stop, here
            if at == stop:
                continue
            wire = step[w.WIRE]
        elif not here or wire != step[w.WIRE]:
            digest, at = _skip(data, at, end, number, wire, stack, depth)
            if here and wire == w.NO_WIRE_TYPE:
                return w.BAD_VALUE, here
            if at < 0 or message[w.ACTION] == w.ENTRY:
                return at if at < 0 else w.BAD_ENTRY, holder
            used = _add_unknown(cells, block, used, number, digest)
            continue
        if step[w.LABEL] == w.EXCLUDED:
            return w.SECOND_MEMBER, here
        while True:
            value, after = (
                (at, at) if wire == w.GROUP else w.read_value(data, at, end if stop < 0 else stop, wire)
            )
            if after < 0 or used > limit:
                return after if after < 0 else w.TOO_MANY_FIELDS, here
            if not step[w.LOW] <= value <= step[w.HIGH]:
                return w.MISREAD, here
            if (
                action == w.STRING
                and not step[w.FLAGS] & w.UNCHECKED
                and check_text(data, value, after, UTF8) < 0
            ):
                return w.NOT_UTF8, here
            at = after
            if step[w.FLAGS] & w.CLOSED and not w.step_of(slots, step[w.FIRST], value):
                used = _add_unknown(cells, block, used, number, _mix(w.VARINT, value))
            else:
                slot, used = _slot(step, cells, block, used)
                if action < w.MESSAGE:
                    cells[np.uint64(slot)], cells[np.uint64(slot + 1)] = value, at
                    if at < stop:
                        continue
                    break
                if not cells[slot]:
                    _clear(cells, used, used + step[w.CELLS])
                    cells[slot], cells[slot + 1], used = used, 1, used + step[w.CELLS]
                stack[depth, 0], stack[depth, 1], stack[depth, 2] = holder, block, end
                holder, block, depth = here, cells[slot], depth + 1
                at, end = value, end if wire == w.GROUP else at
                if depth > MAX_DEPTH:
                    return w.TOO_DEEP, here
            if at >= stop:
                break
    return 0, undeclared


@subroutine
def _clear(cells: Int64s, begin: int, end: int) -> None:
    for cell in range(begin, end):
        cells[np.uint64(cell)] = 0


@subroutine
def _slot(step: Int64s, cells: Int64s, block: int, used: int) -> tuple[int, int]:
    """Where a field's next value goes, and how many cells are then used."""
    slot = block + step[w.SLOT]
    if step[w.LABEL] == w.REPEATED:
        last = cells[np.uint64(slot + 1)]
        cells[used], cells[used + _NEXT], cells[used + _INDEX] = 0, 0, cells[last + _INDEX] + 1
        cells[last + _NEXT if last else slot] = cells[slot + 1] = used
        return used, used + _ITEM_CELLS
    if step[w.ONEOF]:
        other, cells[block + step[w.ONEOF]] = cells[block + step[w.ONEOF]], slot
        if other != slot:
            cells[other] = cells[other + 1] = 0
    return slot, used


@subroutine
def _add_unknown(cells: Int64s, block: int, used: int, number: int, digest: int) -> int:
    cells[used], cells[used + 1], cells[used + _NEXT] = number, digest, cells[block]
    cells[block] = used
    return used + _ITEM_CELLS


@subroutine
def _skip(
    data: ReadOnlyBytes, at: int, end: int, number: int, wire: int, stack: Table, depth: int
) -> tuple[int, int]:
    """An unknown field's hash, and where it ends."""
    digest, level = wire, depth
    while True:
        if wire == w.GROUP:
            stack[level, 0], level = number, level + 1
            at = w.TOO_DEEP if level > MAX_DEPTH else at
        elif wire == w.END_GROUP:
            level -= 1
            at = at if stack[level, 0] == number else w.BAD_GROUP
        else:
            value, at = w.read_value(data, at, end, wire)
            digest = _hash(digest, data, value, at) if wire == w.SIZED else _mix(digest, value)
        if at >= 0 and level > depth:
            number, wire, at = w.read_tag(data, at, end)
            digest = _mix(digest, number << 3 | wire)
        if at < 0 or level == depth:
            return digest, at


@subroutine
def _write(
    data: ReadOnlyBytes,
    tables: w.Tables,
    memory: _Memory,
    cells_left: int,
    out: Bytes,
    to: int,
    extras: Table,
    count: int,
) -> tuple[int, int, int]:
    """Where the row ends, or a fault; the step of that; and the number of extras.

    `place` is a hash of the way to a message. Paths end where a type recurs, which is the step `recursion`.
    """
    (steps, slots, symbols), (cells, block, stack, _) = tables, memory
    here, last = steps[0, w.FIRST], steps[0, w.FIRST] + steps[0, w.COUNT]
    holder = item = depth = place = recursion = began = 0
    while True:
        if to + w.SPARE_BYTES > len(out):
            return w.NO_ROOM, 0, 0
        if here == last:
            if cells[np.uint64(block)]:
                count = _note_unknown(memory, cells[block], recursion or holder, place, extras, count)
                # A closed enum's unknown number takes its map entry with it.
                to = began if steps[holder, w.ACTION] == w.ENTRY else to
            if not depth:
                return to, 0, count
            here, depth = holder, depth - 1
            frame = stack[np.uint64(depth)]
            holder, last, block, item = frame[0], frame[1], frame[2], frame[3]
            place, recursion, began = frame[4], frame[5], frame[6]
            here += item == 0
            continue
        step, start = steps[np.uint64(here)], to
        action, label, flags, slot = step[w.ACTION], step[w.LABEL], step[w.FLAGS], block + step[w.SLOT]
        if flags & w.ADDED and cells[slot + 1] and not item:
            count = _note(extras, count, here, ADDED, 0)
        if label == w.REPEATED:
            slot = item = cells[np.uint64(item + _NEXT if item else slot)]
        value, end = cells[np.uint64(slot)], cells[np.uint64(slot + 1)]
        if label in (w.OPTIONAL, w.REPEATED):  # The second branch of a union, or a block of one item.
            out[np.uint64(to)], to = 2 * (end > 0), to + 1
            if not end:
                here += 1
                continue
        elif label == w.REQUIRED and not end:
            return w.MISSING, here, 0
        if action >= w.MESSAGE:
            frame, depth = stack[np.uint64(depth)], depth + 1
            frame[0], frame[1], frame[2], frame[3] = holder, last, block, item
            frame[4], frame[5], frame[6] = place, recursion, began
            place = _inside(place, step, 0 if action == w.ENTRY else cells[np.uint64(item + _INDEX)])
            recursion = recursion or (here if flags & w.RECURS else 0)
            holder, block, item, began, cells_left = here, value, 0, start, cells_left - step[w.CELLS]
            here, last = step[w.FIRST], step[w.FIRST] + step[w.COUNT]
            if cells_left < 0:
                return w.TOO_MANY_FIELDS, holder, 0
            parts = partial_date(cells[block + 1 :]) if action == w.DATE else 0
            if parts and label in (w.OPTIONAL, w.REPEATED):  # It becomes a null, or no item.
                count = _note(extras, count, recursion or holder, PARTIAL, _mix(place, parts))
                out[start], to, here = 0, start + (label == w.OPTIONAL), last
            elif action == w.DECIMAL:
                if to + 2 * DECIMAL_BYTES > len(out):
                    return w.NO_ROOM, 0, 0
                to, here = read_decimal(data, cells[block + 1 :], step[w.SCALE], out, to), last
            elif action >= w.TIMESTAMP:
                number, nanos = read_time(action, cells[block + 1 :])
                to, here = w.write_varint(w.zigzag(number), out, to) if nanos >= 0 else w.BAD_TIME, last
                if nanos:
                    count = _note(extras, count, recursion or holder, DETAIL, _mix(place, nanos))
            if to < 0:
                return to, holder, 0
            continue
        known = w.step_of(slots, step[w.FIRST], value) if action == w.ENUM else 0
        if label == w.DEFAULTED and not end:
            known = step[w.DEFAULT]
        if known:
            symbol = steps[np.uint64(known)]
            cells_left -= max(0, symbol[w.COUNT] - _FREE_SYMBOL_BYTES)
            if cells_left < 0 or to + symbol[w.COUNT] + w.SPARE_BYTES > len(out):
                return w.TOO_MANY_FIELDS if cells_left < 0 else w.NO_ROOM, here, 0
            to = copy_bytes(symbols, symbol[w.FIRST], symbol[w.COUNT], out, to)
        elif action >= w.BYTES:
            if to + 3 * (end - value) + w.SPARE_BYTES > len(out):
                return w.NO_ROOM, 0, 0
            if flags & w.UNCHECKED and check_text(data, value, end, UTF8) < 0:
                to = _write_replaced(data, value, end, out, to)
                digest = _hash(_inside(place, step, cells[item + _INDEX]), data, value, end)
                count = _note(extras, count, recursion or here, DETAIL, digest)
            else:
                to = copy_bytes(data, value, end - value, out, w.write_varint(2 * (end - value), out, to))
        else:
            to = _write_number(step, value, out, to)
        if flags & w.KEY:
            place = _hash(place, out, start, to)
        here += item == 0


@subroutine
def _write_number(step: Int64s, raw: int, out: Bytes, to: int) -> int:
    action = step[w.ACTION]
    if action == w.REAL:
        store_word(out, to, raw)
        return to + (4 if step[w.WIRE] == w.FIXED32 else 8)
    if action in (w.INT32, w.ENUM, w.UINT32, w.SINT32):
        raw = w.int32(raw) if action in (w.INT32, w.ENUM) else raw & 0xFFFFFFFF
    number = (raw >> 1 & 2**63 - 1) ^ -(raw & 1) if action in (w.SINT32, w.SINT64) else raw
    if step[w.FLAGS] & w.KEY or action == w.ENUM:
        return _write_as_text(action, number, out, to)
    if action == w.BOOL:
        out[np.uint64(to)] = number != 0
        return to + 1
    if action != w.UINT64:
        return w.write_varint(w.zigzag(number), out, to)
    out[to], out[to + 1] = 2 * 9, 0  # A decimal of nine bytes.
    for place in range(8):
        out[to + 9 - place] = number >> 8 * place
    return to + 10


@subroutine
def _write_as_text(action: int, number: int, out: Bytes, to: int) -> int:
    if action == w.BOOL:
        store_word(out, to, w.TRUE if number else w.FALSE)
        return to + (5 if number else 6)
    negative = number < 0 and action != w.UINT64
    left = rest = np.uint64(~number) + np.uint64(1) if negative else np.uint64(number)
    size = 1 + negative
    while left > np.uint64(9):
        left, size = left // np.uint64(10), size + 1
    out[to], out[to + 1] = 2 * size, w.MINUS
    for place in range(to + size, to + negative, -1):
        out[place], rest = np.uint64(w.ZERO) + rest % np.uint64(10), rest // np.uint64(10)
    return to + 1 + size


@subroutine
def _write_replaced(data: ReadOnlyBytes, at: int, end: int, out: Bytes, to: int) -> int:
    """Text with U+FFFD for each byte that is not UTF-8. Its size takes five bytes, padded as Avro allows."""
    begin = stop = to + 5
    while at < end:
        size = 1 if data[at] < 0xC0 else 2 if data[at] < 0xE0 else 3 if data[at] < 0xF0 else 4
        sound = is_utf8(data, at, min(at + size, end))
        store_word(out, stop, load_word(data, at) if sound else 0xBDBFEF)
        at, stop = at + (size if sound else 1), stop + (size if sound else 3)
    for place in range(5):
        out[to + place] = 2 * (stop - begin) >> 7 * place & 127 | 128 * (place < 4)
    return stop


@subroutine
def _note_unknown(memory: _Memory, first: int, step: int, place: int, extras: Table, count: int) -> int:
    """The order of unknown fields counts only among those of one number."""
    cells, counters, field = memory[0], memory[3], first
    while field:
        counters[cells[field] % COUNTERS], field = 0, cells[field + _NEXT]
    while first:
        number = cells[first]
        counters[number % COUNTERS] += 1
        digest = _mix(_mix(place, counters[number % COUNTERS] << 32 | number), cells[first + 1])
        count, first = _note(extras, count, step, number, digest), cells[first + _NEXT]
    return count


@subroutine
def _note(extras: Table, count: int, step: int, number: int, digest: int) -> int:
    """What does not fit is counted."""
    extra = extras[min(count, len(extras) - 1)]
    extra[STEP], extra[NUMBER], extra[HASH] = step, number, digest
    return count + 1


@subroutine
def _inside(place: int, step: Int64s, index: int) -> int:
    return _mix(place, index << 32 | step[w.NUMBER])


@subroutine
def _hash(state: int, data: ReadOnlyBytes, at: int, end: int) -> int:
    state = _mix(state, end - at)
    while at < end:
        state, at = _mix(state, load_word(data, at) << 8 * max(at + 8 - end, 0)), at + 8
    return state


@subroutine
def _mix(state: int, word: int) -> int:
    bits = np.uint64(state) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1) ^ np.uint64(word)
    for _ in range(2):
        bits = (bits ^ bits >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    return int(np.int64(bits ^ bits >> np.uint64(32)))
