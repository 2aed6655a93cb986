"""A join's second stage: match a slot's new points against those that it holds, then hold them too."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import cast

import msgspec
import numpy as np

from headrace.kafka.records import OutputRecord
from headrace.pipelines.join.index import Numbers, PointPairs, ProximityIndex
from headrace.pipelines.join.matches import MatchWriter
from headrace.pipelines.join.points import POINT, PointMessage, Points
from headrace.pipelines.join.stream_time import JoinSlotState
from headrace.pipelines.processor.batch import RecordBatch
from headrace.pipelines.state.changes import StateTransaction, state_key

#: The most that one slot joins in one transaction. The rest is deferred.
MOST_POINTS, MOST_CANDIDATES = 20_000, 400_000
#: The memory that a candidate takes while it is tested, and a match besides the copies of its records.
_CANDIDATE_BYTES, _MATCH_BYTES, _COPIES = 200, 400, 3
_SAMPLED = 16


class PointChunk(msgspec.Struct, array_like=True):
    """Points of one side that were stored together."""

    written: int
    packed_numbers: bytes
    packed_points: bytes

    @property
    def numbers(self) -> Numbers:
        return np.frombuffer(self.packed_numbers, "<i8")

    @property
    def points(self) -> Points:
        return np.frombuffer(self.packed_points, POINT)


@dataclass(frozen=True)
class JoinWindowStore:
    """The records that a slot holds until no partner can come: points in chunks, and payloads one by one.

    It keeps the three in step. The index is only a cache of the chunks.
    """

    transaction: StateTransaction
    state: JoinSlotState
    index: ProximityIndex

    def load_index(self, most: int) -> None:
        """Fills an empty index, leaving about `most` points in memory."""
        for side, chunks in enumerate(self.state.chunks):
            for number in range(chunks.first, chunks.next):
                chunk = _read_chunk(self.transaction, side, number)
                self.index.add(side, chunk.points, chunk.numbers, number)
                self.index.evict(most)

    def points(self, side: int, chunks: range) -> tuple[Points, Numbers]:
        """From those of the chunks that are still held."""
        numbers = range(max(chunks.start, self.state.chunks[side].first), chunks.stop)
        found = [_read_chunk(self.transaction, side, number) for number in numbers]
        held = PointChunk(
            0, b"".join(c.packed_numbers for c in found), b"".join(c.packed_points for c in found)
        )
        return held.points, held.numbers

    def payloads(self, numbers: Numbers) -> list[bytes]:
        keys = _point_keys(numbers)
        return list(map(self.transaction.read(keys).__getitem__, keys))

    def put(self, points: Points, payloads: Sequence[bytes], now: int) -> None:
        state, changes = self.state, self.transaction.changes
        numbers = np.arange(state.next_point, state.next_point + len(points), dtype="<i8")
        changes.update(zip(_point_keys(numbers), payloads, strict=True))
        for side, chunks in enumerate(state.chunks):
            if len(own := np.flatnonzero(points["side"] == side)):
                chunk = PointChunk(now, numbers[own].tobytes(), points[own].tobytes())
                changes[_chunk_key(side, chunks.next)] = msgspec.msgpack.encode(chunk)
                self.index.add(side, chunk.points, chunk.numbers, chunks.next)
                chunks.next, chunks.held = chunks.next + 1, chunks.held + len(own)
        state.next_point, state.token = state.next_point + len(points), secrets.randbits(63)

    def expire(self, side: int, needed_from: int, now: int) -> None:
        """Drops a side's oldest chunks, up to the first with a point of that event time or later.

        A point with a future time is stored again in a new chunk, so that it keeps no other from expiring.
        """
        chunks = self.state.chunks[side]
        for number in range(chunks.first, chunks.next):
            chunk = _read_chunk(self.transaction, side, number)
            times = chunk.points["time"]
            if min(times.max(), chunk.written) >= needed_from:
                break
            if len(future := np.flatnonzero(times >= needed_from)):
                self.put(chunk.points[future], self.payloads(chunk.numbers[future]), now)
            self.index.forget_through(side, int(chunk.numbers[-1]))
            chunks.first, chunks.held = number + 1, chunks.held - len(times)
            self.state.token = secrets.randbits(63)


@dataclass(frozen=True)
class JoinMatcher:
    writer: MatchWriter

    def match(
        self, batch: RecordBatch, positions: list[int], store: JoinWindowStore, memory: int
    ) -> tuple[list[OutputRecord], list[int]]:
        """Gives matches that take about `memory` at most, and the positions of the unfinished messages."""
        state = store.state
        messages = _unpack_enough(batch, positions, state.done)
        new = slice(state.done, state.done + MOST_POINTS)
        points = np.concatenate([np.zeros(0, POINT), *(message.points for message in messages)])[new]
        payloads = [payload for message in messages for payload in message.payloads][new]
        matches: list[OutputRecord] = []
        if payloads:
            first, candidates = state.next_point, min(MOST_CANDIDATES, memory // _CANDIDATE_BYTES)
            taken, pairs = store.index.search(points, first, candidates, store.points)
            if len(pairs.metres) > (most := memory // _bytes_a_match(pairs, first, payloads, store)):
                taken = max(1, int(max(pairs.left[most], pairs.right[most])) - first)
                pairs = pairs.before(first + taken)
            store.put(points[:taken], payloads[:taken], batch.time)
            state.done += taken
            matches = self.writer.write(pairs, store.payloads)
        return matches, positions[_finish(messages, state) :]


def oldest_write(transaction: StateTransaction) -> int:
    """When the oldest state that a slot still needs was written."""
    state = JoinSlotState.read(transaction)
    oldest = [_read_chunk(transaction, side, one.first) for side, one in enumerate(state.chunks) if one.held]
    return min([state.written, *(chunk.written for chunk in oldest)])


def matches_bytes(matches: list[OutputRecord]) -> int:
    values = cast(Iterator[bytes], map(itemgetter(0), matches))
    return _MATCH_BYTES * len(matches) + _COPIES * sum(map(len, values))


def _bytes_a_match(pairs: PointPairs, first: int, payloads: list[bytes], store: JoinWindowStore) -> int:
    """Estimated from a sample of the pairs, whose records are either held or among `payloads`."""
    step = len(pairs.metres) // _SAMPLED + 1
    numbers = np.concatenate([pairs.left[::step], pairs.right[::step]])
    sample = store.payloads(numbers[numbers < first]) + [
        payloads[n] for n in numbers[numbers >= first] - first
    ]
    return _MATCH_BYTES + _COPIES * 2 * sum(map(len, sample)) // max(1, len(sample))


def _unpack_enough(batch: RecordBatch, positions: list[int], done: int) -> list[PointMessage]:
    messages, points = [], -done
    for position in positions:
        messages.append(PointMessage.unpack(batch.values[position] or b"\0", batch.source(position)))
        if (points := points + len(messages[-1].payloads)) >= MOST_POINTS:
            break
    return messages


def _finish(messages: list[PointMessage], state: JoinSlotState) -> int:
    """Counts the messages whose points have all been joined, and takes in only their watermarks."""
    for finished, message in enumerate(messages):
        if state.done < len(message.payloads):
            return finished
        state.done -= len(message.payloads)
        if message.watermarks:
            state.received[message.sender] = message.watermarks
    return len(messages)


def _read_chunk(transaction: StateTransaction, side: int, number: int) -> PointChunk:
    key = _chunk_key(side, number)
    return msgspec.msgpack.decode(transaction.read([key])[key], type=PointChunk)


def _chunk_key(side: int, number: int) -> bytes:
    return state_key(b"chunk/%d/%d" % (side, number))


def _point_keys(numbers: Numbers) -> list[bytes]:
    return [state_key(b"point/%d" % number) for number in numbers.tolist()]
