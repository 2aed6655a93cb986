"""Subroutines that read, check and convert Avro's single values, for the kernel in `avro.walk`.

One that reads gives back where the value ends, or a fault in place of that.
"""

import numpy as np

from headrace.core.kernels import Bytes, ReadOnlyBytes, subroutine
from headrace.core.words import load_word, store_word
from headrace.schemas.avro import faults

#: The modes of a number.
INT32, INT64, FLOAT32, FLOAT64 = range(4)
#: The modes of sized bytes. A UUID is in lower case in the form; BINARY_UUID is stored as text.
ANY, UTF8, UUID_AS_TEXT, UUID, BINARY_UUID = range(5)
UUID_CHARACTERS = 36
#: Room for the text of the widest decimal, and as much for its digits.
DECIMAL_BYTES = 1024
#: The constants; where the greatest and the least number start in them, and the size of each; and how many
#: zeros the number gains, or what it is divided by.
_DecimalTarget = tuple[ReadOnlyBytes, int, int, int, int]


@subroutine
def read_varint(data: ReadOnlyBytes, at: int, end: int, bits: int) -> tuple[int, int]:
    """The number and where it ends; or 0 and a fault."""
    zigzag = shift = 0
    while at < end:
        byte, at = int(np.int64(data[np.uint64(at)])), at + 1
        if shift + 7 > bits and (shift >= bits or (byte < 128 and byte >> bits - shift)):
            return 0, faults.OVER_32_BITS if bits == 32 else faults.OVER_64_BITS
        zigzag |= (byte & 127) << shift
        if byte < 128:
            return (zigzag >> 1 & 2**63 - 1) ^ -(zigzag & 1), at
        shift += 7
    return 0, faults.SHORT


@subroutine
def read_index(data: ReadOnlyBytes, at: int, end: int, count: int, fault: int) -> tuple[int, int]:
    index, at = read_varint(data, at, end, 32)
    return (index, at) if at < 0 or 0 <= index < count else (0, fault)


@subroutine
def read_span(data: ReadOnlyBytes, at: int, end: int, size: int) -> tuple[int, int]:
    """Where the bytes begin and end. For a fault, both are that."""
    if size < 0:
        size, at = read_varint(data, at, end, 64)
    if not 0 <= size <= end - at:
        size, at = 0, faults.NEGATIVE_LENGTH if size < 0 else faults.SHORT
    return at, at + size


@subroutine
def check_text(data: ReadOnlyBytes, begin: int, end: int, mode: int) -> int:
    """`end` if the bytes are what the mode asks for, or else a fault."""
    if end < 0 or mode in (ANY, BINARY_UUID):
        return end
    seen, at = 0, begin
    while at + 8 <= end:
        seen, at = seen | load_word(data, at), at + 8
    seen |= load_word(data, at) & (1 << 8 * (end - at)) - 1
    if seen & ~0x7F7F7F7F7F7F7F7F and not is_utf8(data, begin, end):
        return faults.NOT_UTF8
    if mode == UTF8:
        return end
    sound = end - begin == UUID_CHARACTERS
    for place in range(UUID_CHARACTERS if sound else 0):
        byte = data[np.uint64(begin + place)]
        sound &= byte == 45 if _is_hyphen(place) else (48 <= byte <= 57) | (97 <= byte | 32 <= 102)
    return end if sound else faults.NOT_UUID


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
def write_uuid(data: ReadOnlyBytes, begin: int, out: Bytes, at: int) -> None:
    """As text, after its size."""
    store_word(out, at - 4, UUID_CHARACTERS)
    half = 2 * begin
    for place in range(UUID_CHARACTERS):
        if _is_hyphen(place):
            out[at + place] = 45
        else:
            digit, half = data[half >> 1] >> (0 if half & 1 else 4) & 15, half + 1
            out[at + place] = digit + (48 if digit < 10 else 87)


@subroutine
def read_decimal(
    data: ReadOnlyBytes, begin: int, end: int, target: _DecimalTarget, out: Bytes, to: int
) -> int:
    """`end`, or a fault. It writes the number as a 128-bit integer."""
    limits, first_limit, limit_size, zeros, per = target
    if begin == end:
        return faults.EMPTY_DECIMAL
    low = high = sign = -1 if data[begin] > 127 else 0
    limit_end, order = first_limit + limit_size * (1 - sign), 0
    for left in range(end - begin, 0, -1):
        byte = int(np.int64(data[np.uint64(end - left)]))
        high, low = high << 8 | low >> 56 & 255, low << 8 | byte
        if order == 0 and end - begin >= limit_size:
            order = byte - (int(np.int64(limits[limit_end - left])) if left <= limit_size else sign & 255)
    if order < 0 if sign else order > 0:
        return faults.OUT_OF_RANGE
    if per > 1:  # The limits are then those of 64 bits.
        low, end = low // per, faults.UNRESOLVED if low % per else end
    for _ in range(zeros):
        carry = (low >> 32 & 0xFFFFFFFF) * 10 + ((low & 0xFFFFFFFF) * 10 >> 32) >> 32
        high, low = high * 10 + carry, low * 10
    store_word(out, to, low)
    store_word(out, to + 8, high)
    return end


@subroutine
def write_decimal(
    data: ReadOnlyBytes, begin: int, end: int, zeros: int, scale: int, out: Bytes, at: int
) -> int:
    """As `types.decimal_text` gives it, after its size, which it returns. It must be within its limits."""
    sign, digits, count = 255 if data[begin] > 127 else 0, at + DECIMAL_BYTES, 0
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
def integer_bits(number: int, mode: int) -> int:
    if mode == FLOAT32:
        return int(np.float32(np.float64(number)).view(np.int32))
    return int(np.float64(number).view(np.int64)) if mode == FLOAT64 else number


@subroutine
def float_bits(bits: int, size: int, mode: int) -> int:
    if size == 8:
        return bits
    if bits & 0x7FFFFFFF > 0x7F800000:
        bits |= 0x400000  # A NaN becomes quiet, as it does in a Python float.
    return bits if mode == FLOAT32 else widened_bits(bits)


@subroutine
def widened_bits(single: int) -> int:
    return int(np.float64(np.int32(single).view(np.float32)).view(np.int64))
