"""Which of two versions of a row is the later: by the database's log where it tells, and else by arrival."""

from bisect import bisect
from typing import NamedTuple

from headrace.catalog.manifest import Manifest
from headrace.kafka.records import OFFSET_BITS
from headrace.schemas.debezium.records import READ, UPDATE

#: Two origins are of one partition if they differ only in the bits below this.
OFFSETS = 1 << OFFSET_BITS


class RowVersion(NamedTuple):
    """Only a change event has more than its arrival. The fields are stored in this order."""

    time: int
    #: The raw partition and offset, as one number.
    origin: int
    #: Its place in the log, which goes by a hash of its name. The position is 0 or less if it has none.
    log: int = 0
    position: int = 0
    step: int = 0
    #: When the database made the change, or 0.
    changed: int = 0
    kind: int = UPDATE
    #: A hash of all that a redelivery keeps. A tombstone has that of the event before it.
    id: int = 0

    @property
    def arrival(self) -> tuple[int, int]:
        return self.time, self.origin


class ArrivalOrder:
    """Orders by offset within a raw partition, and else by time. A recreated raw topic restarts at 0."""

    def __init__(self, manifest: Manifest) -> None:
        self._moves = [move.time for move in manifest.moves[1:]]

    def follows(self, later: tuple[int, int], earlier: tuple[int, int]) -> bool:
        """Each is a time and an origin."""
        (time, origin), (other_time, other), moves = later, earlier, self._moves
        if 0 < origin ^ other < OFFSETS and bisect(moves, time) == bisect(moves, other_time):
            return origin > other
        return time > other_time


class RowOrder:
    def __init__(self, manifest: Manifest) -> None:
        self._arrivals = ArrivalOrder(manifest)

    def arrived_later(self, one: RowVersion, other: RowVersion) -> bool:
        return self._arrivals.follows(one.arrival, other.arrival)

    def follows(self, one: RowVersion, other: RowVersion) -> bool:
        """A position says nothing against a later time, as after a failover; nor does a snapshot's against
        a lower one, whose transaction may have been open.
        """
        if one.log == other.log and min(one.position, other.position) > 0:
            low, high = sorted((one, other), key=lambda version: (version.position, version.step))
            is_same = (low.position, low.step) == (high.position, high.step)
            if not (is_same or low.changed > high.changed > 0 or high.kind == READ != low.kind):
                return high is one
        return self.arrived_later(one, other)
