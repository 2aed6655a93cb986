"""Subroutines for kernels: they check a JSON text and list its tokens, whatever the schema.

A text must be followed by a zero byte, which no token holds, and then by `PADDING` more. No index passes
those. UTF-8 is left to the caller.
"""

from decimal import Decimal

import numpy as np

from headrace.core.kernels import Bytes, Int64s, Table, subroutine
from headrace.core.words import load_word
from headrace.schemas.model.types import MAX_DEPTH

PADDING = 64
#: The kinds of token. A FRACTION is a number with a point or an exponent.
NULL, BOOLEAN, INTEGER, FRACTION, STRING, ARRAY, OBJECT = range(7)
#: What Python parses each kind as.
PYTHON_TYPES = type(None), bool, int, Decimal, str, list, dict
#: The members of a token. Those inside it follow it, keys too, up to token NEXT. The last two vary by KIND.
KIND, BEGIN, END, NEXT, TEXT_BEGIN, TEXT_END = range(TOKEN_SIZE := 6)
DIGITS, EXPONENT = COUNT, _PARENT = TEXT_BEGIN, TEXT_END
QUOTE, PLUS, COMMA, MINUS, POINT, ZERO, COLON, OPEN_BRACE, CLOSE_BRACE = b'"+,-.0:{}'
_OPEN_BRACKET, _BACKSLASH, _SPACE, _E, _T, _U, _Z = b"[\\ etuz"
_NULL, _TRUE, _FALS, _BOM = np.frombuffer(b"nulltruefals\xef\xbb\xbf\0", "<u4").tolist()
#: Python's parser limits the digits and the exponent of a number, so it is left to judge a large one.
_LONGEST_NUMBER, _MOST_EXPONENT = 1_000, 9_999
_ONES, _TWOS, _PAST_SPACES, _BACKSLASHES, _TOP_BITS = np.uint64(2**64 // 255) * np.array(
    [1, 2, 33, 92, 128], "u8"
)
_ESCAPED, _HEX = np.full((2, 256), -1)
_ESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEX[list(b"0123456789abcdef")] = _HEX[list(b"0123456789ABCDEF")] = range(16)
#: The forms of a time. The last two may have an offset.
DATE, CLOCK, LOCAL, INSTANT, ANY_CLOCK = range(5)
#: The calendar repeats every 400 years. These are the first days of the months from the year 0 on.
DAY, _CYCLE_DAYS = 86_400, 146_097
_MONTHS = np.arange("0000-01", "0400-02", dtype="M8[M]").astype("M8[D]").astype(np.int64)
#: For each power of ten: its first 64 bits, and how many it has before the point.
_MOST_POWER = 280
_POWERS = [(10**power << 1024) // 10**_MOST_POWER for power in range(2 * _MOST_POWER + 1)]
_POWER_BITS = np.array([power >> power.bit_length() - 64 for power in _POWERS], np.uint64)
_POWER_SIZES = np.array([power.bit_length() - 1024 for power in _POWERS])
_EXACT_POWERS = np.array([float(10**power) for power in range(23)])


@subroutine
def tokenize(data: Bytes, at: int, end: int, spare: int, tokens: Table) -> bool:
    """Whether it is JSON, within these limits. A string with escapes is written out from `spare` on."""
    at += 3 * (load_word(data, at) & 0xFFFFFF == _BOM)
    count, parent, members, depth, in_object = 0, -1, 0, 0, False
    while count < len(tokens):
        at = _skip_space(data, at)
        token, first, kind = tokens[np.uint64(count)], byte(data, at), STRING
        token[BEGIN], count = at, count + 1
        if first == QUOTE:
            at, spare = _string(data, at + 1, spare, token)
        elif in_object and not members & 1:
            return False
        elif first in (OPEN_BRACE, _OPEN_BRACKET):
            token[KIND] = kind = OBJECT if first == OPEN_BRACE else ARRAY
            token[COUNT], at = 0, _skip_space(data, at + 1) + 1
            if depth == MAX_DEPTH:
                return False
            if byte(data, at - 1) != first + 2:
                if depth:
                    tokens[parent, COUNT] = members
                token[_PARENT], parent, members = parent, count - 1, 0
                at, depth, in_object = at - 1, depth + 1, kind == OBJECT
                continue
        elif first > _BACKSLASH:
            word = load_word(data, at) & 0xFFFFFFFF
            kind, size = NULL if word == _NULL else BOOLEAN, 4 + (word == _FALS)
            at = at + size if word in (_NULL, _TRUE, _FALS) and (size == 4 or data[at + 4] == _E) else -1
        else:
            at, kind, token[DIGITS], token[EXPONENT] = number(data, at)
            token[BEGIN] += kind == INTEGER and first == MINUS and not token[DIGITS]  # -0 is 0.
        if at < 0:
            return False
        token[KIND] = kind
        while True:  # The token has ended, and so may those around it.
            token[END], token[NEXT] = at, count
            at, members = _skip_space(data, at) + 1, members + 1
            if not depth:
                return at - 1 == end
            mark, after_key = byte(data, at - 1), in_object and members & 1 == 1
            if mark == (COLON if after_key else COMMA):
                break
            token = tokens[parent]
            if after_key or mark != byte(data, token[BEGIN]) + 2:
                return False
            token[COUNT], parent, depth = members, token[_PARENT], depth - 1
            members, in_object = tokens[max(parent, 0), COUNT], tokens[max(parent, 0), KIND] == OBJECT
    return False


@subroutine
def number(data: Bytes, begin: int) -> tuple[int, int, int, int]:
    """Where it ends, or -1; its kind; its digits with no sign, or -1 if too many; and their power of ten."""
    first = begin + (byte(data, begin) == MINUS)
    at, value = _digits(data, first, 0)
    sound, whole, exponent = at == first + 1 or (at > first and byte(data, first) != ZERO), at, 0
    if byte(data, at) == POINT:
        at, value = _digits(data, at + 1, value)
        exponent = whole + 1 - at
        sound &= exponent < 0
    if byte(data, at) | 32 == _E:
        sign = byte(data, at + 1)
        first = at + 1 + (sign in (PLUS, MINUS))
        at, power = _digits(data, first, 0)
        exponent += -power if sign == MINUS else power
        sound &= at > first and 0 <= power <= _MOST_EXPONENT
    return at if sound and at - begin < _LONGEST_NUMBER else -1, INTEGER + (at > whole), value, exponent


@subroutine
def real_bits(value: int, exponent: int, size: int) -> int:
    """The nearest double, or with `size` 4 the float nearest to that; -1 where 64 bits do not settle it.

    The product with the power of ten lies less than 4 above `low`. If both ends round alike, so does it.
    """
    if value <= 2**53 and -len(_EXACT_POWERS) < exponent <= 0:  # Both are doubles, so it is rounded once.
        bits = np.float64(value / _EXACT_POWERS[-exponent]).view(np.int64)
    elif not value or abs(exponent) > _MOST_POWER:
        return -1 if value else 0
    else:
        shift, half = 1086 - (np.float64(value).view(np.int64) >> 52), np.uint64(32)
        one, other = np.uint64(value << shift), _POWER_BITS[_MOST_POWER + exponent]
        crossed = ((one >> half) * np.uint32(other) >> half) + ((other >> half) * np.uint32(one) >> half)
        low = (one >> half) * (other >> half) + crossed
        if np.float64(low) != np.float64(low + np.uint64(4)):
            return -1
        bits = np.float64(low).view(np.int64) + (_POWER_SIZES[_MOST_POWER + exponent] - shift << 52)
    if size == 8:
        return int(bits)
    single = np.float32(np.int64(bits).view(np.float64))
    return -1 if single == np.inf else int(np.float32(single).view(np.int32))


@subroutine
def moment(data: Bytes, at: int, form: int) -> tuple[int, int, int, bool]:
    """Where a time in a usual spelling ends, or -1; its seconds and nanoseconds; and if it has an offset."""
    seconds = nanos = 0
    if form not in (CLOCK, ANY_CLOCK):
        year, month = _pair(data, at, 99) * 100 + _pair(data, at + 2, 99), _pair(data, at + 5, 12)
        index, day = year % 400 * 12 + month - 1, _pair(data, at + 8, 31)
        sound = data[at + 4] == data[at + 7] == MINUS and month > 0 and year > 0
        if not (sound and 0 < day <= _MONTHS[index + 1] - _MONTHS[index]):
            return -1, 0, 0, False
        seconds, at = (year // 400 * _CYCLE_DAYS + _MONTHS[index] + day - 1) * DAY, at + 11
        if form == DATE or data[at - 1] not in (_SPACE, _T, _T - 32):
            return at - 1, seconds, 0, False
    clock = _pair(data, at, 23) * 3_600 + _pair(data, at + 3, 59) * 60 + _pair(data, at + 6, 59)
    sound, at = clock >= 0 and data[at + 2] == data[at + 5] == COLON, at + 8
    if sound and data[at] == POINT:
        first = at + 1
        at, nanos = _digits(data, first, 0)
        sound, nanos = first < at <= first + 9, nanos * 10 ** max(first + 9 - at, 0)
    bare = at
    if form >= INSTANT and data[at] in (PLUS, MINUS):
        minutes = at + 3 + (data[at + 3] == COLON)
        offset = _pair(data, at + 1, 23) * 3_600 + _pair(data, minutes, 59) * 60
        clock += offset if data[at] == MINUS else -offset
        at, sound = minutes + 2, sound and offset >= 0
    elif form >= INSTANT and data[at] | 32 == _Z:
        at += 1
    return at if sound else -1, clock % DAY if form == ANY_CLOCK else seconds + clock, nanos, at > bare


@subroutine
def _pair(data: Bytes, at: int, most: int) -> int:
    """Two digits up to `most`, or a number so far below zero that any sum with it is too."""
    tens, ones = byte(data, at) - ZERO, byte(data, at + 1) - ZERO
    return tens * 10 + ones if tens >= 0 and 0 <= ones <= 9 and tens * 10 + ones <= most else -(2**20)


@subroutine
def _digits(data: Bytes, at: int, value: int) -> tuple[int, int]:
    """Where they end, and `value` with them appended; or -1 for one that does not fit."""
    while True:
        digit = byte(data, at) - ZERO
        if digit < 0 or digit > 9:
            return at, value
        at, value = at + 1, value * 10 + digit if 0 <= value < 2**63 // 10 else -1


@subroutine
def byte(data: Bytes, at: int) -> int:
    return int(np.int64(data[np.uint64(at)]))


@subroutine
def _skip_space(data: Bytes, at: int) -> int:
    while byte(data, at) <= 32 and byte(data, at) in (32, 10, 13, 9):
        at += 1
    return at


@subroutine
def _string(data: Bytes, begin: int, spare: int, token: Int64s) -> tuple[int, int]:
    """Where it ends, or -1; and where the spare room now starts."""
    at, marks = begin - 8, np.uint64(0)
    while not marks:  # Eight bytes at a time. A top bit marks the first quote, backslash or control.
        at += 8
        word = np.uint64(load_word(data, at))
        marks = ((word ^ _TWOS) - _PAST_SPACES | (word ^ _BACKSLASHES) - _ONES) & ~word & _TOP_BITS
    at += int(np.int64(((marks - np.uint64(1) & ~marks) >> np.uint64(7) & _ONES) * _ONES) >> 56)
    token[TEXT_BEGIN], token[TEXT_END] = begin, at
    if byte(data, at) == QUOTE:
        return at + 1, spare
    token[TEXT_BEGIN], at = spare, begin
    while data[at] != QUOTE:
        code, at, more = byte(data, at), at + 1, 0
        if code == _BACKSLASH and data[at] == _U:
            at, code = _code_point(data, at - 1)
            more = (code > 0x7F) + (code > 0x7FF) + (code > 0xFFFF)
        elif code == _BACKSLASH:
            at, code = at + 1, _ESCAPED[data[at]]
        elif code < 32:
            code = -1
        if code < 0:
            return -1, spare
        data[spare] = (0xFF80 >> more) * (more > 0) | code >> 6 * more
        for place in range(1, more + 1):
            data[spare + place] = 0x80 | code >> 6 * (more - place) & 63
        spare += more + 1
    token[TEXT_END], data[spare] = spare, 0  # Or a number in it would be read on into the next such string.
    return at + 1, spare + 1


@subroutine
def _code_point(data: Bytes, at: int) -> tuple[int, int]:
    """Where an escape, or a pair of them, ends. The code is negative for a lone surrogate or a bad digit."""
    high = low = 0
    for place in range(at + 2, at + 6):
        high, low = high << 4 | _HEX[data[place]], low << 4 | _HEX[data[place + 6]]
    if not 0xD800 <= high <= 0xDFFF:
        return at + 6, high
    paired = high < 0xDC00 <= low <= 0xDFFF and data[at + 6] == _BACKSLASH and data[at + 7] == _U
    return at + 12, 0x10000 + ((high & 0x3FF) << 10 | low & 0x3FF) if paired else -1
