"""The kernel that walks Avro records by a table of steps, which `avro.columnar` makes from a schema.

A batch is walked twice: first to check each record and to measure the columns, then to fill them. The second
walk takes only the records that passed the first, so it needs no room that was not measured.
"""

import numpy as np

from headrace.core.kernels import Int64s, ReadOnlyBytes, Table, Views, kernel, subroutine
from headrace.schemas.avro.parsing import MAX_TYPES
from headrace.schemas.avro.reference import EMPTY_FIELDS_A_BYTE, MAX_EMPTY_ITEMS
from headrace.schemas.model.types import MAX_DEPTH

#: The members of a step. It reads one value into COLUMN, and goes on to step NEXT. The rest vary by ACTION.
ACTION, NEXT, COLUMN, MODE, SIZE, LOW, HIGH, TIMES, PER = range(9)
#: The actions, with what each makes of those members. LEVEL and TARGET share their places with LOW and HIGH.
(
    BRANCH,  # Goes to one of the SIZE steps that `choices` lists from TARGET on.
    INTEGER,  # At most SIZE bytes, from LOW to HIGH. It is stored as MODE, multiplied by TIMES / PER.
    FLOAT,  # SIZE bytes, stored as MODE.
    BOOLEAN,
    ENUM,  # `choices` has, from TARGET on, where each of the SIZE symbols starts and ends in `symbols`.
    SIZED,  # SIZE bytes, or as many as a prefix says if SIZE is -1. MODE says what they must be.
    DECIMAL,  # Sized in the same way. LOW and HIGH are the halves of its limit. It gains TIMES zeros.
    RECORD,  # At depth LEVEL, with SIZE fields that take no bytes.
    LIST,  # Opens an array or map at depth LEVEL. NEXT is its ITEM step.
    ITEM,  # Goes to step TARGET for another item, which counts as SIZE, or closes the list.
    CALL,  # A recursion at depth LEVEL, which counts as SIZE items. Its record is step TARGET.
    RETURN,
    REJECT,
) = range(13)
LEVEL, TARGET = LOW, HIGH
#: The modes of a number.
INT32, INT64, FLOAT32, FLOAT64 = range(4)
#: The modes of sized bytes. BINARY_UUID is stored as text.
ANY, UTF8, MAP_KEY, UUID, BINARY_UUID = range(5)

#: The members of a column: where its three buffers start in the output, how many bytes or items it has so
#: far, and how many offsets it has. Column POOL counts the records inside recursions.
VALIDITY, VALUES, TEXT, USED, OFFSETS = range(5)
POOL = 0
#: The members of a job, which is a record to walk. The first walk sets the ENTRY of a bad one to -1.
BEGIN, END, ENTRY = range(3)
#: The members of a frame on the stack. That of a call has the step and the depth to return to.
_ROW, _LEFT, _BLOCK_END, _OPENED_AT = range(4)
_RETURN_STEP, _RETURN_DEPTH = _LEFT, _BLOCK_END
STACK_SHAPE = MAX_DEPTH + 2, 4
_NO_LIMIT = 2**40
_UUID_CHARACTERS = 36
#: Where a value goes: the output, the column and the row; and whether to write it, or only to measure it.
_Cell = tuple[Views, Int64s, int, bool]


