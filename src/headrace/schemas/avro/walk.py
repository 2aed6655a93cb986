"""The kernel that walks Avro records by a table of steps, which `avro.steps` makes from a pair of schemas.

One pass checks each record, fills the columns that the table names, and writes the record's canonical form.
"""

import numpy as np

from headrace.core.kernels import Bytes, Int64s, ReadOnlyBytes, Table, copy_bytes, kernel, subroutine
from headrace.core.words import load_word, store_word
from headrace.schemas.avro.parsing import MAX_TYPES
from headrace.schemas.model.form_writer import (
    SIZED_PREFIX,
    UnknownKeys,
    close_record,
    record_key,
    sort_entries,
    write_double,
    write_sized,
)
from headrace.schemas.model.types import MAX_DEPTH

#: How many more array items than bytes a record may hold. Only nulls and empty records take no bytes.
MAX_EMPTY_ITEMS = 1000
#: How many fields that take no bytes a record may hold for each byte, beyond those of the widest schema.
EMPTY_FIELDS_A_BYTE = 8

#: The members of a step. It reads one value into COLUMN, and goes on to step NEXT. TAG is the first byte of
#: the value's form, or 0 if it is to have none. MARK is 1 where a field or a map's entry starts in the form.
ACTION, NEXT, COLUMN, TAG, MARK, MODE, SIZE, LOW, HIGH, TIMES, PER = range(11)
#: The actions, with what each makes of the other members. LEVEL and TARGET are other names of LOW and HIGH.
(
    BRANCH,  # Goes to one of the SIZE steps that `choices` lists from TARGET on.
    INTEGER,  # Of SIZE bits, from LOW to HIGH. It is stored as MODE, multiplied by TIMES / PER.
    FLOAT,  # SIZE bytes, stored as MODE.
    BOOLEAN,
    ENUM,  # `choices` has, from TARGET on, each of the SIZE symbols as a constant for column and for form.
    SIZED,  # SIZE bytes, or as many as a prefix says if SIZE is -1. MODE says what they must be.
    DECIMAL,  # Sized likewise, within two constants of HIGH bytes at LOW. It gains TIMES zeros, or loses PER.
    DECIMAL_TEXT,  # The same, but stored as text. In both, MODE is the scale.
    LABEL,  # Adds the constant of SIZE bytes at LOW to the form.
    RECORD,  # At depth LEVEL, with SIZE fields that take no bytes.
    CLOSE,  # Orders the last SIZE fields of the form, by the TIMES entries of `choices` from TARGET on.
    LIST,  # Opens an array or map at depth LEVEL. NEXT is its ITEM step.
    ITEM,  # Goes to step TARGET for another item, which counts as SIZE, or closes the list.
    CALL,  # A recursion at depth LEVEL, which counts as SIZE items. Its record is step TARGET.
    RETURN,
    REJECT,
) = range(16)
LEVEL, TARGET = LOW, HIGH
#: The modes of a number.
INT32, INT64, FLOAT32, FLOAT64 = range(4)
#: The modes of sized bytes. A UUID is in lower case in the form; BINARY_UUID is stored as text.
ANY, UTF8, UUID_AS_TEXT, UUID, BINARY_UUID = range(5)
#: The modes of an ITEM. A map's keys are sorted in the form to find any repeat, and KEYS then drops them.
UNSORTED, SORTED, KEYS = range(3)

#: Why the walk of a record ended early. Each takes the place of a position.
(
    SHORT,
    OVER_32_BITS,
    OVER_64_BITS,
    NEGATIVE_LENGTH,
    NO_SUCH_BRANCH,
    NO_SUCH_VALUE,
    OUT_OF_RANGE,
    NOT_UTF8,
    NOT_UUID,
    EMPTY_DECIMAL,
    TOO_DEEP,
    TOO_MANY_ITEMS,
    TOO_MANY_EMPTY_FIELDS,
    WRONG_BLOCK_SIZE,
    TRAILING_BYTES,
    UNRESOLVED,
    NO_ROOM,
) = range(-17, 0)

