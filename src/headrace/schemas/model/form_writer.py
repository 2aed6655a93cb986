"""Subroutines with which a format's kernel writes the canonical form, which `schemas.forms` defines.

Values are written as they come, and `marks` has where each field or map entry starts. Once a record or a map
is complete, it is put in order in the room behind it, and copied back.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.core.kernels import Bytes, Int64s, ReadOnlyBytes, Table, copy_bytes, subroutine
from headrace.core.words import BLOCK_BYTES, load_word, store_word
from headrace.schemas.model.types import MAX_DEPTH

NAN_BITS = 0x7FF8 << 48
#: A tag and a size.
SIZED_PREFIX = 5
#: The members of an entry, which is a field of a record's form. SOURCE counts the marked fields, and is their
#: number for a field that is all in its LABEL. One that equals BLANK is left out. PLACE counts sorted names.
SOURCE, LABEL, LABEL_SIZE, BLANK, BLANK_SIZE, PLACE = range(6)
ENTRY_SIZE = 6
#: The forms of JSON keys that the schema lacks: a row for each, with its key, start and size; and the bytes.
UnknownKeys = tuple[Table, ReadOnlyBytes]
_PLACES = 2**16
#: `marks`, with the record's first mark and how many it has; the entries likewise; and the constants.
_Fields = tuple[Int64s, int, int, Int64s, int, int, ReadOnlyBytes]


@subroutine
def record_key(end: Any, level: Any) -> Any:
    """Names a record by where it ends in the data and how deep it lies. A key's place is added to that."""
    return (end * (MAX_DEPTH + 1) + level) * _PLACES


def key_table(ends: Int64s, levels: Any, places: Any, forms: Sequence[bytes]) -> UnknownKeys:
    keys, sizes = record_key(ends, levels) + places, np.fromiter(map(len, forms), np.int64, len(forms))
    table = np.column_stack([keys, sizes.cumsum() - sizes, sizes])[np.argsort(keys, kind="stable")]
    return table, np.frombuffer(b"".join([*forms, bytes(BLOCK_BYTES)]), np.uint8)


@subroutine
def write_sized(data: ReadOnlyBytes, begin: int, size: int, forms: Bytes, tag_at: int) -> int:
    store_word(forms, tag_at + 1, size)
    return copy_bytes(data, begin, size, forms, tag_at + SIZED_PREFIX)


@subroutine
def write_double(bits: int, forms: Bytes, at: int) -> None:
    magnitude = bits & 2**63 - 1
    store_word(forms, at, NAN_BITS if magnitude > 0x7FF << 52 else bits if magnitude else 0)


@subroutine
def close_record(
    forms: Bytes, end: int, limit: int, fields: _Fields, unknown: UnknownKeys, record: int
) -> int:
    """Returns where the form ends, which is past `limit` if it does not fit."""
    (marks, first, count, entries, first_entry, entry_count, constants), (keys, texts) = fields, unknown
    marks[np.uint64(first + count)] = marks[np.uint64(first + count + 1)] = end
    # A block that is read soon after a write to its bytes stalls the processor, so this leaves a gap.
    start = end + 2 * BLOCK_BYTES
    forms[np.uint64(start)], to = 123, start + 1
    key = _first_key(keys, record)
    for entry in range(first_entry, first_entry + ENTRY_SIZE * entry_count, ENTRY_SIZE):
        while key < len(keys) and keys[key, 0] <= record + entries[entry + PLACE]:
            if to + keys[key, 2] > limit:
                return limit + 1
            to, key = copy_bytes(texts, keys[key, 1], keys[key, 2], forms, to), key + 1
        mark, label_size = first + entries[np.uint64(entry + SOURCE)], entries[np.uint64(entry + LABEL_SIZE)]
        begin = marks[np.uint64(mark)]
        size = marks[np.uint64(mark + 1)] - begin
        is_blank = size == entries[np.uint64(entry + BLANK_SIZE)]
        if is_blank and _order(forms, begin, constants, entries[np.uint64(entry + BLANK)], size) == 0:
            continue
        if to + label_size + size > limit:
            return limit + 1
        to = copy_bytes(constants, entries[np.uint64(entry + LABEL)], label_size, forms, to)
        if size:
            to = copy_bytes(forms, begin, size, forms, to)
    return copy_bytes(forms, start, to - start, forms, marks[np.uint64(first)])


@subroutine
def _first_key(keys: Table, record: int) -> int:
    low, high = 0, len(keys)
    while low < high:
        middle = low + high >> 1
        low, high = (middle + 1, high) if keys[middle, 0] < record else (low, middle)
    return low


@subroutine
def sort_entries(forms: Bytes, marks: Int64s, first: int, count: int) -> bool:
    """Sorts a map by Shell's method, unless it has a key twice. The mark after its entries is their end.

    Both arrays need as much room again.
    """
    order, gap, moved = first + count + 1, 1, False
    for index in range(count):
        marks[np.uint64(order + index)] = first + index
    while 9 * gap < count:
        gap = 3 * gap + 1
    while gap:
        for index in range(order + gap, order + count):
            entry, place = marks[np.uint64(index)], index
            while place - gap >= order:
                other = marks[np.uint64(place - gap)]
                found = _key_order(forms, marks[np.uint64(other)], marks[np.uint64(entry)])
                if found == 0:
                    return False
                if found < 0:
                    break
                marks[np.uint64(place)], place, moved = other, place - gap, True
            marks[np.uint64(place)] = entry
        gap //= 3
    if moved:
        to = end = marks[first + count]
        for index in range(order, order + count):
            entry = marks[np.uint64(index)]
            to = copy_bytes(forms, marks[entry], marks[entry + 1] - marks[entry], forms, to)
        copy_bytes(forms, end, to - end, forms, marks[first])
    return True


@subroutine
def _key_order(forms: Bytes, one: int, other: int) -> int:
    size, other_size = load_word(forms, one + 1) & 0xFFFFFFFF, load_word(forms, other + 1) & 0xFFFFFFFF
    found = _order(forms, one + SIZED_PREFIX, forms, other + SIZED_PREFIX, min(size, other_size))
    return found if found else size - other_size


@subroutine
def _order(data: ReadOnlyBytes, at: int, other: ReadOnlyBytes, other_at: int, size: int) -> int:
    """The difference of the first bytes that differ, or 0."""
    for place in range(size):
        found = np.int64(data[np.uint64(at + place)]) - np.int64(other[np.uint64(other_at + place)])
        if found:
            return int(found)
    return 0
