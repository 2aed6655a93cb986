"""Stage: match the records that a slot was sent against those that it holds, then hold them too."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import cast

import numpy as np

from headrace.pipelines.engine.batch import Batch
from headrace.pipelines.engine.plan import Output
from headrace.pipelines.join.index import Numbers, Pairs
from headrace.pipelines.join.parcels import POINT, Parcel, unstow
from headrace.pipelines.join.shelf import Shelf
from headrace.pipelines.join.standing import Standing
from headrace.schemas.framing import frame
from headrace.schemas.transcoding import Transcoder

#: What one slot takes on in one transaction. The rest of a crowd waits for the next.
MOST_POINTS = 20_000
MOST_CANDIDATES = 400_000
#: The memory that a candidate takes while it is tested, and a match besides the copies of its records.
_CANDIDATE_BYTES, _MATCH_BYTES, _COPIES = 200, 400, 3
_SAMPLED = 16

_PREFIX = len(frame(0, b""))
_DOUBLE = struct.Struct("<d").pack


@dataclass(frozen=True)
class Inbound:
    schema_id: int
    #: By side. A record may have been held since before its schema last changed.
    transcoders: Sequence[Transcoder]

    def receive(
        self, batch: Batch, positions: list[int], standing: Standing, shelf: Shelf, memory: int
    ) -> tuple[list[Output], list[int]]:
        """Gives matches that take about `memory` at most, and the positions of the unfinished parcels."""
        parcels = _enough(batch, positions, standing.done)
        fresh = slice(standing.done, standing.done + MOST_POINTS)
        points = np.concatenate([np.zeros(0, POINT), *(parcel.points for parcel in parcels)])[fresh]
        payloads = [payload for parcel in parcels for payload in parcel.payloads][fresh]
        matches: list[Output] = []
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

    def _matches(self, pairs: Pairs, shelf: Shelf) -> list[Output]:
        """A match has its left record's key, and goes where Java's producer would put that."""
        prefix = frame(self.schema_id, b"")
        sides = map(self._records, (shelf, shelf), self.transcoders, (pairs.left, pairs.right))
        return [
            (b"".join((prefix, left, right, _DOUBLE(metres))), key, -1, 0, [])
            for (key, left), (_, right), metres in zip(*sides, pairs.metres.tolist(), strict=True)
        ]

    @staticmethod
    def _records(shelf: Shelf, transcoder: Transcoder, numbers: Numbers) -> list[tuple[bytes | None, bytes]]:
        distinct, places = np.unique(numbers, return_inverse=True)
        held = list(map(unstow, shelf.payloads(distinct)))
        values = transcoder.transcode([value for _, value in held], [None] * len(held))
        records = [(key, value[_PREFIX:]) for (key, _), value in zip(held, values, strict=True)]
        return [records[place] for place in places.tolist()]


def matches_bytes(matches: list[Output]) -> int:
    values = cast(Iterator[bytes], map(itemgetter(0), matches))
    return _MATCH_BYTES * len(matches) + _COPIES * sum(map(len, values))


def _match_bytes(pairs: Pairs, first: int, payloads: list[bytes], shelf: Shelf) -> int:
    """By a sample of the pairs, whose records are either held or among `payloads`."""
    step = len(pairs.metres) // _SAMPLED + 1
    numbers = np.concatenate([pairs.left[::step], pairs.right[::step]])
    sample = shelf.payloads(numbers[numbers < first]) + [
        payloads[n - first] for n in numbers[numbers >= first]
    ]
    return _MATCH_BYTES + _COPIES * 2 * sum(map(len, sample)) // max(1, len(sample))


def _enough(batch: Batch, positions: list[int], done: int) -> list[Parcel]:
    parcels, points = [], -done
    for position in positions:
        parcels.append(Parcel.unpack(batch.values[position] or b"\0", batch.source(position)))
        if (points := points + len(parcels[-1].payloads)) >= MOST_POINTS:
            break
    return parcels


def _finish(parcels: list[Parcel], standing: Standing) -> int:
    """Counts the parcels whose points have all been joined, and only then believes their clocks."""
    for finished, parcel in enumerate(parcels):
        if standing.done < len(parcel.payloads):
            return finished
        standing.done -= len(parcel.payloads)
        if parcel.beat:
            standing.heard[parcel.sender] = parcel.beat
    return len(parcels)