#: The members of a column: where its three buffers start in the output, how many bytes or items it has so
#: far and has room for, and how many offsets it has.
VALIDITY, VALUES, TEXT, USED, ROOM, OFFSETS = range(6)
#: The ROOM of NO_COLUMN is 1 until a column overflows; the walk then only measures. POOL counts the records
#: inside recursions.
NO_COLUMN, POOL = range(2)
#: The members of a job, which is a record to walk. One that fails gets the reason as its ENTRY, the step as
#: its BEGIN, and as its END how many bytes were left over.
BEGIN, END, ENTRY, BYTES = range(4)
#: The members of a frame on the stack. That of a call has the step and the depth to return to.
_ROW, _LEFT, _BLOCK_END, _MARKED = range(4)
_RETURN_STEP, _RETURN_DEPTH = _LEFT, _BLOCK_END
STACK_SHAPE = MAX_DEPTH + 2, 4
#: Forms are written in runs of this size, which stay in the processor's cache.
RUN_BYTES = 2**18
#: What a step may write beyond a form's limit, and read beyond the data or the constants.
SPARE_BYTES = 128
_UUID_CHARACTERS = 36
#: Room for the text of the widest decimal, and as much for its digits.
_DECIMAL_BYTES = 1024
#: Where a value goes: the output, the column and the row; and whether to write it, or only to measure it.
_Cell = tuple[Bytes, Int64s, int, bool]


