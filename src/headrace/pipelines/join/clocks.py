"""Stage: keep event time. It decides which records are late, and so when a held one can go.

A partition's clock is its newest event time, though no record counts as newer than its arrival. A record
is late when it is more than `grace` behind both its own arrival and the clock as it stood at that arrival.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from headrace.pipelines.engine.batch import Batch
from headrace.pipelines.join.parcels import FOREVER, LEFT, NEVER, RIGHT, Beat
from headrace.pipelines.join.sides import Source
from headrace.pipelines.join.standing import Lull, Standing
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
    #: The topics whose partitions may not be in order of arrival. What a record overtook there is not late,
    #: so their clocks count only as they stood before all that had arrived by then was joined.
    shuffled: set[str] = field(default_factory=set)
    _settled: int = NEVER
    _now: dict[str, int] = field(default_factory=dict)
    _at_last_settle: dict[str, int] = field(default_factory=dict)
    _vouched: dict[str, int] = field(default_factory=dict)
    _at_end: set[Partition] = field(default_factory=set)

    def settle(self, time_ms: int) -> None:
        """All that had reached the gates by the time, and by the previous call, has been joined."""
        self._settled, self._vouched, self._at_last_settle = time_ms, self._at_last_settle, dict(self._now)

    def note(self, batch: Batch) -> None:
        self._at_end -= set(map(Partition._make, set(zip(batch.topics, batch.partitions, strict=True))))
        self._at_end |= batch.ended

    def lateness(
        self, standing: Standing, partition: Partition, side: int, events: Times, arrivals: Times
    ) -> Times:
        """How far past `grace` each of a partition's records is; late if positive. Moves its clock."""
        name, limits = str(partition), np.full(len(events), standing.told.marks[side])
        ticks = np.maximum.accumulate(np.minimum(events, arrivals).clip(min=standing.clocks.get(name, NEVER)))
        standing.clocks[name] = int(ticks[-1])
        if standing.lull:
            standing.lull.spoke.add(name)
        if partition.topic not in self.shuffled:
            limits = np.maximum(limits, np.minimum(ticks, arrivals) - self.grace)
        return np.asarray(limits - events)

    def beat(self, standing: Standing, slot: int, now: int) -> Beat:
        self._now |= standing.clocks
        self._raise_floors(standing, slot, now)
        marks, newest, pace = [FOREVER, FOREVER], [NEVER, NEVER], FOREVER
        for source, partition in self._partitions(slot):
            name = str(partition)
            clock = standing.clocks.get(name, NEVER)
            sure = self._vouched.get(name, NEVER) if source.topic in self.shuffled else clock
            pace = pace if partition in self._at_end else min(pace, clock)
            for side in source.sides:
                marks[side] = min(marks[side], max(sure, standing.floors.get(name, NEVER)) - self.grace)
                newest[side] = max(newest[side], clock)
        left, right = map(max, marks, standing.told.marks)
        return Beat((left, right), (newest[LEFT], newest[RIGHT]), pace)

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
            for _, partition in self._partitions(slot)
            if standing.clocks.get(str(partition), NEVER) > standing.pace + self.within + self.grace
        )

    def _partitions(self, slot: int) -> Iterator[tuple[Source, Partition]]:
        return ((source, one) for source in self.sources for one in source.partitions(slot, self.slots))

    def _raise_floors(self, standing: Standing, slot: int, now: int) -> None:
        """A partition that is silent for `grace` counts as level with the rest of its side.

        If the whole side has stood still, it counts as level with the other.
        """
        newest, lull, floors = standing.newest, standing.lull, standing.floors
        sides = {str(partition): source.sides[0] for source, partition in self._partitions(slot)}
        if lull and lull.began + self.grace <= self._settled:
            for name in sides.keys() - lull.spoke:
                then = lull.newest[sides[name]]
                floors[name] = max(
                    floors.get(name, NEVER), then if newest[sides[name]] > then else max(lull.newest)
                )
            standing.lull = None
        reached = (max(standing.clocks.get(name, NEVER), floors.get(name, NEVER)) for name in sides)
        if standing.lull is None and min(reached, default=FOREVER) < max(newest):
            standing.lull = Lull(now, newest)
