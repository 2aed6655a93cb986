"""The kernel that writes JSON records as Avro rows, in which any value may be null. It coerces nothing.

It takes every record that is JSON and repeats no key, valid or not. What a row does not hold exactly is an
*extra*: an undeclared property, a value that does not fit its column, or digits that the column rounds away.
"""

from datetime import UTC

import numpy as np

from headrace.core.kernels import Bytes, Int64s, ReadOnlyBytes, Table, kernel, subroutine
from headrace.core.words import load_word
from headrace.schemas.avro import json_walk as w
from headrace.schemas.avro.json_steps import JsonStepTable
from headrace.schemas.avro.primitives import UUID, check_text
from headrace.schemas.json import tokens as t
from headrace.schemas.json.records import MOST_FIELDS, JsonConverter
from headrace.schemas.json_schema.shapes import with_nulls
from headrace.schemas.json_schema.values import MOST_EXPONENT, spellings
from headrace.schemas.model.types import Field, Type

#: More actions of a step. TEXT takes any value, as JSON with sorted keys, no spaces and the fewest escapes.
_TEXT, _UUID = -1, -2
#: Rows of the output, besides AVRO, KEYS, NOTES and NOTED. EXTRAS is int64: for each its step, whether it
#: fits the type, its digest, and its end in KEYS.
_SCRATCH, EXTRAS = w.KEPT, w.OWNERS
#: Why a record is not taken. Any other fault is the step in which a key is repeated.
NOT_JSON, TOO_LARGE = -1, -2
#: The members of a frame. PLACE is a digest of the keys and indices that lead to the value.
_TASK, _STEP, _TOKEN, _PLACE = range(4)
#: The token of a member is its key's. The step of an undeclared one is its record's.
_VALUE, _MEMBER, _UNDECLARED, _CLOSE = range(4)
#: The first byte of a byte order mark, which starts no other JSON.
_BOM = 0xEF
#: A double tells apart all numbers of up to 15 digits.
_EXACT_DIGITS = 10**15
_ESCAPES = np.zeros(256, np.int64)
_ESCAPES[list(b'"\\\b\f\n\r\t')] = list(b'"\\bfnrt')
_HEX, _BACKSLASH, _ESCAPE = np.array(list(b"0123456789abcdef")), ord("\\"), int.from_bytes(b"\\u00", "little")


class RowStepTable(JsonStepTable):
    def __init__(self, root: Type, converter: JsonConverter) -> None:
        """A row starts with one byte, so that none is empty."""
        super().__init__(with_nulls(root, keyed=True), b"\0", converter, lenient=False)

    def _step(self, node: Type, tag: int, field: Field | None) -> list[int]:
        step = super()._step(node, tag, field)
        step[w.ACTION] = _TEXT if node.is_text else _UUID if node.logical == "uuid" else step[w.ACTION]
        if node.meaning == "timestamp" and self._converter.zone(node) is UTC:
            step[w.ZONE] = w.NO_ZONE
        if node.meaning == "time":
            step[w.SIZE] = t.ANY_CLOCK
        return step

    def _branches(self, union: Type, children: int, order: dict[type, list[int]]) -> int:
        """Just one for each kind of token, or -1."""
        steps = list(enumerate(union.members, children))
        fitting = (
            (at for at, one in steps if kind in spellings(one) or one.is_text) for kind in t.PYTHON_TYPES
        )
        return self._listed([next(each, -1) for each in fitting])


@kernel
def write_rows(
    values: ReadOnlyBytes,
    spans: Table,
    given: w.Input,
    room: int,
    faults: Int64s,
    output: w.Output,
    sizes: Table,
) -> None:
    """As `json_walk.transcode`."""
    for job in range(len(spans)):
        is_json = values[spans[job, 0]] != _BOM and w.load(values, spans[job], given, room, output)
        faults[job] = _row(given, output) if is_json else NOT_JSON
        for row in range(w.ROWS):
            sizes[row, job + 1] = output[1][row] = sizes[row, job] if faults[job] else output[1][row]


