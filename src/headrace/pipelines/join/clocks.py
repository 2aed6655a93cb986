"""Stage: keep event time. It decides which records are late, and so when a held one can go.

A partition's clock is its newest event time, though no record counts as newer than its arrival. A record
is late when it is more than `grace` behind both that clock and its own arrival.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from headrace.pipelines.engine.batch import Batch
from headrace.pipelines.join.parcels import FOREVER, LEFT, NEVER, RIGHT, Beat
from headrace.pipelines.join.sides import Source
from headrace.pipelines.join.standing import Standing
from headrace.scans import Partition

Times = NDArray[np.int64]

#: While a worker holds fewer records than this, no side is made to wait.
HOLD_FREELY = 200_000


@dataclass
class Clocks:
    sources: Sequence[Source]
    slots: int
    within: int
    grace: int
    #: All that reached the gates before this time has been joined.
    settled: int = NEVER
    #: The topics whose partitions are in order of arrival, since their gate has never used its inbox.
    in_order: Collection[str] = ()
    _at_end: set[Partition] = field(default_factory=set)

    def note(self, batch: Batch) -> None:
        self._at_end -= set(map(Partition._make, set(zip(batch.topics, batch.partitions, strict=True))))
        self._at_end |= batch.ended

    def late(
        self, standing: Standing, partition: Partition, side: int, events: Times, arrivals: Times
    ) -> NDArray[np.bool_]:
        """Judges one partition's records in order, and moves its clock."""
        ticks = np.maximum.accumulate(np.minimum(events, arrivals).clip(min=self._clock(standing, partition)))
        standing.clocks[str(partition)] = int(ticks[-1])
        return np.asarray(
            events < (np.minimum(ticks, arrivals) - self.grace).clip(min=standing.told.marks[side])
        )

    def beat(self, standing: Standing, slot: int, now: int) -> Beat:
        self._raise_floor(standing, now)
        marks, clocks = [FOREVER, FOREVER], {}
        for source in self.sources:
            # What a gate sent by way of its inbox can be behind by any amount, until it has settled.
            cap = FOREVER if source.topic in self.in_order else standing.settled
            for partition in source.partitions(slot, self.slots):
                clocks[partition] = self._clock(standing, partition)
                for side in source.sides:
                    marks[side] = min(marks[side], min(clocks[partition], cap) - self.grace)
        told = standing.told.marks
        return Beat(
            (max(marks[LEFT], told[LEFT]), max(marks[RIGHT], told[RIGHT])),
            newest=max(standing.clocks.values(), default=NEVER),
            pace=min((clock for p, clock in clocks.items() if p not in self._at_end), default=FOREVER),
        )

    def needed_from(self, standing: Standing) -> tuple[int, int]:
        """By side: the event time before which a record can meet no more partners."""
        return standing.mark(RIGHT, self.slots) - self.within, standing.mark(LEFT, self.slots) - self.within

    def ahead(self, standings: dict[int, Standing]) -> frozenset[Partition]:
        """The partitions that must wait, because all that they bring would only be held."""
        if sum(one.held for one in standings.values()) < HOLD_FREELY:
            return frozenset()
        return frozenset(
            partition
            for slot, standing in standings.items()
            for source in self.sources
            for partition in source.partitions(slot, self.slots)
            if self._clock(standing, partition) > standing.pace + self.within + self.grace
        )

    def _clock(self, standing: Standing, partition: Partition) -> int:
        return max(standing.floor, standing.clocks.get(str(partition), NEVER))

    def _raise_floor(self, standing: Standing, now: int) -> None:
        """A quiet partition is given `grace` to catch up with the newest record of either side."""
        if standing.next_floor:  # Otherwise nothing is waiting for it, and an idle join writes nothing.
            standing.settled = max(standing.settled, self.settled)
        if standing.next_floor and standing.next_floor[0] + self.grace <= standing.settled:
            standing.floor, standing.next_floor = standing.next_floor[1], None
        newest = max((beat.newest for beat in standing.heard.values()), default=NEVER)
        if standing.next_floor is None and newest > standing.floor:
            standing.next_floor = now, newest
