"""The kernel that walks Avro records by a table of steps, which `avro.steps` makes from a pair of schemas.

One pass checks each record, fills the columns that the table names, and writes the record's canonical form.
"""

import numpy as np

from headrace.core.kernels import Bytes, Int64s, ReadOnlyBytes, Table, copy_bytes, kernel, subroutine
from headrace.core.words import load_word, store_word
from headrace.schemas.avro import faults
from headrace.schemas.avro.column_writer import (
    NO_COLUMN,
    POOL,
    ROOM,
    USED,
    VALIDITY,
    VALUES,
    Cell,
    append_text,
    claim,
    close_offsets,
)
from headrace.schemas.avro.parsing import MAX_TYPES
from headrace.schemas.avro.primitives import (
    BINARY_UUID,
    DECIMAL_BYTES,
    FLOAT32,
    INT32,
    INT64,
    UUID,
    UUID_CHARACTERS,
    check_text,
    float_bits,
    integer_bits,
    read_decimal,
    read_index,
    read_span,
    read_varint,
    widened_bits,
    write_decimal,
    write_uuid,
)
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
#: The modes of an ITEM. A map's keys are sorted in the form to find any repeat, and KEYS then drops them.
UNSORTED, SORTED, KEYS = range(3)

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
                at = faults.NO_ROOM
                break
            marks[np.uint64(marked)], forms[np.uint64(to)] = to, tag
            marked += step[MARK]
            if action == SIZED:
                begin, at = read_span(data, at, end, step[SIZE])
                size = at - begin
                at = check_text(data, begin, at, mode) if to + size <= limit or not tag else faults.NO_ROOM
                if at < 0:
                    break
                if mode == BINARY_UUID:
                    write_uuid(data, begin, forms, to + SIZED_PREFIX)
                    if kept:
                        cell = output, column, row, filling
                        filling = append_text(forms, to + SIZED_PREFIX, UUID_CHARACTERS, cell)
                    if tag:
                        to += SIZED_PREFIX + UUID_CHARACTERS
                else:
                    if kept:
                        filling = append_text(data, begin, size, (output, column, row, filling))
                    if tag:
                        to = write_sized(data, begin, size, forms, to)
                    if tag and mode == UUID:
                        for place in range(to - UUID_CHARACTERS, to, 8):
                            store_word(forms, place, load_word(forms, place) | 0x2020202020202020)
            elif action == INTEGER:
                number, at = read_varint(data, at, end, step[SIZE])
                if at >= 0 and not step[LOW] <= number <= step[HIGH]:
                    at = faults.OUT_OF_RANGE
                if step[PER] > 1:
                    number, at = number // step[PER], faults.UNRESOLVED if number % step[PER] else at
                bits = integer_bits(number * step[TIMES], mode)
                to = _put_number(bits, mode, tag, forms, to, (output, column, row, kept and filling))
            elif action == BRANCH:
                index, at = read_index(data, at, end, step[SIZE], faults.NO_SUCH_BRANCH)
                next_step = choices[np.uint64(step[TARGET] + index)]
                continue
            elif action == FLOAT:
                bits = float_bits(load_word(data, at), step[SIZE], mode)
                at = at + step[SIZE] if step[SIZE] <= end - at else faults.SHORT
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
                        filling = claim(column, 1, filling)
                    continue
                row, top = frame[_ROW], top - 1
                if kept and filling:
                    store_word(output, column[VALUES] + 8 * row + 8, column[USED])
                if mode != UNSORTED and at >= 0:
                    count, marked = marked - frame[_MARKED], frame[_MARKED]
                    if 2 * to - marks[marked] > limit:
                        at = faults.NO_ROOM
                    elif not sort_entries(forms, marks, marked, count):
                        at = faults.UNRESOLVED
                    to = marks[marked] if mode == KEYS else to
                forms[np.uint64(to)] = tag
                to += tag > 0
                continue
            elif action == LABEL:
                if to + step[SIZE] > limit:
                    at = faults.NO_ROOM
                    break
                to = copy_bytes(constants, step[LOW], step[SIZE], forms, to)
            elif action == BOOLEAN:
                byte = np.int64(data[np.uint64(at)])
                at = faults.SHORT if at >= end else faults.NO_SUCH_VALUE if byte > 1 else at + 1
                forms[np.uint64(to + 1)] = byte
                to += 2 * (tag > 0)
                if kept and filling:
                    output[np.uint64(column[VALUES] + (row >> 3))] |= byte << (row & 7)
            elif action == ENUM:
                index, at = read_index(data, at, end, step[SIZE], faults.NO_SUCH_VALUE)
                symbol = step[TARGET] + 4 * index
                if at >= 0 and (choices[symbol] < 0 or (tag and to + choices[symbol + 3] > limit)):
                    at = faults.UNRESOLVED if choices[symbol] < 0 else faults.NO_ROOM
                if at < 0:
                    break
                if kept:
                    cell = output, column, row, filling
                    filling = append_text(constants, choices[symbol], choices[symbol + 1], cell)
                if tag:
                    to = write_sized(constants, choices[symbol + 2], choices[symbol + 3], forms, to)
            elif action in (DECIMAL, DECIMAL_TEXT):
                begin, at = read_span(data, at, end, step[SIZE])
                if at >= 0:
                    target = constants, step[LOW], step[HIGH], step[TIMES], step[PER]
                    at = read_decimal(data, begin, at, target, forms, to + 1)
                if action == DECIMAL:
                    if kept and filling:
                        store_word(output, column[VALUES] + 16 * row, load_word(forms, to + 1))
                        store_word(output, column[VALUES] + 16 * row + 8, load_word(forms, to + 9))
                    forms[np.uint64(to + 17)], size = mode, 18
                elif at >= 0 and to + 2 * DECIMAL_BYTES <= limit:
                    size = write_decimal(data, begin, at, step[TIMES], mode, forms, to + SIZED_PREFIX)
                    if kept:
                        filling = append_text(forms, to + SIZED_PREFIX, size, (output, column, row, filling))
                    size += SIZED_PREFIX
                else:
                    at, size = at if at < 0 else faults.NO_ROOM, 0
                to += size if tag else 0
            elif action in (RECORD, LIST):
                empty_left -= step[SIZE]
                if empty_left < 0 or depth + step[LEVEL] > MAX_DEPTH:
                    at = faults.TOO_MANY_EMPTY_FIELDS if empty_left < 0 else faults.TOO_DEEP
                elif action == LIST:
                    top, to = top + 1, to + (tag > 0)
                    frame = stack[np.uint64(top)]
                    frame[_ROW], frame[_LEFT], frame[_BLOCK_END], frame[_MARKED] = row, 0, -1, marked
            elif action == CALL:
                if kept:
                    filling = claim(columns[POOL], 1, filling)
                if kept and filling:
                    store_word(output, column[VALUES] + 8 * row, columns[POOL, USED] - 1)
                    added = jobs[records + columns[POOL, USED] - 1]
                    added[BEGIN], added[END] = at, end
                    added[ENTRY], added[BYTES] = step[TARGET], jobs[job, BYTES]
                top, calls, items_left = top + 1, calls + 1, items_left - step[SIZE]
                stack[top, _RETURN_STEP], stack[top, _RETURN_DEPTH] = next_step, depth
                next_step, depth = step[TARGET], depth + step[LEVEL]
                at = at if items_left >= 0 else faults.UNRESOLVED
            elif action == RETURN and calls:
                next_step, depth = stack[top, _RETURN_STEP], stack[top, _RETURN_DEPTH]
                top, calls = top - 1, calls - 1
            else:
                at = at if action == RETURN else faults.UNRESOLVED
                break
            if kept and filling:
                output[np.uint64(column[VALIDITY] + (row >> 3))] |= 1 << (row & 7)
        if job < records:
            if at == end:
                written = to
            else:
                jobs[job, BEGIN], jobs[job, END] = here, end - at if at >= 0 else 0
                jobs[job, ENTRY] = faults.TRAILING_BYTES if at >= 0 else at
            offsets[job - first + 1] = written
        job += 1
    columns[NO_COLUMN, ROOM] = filling
    if job < records + (columns[POOL, USED] if filling else 0):
        return job
    if filling:
        close_offsets(columns, output)
    return -1