@kernel
def walk(
    data: ReadOnlyBytes,
    jobs: Table,
    first: int,
    records: int,
    prefix: int,
    steps: Table,
    choices: Int64s,
    constants: ReadOnlyBytes,
    columns: Table,
    output: Bytes,
    stack: Table,
    marks: Int64s,
    forms: Bytes,
    offsets: Int64s,
    unknown: UnknownKeys,
) -> int:
    """Walks the jobs from `first` on until a run of `forms` is full. Returns the next job, or -1 at the end.

    It adds a job for each record inside a recursion, so that the pool's rows are written in order.
    """
    job, written, filling = first, 0, columns[NO_COLUMN, ROOM] > 0
    while written < RUN_BYTES and job < records + (columns[POOL, USED] if filling else 0):
        at, end, next_step = jobs[job, BEGIN], jobs[job, END], jobs[job, ENTRY]
        row, items_left = job if job < records else job - records, jobs[job, BYTES] + MAX_EMPTY_ITEMS
        empty_left = MAX_TYPES + EMPTY_FIELDS_A_BYTE * (jobs[job, BYTES] + prefix)
        to, limit = written, written + len(forms) - RUN_BYTES - SPARE_BYTES
        here = top = depth = calls = marked = 0
        while at >= 0:
            here, step = next_step, steps[np.uint64(next_step)]
            action, next_step, tag, mode = step[ACTION], step[NEXT], step[TAG], step[MODE]
            column, kept = columns[np.uint64(step[COLUMN])], step[COLUMN] > 0 and not (calls and filling)
            if to > limit or 2 * marked + 4 > len(marks):
                at = NO_ROOM
                break
            marks[np.uint64(marked)], forms[np.uint64(to)] = to, tag
            marked += step[MARK]
            if action == SIZED:
                begin, at = _span(data, at, end, step[SIZE])
                size = at - begin
                at = _checked(data, begin, at, mode) if to + size <= limit or not tag else NO_ROOM
                if at < 0:
                    break
                if mode == BINARY_UUID:
                    _write_uuid(data, begin, forms, to + SIZED_PREFIX)
                    if kept:
                        cell = output, column, row, filling
                        filling = _append(forms, to + SIZED_PREFIX, _UUID_CHARACTERS, cell)
                    if tag:
                        to += SIZED_PREFIX + _UUID_CHARACTERS
                else:
                    if kept:
                        filling = _append(data, begin, size, (output, column, row, filling))
                    if tag:
                        to = write_sized(data, begin, size, forms, to)
                    if tag and mode == UUID:
                        for place in range(to - _UUID_CHARACTERS, to, 8):
                            store_word(forms, place, load_word(forms, place) | 0x2020202020202020)
            elif action == INTEGER:
                number, at = _varint(data, at, end, step[SIZE])
                if at >= 0 and not step[LOW] <= number <= step[HIGH]:
                    at = OUT_OF_RANGE
                if step[PER] > 1:
                    number, at = number // step[PER], UNRESOLVED if number % step[PER] else at
                bits = _integer_bits(number * step[TIMES], mode)
                to = _put_number(bits, mode, tag, forms, to, (output, column, row, kept and filling))
            elif action == BRANCH:
                index, at = _index(data, at, end, step[SIZE], NO_SUCH_BRANCH)
                next_step = choices[np.uint64(step[TARGET] + index)]
                continue
            elif action == FLOAT:
                bits = _float_bits(load_word(data, at), step[SIZE], mode)
                at = at + step[SIZE] if step[SIZE] <= end - at else SHORT
                to = _put_number(bits, mode, tag, forms, to, (output, column, row, kept and filling))
            elif action == CLOSE:
                marked -= step[SIZE]
                fields = marks, marked, step[SIZE], choices, step[TARGET], step[TIMES], constants
                to = close_record(forms, to, limit, fields, unknown, record_key(at, depth + step[LEVEL]))
                continue
            elif action == ITEM:
                frame = stack[np.uint64(top)]
                if frame[_LEFT] == 0:
                    at = _next_block(data, at, end, frame, items_left // step[SIZE])
                    items_left -= frame[_LEFT] * step[SIZE]
                if frame[_LEFT]:
                    frame[_LEFT] -= 1
                    row, next_step = column[USED], step[TARGET]
                    if kept:
                        filling = _claim(column, 1, filling)
                    continue
                row, top = frame[_ROW], top - 1
                if kept and filling:
                    store_word(output, column[VALUES] + 8 * row + 8, column[USED])
                if mode != UNSORTED and at >= 0:
                    count, marked = marked - frame[_MARKED], frame[_MARKED]
                    if 2 * to - marks[marked] > limit:
                        at = NO_ROOM
                    elif not sort_entries(forms, marks, marked, count):
                        at = UNRESOLVED
                    to = marks[marked] if mode == KEYS else to
                forms[np.uint64(to)] = tag
                to += tag > 0
                continue
            elif action == LABEL:
                if to + step[SIZE] > limit:
                    at = NO_ROOM
                    break
                to = copy_bytes(constants, step[LOW], step[SIZE], forms, to)
            elif action == BOOLEAN:
                byte = np.int64(data[np.uint64(at)])
                at = SHORT if at >= end else NO_SUCH_VALUE if byte > 1 else at + 1
                forms[np.uint64(to + 1)] = byte
                to += 2 * (tag > 0)
                if kept and filling:
                    output[np.uint64(column[VALUES] + (row >> 3))] |= byte << (row & 7)
            elif action == ENUM:
                index, at = _index(data, at, end, step[SIZE], NO_SUCH_VALUE)
                symbol = step[TARGET] + 4 * index
                if at >= 0 and (choices[symbol] < 0 or (tag and to + choices[symbol + 3] > limit)):
                    at = UNRESOLVED if choices[symbol] < 0 else NO_ROOM
                if at < 0:
                    break
                if kept:
                    cell = output, column, row, filling
                    filling = _append(constants, choices[symbol], choices[symbol + 1], cell)
                if tag:
                    to = write_sized(constants, choices[symbol + 2], choices[symbol + 3], forms, to)
            elif action in (DECIMAL, DECIMAL_TEXT):
                begin, at = _span(data, at, end, step[SIZE])
                if at >= 0:
                    at = _decimal(data, begin, at, step, constants, forms, to + 1)
                if action == DECIMAL:
                    if kept and filling:
                        store_word(output, column[VALUES] + 16 * row, load_word(forms, to + 1))
                        store_word(output, column[VALUES] + 16 * row + 8, load_word(forms, to + 9))
                    forms[np.uint64(to + 17)], size = mode, 18
                elif at >= 0 and to + 2 * _DECIMAL_BYTES <= limit:
                    size = _write_decimal(data, begin, at, step[TIMES], mode, forms, to + SIZED_PREFIX)
                    if kept:
                        filling = _append(forms, to + SIZED_PREFIX, size, (output, column, row, filling))
                    size += SIZED_PREFIX
                else:
                    at, size = at if at < 0 else NO_ROOM, 0
                to += size if tag else 0
            elif action in (RECORD, LIST):
                empty_left -= step[SIZE]
                if empty_left < 0 or depth + step[LEVEL] > MAX_DEPTH:
                    at = TOO_MANY_EMPTY_FIELDS if empty_left < 0 else TOO_DEEP
                elif action == LIST:
                    top, to = top + 1, to + (tag > 0)
                    frame = stack[np.uint64(top)]
                    frame[_ROW], frame[_LEFT], frame[_BLOCK_END], frame[_MARKED] = row, 0, -1, marked
            elif action == CALL:
                if kept:
                    filling = _claim(columns[POOL], 1, filling)
                if kept and filling:
                    store_word(output, column[VALUES] + 8 * row, columns[POOL, USED] - 1)
                    added = jobs[records + columns[POOL, USED] - 1]
                    added[BEGIN], added[END], added[ENTRY], added[BYTES] = (
                        at,
                        end,
                        step[TARGET],
                        jobs[job, BYTES],
                    )
                top, calls, items_left = top + 1, calls + 1, items_left - step[SIZE]
                stack[top, _RETURN_STEP], stack[top, _RETURN_DEPTH] = next_step, depth
                next_step, depth, at = (
                    step[TARGET],
                    depth + step[LEVEL],
                    at if items_left >= 0 else UNRESOLVED,
                )
            elif action == RETURN and calls:
                next_step, depth = stack[top, _RETURN_STEP], stack[top, _RETURN_DEPTH]
                top, calls = top - 1, calls - 1
            else:
                at = at if action == RETURN else UNRESOLVED
                break
            if kept and filling:
                output[np.uint64(column[VALIDITY] + (row >> 3))] |= 1 << (row & 7)
        if job < records:
            if at == end:
                written = to
            else:
                jobs[job, BEGIN], jobs[job, END] = here, end - at if at >= 0 else 0
                jobs[job, ENTRY] = TRAILING_BYTES if at >= 0 else at
            offsets[job - first + 1] = written
        job += 1
    columns[NO_COLUMN, ROOM] = filling
    if job < records + (columns[POOL, USED] if filling else 0):
        return job
    if filling:
        _close_offsets(columns, output)
    return -1


@subroutine
def _varint(data: ReadOnlyBytes, at: int, end: int, bits: int) -> tuple[int, int]:
    """The number and where it ends; or 0 and a fault."""
    zigzag = shift = 0
    while at < end:
        byte, at = int(np.int64(data[np.uint64(at)])), at + 1
        if shift + 7 > bits and (shift >= bits or (byte < 128 and byte >> bits - shift)):
            return 0, OVER_32_BITS if bits == 32 else OVER_64_BITS
        zigzag |= (byte & 127) << shift
        if byte < 128:
            return (zigzag >> 1 & 2**63 - 1) ^ -(zigzag & 1), at
        shift += 7
    return 0, SHORT


@subroutine
def _index(data: ReadOnlyBytes, at: int, end: int, count: int, fault: int) -> tuple[int, int]:
    index, at = _varint(data, at, end, 32)
    return (index, at) if at < 0 or 0 <= index < count else (0, fault)


@subroutine
def _span(data: ReadOnlyBytes, at: int, end: int, size: int) -> tuple[int, int]:
    """Where the bytes begin and end. For a fault, both are that."""
    if size < 0:
        size, at = _varint(data, at, end, 64)
    if not 0 <= size <= end - at:
        size, at = 0, NEGATIVE_LENGTH if size < 0 else SHORT
    return at, at + size


@subroutine
def _next_block(data: ReadOnlyBytes, at: int, end: int, frame: Int64s, most_items: int) -> int:
    """Ends a block and puts the next in the frame. A negative count of items is followed by their size."""
    if frame[_BLOCK_END] >= 0 and frame[_BLOCK_END] != at:
        return WRONG_BLOCK_SIZE
    count, at = _varint(data, at, end, 64)
    frame[_BLOCK_END] = -1
    if count < 0:
        size, at = _varint(data, at, end, 64)
        frame[_BLOCK_END] = at + size if 0 <= size <= end else end + 1
    if at < 0 or not -most_items <= count <= most_items:
        return at if at < 0 else TOO_MANY_ITEMS
    frame[_LEFT] = abs(count)
    return at


@subroutine
def _checked(data: ReadOnlyBytes, begin: int, end: int, mode: int) -> int:
    """`end` if the bytes are what the mode asks for, or else a fault."""
    if end < 0 or mode in (ANY, BINARY_UUID):
        return end
    seen, at = 0, begin
    while at + 8 <= end:
        seen, at = seen | load_word(data, at), at + 8
    seen |= load_word(data, at) & (1 << 8 * (end - at)) - 1
    if seen & ~0x7F7F7F7F7F7F7F7F and not is_utf8(data, begin, end):
        return NOT_UTF8
    if mode == UTF8:
        return end
    sound = end - begin == _UUID_CHARACTERS
    for place in range(_UUID_CHARACTERS if sound else 0):
        byte = data[np.uint64(begin + place)]
        sound &= byte == 45 if _is_hyphen(place) else (48 <= byte <= 57) | (97 <= byte | 32 <= 102)
    return end if sound else NOT_UUID


@subroutine
def _is_hyphen(place: int) -> bool:
    return (1 << 8 | 1 << 13 | 1 << 18 | 1 << 23) >> place & 1 == 1


@subroutine
def is_utf8(data: ReadOnlyBytes, at: int, end: int) -> bool:
    """As table 3-7 of the Unicode standard has it: no overlong form, no surrogate, nothing past U+10FFFF."""
    while at < end:
        lead, at = data[np.uint64(at)], at + 1
        if lead < 0x80:
            continue
        more = 1 if lead < 0xE0 else 2 if lead < 0xF0 else 3
        if not 0xC2 <= lead <= 0xF4 or more > end - at:
            return False
        low = 0xA0 if lead == 0xE0 else 0x90 if lead == 0xF0 else 0x80
        high = 0x9F if lead == 0xED else 0x8F if lead == 0xF4 else 0xBF
        for _ in range(more):
            if not low <= data[np.uint64(at)] <= high:
                return False
            at, low, high = at + 1, 0x80, 0xBF
    return True


@subroutine
def _write_uuid(data: ReadOnlyBytes, begin: int, out: Bytes, at: int) -> None:
    """As text, after its size."""
    store_word(out, at - 4, _UUID_CHARACTERS)
    half = 2 * begin
    for place in range(_UUID_CHARACTERS):
        if _is_hyphen(place):
            out[at + place] = 45
        else:
            digit, half = data[half >> 1] >> (0 if half & 1 else 4) & 15, half + 1
            out[at + place] = digit + (48 if digit < 10 else 87)


@subroutine
def _decimal(
    data: ReadOnlyBytes, begin: int, end: int, step: Int64s, limits: ReadOnlyBytes, out: Bytes, to: int
) -> int:
    """`end`, or a fault. It writes the number as a 128-bit integer."""
    if begin == end:
        return EMPTY_DECIMAL
    low = high = sign = -1 if data[begin] > 127 else 0
    limit_end, order = step[LOW] + step[HIGH] * (1 - sign), 0
    for left in range(end - begin, 0, -1):
        byte = int(np.int64(data[np.uint64(end - left)]))
        high, low = high << 8 | low >> 56 & 255, low << 8 | byte
        if order == 0 and end - begin >= step[HIGH]:
            order = byte - (int(np.int64(limits[limit_end - left])) if left <= step[HIGH] else sign & 255)
    if order < 0 if sign else order > 0:
        return OUT_OF_RANGE
    if step[PER] > 1:  # The limits are then those of 64 bits.
        low, end = low // step[PER], UNRESOLVED if low % step[PER] else end
    for _ in range(step[TIMES]):
        carry = (low >> 32 & 0xFFFFFFFF) * 10 + ((low & 0xFFFFFFFF) * 10 >> 32) >> 32
        high, low = high * 10 + carry, low * 10
    store_word(out, to, low)
    store_word(out, to + 8, high)
    return end


@subroutine
def _write_decimal(
    data: ReadOnlyBytes, begin: int, end: int, zeros: int, scale: int, out: Bytes, at: int
) -> int:
    """As `types.decimal_text` gives it, after its size, which it returns. It must be within its limits."""
    sign, digits, count = 255 if data[begin] > 127 else 0, at + _DECIMAL_BYTES, 0
    for place in range(begin, end):  # The digits of its magnitude, from the lowest.
        carry, digit = (int(np.int64(data[place])) ^ sign) + (sign > 0 and place == end - 1), 0
        while digit < count or carry:
            carry += 256 * int(np.int64(out[digits + digit])) if digit < count else 0
            out[digits + digit], carry, digit = carry % 10, carry // 10, digit + 1
        count = digit
    out[at], to = 45, at + (sign > 0)
    for place in range(max(count + zeros if count else 0, scale + 1) - 1, -1, -1):
        out[to], out[to + 1] = 48 + (out[digits + place - zeros] if 0 <= place - zeros < count else 0), 46
        to += 2 if 0 < place == scale else 1
    store_word(out, at - 4, load_word(out, at - 4) & -(2**32) | to - at)
    return to - at


@subroutine
def _integer_bits(number: int, mode: int) -> int:
    if mode == FLOAT32:
        return int(np.float32(np.float64(number)).view(np.int32))
    return int(np.float64(number).view(np.int64)) if mode == FLOAT64 else number


@subroutine
def _float_bits(bits: int, size: int, mode: int) -> int:
    if size == 8:
        return bits
    if bits & 0x7FFFFFFF > 0x7F800000:
        bits |= 0x400000  # A NaN becomes quiet, as it does in a Python float.
    return bits if mode == FLOAT32 else _widened(bits)


@subroutine
def _widened(single: int) -> int:
    return int(np.float64(np.int32(single).view(np.float32)).view(np.int64))


@subroutine
def _put_number(bits: int, mode: int, tag: int, forms: Bytes, to: int, cell: _Cell) -> int:
    """Into its column and the form. A number of 32 bits also clears the next row, which comes later."""
    output, column, row, writing = cell
    if writing and mode in (INT32, FLOAT32):
        store_word(output, column[VALUES] + 4 * row, bits & 0xFFFFFFFF)
    elif writing:
        store_word(output, column[VALUES] + 8 * row, bits)
    if mode in (INT32, INT64):
        store_word(forms, to + 1, bits)
    else:
        write_double(_widened(bits) if mode == FLOAT32 else bits, forms, to + 1)
    return to + 9 if tag else to


@subroutine
def _claim(column: Int64s, size: int, filling: bool) -> bool:
    """Whether the columns are still being filled."""
    column[USED] += size
    return filling and bool(column[USED] <= column[ROOM])


@subroutine
def _append(data: ReadOnlyBytes, begin: int, size: int, cell: _Cell) -> bool:
    output, column, row, filling = cell
    if not _claim(column, size, filling):
        return False
    copy_bytes(data, begin, size, output, column[TEXT] + column[USED] - size)
    store_word(output, column[VALUES] + 8 * row + 8, column[USED])
    return True


@subroutine
def _close_offsets(columns: Table, output: Bytes) -> None:
    """A null row was never visited, so it is made to end where the row before it does."""
    for index in range(len(columns)):
        first, last = columns[index, VALUES], 0
        for at in range(first, first + 8 * columns[index, OFFSETS], 8):
            last = max(last, load_word(output, at))
            store_word(output, at, last)
