"""Protobuf's wire format, and the table of steps by which the kernels read and write it.

A subroutine that reads gives back where the value ends, or a fault in place of that.
"""

import numpy as np

from headrace.core.kernels import Bytes, ReadOnlyBytes, Table, subroutine
from headrace.core.words import load_word
from headrace.schemas.model.types import MAX_DEPTH

VARINT, FIXED64, SIZED, GROUP, END_GROUP, FIXED32, _, NO_WIRE_TYPE = range(8)

#: The members of a step, which stands for a field. Step 0 is the whole record. The COUNT steps from FIRST on
#: are a message's fields, or an enum's symbols; a symbol's are the span of its text. A message takes CELLS
#: cells, among which a field has two at SLOT, and its ONEOF has one. A raw number is from LOW to HIGH.
#: PLAIN is 1 + WIRE for a single value that is only read and noted, which is the common case; else 0.
ACTION, LABEL, FLAGS, NUMBER, WIRE, SLOT, ONEOF, FIRST, COUNT, CELLS, LOW, HIGH, SCALE, PLAIN = range(
    STEP_SIZE := 14
)
INT32, INT64, UINT32, UINT64, SINT32, SINT64, BOOL, REAL, ENUM, BYTES, STRING = range(11)
#: A map's ENTRY, and a wrapper such as `StringValue`, has the bytes of a record in a row.
MESSAGE, ENTRY, TIMESTAMP, DATE, TIME, DECIMAL = range(11, 17)
#: An EXCLUDED field is a member of the record's union other than the one that is read. A DEFAULTED field's
#: default is a symbol, at the step DEFAULT.
IMPLICIT, OPTIONAL, REPEATED, REQUIRED, DEFAULTED, EXCLUDED = range(6)
DEFAULT = SCALE
#: The FLAGS. Only the writer has an ADDED field. An UNCHECKED string may be any bytes.
PACKED, KEY, CLOSED, UNCHECKED, ADDED, RECURS = (1 << bit for bit in range(6))

#: What a kernel notes of each record: where its output and its extras end, its fault with the step, and
#: whether it has a field that the reader does not declare.
END, EXTRAS_END, FAULT, STEP, UNDECLARED = range(RESULT_SIZE := 5)
#: The steps, the slots of `step_of`, and the symbols as they are in a row.
Tables = tuple[Table, Table, ReadOnlyBytes]
#: What a step may write besides its text, and read beyond the data.
SPARE_BYTES = 64
#: A map's key is text in a row. The first two have their size before them.
TRUE, FALSE = (int.from_bytes(text, "little") for text in (b"\x08true", b"\x0afalse"))
MINUS, ZERO = b"-0"

MESSAGES = {
    (SHORT := -1): "runs past the end of its message",
    (LONG_VARINT := -2): "holds a varint that is too long",
    (BAD_TAG := -3): "holds bytes that are not a field's tag",
    (BAD_VALUE := -4): "is not a value that its type can hold",
    (BAD_GROUP := -5): "holds the end of a group that is not open",
    (BAD_ENTRY := -6): "is in a map entry that holds more than a key and a value",
    (NOT_UTF8 := -7): "is not UTF-8 text",
    (BAD_TIME := -8): "is not on the clock, or on the calendar of the years 1 to 9999",
    (MISSING := -9): "is required, and is missing",
    (TOO_DEEP := -10): f"is nested more than {MAX_DEPTH} levels deep",
    (TOO_MANY_FIELDS := -11): "is too large with its absent fields, defaults and enum names written out",
    (SECOND_MEMBER := -12): "is set together with another member of its oneof",
    (MISREAD := -13): "is a number that the writer's type holds, and the pipeline's would misread",
    (BAD_DECIMAL := -14): "is a decimal that its declared precision and scale cannot hold",
    (BAD_EXTENSION := -15): "holds an extension that is not valid",
}
#: The output is full.
NO_ROOM = -16


@subroutine
def read_varint(data: ReadOnlyBytes, at: int, end: int, most_bytes: int) -> tuple[int, int]:
    """Parsers disagree about a tenth byte that is not the number's last bit, so that is refused."""
    if at < end and data[np.uint64(at)] < 128:
        return int(np.int64(data[np.uint64(at)])), at + 1
    number = shift = 0
    while at < end:
        byte, at = int(np.int64(data[np.uint64(at)])), at + 1
        number |= (byte & 127) << shift
        if byte < 128 and (shift < 63 or byte == 1):
            return number, at
        shift += 7
        if shift == 7 * most_bytes:
            return 0, LONG_VARINT
    return 0, SHORT


@subroutine
def read_tag(data: ReadOnlyBytes, at: int, end: int) -> tuple[int, int, int]:
    """The field's number, its wire type, and where the tag ends."""
    tag, at = read_varint(data, at, end, 5)
    return tag >> 3, tag & 7, at if at < 0 or 8 <= tag < 2**32 else BAD_TAG


@subroutine
def read_value(data: ReadOnlyBytes, at: int, end: int, wire: int) -> tuple[int, int]:
    """The raw number, or where sized bytes begin. It is not for groups."""
    if wire == VARINT:
        return read_varint(data, at, end, 10)
    if wire == SIZED:
        size, at = read_varint(data, at, end, 5)
        return at, at if at < 0 else at + size if size <= end - at else SHORT
    if wire == FIXED64:
        return load_word(data, at), at + 8 if at + 8 <= end else SHORT
    if wire == FIXED32:
        return load_word(data, at) & 0xFFFFFFFF, at + 4 if at + 4 <= end else SHORT
    return 0, BAD_TAG


@subroutine
def write_varint(number: int, out: Bytes, to: int) -> int:
    while number >> 7:
        out[np.uint64(to)] = number | 128
        number, to = number >> 7 & 2**57 - 1, to + 1
    out[np.uint64(to)] = number
    return to + 1


@subroutine
def int32(raw: int) -> int:
    return (raw & 0xFFFFFFFF ^ 2**31) - 2**31


@subroutine
def zigzag(number: int) -> int:
    return number << 1 ^ number >> 63


@subroutine
def slot_of(slots: Table, first: int, number: int) -> int:
    """The row that holds that number among the steps from `first` on, or else an empty row."""
    key, slot = first << 32 | number & 0xFFFFFFFF, first * 40_503 + number + (number >> 12) * 7_919
    while True:
        slot &= len(slots) - 1
        if slots[np.uint64(slot), 0] == key or not slots[np.uint64(slot), 1]:
            return slot
        slot += 40_507


@subroutine
def step_of(slots: Table, first: int, number: int) -> int:
    """The field or symbol with that number, or 0."""
    return int(slots[np.uint64(slot_of(slots, first, number)), 1])
