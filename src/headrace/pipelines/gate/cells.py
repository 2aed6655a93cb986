"""The stored form of a slot's open set: a head, and chunks that hold a cell for each quarantined record.

A cell is 0 once its record is closed. Until then it holds the time of the first quarantine, and the class.
"""

import zlib
from array import array
from typing import NamedTuple, Self

import msgspec
import numpy as np

from headrace.formats import require_version

VERSION = 1
CHUNK = 4096
#: On the open topic, the key of a head. A chunk's key is its index.
HEAD = b"head"
#: The ends of an entry that leave no record in any other topic. On the open topic, keys that start with one
#: of these and a colon list such entries.
DISCARDED, DUPLICATED = b"discarded", b"duplicate"

CLASSES = (None, "producer-bug", "contract-defect", "expected-exception")


def cell_of(since: int, kind: int = 0) -> int:
    return since * len(CLASSES) + kind


def since_of(cell: int) -> int:
    return cell // len(CLASSES)


def class_of(cell: int) -> str | None:
    return CLASSES[cell % len(CLASSES)]


class Summary(NamedTuple):
    open: int
    oldest: int


class Head(msgspec.Struct, array_like=True):
    #: The ids of the quarantine topic whose records these are, and of the open topic that was told of them.
    of: str
    told: str
    #: The number that the next record gets.
    next: int
    #: Every live chunk was written at this time or later.
    renewed: int
    #: The chunks that have an open cell. No other chunk is ever read.
    live: dict[int, Summary] = {}

    def pack(self) -> bytes:
        return bytes([VERSION]) + msgspec.msgpack.encode(self)

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        require_version(packed[0], VERSION, "the quarantine's open set")
        return msgspec.msgpack.decode(packed[1:], type=cls)

    @property
    def summary(self) -> Summary:
        chunks = self.live.values()
        return Summary(sum(one.open for one in chunks), min((one.oldest for one in chunks), default=0))


def pack_chunk(cells: "array[int]") -> bytes:
    return zlib.compress(np.asarray(cells, "<i8").tobytes(), 1)


def unpack_chunk(packed: bytes | None) -> "array[int]":
    cells = np.frombuffer(zlib.decompress(packed), "<i8") if packed else np.zeros(CHUNK)
    return array("q", cells.astype(np.int64).tobytes())


def pack_entries(entries: list[tuple[int, int]]) -> bytes:
    """Slots and numbers."""
    return bytes([VERSION]) + zlib.compress(msgspec.msgpack.encode(entries), 1)


def unpack_entries(packed: bytes) -> list[tuple[int, int]]:
    require_version(packed[0], VERSION, "the quarantine's list of closed entries")
    return msgspec.msgpack.decode(zlib.decompress(packed[1:]), type=list[tuple[int, int]])


def summarise(cells: "array[int]") -> Summary | None:
    values = np.asarray(cells)
    values = values[values > 0]
    return Summary(len(values), since_of(int(values.min()))) if len(values) else None
