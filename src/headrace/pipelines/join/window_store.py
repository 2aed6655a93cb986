"""The records that a slot holds until no partner can come: points in chunks, and payloads one by one.

Stage: match the records that a slot was sent against those that it holds, then hold them too.
"""

import secrets
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import cast

import msgspec
import numpy as np

from headrace.kafka.records import OutputRecord
from headrace.pipelines.join.index import Numbers, PointPairs, ProximityIndex
from headrace.pipelines.join.points import POINT, PointMessage, Points, unpack_payload
from headrace.pipelines.join.stream_time import JoinSlotState
from headrace.pipelines.processor.batch import RecordBatch
from headrace.pipelines.state.changes import StateTransaction, state_key
from headrace.schemas.envelope import frame
from headrace.schemas.records import Transcoder


class PointChunk(msgspec.Struct, array_like=True):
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


class JoinWindowStore:
    """Keeps a slot's state, standing and index in step. The index is only a cache of the chunks."""

    def __init__(self, state: StateTransaction, standing: JoinSlotState, index: ProximityIndex) -> None:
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
        held = PointChunk(
            0, *map(b"".join, zip(*((one.packed_numbers, one.packed_points) for one in found), strict=True))
        )
        return held.points, held.numbers

    def put(self, points: Points, payloads: Sequence[bytes], now: int) -> None:
        standing, changes = self._standing, self._state.changes
        numbers = np.arange(standing.next_point, standing.next_point + len(points), dtype="<i8")
        changes.update(zip(_point_keys(numbers), payloads, strict=True))
        for side, row in enumerate(standing.rows):
            if len(own := np.flatnonzero(points["side"] == side)):
                chunk = PointChunk(now, numbers[own].tobytes(), points[own].tobytes())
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


def needed_since(state: StateTransaction) -> int:
    """When the oldest of what a slot still holds was written."""
    standing = JoinSlotState.read(state)
    oldest = [read_chunk(state, side, row.first) for side, row in enumerate(standing.rows) if row.held]
    return min([standing.written, *(chunk.written for chunk in oldest)])


def read_chunk(state: StateTransaction, side: int, number: int) -> PointChunk:
    key = _chunk_key(side, number)
    return msgspec.msgpack.decode(state.read([key])[key], type=PointChunk)


def _chunk_key(side: int, number: int) -> bytes:
    return state_key(b"chunk/%d/%d" % (side, number))


def _point_keys(numbers: Numbers) -> list[bytes]:
    return [state_key(b"point/%d" % number) for number in numbers.tolist()]


#: What one slot takes on in one transaction. The rest of a crowd waits for the next.
MOST_POINTS = 20_000
MOST_CANDIDATES = 400_000
#: The memory that a candidate takes while it is tested, and a match besides the copies of its records.
_CANDIDATE_BYTES, _MATCH_BYTES, _COPIES = 200, 400, 3
_SAMPLED = 16

_PREFIX = len(frame(0, b""))
_DOUBLE = struct.Struct("<d").pack


@dataclass(frozen=True)
class JoinMatcher:
    schema_id: int
    #: By side. A record may have been held since before its schema last changed.
    transcoders: Sequence[Transcoder]

    def receive(
        self,
        batch: RecordBatch,
        positions: list[int],
        standing: JoinSlotState,
        shelf: JoinWindowStore,
        memory: int,
    ) -> tuple[list[OutputRecord], list[int]]:
        """Gives matches that take about `memory` at most, and the positions of the unfinished parcels."""
        parcels = _enough(batch, positions, standing.done)
        fresh = slice(standing.done, standing.done + MOST_POINTS)
        points = np.concatenate([np.zeros(0, POINT), *(parcel.points for parcel in parcels)])[fresh]
        payloads = [payload for parcel in parcels for payload in parcel.payloads][fresh]
        matches: list[OutputRecord] = []
        if payloads:
            first, budget = standing.next_point, min(MOST_CANDIDATES, memory // _CANDIDATE_BYTES)
            taken, pairs = shelf.index.search(points, first, budget, shelf.points)
            if len(pairs.metres) > (most := memory // _match_bytes(pairs, first, payloads, shelf)):
                taken = max(1, int(max(pairs.left[most], pairs.right[most])) - first)
                pairs = pairs.before(first + taken)
            shelf.put(points[:taken], payloads[:taken], batch.time)
            standing.done += taken
            matches = self._matches(pairs, shelf)
        return matches, positions[_finish(parcels, standing) :]

    def _matches(self, pairs: PointPairs, shelf: JoinWindowStore) -> list[OutputRecord]:
        """A match has its left record's key, and goes where Java's producer would put that."""
        prefix = frame(self.schema_id, b"")
        sides = map(self._records, (shelf, shelf), self.transcoders, (pairs.left, pairs.right))
        return [
            (b"".join((prefix, left, right, _DOUBLE(metres))), key, -1, 0, [])
            for (key, left), (_, right), metres in zip(*sides, pairs.metres.tolist(), strict=True)
        ]

    @staticmethod
    def _records(
        shelf: JoinWindowStore, transcoder: Transcoder, numbers: Numbers
    ) -> list[tuple[bytes | None, bytes]]:
        distinct, places = np.unique(numbers, return_inverse=True)
        held = list(map(unpack_payload, shelf.payloads(distinct)))
        values = transcoder.transcode([value for _, value in held], [None] * len(held))
        records = [(key, value[_PREFIX:]) for (key, _), value in zip(held, values, strict=True)]
        return [records[place] for place in places.tolist()]


def matches_bytes(matches: list[OutputRecord]) -> int:
    values = cast(Iterator[bytes], map(itemgetter(0), matches))
    return _MATCH_BYTES * len(matches) + _COPIES * sum(map(len, values))


def _match_bytes(pairs: PointPairs, first: int, payloads: list[bytes], shelf: JoinWindowStore) -> int:
    """By a sample of the pairs, whose records are either held or among `payloads`."""
    step = len(pairs.metres) // _SAMPLED + 1
    numbers = np.concatenate([pairs.left[::step], pairs.right[::step]])
    sample = shelf.payloads(numbers[numbers < first]) + [
        payloads[n - first] for n in numbers[numbers >= first]
    ]
    return _MATCH_BYTES + _COPIES * 2 * sum(map(len, sample)) // max(1, len(sample))


def _enough(batch: RecordBatch, positions: list[int], done: int) -> list[PointMessage]:
    parcels, points = [], -done
    for position in positions:
        parcels.append(PointMessage.unpack(batch.values[position] or b"\0", batch.source(position)))
        if (points := points + len(parcels[-1].payloads)) >= MOST_POINTS:
            break
    return parcels


def _finish(parcels: list[PointMessage], standing: JoinSlotState) -> int:
    """Counts the parcels whose points have all been joined, and only then believes their clocks."""
    for finished, parcel in enumerate(parcels):
        if standing.done < len(parcel.payloads):
            return finished
        standing.done -= len(parcel.payloads)
        if parcel.beat:
            standing.heard[parcel.sender] = parcel.beat
    return len(parcels)
