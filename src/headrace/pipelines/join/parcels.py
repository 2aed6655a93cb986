"""What the slots of a join send one another through the inbox: records in bulk, and news of their clocks."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.formats import require_version

VERSION = 1

LEFT, RIGHT = 0, 1
NEVER, FOREVER = -(2**62), 2**62

#: A record, less its bytes. `origin` is its partition and offset, which tell two records of a stream apart.
POINT = np.dtype([("side", "u1"), ("time", "<i8"), ("lat", "<f8"), ("lon", "<f8"), ("origin", "<i8")])
Points = NDArray[Any]

_PARCEL_BYTES = 512 * 1024


class Beat(msgspec.Struct, frozen=True, array_like=True):
    #: By side: the sender will pass on no record from before this event time.
    marks: tuple[int, int] = (NEVER, NEVER)
    #: By side: the newest event time that it has seen.
    newest: tuple[int, int] = (NEVER, NEVER)
    #: The event time of its slowest partition that has more to read.
    pace: int = FOREVER


class Parcel(msgspec.Struct, frozen=True, array_like=True):
    sender: int
    #: Holds from the end of this parcel on.
    beat: Beat | None
    packed: bytes
    #: Each record's key and value; see `stow`.
    payloads: list[bytes]

    @property
    def points(self) -> Points:
        return np.frombuffer(self.packed, POINT)

    @classmethod
    def unpack(cls, record: bytes, source: str) -> Self:
        require_version(record[0], VERSION, source)
        return msgspec.msgpack.decode(record[1:], type=cls)


def pack(sender: int, beat: Beat, points: Points, payloads: list[bytes]) -> Iterator[bytes]:
    """At least one parcel, and as many as the records need."""
    sizes = np.cumsum(np.fromiter(map(len, payloads), np.int64, len(payloads)) + POINT.itemsize)
    cuts = [0, *(np.flatnonzero(np.diff(sizes // _PARCEL_BYTES)) + 1).tolist(), len(payloads)]
    for start, stop in pairwise(cuts):
        news = beat if stop == len(payloads) else None
        parcel = Parcel(sender, news, points[start:stop].tobytes(), payloads[start:stop])
        yield bytes([VERSION]) + msgspec.msgpack.encode(parcel)


def stow(keys: Sequence[bytes | None], values: Sequence[bytes]) -> list[bytes]:
    return list(map(msgspec.msgpack.Encoder().encode, zip(keys, values, strict=True)))


unstow = msgspec.msgpack.Decoder(tuple[bytes | None, bytes]).decode
