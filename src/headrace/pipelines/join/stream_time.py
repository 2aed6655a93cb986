"""Where one slot of a join stands: its clocks, and the extent of what it holds. One value in its state.

Stage: keep event time. It decides which records are late, and so when a held one can go.

A partition's clock is its newest event time, though no record counts as newer than its arrival. A record
is late when it is more than `grace` behind both its own arrival and the clock as it stood at that arrival.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.kafka.records import Partition
from headrace.pipelines.join.points import FOREVER, LEFT, NEVER, RIGHT, JoinSource, Watermarks
from headrace.pipelines.processor.batch import RecordBatch
from headrace.pipelines.state.changes import StateTransaction, state_key

_KEY = state_key(b"standing/1")


class ChunkRange(msgspec.Struct):
    """One side's chunks, by number, and how many points they hold."""

    first: int = 0
    next: int = 0
    held: int = 0


class IdlenessCheck(msgspec.Struct):
    """A stretch of time in which we listen for partitions that stay silent."""

    began: int
    #: By side: its newest event time then.
    newest: tuple[int, int]
    spoke: set[str] = set()


class JoinSlotState(msgspec.Struct):
    #: By source partition: its newest event time.
    clocks: dict[str, int] = {}
    #: By source partition: the event time that it counts as having reached, for having been silent.
    floors: dict[str, int] = {}
    lull: IdlenessCheck | None = None
    told: Watermarks = Watermarks()
    told_at: int = 0
    heard: dict[int, Watermarks] = {}

    rows: tuple[ChunkRange, ChunkRange] = msgspec.field(default_factory=lambda: (ChunkRange(), ChunkRange()))
    #: Points are numbered as they come, whatever their side.
    next_point: int = 0
    #: Changes whenever those do, so that an index in memory can tell whether it is of this state.
    token: int = 0
    #: How many points of the next parcel in the inbox have been joined already.
    done: int = 0
    written: int = 0

    @classmethod
    def read(cls, state: StateTransaction) -> Self:
        saved = state.read([_KEY]).get(_KEY)
        return msgspec.msgpack.decode(saved, type=cls) if saved else cls()

    def write(self, state: StateTransaction, now: int) -> None:
        if self != self.read(state):
            self.written = now
            state.changes[_KEY] = msgspec.msgpack.encode(self)

    def mark(self, side: int, slots: int) -> int:
        """No record of the side from before this event time is still to come, from any slot."""
        return min(self.heard.get(slot, Watermarks()).marks[side] for slot in range(slots))

    @property
    def held(self) -> int:
        return sum(row.held for row in self.rows)

    @property
    def newest(self) -> tuple[int, int]:
        """By side, of all slots."""
        left, right = zip(Watermarks().newest, *(beat.newest for beat in self.heard.values()), strict=True)
        return max(left), max(right)

    @property
    def pace(self) -> int:
        return min((beat.pace for beat in self.heard.values()), default=FOREVER)


Times = NDArray[np.int64]

#: While a worker holds fewer records than this, no side is made to wait.
HOLD_FREELY = 200_000


@dataclass
class StreamTime:
    sources: Sequence[JoinSource]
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

    def note(self, batch: RecordBatch) -> None:
        self._at_end -= set(map(Partition._make, set(zip(batch.topics, batch.partitions, strict=True))))
        self._at_end |= batch.ended

    def lateness(
        self, standing: JoinSlotState, partition: Partition, side: int, events: Times, arrivals: Times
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

    def beat(self, standing: JoinSlotState, slot: int, now: int) -> Watermarks:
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
        return Watermarks((left, right), (newest[LEFT], newest[RIGHT]), pace)

    def needed_from(self, standing: JoinSlotState) -> tuple[int, int]:
        """By side: the event time before which a record can meet no more partners."""
        return standing.mark(RIGHT, self.slots) - self.within, standing.mark(LEFT, self.slots) - self.within

    def ahead(self, standings: dict[int, JoinSlotState]) -> frozenset[Partition]:
        """The partitions that must wait, because all that they bring would only be held."""
        if sum(one.held for one in standings.values()) < HOLD_FREELY:
            return frozenset()
        return frozenset(
            partition
            for slot, standing in standings.items()
            for _, partition in self._partitions(slot)
            if standing.clocks.get(str(partition), NEVER) > standing.pace + self.within + self.grace
        )

    def _partitions(self, slot: int) -> Iterator[tuple[JoinSource, Partition]]:
        return ((source, one) for source in self.sources for one in source.partitions(slot, self.slots))

    def _raise_floors(self, standing: JoinSlotState, slot: int, now: int) -> None:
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
            standing.lull = IdlenessCheck(now, newest)
