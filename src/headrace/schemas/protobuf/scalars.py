"""Subroutines for the messages that stand for one value: a Timestamp, Date, TimeOfDay or Decimal."""

import numpy as np

from headrace.core.kernels import Bytes, Int64s, ReadOnlyBytes, subroutine
from headrace.schemas.protobuf import wire as w

_LEAST_SECONDS, _MOST_SECONDS = -62_135_596_800, 253_402_300_799
#: Days from 0000-03-01 to 1970-01-01. A year that begins in March has its leap day last.
_EPOCH_DAY, _LEAP_YEAR = 719_468, 2000
#: The most bytes of a decimal, and the most places by which its scale may differ from the declared one.
DECIMAL_BYTES, _DECIMAL_PLACES = 512, 128


@subroutine
def read_time(action: int, fields: Int64s) -> tuple[int, int]:
    """Its days or microseconds, and the nanoseconds beyond those; these are -1 if it is no valid time."""
    first, second = fields[0], w.int32(fields[2])
    if action == w.TIMESTAMP:
        seconds, nanos, valid = first, second, _LEAST_SECONDS <= first <= _MOST_SECONDS
    elif action == w.DATE:
        year, month, day = w.int32(first), second, w.int32(fields[4])
        days = _days(year, month, day)
        return days, 0 if 1 <= year <= 9999 and _date(days) == (year, month, day) else -1
    else:
        hour, minute, second, nanos = w.int32(first), second, w.int32(fields[4]), w.int32(fields[6])
        seconds = 3600 * hour + 60 * minute + second
        valid = 0 <= hour < 24 and 0 <= minute < 60 and 0 <= second < 60
    return (seconds * 10**6 + nanos // 1000, nanos % 1000) if valid and 0 <= nanos < 10**9 else (0, -1)


@subroutine
def partial_date(fields: Int64s) -> int:
    """A year alone, a year and a month, or a month and a day, as one number. It is 0 for any other Date."""
    year, month, day = w.int32(fields[0]), w.int32(fields[2]), w.int32(fields[4])
    if year:
        valid = 1 <= year <= 9999 and 0 <= month <= 12 and not day
    else:
        valid = _date(_days(_LEAP_YEAR, month, day)) == (_LEAP_YEAR, month, day)
    return (year << 16 | month << 8 | day) * valid


@subroutine
def write_time(action: int, number: int, out: Bytes, to: int) -> int:
    """The message's fields."""
    seconds, nanos = number // 10**6, number % 10**6 * 1000
    fields = seconds, nanos, 0, 0
    if action == w.DATE:
        year, month, day = _date(number)
        fields = year, month, day, 0
    elif action == w.TIME:
        fields = seconds // 3600, seconds // 60 % 60, seconds % 60, nanos
    for index in range(4):
        out[np.uint64(to)] = index + 1 << 3
        to = w.write_varint(fields[index], out, to + 1) if fields[index] else to
    return to


@subroutine
def _days(year: int, month: int, day: int) -> int:
    year, month = year - (month <= 2), (month + 9) % 12
    return 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day - 1 - _EPOCH_DAY


@subroutine
def _date(days: int) -> tuple[int, int, int]:
    year = (days + _EPOCH_DAY + 2) * 400 // 146_097
    year -= _days(year, 3, 1) > days
    day = days - _days(year, 3, 1)
    month = (5 * day + 2) // 153
    return year + (month >= 10), (month + 2) % 12 + 1, day - (153 * month + 2) // 5 + 1


@subroutine
def read_decimal(data: ReadOnlyBytes, fields: Int64s, scale: int, out: Bytes, to: int) -> int:
    """Writes it into a row at that scale, in two's complement. Returns where it ends, or a fault."""
    begin, end, zeros = fields[0], fields[1], scale - w.int32(fields[4])
    if end - begin > DECIMAL_BYTES or abs(zeros) > _DECIMAL_PLACES:
        return w.BAD_DECIMAL
    size, negative = end - begin + 1 + max(zeros, 0) // 2, begin < end and data[begin] > 127
    to = w.write_varint(2 * size, out, to)
    for place in range(size):
        out[to + place] = data[end - size + place] if end - size + place >= begin else 255 * negative
    for _ in range(zeros):
        carry = 0
        for place in range(to + size - 1, to - 1, -1):
            carry = (carry >> 8) + 10 * int(np.int64(out[place]))
            out[place] = carry
    for _ in range(-zeros):
        rest = 9 * negative
        for place in range(to, to + size):
            rest = rest << 8 | int(np.int64(out[place]))
            out[place], rest = rest // 10, rest % 10
        if rest:
            return w.BAD_DECIMAL
    return int(to + size)
