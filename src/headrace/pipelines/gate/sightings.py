"""What is remembered of one identity, and how the next record of it is judged.

Taken in order of arrival, a sighting opens a window unless it repeats, within the window, the values of the
one that opened the last. Records need not be judged in that order, since partitions lag. So a record is a
duplicate when adding it opens no further window: the count then comes out the same in any order.
"""

from bisect import bisect_right
from enum import Enum, auto
from operator import itemgetter
from struct import Struct

import numpy as np
from numpy.typing import NDArray

#: Arrival time, and the fingerprint of the values.
Sighting = tuple[int, int]
_PACKED = Struct("<qQ")

#: How many sightings of one identity are kept: those that opened a window, and those that did not.
_MOST_OPENERS = 64
_MOST_REPEATS = 32


class Judgement(Enum):
    NEW = auto()
    DUPLICATE = auto()
    CONFLICT = auto()


def pack_each(times: NDArray[np.int64], fingerprints: NDArray[np.uint64]) -> list[bytes]:
    """The history that each record would have as the first of its identity."""
    pairs = np.column_stack([times.astype("<i8").view("<u8"), fingerprints.astype("<u8")])
    packed: list[bytes] = pairs.view(f"V{_PACKED.size}").ravel().tolist()
    return packed


def judge(history: bytes, sighting: bytes, window_ms: int, updates: bool) -> tuple[Judgement, bytes]:
    """Gives the history as it stands afterwards, too. A conflict leaves no trace in it."""
    seen: list[Sighting] = list(_PACKED.iter_unpack(history))
    time, fingerprint = new = _PACKED.unpack(sighting)
    place = bisect_right(seen, time, key=itemgetter(0))
    if place and seen[place - 1] == new:
        return Judgement.DUPLICATE, history
    before = [seen[index] for index in _openers(seen, window_ms)]
    seen.insert(place, new)
    after = _openers(seen, window_ms)
    near = {values for opened, values in before if abs(opened - time) <= window_ms}
    if not updates and near and fingerprint not in near:
        return Judgement.CONFLICT, history
    judgement = Judgement.NEW if len(after) > len(before) else Judgement.DUPLICATE
    return judgement, b"".join(_PACKED.pack(*one) for one in _bounded(seen, after))


def _openers(seen: list[Sighting], window_ms: int) -> list[int]:
    openers: list[int] = []
    closes, values = 0, None
    for index, (time, fingerprint) in enumerate(seen):
        if fingerprint != values or time > closes:
            openers.append(index)
            closes, values = time + window_ms, fingerprint
    return openers


def _bounded(seen: list[Sighting], openers: list[int]) -> list[Sighting]:
    if len(seen) <= _MOST_REPEATS:
        return seen
    openers = openers[-_MOST_OPENERS:]
    repeats = sorted(set(range(openers[0], len(seen))).difference(openers))[-_MOST_REPEATS:]
    return [seen[index] for index in sorted(openers + repeats)]
