"""The kernel that writes JSON records as Avro, by the tables that `avro.json_steps` makes from a schema.

It gives what `JsonConverter` and the encoder would, or does not take the record. A value that it cannot
convert exactly is *deferred*: the caller converts that one value, and inserts its bytes.
"""

from typing import Annotated

import numpy as np

from headrace.core.kernels import Bytes, Int64s, ReadOnlyBytes, Table, copy_bytes, kernel, subroutine
from headrace.core.words import BLOCK_BYTES, load_word, store_word
from headrace.schemas.avro.primitives import is_utf8
from headrace.schemas.json import tokens as t
from headrace.schemas.json.records import MOST_FIELDS

#: The members of a step, which stands for a type. TAG is its index in a union, or -1. A field's quoted NAME
#: and its DEFAULT, which is -1 if it has none, are in the text.
ACTION, TAG, CHILDREN, SIZE, SCALE, ZONE, LOW, HIGH, NAME, NAME_END, DEFAULT, DEFAULT_END = range(12)
(
    UNION,  # `choices` has, at SIZE plus a token's kind, where it lists the branches to try, up to a -1.
    RECORD,  # Of SIZE fields.
    ARRAY,  # An item counts as SIZE fields.
    MAP,  # The same. Its keys are step 0.
    NULL,
    BOOLEAN,
    STRING,
    ENUM,
    NUMBERED,  # An enum that also goes by number. A name means its symbol's span in the text, 32 bits an end.
    OTHER_TEXT,
    REAL,  # Of SIZE bytes.
    DECIMAL,  # From LOW to HIGH, with SCALE places, in SIZE bytes unless that is 0.
    INTEGER,  # From LOW to HIGH.
    TIME,  # The same, or text in the form SIZE, with SCALE places of a second.
) = range(14)
ROOT = 1
#: From a ZONE other than -1 on, `choices` has the UTC offset on each of these days, or DAY if it changes.
FIRST_DAY, LAST_DAY = 10_957, 29_219  # The years 2000 to 2049.
#: The ZONE of a time that must have its offset.
NO_ZONE = -2
#: Seconds from 1970 that are sure to fit 64 bits as nanoseconds.
_NANOSECOND_RANGE = 9 * 10**9
#: As the ZONE of step ROOT: a null counts as missing, and any value that does not fit is deferred.
LOOSE = -3
#: The members of a name: the CHILDREN of the step that knows it, its span in the text, and its meaning there.
_OWNER, _NAME, _NAME_END, _MEANING = range(4)
UNKNOWN, AMBIGUOUS = -1, -2
#: The rows of the output. Each part of the JSON in them is followed by a comma.
(
    AVRO,  # With one byte in the place of each deferred value.
    KEPT,  # JSON: each record's `unknown_values`.
    KEYS,  # JSON: for each unknown key, its record's step and the key.
    OWNERS,  # int64: for a record with unknown keys, its step and level, their span in KEPT, its end in AVRO.
    NOTES,  # int64: why a value is noted, its step, and its end in AVRO.
    NOTED,  # JSON: those values, if not missing.
) = range(ROWS := 6)
#: What came of a value. The last three are noted. A CUT time is written, but was finer than its unit.
MISFIT, FITS, CUT, DEFERRED, MISSING = range(5)
#: The members of a frame on the stack. A choice has its place in `choices` as its STEP, the branch that fits
#: but for unknown keys, and the sizes to go back to.
_TASK, _STEP, _TOKEN, _LABEL, _FALLBACK, _SIZES = range(6)
#: A LABEL names a value in KEPT: an item's index, a map key's token inverted, or this plus a field's step.
_FIELD = 2**32
#: A frame that closes a value has the sizes of KEPT before its label, after that, and after its unknown keys.
_BEFORE, _OPENED, _OWN_END = _TOKEN, _LABEL, _FALLBACK
FRAME_SIZE = _SIZES + ROWS
_VALUE, _CHOICE, _CLOSE = range(3)

#: The rows, and how long each is so far. What does not fit is counted, and not written.
Output = tuple[Annotated[Bytes, "2d"], Int64s]
#: The text, the steps, the choices, the names, and room for tokens and frames.
Input = tuple[Bytes, Table, Int64s, Table, Table, Table]


