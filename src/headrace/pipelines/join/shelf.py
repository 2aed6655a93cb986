"""The records that a slot holds until no partner can come: points in chunks, and payloads one by one."""

import secrets
from collections.abc import Sequence

import msgspec
import numpy as np

from headrace.pipelines.join.index import Index
from headrace.pipelines.join.parcels import LEFT, POINT, RIGHT, Points
from headrace.pipelines.join.standing import Standing
from headrace.pipelines.state.overlay import Overlay, state_key

_MOST_DROPS = 200


class Chunk(msgspec.Struct, array_like=True):
    written: int
    first: int
    packed: bytes

    @property
    def points(self) -> Points:
        return np.frombuffer(self.packed, POINT)


class Shelf:
    """Keeps a slot's state, standing and index in step. The index is only a cache of the chunks."""

    def __init__(self, state: Overlay, standing: Standing, index: Index) -> None:
        self._state, self._standing, self.index = state, standing, index

    def load(self) -> None:
        """Fills an empty index."""
        for number in range(self._standing.first_chunk, self._standing.next_chunk):
            chunk = read_chunk(self._state, number)
            self.index.add(chunk.points, chunk.first)

    def put(self, points: Points, payloads: Sequence[bytes], now: int) -> None:
        standing, changes = self._standing, self._state.changes
        first = standing.next_point
        changes[_chunk_key(standing.next_chunk)] = msgspec.msgpack.encode(Chunk(now, first, points.tobytes()))
        changes.update(zip(_point_keys(range(first, first + len(points))), payloads, strict=True))
        self.index.add(points, first)
        standing.next_chunk, standing.next_point = standing.next_chunk + 1, first + len(points)
        standing.token = secrets.randbits(63)

    def payloads(self, numbers: Sequence[int]) -> list[bytes]:
        keys = _point_keys(numbers)
        return list(map(self._state.read(keys).__getitem__, keys))

    def drop(self, needed_from: tuple[int, int], now: int) -> None:
        """Drops the oldest chunks, up to the first with a point that is still needed, by side and time.

        A point from the future does not count: it is put on the shelf again, so as to hold back no others.
        """
        standing = self._standing
        for number in range(standing.first_chunk, standing.next_chunk)[:_MOST_DROPS]:
            chunk = read_chunk(self._state, number)
            points = chunk.points
            limits = np.where(points["side"] == LEFT, needed_from[LEFT], needed_from[RIGHT])
            if (points["time"].clip(max=chunk.written) >= limits).any():
                break
            if len(ahead := np.flatnonzero(points["time"] >= limits)):
                self.put(points[ahead], self.payloads((chunk.first + ahead).tolist()), now)
            standing.first_chunk, standing.first_point = number + 1, chunk.first + len(points)
            standing.token = secrets.randbits(63)
        self.index.forget_before(standing.first_point)


def read_chunk(state: Overlay, number: int) -> Chunk:
    key = _chunk_key(number)
    return msgspec.msgpack.decode(state.read([key])[key], type=Chunk)


def _chunk_key(number: int) -> bytes:
    return state_key(b"chunk/%d" % number)


def _point_keys(numbers: Sequence[int]) -> list[bytes]:
    return [state_key(b"point/%d" % number) for number in numbers]