@subroutine
def _row(given: w.Input, output: w.Output) -> int:
    (data, steps, choices, _, tokens, stack), used, top = given, output[1], 1
    work = MOST_FIELDS + tokens[0, t.NEXT]
    for at in range(tokens[0, t.NEXT]):
        if tokens[at, t.KIND] == t.FRACTION and abs(tokens[at, t.EXPONENT]) > MOST_EXPONENT:
            return NOT_JSON
    w.push(stack, 0, _VALUE, w.ROOT, 0, 0)
    while top:
        top, work = top - 1, work - 1
        frame = stack[np.uint64(top)]
        task, index, at, place = frame[_TASK], frame[_STEP], frame[_TOKEN], frame[_PLACE]
        if task != _VALUE and task != _CLOSE:
            key, at = tokens[np.uint64(at)], at + 1
            place = _digest(data, key[t.TEXT_BEGIN], key[t.TEXT_END], place)
            if task == _MEMBER:
                w.write_varint(key[t.TEXT_END] - key[t.TEXT_BEGIN], output)
                w.write_span(data, key[t.TEXT_BEGIN], key[t.TEXT_END], output, w.AVRO)
            else:
                w.write_numeral(index, t.COMMA, output, w.KEYS)
                _string(data, key, t.COMMA, output, w.KEYS)
                if not _extra(given, top, index, at, place, True, output):
                    return int(index)
                continue
        if task == _CLOSE or at < 0 or tokens[np.uint64(at), t.KIND] == t.NULL:
            w.write_word(
                0, 1, output, w.AVRO
            )  # The end of an array or map; or null, the first of each union.
            continue
        token, start = tokens[np.uint64(at)], used[w.AVRO]
        branch = choices[np.uint64(steps[np.uint64(index), w.SIZE] + token[t.KIND])] if at else w.ROOT
        step, found = steps[np.uint64(max(branch, 0))], w.MISFIT
        if branch > w.ROOT:
            w.write_varint(step[w.TAG], output)
        if branch >= 0 and w.RECORD <= step[w.ACTION] <= w.MAP:
            if work < 0 or top + token[t.COUNT] + step[w.SIZE] * (step[w.ACTION] == w.RECORD) + 2 >= len(
                stack
            ):
                return TOO_LARGE
            top = _open(given, top, branch, at, place, output)
            if top < 0:
                return int(branch)
            continue
        if branch >= 0 and step[w.ACTION] == _TEXT:
            if not _canonical(given, top, at, output):
                return int(branch)
            size, used[_SCRATCH] = used[_SCRATCH] - 1, 0
            w.write_varint(size, output)
            w.write_span(output[0][_SCRATCH], 0, size, output, w.AVRO)
            continue
        if branch >= 0:
            found = _scalar(given, token, step, output)
        if found in (w.MISFIT, w.DEFERRED):
            used[w.AVRO] = start
            w.write_word(0, 1, output, w.AVRO)
        if found == w.DEFERRED:
            for word in (found, index, used[w.AVRO]):
                w.write_word(word, 8, output, w.NOTES)
            w.write_token(data, token, t.COMMA, output, w.NOTED)
        if found != w.FITS and not _extra(given, top, index, at, place, found != w.MISFIT, output):
            return int(index)
    return 0


@subroutine
def _scalar(given: w.Input, token: Int64s, step: Int64s, output: w.Output) -> int:
    if step[w.ACTION] == _UUID:
        w.write_varint(token[t.TEXT_END] - token[t.TEXT_BEGIN], output)
        w.write_span(given[0], token[t.TEXT_BEGIN], token[t.TEXT_END], output, w.AVRO)
        return (
            w.FITS if check_text(given[0], token[t.TEXT_BEGIN], token[t.TEXT_END], UUID) >= 0 else w.DEFERRED
        )
    found = w.write_scalar(given, token, step, output)
    if found == w.FITS and step[w.ACTION] == w.REAL and token[t.DIGITS] >= _EXACT_DIGITS:
        return w.CUT
    return w.DEFERRED if found == w.MISFIT and step[w.ACTION] == w.TIME else found


@subroutine
def _open(given: w.Input, top: int, index: int, at: int, place: int, output: w.Output) -> int:
    """Adds a frame for each part of a record, array or map. Returns the new top, or -1 if a key repeats."""
    data, steps, _, names, tokens, stack = given
    step, child, count = steps[np.uint64(index)], at + 1, tokens[np.uint64(at), t.COUNT]
    if step[w.ACTION] != w.RECORD:
        if count:
            w.write_varint(count >> (step[w.ACTION] == w.MAP), output)
        return _push_parts(given, top, step[w.CHILDREN], at, place)
    first, size, field = step[w.CHILDREN], step[w.SIZE], -1
    last = end = top + size
    for each in range(size):
        w.push(stack, last - 1 - each, _VALUE, first + each, -1, place)
    for _ in range(count >> 1):
        key, expected = (
            tokens[np.uint64(child)],
            steps[np.uint64(first + field + 1 if field + 1 < size else 0)],
        )
        if w.equal(data, key[t.BEGIN], key[t.END], expected[w.NAME], expected[w.NAME_END]):
            field += 1
        else:
            field = w.meaning(data, key, names, step)
        if field < 0:
            w.push(stack, end, _UNDECLARED, index, child, place)
            end += 1
        else:
            frame = stack[np.uint64(last - 1 - field)]
            if frame[_TOKEN] >= 0:
                return -1
            frame[_TOKEN], frame[_PLACE] = child + 1, _digest(data, key[t.TEXT_BEGIN], key[t.TEXT_END], place)
        child = tokens[np.uint64(child + 1), t.NEXT]
    return int(end) if _sort(given, last, end) else -1