@kernel
def transcode(
    values: ReadOnlyBytes,
    spans: Table,
    given: Input,
    room: int,
    lenient: bool,
    output: Output,
    sizes: Table,
) -> None:
    """Copies each record to the `room` in the text, which must hold it twice, and `tokens.PADDING` more.

    One that is not taken adds nothing to the running `sizes` of the rows. If `lenient`, what does not fit its
    type is deferred. The default of step ROOT is the prefix of each Avro value.
    """
    for job in range(len(spans)):
        push(given[5], 0, _VALUE, ROOT, 0, 0)
        taken = load(values, spans[job], given, room, output) and _convert(given, lenient, output)
        for row in range(ROWS):
            sizes[row, job + 1] = output[1][row] = output[1][row] if taken else sizes[row, job]


@subroutine
def load(values: ReadOnlyBytes, span: Int64s, given: Input, room: int, output: Output) -> bool:
    """Lists a record's tokens, and starts its Avro. Returns whether it is a JSON object."""
    data, steps, _, _, tokens, _ = given
    end, seen = copy_bytes(values, span[0], span[1] - span[0], data, room), 0
    store_word(data, end, 0)
    for at in range(room, end, 8):
        seen |= load_word(data, at) & -0x7F7F7F7F7F7F7F80
    write_span(data, steps[ROOT, DEFAULT], steps[ROOT, DEFAULT_END], output, AVRO)
    is_json = (not seen or is_utf8(data, room, end)) and t.tokenize(data, room, end, end + 1, tokens)
    return is_json and bool(tokens[0, t.KIND] == t.OBJECT)


@subroutine
def _convert(given: Input, lenient: bool, output: Output) -> bool:
    """After a value that does not fit, frames are dropped down to the last choice between branches."""
    (data, steps, choices, _, tokens, stack), used, top, level, fits = given, output[1], 1, 0, True
    # Nested unions could take exponential time, and the converter is to judge a record of too many fields.
    size = tokens[0, t.END] - tokens[0, t.BEGIN]
    work = min(MOST_FIELDS, tokens[0, t.NEXT] * (2 * len(steps) + 64) + size)
    notes_left = 16 + size // 16  # Each takes some hundred bytes in Python, and a missing field has none.
    loose = steps[ROOT, ZONE] == LOOSE
    while top > 0 and work > 0 and notes_left >= 0:
        top, work = top - 1, work - 1
        frame = stack[np.uint64(top)]
        task, index, at, start = frame[_TASK], frame[_STEP], frame[_TOKEN], used[AVRO]
        if task == _CLOSE:
            if fits:
                _close(frame, steps[index], level, output)
            level -= 1
            continue
        if task == _CHOICE:
            if fits and used[KEYS] == frame[_SIZES + KEYS]:
                continue
            if fits and frame[_FALLBACK] >= 0:
                return False
            frame[_STEP], frame[_FALLBACK] = index + 1, choices[index] if fits else frame[_FALLBACK]
            for row in range(ROWS):
                used[row] = frame[_SIZES + row]
            top, index = (top + 1, choices[index + 1]) if choices[index + 1] >= 0 else (top, frame[_FALLBACK])
        elif not fits:
            continue
        elif at >= 0 and steps[np.uint64(index), ACTION] == UNION:
            index, at, top = _branch(given, top, used)
        step, token, found = steps[np.uint64(max(index, 0))], tokens[np.uint64(max(at, 0))], MISFIT
        if (at < 0 or (loose and token[t.KIND] == t.NULL)) and step[DEFAULT] >= 0:
            write_span(data, step[DEFAULT], step[DEFAULT_END], output, AVRO)
            continue
        if index >= 0 and at >= 0:
            work -= token[t.END] - token[t.BEGIN] >> 8
            if step[TAG] >= 0:
                write_varint(step[TAG], output)
            tagged = used[AVRO]
            if step[ACTION] > MAP:
                found = write_scalar(given, token, step, output)
            elif token[t.KIND] == (t.ARRAY if step[ACTION] == ARRAY else t.OBJECT):
                work -= 0 if step[ACTION] == RECORD else step[SIZE] * token[t.COUNT]
                top, level, found = _open(given, top, index, at, frame[_LABEL], output), level + 1, FITS
            if loose and found == MISFIT:
                found, used[AVRO] = DEFERRED, tagged
        if lenient and found in (MISFIT, DEFERRED):
            index, at, used[AVRO] = frame[_STEP], frame[_TOKEN], start
            found = DEFERRED if at >= 0 else MISSING
        if found >= CUT:
            used[AVRO], notes_left = used[AVRO] + (found != CUT), notes_left - 1
            for word in (found, index, used[AVRO]):
                write_word(word, 8, output, NOTES)
            if at >= 0:
                write_token(data, tokens[at], t.COMMA, output, NOTED)
        fits = found != MISFIT
    return fits and top == 0


