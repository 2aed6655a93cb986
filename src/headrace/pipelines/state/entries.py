"""Keys and values in one array of 64-bit words, and a hash table over them.

An entry is two words of key, the value's length in bytes, and the value, padded with zeros to a whole word.
Kernels trust these lengths: entries are made here, or read from a file and checked against its checksum.
"""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.core.kernels import Bytes, Int64s, ReadOnlyBytes, Table, kernel, subroutine

KEY_BYTES = 16
#: The words of an entry before its value.
HEAD = 3

Flags = NDArray[np.bool_]
_Slots = NDArray[np.int32]


def key_array(keys: Iterable[bytes]) -> Table:
    """A row of two words for each key."""
    return np.frombuffer(bytearray(b"".join(keys)), np.int64).reshape(-1, 2)


@dataclass(frozen=True, eq=False)
class Entries:
    """Of two entries with one key, the later counts."""

    words: Int64s
    count: int

    def __bool__(self) -> bool:
        return self.count > 0

    @classmethod
    def of(cls, keys: Table, values: Sequence[bytes]) -> Self:
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        if len(keys) != len(values):
            raise ValueError(f"{len(keys)} keys for {len(values)} values")
        data = np.frombuffer(b"".join(values), np.uint8)
        words = np.zeros((HEAD + 1) * len(keys) + len(data) // 8, np.int64)
        return cls(words[: _encode(keys, lengths, data, words, words.view(np.uint8))], len(keys))

    @classmethod
    def of_mapping(cls, values: Mapping[bytes, bytes]) -> Self:
        return cls.of(key_array(values), list(values.values())) if values else cls(NO_ENTRIES.words, 0)

    @classmethod
    def of_rows(cls, keys: Table, values: Table) -> Self:
        """Each value is a row of words."""
        lengths = np.full(len(keys), 8 * values.shape[1])
        return cls(np.column_stack([keys, lengths, values]).ravel(), len(keys))

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        if len(parts := [one for one in parts if one]) == 1:
            return parts[0]
        words = np.concatenate([NO_ENTRIES.words, *(one.words for one in parts)])
        return cls(words, sum(one.count for one in parts))

    @cached_property
    def table(self) -> "EntryTable":
        (table := EntryTable()).add(self)
        return table

    def packed(self) -> tuple[Table, Bytes, Int64s]:
        """The keys, the values as one MessagePack binary after another, and the bounds of each in those."""
        keys, bounds = np.empty((self.count, 2), np.int64), np.zeros(self.count + 1, np.int64)
        packed = np.empty(self.words.nbytes, np.uint8)
        _pack(self.words, self.words.view(np.uint8), keys, packed, bounds)
        return keys, packed[: bounds[-1]], bounds

    def as_dict(self) -> dict[bytes, bytes]:
        if not self:
            return {}
        keys, packed, _ = self.packed()
        values = msgspec.msgpack.decode(as_list(packed, self.count))
        return dict(zip(keys.view(f"V{KEY_BYTES}").ravel().tolist(), values, strict=True))


NO_ENTRIES = Entries(np.empty(0, np.int64), 0)


def as_list(packed: Bytes, count: int) -> bytes:
    """That many MessagePack values as a MessagePack array."""
    if count < 16:
        return bytes([0x90 | count]) + packed.data
    return (b"\xdc" + count.to_bytes(2) if count < 2**16 else b"\xdd" + count.to_bytes(4)) + packed.data


class EntrySource(Protocol):
    def find(self, keys: Table, missing: Flags) -> Entries:
        """The entries of those keys that are marked in `missing`. Clears the mark of each that it finds."""


def look_up(keys: Sequence[bytes], sources: Iterable[EntrySource]) -> dict[bytes, bytes]:
    """The values of those of `keys` that have one, each from the first source that has it."""
    array, missing = key_array(keys), np.ones(len(keys), np.bool_)
    return Entries.joined([source.find(array, missing) for source in sources]).as_dict()


class EntryTable:
    """A hash table that only grows: an entry that is replaced keeps its memory."""

    def __init__(self) -> None:
        self._words, self._used, self._added = NO_ENTRIES.words, 0, 0
        #: Where each key's entry begins in `_words`, or -1. At most half are taken.
        self._slots: _Slots = np.full(2, -1, np.int32)
        #: Keys are hashes of what producers send, so a producer could make them collide under a fixed one.
        self._multiplier = secrets.randbits(63) | 1

    @property
    def nbytes(self) -> int:
        return 8 * self._used + self._slots.nbytes if self._used else 0

    def add(self, entries: Entries) -> None:
        start, stop = self._used, self._used + len(entries.words)
        if stop > len(self._words):
            grown = np.empty(max(stop, 4 * start), np.int64)  # A page takes no memory until it is written.
            grown[:start], self._words = self._words[:start], grown
        self._words[start:stop], self._used = entries.words, stop
        self._added += entries.count
        if 2 * self._added > len(self._slots):
            self._slots, start = np.full(4 << self._added.bit_length(), -1, np.int32), 0
        _index(self._words[:stop], start, self._slots, self._multiplier)

    def find(self, keys: Table, missing: Flags) -> Entries:
        starts = np.empty(len(keys), np.int64)
        count = _probe(self._words, self._slots, self._multiplier, keys, missing, starts)
        return self._entries_at(starts[:count]) if count else NO_ENTRIES

    def sorted(self, lowest: int = -(2**63), highest: int = 2**63 - 1) -> Entries:
        """One entry for each key whose first word is within the bounds, in the order of the keys' words."""
        starts = self._slots.compress(self._slots >= 0).astype(np.int64)
        order = np.argsort(firsts := self._words[starts])
        if not np.diff(firsts := firsts[order]).all():
            order = np.lexsort([self._words[starts + 1], self._words[starts]])
        return self._entries_at(starts[order[(lowest <= firsts) & (firsts <= highest)]])

    def _entries_at(self, starts: Int64s) -> Entries:
        words = np.empty(_gather(self._words, starts, NO_ENTRIES.words), np.int64)
        _gather(self._words, starts, words)
        return Entries(words, len(starts))


@subroutine
def entry_words(words: Int64s, at: int) -> int:
    return HEAD + ((words[at + 2] + 7) >> 3)  # type: ignore[no-any-return]


@subroutine
def copy(source: NDArray[np.integer], start: int, target: NDArray[np.integer], to: int, count: int) -> None:
    """Also within one array, towards its start."""
    for index in range(count):
        target[np.uint64(to + index)] = source[np.uint64(start + index)]


@kernel
def _encode(keys: Table, lengths: Int64s, data: ReadOnlyBytes, words: Int64s, as_bytes: Bytes) -> int:
    at = read = 0
    for row in range(len(keys)):
        words[at], words[at + 1], words[at + 2] = keys[row, 0], keys[row, 1], lengths[row]
        copy(data, read, as_bytes, 8 * (at + HEAD), lengths[row])
        at, read = at + entry_words(words, at), read + lengths[row]
    return at


@kernel
def _pack(words: Int64s, as_bytes: Bytes, keys: Table, packed: Bytes, bounds: Int64s) -> None:
    at = 0
    for row in range(len(keys)):
        keys[row, 0], keys[row, 1], length, to = words[at], words[at + 1], words[at + 2], bounds[row]
        width = 1 if length < 2**8 else 2 if length < 2**16 else 4
        packed[to] = 0xC4 + (width >> 1)
        for index in range(width):
            packed[to + width - index] = (length >> 8 * index) & 0xFF
        copy(as_bytes, 8 * (at + HEAD), packed, to + 1 + width, length)
        at, bounds[row + 1] = at + entry_words(words, at), to + 1 + width + length


@subroutine
def _slot_of(words: Int64s, slots: _Slots, multiplier: int, first: int, second: int) -> int:
    """The slot that holds the key, or the empty one where it belongs."""
    mixed = (np.uint64(first) * np.uint64(multiplier)) >> np.uint64(32)
    slot = np.int64((mixed * np.uint64(len(slots))) >> np.uint64(32))
    while slots[slot] >= 0 and (words[slots[slot]] != first or words[slots[slot] + 1] != second):
        slot = (slot + 1) & (len(slots) - 1)
    return slot  # type: ignore[return-value]


@kernel
def _index(words: Int64s, at: int, slots: _Slots, multiplier: int) -> None:
    while at < len(words):
        slots[_slot_of(words, slots, multiplier, words[at], words[at + 1])] = at
        at += entry_words(words, at)


@kernel
def _probe(words: Int64s, slots: _Slots, multiplier: int, keys: Table, missing: Flags, starts: Int64s) -> int:
    count = 0
    for row in range(len(keys)):
        at = slots[_slot_of(words, slots, multiplier, keys[row, 0], keys[row, 1])]
        if at >= 0 and missing[row]:
            starts[count], missing[row] = at, False
            count += 1
    return count


@kernel
def _gather(words: Int64s, starts: Int64s, gathered: Int64s) -> int:
    """Copies the entries if `gathered` is not empty. Gives their size."""
    used = 0
    for at in starts:
        if len(gathered):
            copy(words, at, gathered, used, entry_words(words, at))
        used += entry_words(words, at)
    return used