@subroutine
def _push_parts(given: w.Input, top: int, index: int, at: int, place: int) -> int:
    """The frames of an array's items or an object's members, in order. Returns as `_open`."""
    tokens, stack, child = given[4], given[5], at + 1
    keyed = int(tokens[np.uint64(at), t.KIND] == t.OBJECT)
    count = tokens[np.uint64(at), t.COUNT] >> keyed
    w.push(stack, top, _CLOSE, index, at, place)
    for item in range(count):
        w.push(
            stack, top + count - item, _MEMBER * keyed, index, child, place if keyed else _mixed(place, item)
        )
        child = tokens[np.uint64(child + keyed), t.NEXT]
    return int(top + count + 1) if not keyed or _sort(given, top + 1, top + count + 1) else -1


@subroutine
def _sort(given: w.Input, first: int, end: int) -> bool:
    """Puts the frames' keys in descending order by Shell's method, unless two are equal."""
    data, _, _, _, tokens, stack = given
    gap = 1
    while 9 * gap < end - first:
        gap = 3 * gap + 1
    while gap:
        for at in range(first + gap, end):
            key = stack[at, _TOKEN]
            while at - gap >= first:
                order = _order(data, tokens[stack[at - gap, _TOKEN]], tokens[key])
                if order == 0:
                    return False
                if order > 0:
                    break
                stack[at, _TOKEN], at = stack[at - gap, _TOKEN], at - gap
            stack[at, _TOKEN] = key
        gap //= 3
    return True


@subroutine
def _order(data: Bytes, one: Int64s, other: Int64s) -> int:
    size, other_size = one[t.TEXT_END] - one[t.TEXT_BEGIN], other[t.TEXT_END] - other[t.TEXT_BEGIN]
    for at in range(min(size, other_size)):
        found = t.byte(data, one[t.TEXT_BEGIN] + at) - t.byte(data, other[t.TEXT_BEGIN] + at)
        if found:
            return found
    return int(size - other_size)


@subroutine
def _extra(given: w.Input, top: int, index: int, at: int, place: int, fits: bool, output: w.Output) -> bool:
    """Returns whether the value repeats no key. A null counts for nothing, as it does in a field."""
    sound, used = _canonical(given, top, at, output), output[1]
    digest = _digest(output[0][_SCRATCH], 0, used[_SCRATCH], place) * (given[4][at, t.KIND] != t.NULL)
    for word in (np.int64(index), np.int64(fits), digest, used[w.KEYS]):
        w.write_word(int(word), 8, output, EXTRAS)
    used[_SCRATCH] = 0
    return sound


@subroutine
def _canonical(given: w.Input, base: int, at: int, output: w.Output) -> bool:
    """Writes the value and a comma to SCRATCH, unless it repeats a key. That is never more than its text."""
    (data, _, _, _, tokens, stack), top = given, base + 1
    w.push(stack, base, _VALUE, 0, at, 0)
    while top > base:
        top -= 1
        task, at = stack[np.uint64(top), _TASK], stack[np.uint64(top), _TOKEN]
        if task == _MEMBER:
            _string(data, tokens[np.uint64(at)], t.COLON, output, _SCRATCH)
        token = tokens[np.uint64(at + (task == _MEMBER))]
        if task == _CLOSE:
            output[1][_SCRATCH] -= token[t.COUNT] > 0
            w.write_word(t.byte(data, token[t.END] - 1) | t.COMMA << 8, 2, output, _SCRATCH)
        elif token[t.KIND] == t.STRING:
            _string(data, token, t.COMMA, output, _SCRATCH)
        elif token[t.KIND] < t.STRING:
            w.write_token(data, token, t.COMMA, output, _SCRATCH)
        elif top + token[t.COUNT] + 2 >= len(stack):
            return False
        else:
            w.write_word(t.byte(data, token[t.BEGIN]), 1, output, _SCRATCH)
            top = _push_parts(given, top, 0, at + (task == _MEMBER), 0)
    return top == base


@subroutine
def _string(data: Bytes, token: Int64s, then: int, output: w.Output, row: int) -> None:
    if token[t.TEXT_BEGIN] == token[t.BEGIN] + 1:  # It has no escape.
        w.write_token(data, token, then, output, row)
        return
    w.write_word(t.QUOTE, 1, output, row)
    for at in range(token[t.TEXT_BEGIN], token[t.TEXT_END]):
        code = t.byte(data, at)
        if _ESCAPES[code]:
            w.write_word(_BACKSLASH | _ESCAPES[code] << 8, 2, output, row)
        elif code < 32:
            w.write_word(_ESCAPE | _HEX[code >> 4] << 32 | _HEX[code & 15] << 40, 6, output, row)
        else:
            w.write_word(code, 1, output, row)
    w.write_word(t.QUOTE | then << 8, 2, output, row)


@subroutine
def _digest(data: Bytes, begin: int, end: int, seed: int) -> int:
    """It goes into stored fingerprints, so it must never change."""
    state = _mixed(seed, end - begin)
    for at in range(begin, end, 8):
        state = _mixed(state, load_word(data, at) << 8 * max(at + 8 - end, 0))
    return state


@subroutine
def _mixed(state: int, word: int) -> int:
    """A step of SplitMix64, from the state with the word added."""
    bits = np.uint64(state) * np.uint64(0xD1342543DE82EF95) + np.uint64(word) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return int(np.int64(bits ^ bits >> np.uint64(31)))