@kernel
def walk(
    data: ReadOnlyBytes,
    jobs: Table,
    records: int,
    prefix: int,
    steps: Table,
    choices: Int64s,
    symbols: ReadOnlyBytes,
    columns: Table,
    stack: Table,
    keys: Int64s,
    output: Views,
    filling: bool,
) -> int:
    """The first walk returns how many `keys` it wrote. With maps, it needs room for one a byte.

    Each is a hash of a map's key and of the map's place, with the job in its low 32 bits. The second walk
    adds a job for each record inside a recursion, so that the pool's rows are written in order.
    """
    job = key_count = 0
    while job < records + (columns[POOL, USED] if filling else 0):
        at, end, next_step = jobs[job, BEGIN], jobs[job, END], jobs[job, ENTRY]
        row = job if job < records else job - records
        items_left = _NO_LIMIT if filling else end - at + MAX_EMPTY_ITEMS
        empty_left = _NO_LIMIT if filling else MAX_TYPES + EMPTY_FIELDS_A_BYTE * (end - at + prefix)
        action, top, depth, calls = REJECT, 0, 0, 0
        while 0 <= at <= end:
            step = steps[np.uint64(next_step)]
            action, next_step, column = step[ACTION], step[NEXT], columns[np.uint64(step[COLUMN])]
            writing = filling and calls == 0
            counting, cell = writing or not filling, (output, column, row, writing)
            if action == BRANCH:
                index, at = _index(data, at, end, step[SIZE])
                next_step = choices[step[TARGET] + index]
                continue
            if action in (SIZED, DECIMAL):
                size = step[SIZE]
                if size < 0:
                    size, at = _varint(data, at, end, 10)
                if at < 0 or not 0 <= size <= end - at:
                    at = -1
                    break
                begin, at = at, at + size
                if action == DECIMAL:
                    at = at if _decimal(data, begin, at, step, cell) else -1
                elif not filling and not _is_valid(data, begin, at, step[MODE]):
                    at = -1
                elif counting:
                    _append(data, begin, at, step[MODE] == BINARY_UUID, cell)
                    if step[MODE] == MAP_KEY and not filling:
                        keys[key_count] = _hash(data, begin, at, stack[top, _OPENED_AT]) << 32 | job
                        key_count += 1
            elif action == INTEGER:
                number, at = _varint(data, at, end, step[SIZE])
                if not step[LOW] <= number <= step[HIGH] or (step[PER] > 1 and number % step[PER]):
                    at = -1
                elif writing:
                    number = number // step[PER] if step[PER] > 1 else number * step[TIMES]
                    _store(_integer_bits(number, step[MODE]), step[MODE], output, column, row)
            elif action == FLOAT:
                at += step[SIZE]
                if writing:
                    _store(_float_bits(data, at, step[SIZE], step[MODE]), step[MODE], output, column, row)
            elif action == BOOLEAN:
                at = at + 1 if at < end and data[at] < 2 else -1
                if writing:
                    output[0][column[VALUES] + (row >> 3)] |= data[at - 1] << (row & 7)
            elif action == ENUM:
                index, at = _index(data, at, end, step[SIZE])
                begin, stop = choices[step[TARGET] + 2 * index], choices[step[TARGET] + 2 * index + 1]
                if begin < 0:
                    at = -1
                elif counting:
                    _append(symbols, begin, stop, False, cell)
            elif action in (RECORD, LIST):
                empty_left -= step[SIZE]
                if depth + step[LEVEL] > MAX_DEPTH or empty_left < 0:
                    at = -1
                elif action == LIST:
                    top += 1
                    stack[top, _ROW], stack[top, _OPENED_AT] = row, at
                    stack[top, _LEFT], stack[top, _BLOCK_END] = 0, -1
            elif action == ITEM:
                frame = stack[top]
                if frame[_LEFT] == 0:
                    at = _next_block(data, at, end, frame, items_left // step[SIZE])
                    items_left -= frame[_LEFT] * step[SIZE]
                if frame[_LEFT]:
                    frame[_LEFT] -= 1
                    row, next_step = column[USED], step[TARGET]
                    column[USED] += counting
                else:
                    row, top = frame[_ROW], top - 1
                    if writing:
                        _store(column[USED], INT64, output, column, row + 1)
                continue
            elif action == CALL:
                items_left -= step[SIZE]
                if writing:
                    _store(columns[POOL, USED], INT64, output, column, row)
                    added = jobs[records + columns[POOL, USED]]
                    added[BEGIN], added[END], added[ENTRY] = at, end, step[TARGET]
                columns[POOL, USED] += counting
                top, calls = top + 1, calls + 1
                stack[top, _RETURN_STEP], stack[top, _RETURN_DEPTH] = next_step, depth
                next_step, depth, at = step[TARGET], depth + step[LEVEL], at if items_left >= 0 else -1
            elif action == RETURN and calls:
                next_step, depth = stack[top, _RETURN_STEP], stack[top, _RETURN_DEPTH]
                top, calls = top - 1, calls - 1
            else:
                at = at if action == RETURN else -1
                break
            if writing:
                output[0][np.uint64(column[VALIDITY] + (row >> 3))] |= 1 << (row & 7)
        if at != end or action != RETURN:
            jobs[job, ENTRY] = -1
        job += 1
    if filling:
        _close_offsets(columns, output[2])
    return key_count


@subroutine
def _varint(data: ReadOnlyBytes, at: int, end: int, most_bytes: int) -> tuple[int, int]:
    """The number and where it ends; or 0 and -1."""
    zigzag = shift = 0
    end = min(end, at + most_bytes)
    while at < end:
        byte = int(np.int64(data[np.uint64(at)]))
        zigzag |= (byte & 127) << shift
        at += 1
        if byte < 128:
            if shift == 63 and byte > 1:
                break
            return (zigzag >> 1 & 2**63 - 1) ^ -(zigzag & 1), at
        shift += 7
    return 0, -1


@subroutine
def _index(data: ReadOnlyBytes, at: int, end: int, count: int) -> tuple[int, int]:
    index, at = _varint(data, at, end, 5)
    return (index, at) if 0 <= index < count else (0, -1)


@subroutine
def _next_block(data: ReadOnlyBytes, at: int, end: int, frame: Int64s, most_items: int) -> int:
    """Ends a block and puts the next in the frame. A negative count of items is followed by their size."""
    if frame[_BLOCK_END] >= 0 and frame[_BLOCK_END] != at:
        return -1
    count, at = _varint(data, at, end, 10)
    size = 0
    if count < 0:
        size, at = _varint(data, at, end, 10)
    if at < 0 or not (-most_items <= count <= most_items and 0 <= size <= end - at):
        return -1
    frame[_LEFT], frame[_BLOCK_END] = abs(count), at + size if count < 0 else -1
    return at


@subroutine
def _is_valid(data: ReadOnlyBytes, begin: int, end: int, mode: int) -> bool:
    if mode == UUID:
        sound = end - begin == _UUID_CHARACTERS
        for place in range(_UUID_CHARACTERS if sound else 0):
            byte = data[np.uint64(begin + place)]
            sound &= byte == 45 if _is_hyphen(place) else (48 <= byte <= 57) | (97 <= byte | 32 <= 102)
        return sound
    seen = np.uint8(0)
    for at in range(begin, end if mode in (UTF8, MAP_KEY) else begin):
        seen |= data[np.uint64(at)]
    return bool(seen < 128) or is_utf8(data, begin, end)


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
def _hash(data: ReadOnlyBytes, begin: int, end: int, seed: int) -> int:
    """32 bits. Two keys that only seem to be equal cost time, and change no result."""
    state = seed * 0x2545F4914F6CDD1D
    for at in range(begin, end):
        state = (state ^ state >> 29 ^ data[np.uint64(at)]) * 0x2545F4914F6CDD1D
    return state >> 32


@subroutine
def _append(data: ReadOnlyBytes, begin: int, end: int, as_uuid: bool, cell: _Cell) -> None:
    output, column, row, writing = cell
    out, at = output[0], column[TEXT] + column[USED]
    column[USED] += _UUID_CHARACTERS if as_uuid else end - begin
    if not writing:
        return
    _store(column[USED], INT64, output, column, row + 1)
    if not as_uuid:
        for place in range(end - begin):
            out[np.uint64(at + place)] = data[np.uint64(begin + place)]
        return
    half = 2 * begin
    for place in range(_UUID_CHARACTERS):
        if _is_hyphen(place):
            out[at + place] = 45
        else:
            digit, half = data[half >> 1] >> (0 if half & 1 else 4) & 15, half + 1
            out[at + place] = digit + (48 if digit < 10 else 87)


@subroutine
def _decimal(data: ReadOnlyBytes, begin: int, end: int, step: Int64s, cell: _Cell) -> bool:
    """Whether it is within the limit. It is kept as the two halves of a 128-bit integer."""
    if begin == end:
        return False
    low = high = sign = -1 if data[begin] > 127 else 0
    for at in range(begin, end):
        if high >> 55 != sign:
            return False
        high, low = high << 8 | low >> 56 & 255, low << 8 | int(np.int64(data[at]))
    # Inverting a negative number gives its magnitude less one.
    size, limit = (high ^ sign, np.uint64(low ^ sign)), (step[HIGH], np.uint64(step[LOW]))
    if size > limit or (sign and size == limit):
        return False
    output, column, row, writing = cell
    if writing:
        for _ in range(step[TIMES]):
            carry = (low >> 32 & 0xFFFFFFFF) * 10 + ((low & 0xFFFFFFFF) * 10 >> 32) >> 32
            high, low = high * 10 + carry, low * 10
        _store(low, INT64, output, column, 2 * row)
        _store(high, INT64, output, column, 2 * row + 1)
    return True


@subroutine
def _integer_bits(number: int, mode: int) -> int:
    if mode == FLOAT32:
        return int(np.float32(np.float64(number)).view(np.int32))
    return int(np.float64(number).view(np.int64)) if mode == FLOAT64 else number


@subroutine
def _float_bits(data: ReadOnlyBytes, end: int, size: int, mode: int) -> int:
    bits = 0
    for at in range(end - 1, end - size - 1, -1):
        bits = bits << 8 | int(np.int64(data[np.uint64(at)]))
    if size == 8:
        return bits
    if bits & 0x7FFFFFFF > 0x7F800000:
        bits |= 0x400000  # A NaN becomes quiet, as it does in a Python float.
    return bits if mode == FLOAT32 else int(np.float64(np.int32(bits).view(np.float32)).view(np.int64))


@subroutine
def _store(bits: int, mode: int, output: Views, column: Int64s, row: int) -> None:
    if mode in (INT32, FLOAT32):
        output[1][np.uint64((column[VALUES] >> 2) + row)] = bits
    else:
        output[2][np.uint64((column[VALUES] >> 3) + row)] = bits


@subroutine
def _close_offsets(columns: Table, words: Int64s) -> None:
    """A null row was never visited, so it is made to end where the row before it does."""
    for index in range(len(columns)):
        first, last = columns[index, VALUES] >> 3, 0
        for at in range(first, first + columns[index, OFFSETS]):
            words[np.uint64(at)] = last = max(last, words[np.uint64(at)])
