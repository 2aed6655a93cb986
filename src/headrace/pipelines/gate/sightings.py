"""What is remembered of one identity, and how the next record of it is judged.

Taken in order of arrival, a sighting opens a window unless it repeats, within the window, the values of the
one that opened the last. Records need not be judged in that order, since partitions lag. So a record is a
duplicate when adding it opens no further window: equal records then give the same count in any order.
"""

from bisect import bisect_right
from enum import Enum, auto
from operator import attrgetter
from struct import Struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.pipelines.engine.batch import OFFSET_BITS

_PACKED = Struct("<qQq")

#: How many sightings of one identity are kept: those that opened a window, and those that did not.
_MOST_OPENERS = 64
_MOST_REPEATS = 32


class _Sighting(NamedTuple):
    time: int
    fingerprint: int
    origin: int


class Judgement(Enum):
    NEW = auto()
    DUPLICATE = auto()
    CONFLICT = auto()


def pack_each(
    times: NDArray[np.int64], fingerprints: NDArray[np.uint64], origins: NDArray[np.int64]
) -> list[bytes]:
    """The history that each record would have as the first of its identity."""
    rows = np.column_stack([times, fingerprints.view(np.int64), origins]).astype("<i8")
    packed: list[bytes] = rows.view(f"V{_PACKED.size}").ravel().tolist()
    return packed


def fingerprint_of(sighting: bytes) -> bytes:
    return sighting[8:16]


def fingerprints_in(history: bytes) -> list[bytes]:
    """The newest first."""
    return [history[at + 8 : at + 16] for at in reversed(range(0, len(history), _PACKED.size))]


def with_fingerprint(sighting: bytes, fingerprint: bytes) -> bytes:
    return sighting[:8] + fingerprint + sighting[16:]


def judge(history: bytes, sighting: bytes, window_ms: int, updates: bool) -> tuple[Judgement, bytes]:
    """Gives the history as it stands afterwards, too. A conflict leaves no trace in it."""
    seen = list(map(_Sighting._make, _PACKED.iter_unpack(history)))
    new = _in_turn(_Sighting._make(_PACKED.unpack(sighting)), seen)
    place = bisect_right(seen, new.time, key=attrgetter("time"))
    read_before = any(one[1:] == new[1:] for one in seen)
    if read_before or (place and seen[place - 1][:2] == new[:2]):
        return Judgement.DUPLICATE, history
    before = [seen[index] for index in _openers(seen, window_ms)]
    near = [one for one in before if abs(one.time - new.time) <= window_ms]
    # The window that it falls in decides; failing that, one that opens after it.
    if not updates and near and near[0].fingerprint != new.fingerprint:
        return Judgement.CONFLICT, history
    seen.insert(place, new)
    after = _openers(seen, window_ms)
    judgement = Judgement.NEW if len(after) > len(before) else Judgement.DUPLICATE
    return judgement, b"".join(_PACKED.pack(*one) for one in _bounded(seen, after))


def _in_turn(new: _Sighting, seen: list[_Sighting]) -> _Sighting:
    """Within a raw partition, offsets say which came first, whatever producers' clocks say."""
    start = new.origin >> OFFSET_BITS << OFFSET_BITS
    return new._replace(time=max([new.time, *(one.time for one in seen if start <= one.origin < new.origin)]))


def _openers(seen: list[_Sighting], window_ms: int) -> list[int]:
    openers: list[int] = []
    closes, values = 0, None
    for index, (time, fingerprint, _) in enumerate(seen):
        if fingerprint != values or time > closes:
            openers.append(index)
            closes, values = time + window_ms, fingerprint
    return openers


def _bounded(seen: list[_Sighting], openers: list[int]) -> list[_Sighting]:
    if len(seen) <= _MOST_REPEATS:
        return seen
    openers = openers[-_MOST_OPENERS:]
    repeats = sorted(set(range(openers[0], len(seen))).difference(openers))[-_MOST_REPEATS:]
    return [seen[index] for index in sorted(openers + repeats)]
