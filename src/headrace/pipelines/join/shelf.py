"""The records that a slot holds until no partner can come: points in chunks, and payloads one by one."""

import secrets
from collections.abc import Sequence

import msgspec
import numpy as np

from headrace.pipelines.join.index import Index, Numbers
from headrace.pipelines.join.parcels import POINT, Points
from headrace.pipelines.join.standing import Standing
from headrace.pipelines.state.overlay import Overlay, state_key


class Chunk(msgspec.Struct, array_like=True):
    """Points of one side that came together."""

    written: int
    packed_numbers: bytes
    packed_points: bytes

    @property
    def numbers(self) -> Numbers:
        return np.frombuffer(self.packed_numbers, "<i8")

    @property
    def points(self) -> Points:
        return np.frombuffer(self.packed_points, POINT)


class Shelf:
    """Keeps a slot's state, standing and index in step. The index is only a cache of the chunks."""

    def __init__(self, state: Overlay, standing: Standing, index: Index) -> None:
        self._state, self._standing, self.index = state, standing, index

    def load(self, most: int) -> None:
        """Fills an empty index, with about `most` points in memory."""
        for side, row in enumerate(self._standing.rows):
            for number in range(row.first, row.next):
                chunk = read_chunk(self._state, side, number)
                self.index.add(side, chunk.points, chunk.numbers, number)
                self.index.evict(most)

    def points(self, side: int, chunks: range) -> tuple[Points, Numbers]:
        """Of those of the chunks that are still held. There must be one."""
        numbers = range(max(chunks.start, self._standing.rows[side].first), chunks.stop)
        found = [read_chunk(self._state, side, number) for number in numbers]
        held = Chunk(
            0, *map(b"".join, zip(*((one.packed_numbers, one.packed_points) for one in found), strict=True))
        )
        return held.points, held.numbers

    def put(self, points: Points, payloads: Sequence[bytes], now: int) -> None:
        standing, changes = self._standing, self._state.changes
        numbers = np.arange(standing.next_point, standing.next_point + len(points), dtype="<i8")
        changes.update(zip(_point_keys(numbers), payloads, strict=True))
        for side, row in enumerate(standing.rows):
            if len(own := np.flatnonzero(points["side"] == side)):
                chunk = Chunk(now, numbers[own].tobytes(), points[own].tobytes())
                changes[_chunk_key(side, row.next)] = msgspec.msgpack.encode(chunk)
                self.index.add(side, chunk.points, chunk.numbers, row.next)
                row.next, row.held = row.next + 1, row.held + len(own)
        standing.next_point, standing.token = standing.next_point + len(points), secrets.randbits(63)

    def payloads(self, numbers: Numbers) -> list[bytes]:
        keys = _point_keys(numbers)
        return list(map(self._state.read(keys).__getitem__, keys))

    def drop(self, side: int, needed_from: int, now: int) -> None:
        """Drops a side's oldest chunks, up to the first with a point of that event time or later.

        A point from the future does not count: it is put on the shelf again, so as to hold back no others.
        """
        row = self._standing.rows[side]
        for number in range(row.first, row.next):
            chunk = read_chunk(self._state, side, number)
            times = chunk.points["time"]
            if min(times.max(), chunk.written) >= needed_from:
                break
            if len(ahead := np.flatnonzero(times >= needed_from)):
                self.put(chunk.points[ahead], self.payloads(chunk.numbers[ahead]), now)
            self.index.forget_through(side, int(chunk.numbers[-1]))
            row.first, row.held, self._standing.token = (
                number + 1,
                row.held - len(times),
                secrets.randbits(63),
            )


def needed_since(state: Overlay) -> int:
    """When the oldest of what a slot still holds was written."""
    standing = Standing.read(state)
    oldest = [read_chunk(state, side, row.first) for side, row in enumerate(standing.rows) if row.held]
    return min([standing.written, *(chunk.written for chunk in oldest)])


def read_chunk(state: Overlay, side: int, number: int) -> Chunk:
    key = _chunk_key(side, number)
    return msgspec.msgpack.decode(state.read([key])[key], type=Chunk)


def _chunk_key(side: int, number: int) -> bytes:
    return state_key(b"chunk/%d/%d" % (side, number))


def _point_keys(numbers: Numbers) -> list[bytes]:
    return [state_key(b"point/%d" % number) for number in numbers.tolist()]