@subroutine
def _branch(given: Input, top: int, used: Int64s) -> tuple[int, int, int]:
    """For the union in frame `top`: the first branch to try, or -1; its token; and a top, as `_open`."""
    data, steps, choices, names, tokens, stack = given
    frame = stack[np.uint64(top)]
    step, at = steps[np.uint64(frame[_STEP])], frame[_TOKEN]
    kind, count = tokens[np.uint64(at), t.KIND], tokens[np.uint64(at), t.COUNT]
    named = meaning(data, tokens[at + 1], names, step) if kind == t.OBJECT and count else UNKNOWN
    if named >= 0 and count > 2:  # The other keys may repeat the branch's name.
        return -1, at, -1
    if named >= 0 and tokens[at + 2, t.KIND] != t.NULL:
        return named, at + 2, top
    first = choices[np.uint64(step[SIZE] + kind)]
    if choices[np.uint64(first)] < 0 or choices[np.uint64(first + 1)] < 0:
        return choices[np.uint64(first)], at, top
    frame[_TASK], frame[_STEP], frame[_FALLBACK] = _CHOICE, first, -1
    for row in range(ROWS):
        frame[_SIZES + row] = used[row]
    return choices[first], at, top + 1


@subroutine
def _close(frame: Int64s, step: Int64s, level: int, output: Output) -> None:
    used = output[1]
    write_word(0, step[ACTION] != RECORD, output, AVRO)
    if frame[_OWN_END] > frame[_OPENED]:
        for word in (frame[_STEP], level, frame[_OPENED], frame[_OWN_END], used[AVRO]):
            write_word(word, 8, output, OWNERS)
    used[KEPT] = frame[_BEFORE] if used[KEPT] == frame[_OPENED] else used[KEPT] - 1
    write_word(t.CLOSE_BRACE | t.COMMA << 8, 2 * (used[KEPT] > frame[_BEFORE]), output, KEPT)


@subroutine
def _open(given: Input, top: int, index: int, at: int, label: int, output: Output) -> int:
    """Adds a frame for each part of a record, array or map. Returns the new top, or -1 to give up."""
    (data, steps, _, names, tokens, stack), used = given, output[1]
    step, before, child = steps[index], used[KEPT], at + 1
    count = step[SIZE] if step[ACTION] == RECORD else tokens[at, t.COUNT]
    last = top + count
    if last + 2 >= len(stack):
        return -1
    if label < 0:
        write_token(data, tokens[~label], t.COLON, output, KEPT)
    elif label >= _FIELD:  # By its name, though the key may be an alias.
        write_span(data, steps[label - _FIELD, NAME], steps[label - _FIELD, NAME_END], output, KEPT)
        write_word(t.COLON, 1, output, KEPT)
    elif at:
        write_numeral(label, t.COLON, output, KEPT)
    write_word(t.OPEN_BRACE, 1, output, KEPT)
    push(stack, top, _CLOSE, index, before, used[KEPT])
    stack[top, _OWN_END] = 0
    if step[ACTION] != RECORD:
        is_map = step[ACTION] == MAP
        if count:
            write_varint(count >> is_map, output)
        for place in range(count):
            inner = 0 if is_map and not place & 1 else step[CHILDREN]
            push(stack, last - place, _VALUE, inner, child, -child if is_map else place)
            child = tokens[child, t.NEXT]
        return int(last + 1)
    for place in range(count):
        push(stack, last - place, _VALUE, step[CHILDREN] + place, -1, _FIELD + step[CHILDREN] + place)
    place = -1
    for _ in range(tokens[at, t.COUNT] >> 1):
        key, value = tokens[np.uint64(child)], tokens[np.uint64(child + 1)]
        field = steps[np.uint64(step[CHILDREN] + place + 1 if place + 1 < count else 0)]
        if equal(data, key[t.BEGIN], key[t.END], field[NAME], field[NAME_END]):  # Most keys come in order.
            place += 1
        else:
            place = meaning(data, key, names, step)
        frame = stack[np.uint64(last - place)]
        if place == UNKNOWN:
            write_numeral(index, t.COMMA, output, KEYS)
            write_token(data, key, t.COMMA, output, KEYS)
            write_token(data, key, t.COLON, output, KEPT)
            write_token(data, value, t.COMMA, output, KEPT)
            stack[top, _OWN_END] = used[KEPT]
        elif place == AMBIGUOUS:
            return -1
        elif frame[_TOKEN] < 0:
            frame[_TOKEN] = child + 1
        else:
            other = tokens[frame[_TOKEN]]
            if not equal(data, value[t.BEGIN], value[t.END], other[t.BEGIN], other[t.END]):
                return -1
        child = value[t.NEXT]
    return int(last + 1)