@subroutine
def _next_block(data: ReadOnlyBytes, at: int, end: int, frame: Int64s, most_items: int) -> int:
    """Ends a block and puts the next in the frame. A negative count of items is followed by their size."""
    if frame[_BLOCK_END] >= 0 and frame[_BLOCK_END] != at:
        return faults.WRONG_BLOCK_SIZE
    count, at = read_varint(data, at, end, 64)
    frame[_BLOCK_END] = -1
    if count < 0:
        size, at = read_varint(data, at, end, 64)
        frame[_BLOCK_END] = at + size if 0 <= size <= end else end + 1
    if at < 0 or not -most_items <= count <= most_items:
        return at if at < 0 else faults.TOO_MANY_ITEMS
    frame[_LEFT] = abs(count)
    return at


@subroutine
def _put_number(bits: int, mode: int, tag: int, forms: Bytes, to: int, cell: Cell) -> int:
    """Into its column and the form. A number of 32 bits also clears the next row, which comes later."""
    output, column, row, writing = cell
    if writing and mode in (INT32, FLOAT32):
        store_word(output, column[VALUES] + 4 * row, bits & 0xFFFFFFFF)
    elif writing:
        store_word(output, column[VALUES] + 8 * row, bits)
    if mode in (INT32, INT64):
        store_word(forms, to + 1, bits)
    else:
        write_double(widened_bits(bits) if mode == FLOAT32 else bits, forms, to + 1)
    return to + 9 if tag else to