@subroutine
def write_scalar(given: Input, token: Int64s, step: Int64s, output: Output) -> int:
    data, action, kind, begin, end = given[0], step[ACTION], token[t.KIND], token[t.BEGIN], token[t.END]
    if kind == t.STRING:
        begin, end = token[t.TEXT_BEGIN], token[t.TEXT_END]
    if action == STRING and kind in (t.STRING, t.INTEGER):
        write_varint(end - begin, output)
        write_span(data, begin, end, output, AVRO)
        return FITS
    if action in (NULL, BOOLEAN):
        write_word(end - begin == len("true"), action == BOOLEAN, output, AVRO)
        return FITS if kind == (t.NULL if action == NULL else t.BOOLEAN) else MISFIT
    if kind == t.STRING and action == ENUM:
        place = meaning(data, token, given[3], step)
        write_varint(place, output)
        return FITS if place >= 0 else MISFIT
    if action == NUMBERED and kind in (t.STRING, t.INTEGER):
        token[t.TEXT_BEGIN], token[t.TEXT_END] = begin, end
        span = meaning(data, token, given[3], step)
        if span >= 0:
            write_span(data, span >> 32, span & 0xFFFFFFFF, output, AVRO)
            return FITS
    if action < REAL or kind not in (t.INTEGER, t.FRACTION, t.STRING):
        return DEFERRED if kind == t.STRING and action == OTHER_TEXT else MISFIT
    digits, exponent = token[t.DIGITS], token[t.EXPONENT]
    if kind == t.STRING:
        if not (begin < end and t.PLUS <= data[begin] <= t.ZERO + 9):
            return MISFIT
        if action == TIME:
            return _time(data, begin, end, step, given[2], output)
        at, _, digits, exponent = t.number(data, begin)
        digits = digits if at == end else -1
    return DEFERRED if digits < 0 else _number(data[begin] == t.MINUS, digits, exponent, step, output)


@subroutine
def _time(data: Bytes, begin: int, end: int, step: Int64s, choices: Int64s, output: Output) -> int:
    at, seconds, nanos, has_offset = t.moment(data, begin, step[SIZE])
    day, offset, unit = seconds // t.DAY, 0, 10 ** (9 - step[SCALE])
    if step[ZONE] >= 0 and not has_offset:
        offset = choices[step[ZONE] + day - FIRST_DAY] if FIRST_DAY <= day <= LAST_DAY else t.DAY
    if at != end or offset == t.DAY or (step[ZONE] == NO_ZONE and not has_offset):
        return DEFERRED
    number = day if step[SIZE] == t.DATE else (seconds - offset) * 10 ** step[SCALE] + nanos // unit
    if not step[LOW] <= number <= step[HIGH] or (unit == 1 and abs(seconds) > _NANOSECOND_RANGE):
        return DEFERRED
    write_varint(number, output)
    return CUT if nanos % unit else FITS


@subroutine
def _number(negative: bool, digits: int, exponent: int, step: Int64s, output: Output) -> int:
    action, size = step[ACTION], step[SIZE]
    if action == REAL:
        bits = t.real_bits(digits, exponent, size)
        write_word(bits | negative << 8 * size - 1, size * (bits >= 0), output, AVRO)
        return FITS if bits >= 0 else DEFERRED
    exponent = (exponent + step[SCALE] * (action == DECIMAL)) * (digits != 0)
    while exponent < 0 and digits % 10 == 0:
        digits, exponent = digits // 10, exponent + 1
    while exponent > 0 and digits < 2**63 // 10:
        digits, exponent = digits * 10, exponent - 1
    if exponent > 0:
        return DEFERRED
    number = -digits if negative else digits
    if action == DECIMAL and not size:
        size = 1
        while digits >> 8 * size - 1:
            size += 1
    if action != DECIMAL or not step[SIZE]:
        write_varint(size if action == DECIMAL else number, output)
    for place in range(size - 1 if action == DECIMAL else -1, -1, -1):
        write_word(number >> min(8 * place, 63), 1, output, AVRO)
    return FITS if exponent == 0 and step[LOW] <= number <= step[HIGH] else MISFIT


@subroutine
def first_slot(data: Bytes, begin: int, end: int, owner: int, slots: int) -> int:
    """Where the search for a name starts, in a table of `slots` rows. Python gets the same result."""
    state = owner & 0xFFFFFFFF
    while begin < end:
        word = load_word(data, begin) << 8 * max(begin + 8 - end, 0)
        state = (word >> 32 & 0xFFFFFFFF ^ word ^ state) * 0x2545F4914F6CDD1D >> 32 & 0xFFFFFFFF
        begin += 8
    return state * slots >> 32


@subroutine
def meaning(data: Bytes, text: Int64s, names: Table, step: Int64s) -> int:
    begin, end = text[t.TEXT_BEGIN], text[t.TEXT_END]
    slot = first_slot(data, begin, end, step[CHILDREN], len(names))
    while True:
        name = names[np.uint64(slot)]
        if name[_MEANING] == UNKNOWN or (
            name[_OWNER] == step[CHILDREN] and equal(data, begin, end, name[_NAME], name[_NAME_END])
        ):
            return int(name[_MEANING])
        slot = slot + 1 if slot + 1 < len(names) else 0


@subroutine
def equal(data: Bytes, begin: int, end: int, other: int, other_end: int) -> bool:
    if end - begin != other_end - other:
        return False
    while begin < end and not (load_word(data, begin) ^ load_word(data, other)) << 8 * max(
        begin + 8 - end, 0
    ):
        begin, other = begin + 8, other + 8
    return begin >= end


@subroutine
def push(stack: Table, top: int, task: int, step: int, token: int, label: int) -> None:
    frame = stack[np.uint64(top)]
    frame[_TASK], frame[_STEP], frame[_TOKEN], frame[_LABEL] = task, step, token, label


@subroutine
def write_span(data: Bytes, begin: int, end: int, output: Output, row: int) -> None:
    out, at = output[0][row], output[1][row]
    output[1][row] += end - begin
    if at + end - begin + BLOCK_BYTES <= len(out):
        copy_bytes(data, begin, end - begin, out, at)


@subroutine
def write_word(bits: int, size: int, output: Output, row: int) -> None:
    """The lowest `size` bytes. All eight are stored, which is one instruction."""
    out, at = output[0][row], output[1][row]
    output[1][row] += size
    if at + 8 <= len(out):
        store_word(out, at, bits)


@subroutine
def write_varint(number: int, output: Output) -> None:
    rest, out, at = number << 1 ^ number >> 63, output[0][AVRO], output[1][AVRO]
    while True:
        more = rest >> 7 & 2**57 - 1
        out[np.uint64(min(at, len(out) - 1))] = rest & 127 | 128 * (more > 0)
        rest, at = more, at + 1
        if not more:
            break
    output[1][AVRO] = at


@subroutine
def write_token(data: Bytes, token: Int64s, then: int, output: Output, row: int) -> None:
    write_span(data, token[t.BEGIN], token[t.END], output, row)
    write_word(then, 1, output, row)


@subroutine
def write_numeral(number: int, then: int, output: Output, row: int) -> None:
    unit = 1
    while unit * 10 <= number:
        unit *= 10
    write_word(t.QUOTE, 1, output, row)
    while unit:
        write_word(t.ZERO + number // unit % 10, 1, output, row)
        unit //= 10
    write_word(t.QUOTE | then << 8, 2, output, row)
