"""A join's event time, which decides when a record is late and when a held one can be dropped.

A partition's *stream time* is its newest event time, though no record counts as newer than its arrival. A
record is late when it is more than `grace` behind both its own arrival and the stream time at that arrival.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.kafka.records import Partition
from headrace.pipelines.join.points import FOREVER, LEFT, NEVER, RIGHT, JoinSource, Watermarks
from headrace.pipelines.processor.batch import RecordBatch
from headrace.pipelines.state.changes import StateTransaction, state_key

Times = NDArray[np.int64]

#: While a worker holds fewer records than this, no partition is paused.
PAUSE_FROM_HELD = 200_000

_KEY = state_key(b"standing/1")
#: JoinSlotState's attributes that are stored under another name.
_STORED_NAMES = {
    "stream_times": "clocks",
    "idleness": "lull",
    "sent": "told",
    "sent_at": "told_at",
    "received": "heard",
    "chunks": "rows",
}


class ChunkRange(msgspec.Struct):
    """The numbers of one side's chunks in the window store, and how many points they hold."""

    first: int = 0
    next: int = 0
    held: int = 0


class IdlenessCheck(msgspec.Struct, rename={"active": "spoke"}):
    """A period of watching for source partitions that bring no record."""

    began: int
    #: By side: its newest event time then.
    newest: tuple[int, int]
    active: set[str] = set()


class JoinSlotState(msgspec.Struct, rename=_STORED_NAMES):
    """All of a slot's state but the records that it holds. It is stored as one value."""

    #: By source partition.
    stream_times: dict[str, int] = {}
    #: By source partition: the event time that it counts as having reached, because it was idle.
    floors: dict[str, int] = {}
    idleness: IdlenessCheck | None = None
    sent: Watermarks = Watermarks()
    sent_at: int = 0
    #: By sending slot.
    received: dict[int, Watermarks] = {}

    #: By side.
    chunks: tuple[ChunkRange, ChunkRange] = msgspec.field(
        default_factory=lambda: (ChunkRange(), ChunkRange())
    )
    #: Points are numbered as they come, whatever their side.
    next_point: int = 0
    #: Random, and new whenever the chunks change, so that a cached index can be checked against this state.
    token: int = 0
    #: How many points of the next message in the inbox have been joined already.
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

    @property
    def held(self) -> int:
        return sum(side.held for side in self.chunks)

    @property
    def newest(self) -> tuple[int, int]:
        """By side, over all slots."""
        left, right = zip((NEVER, NEVER), *(one.newest for one in self.received.values()), strict=True)
        return max(left), max(right)

    @property
    def slowest(self) -> int:
        return min((one.slowest for one in self.received.values()), default=FOREVER)


@dataclass
class StreamTime:
    """The rules of event time. Its own fields are safe to lose in a restart."""

    sources: Sequence[JoinSource]
    slots: int
    within: int
    grace: int
    #: The topics whose gate may have reordered records. A record that was overtaken there is not late, so
    #: their stream times count only once `settle` has confirmed that nothing older is on its way.
    unordered: set[str] = field(default_factory=set)
    _settled: int = NEVER
    #: The stream times now, at the last call of `settle`, and at the call before it.
    _current: dict[str, int] = field(default_factory=dict)
    _at_last_settle: dict[str, int] = field(default_factory=dict)
    _confirmed: dict[str, int] = field(default_factory=dict)
    _at_end: set[Partition] = field(default_factory=set)

    def settle(self, time_ms: int) -> None:
        """All that had reached the gates by the time, and by the previous call, has been joined."""
        self._settled, self._confirmed = time_ms, self._at_last_settle
        self._at_last_settle = dict(self._current)

    def track_ends(self, batch: RecordBatch) -> None:
        self._at_end -= set(map(Partition._make, set(zip(batch.topics, batch.partitions, strict=True))))
        self._at_end |= batch.ended

    def advance(
        self, state: JoinSlotState, partition: Partition, side: int, events: Times, arrivals: Times
    ) -> Times:
        """Advances a partition's stream time. Gives how far past `grace` each record is: late if positive."""
        name, limits = str(partition), np.full(len(events), state.sent.low[side])
        times = np.maximum.accumulate(
            np.minimum(events, arrivals).clip(min=state.stream_times.get(name, NEVER))
        )
        state.stream_times[name] = int(times[-1])
        if state.idleness:
            state.idleness.active.add(name)
        if partition.topic not in self.unordered:
            limits = np.maximum(limits, np.minimum(times, arrivals) - self.grace)
        return np.asarray(limits - events)

    def watermarks(self, state: JoinSlotState, slot: int, now: int) -> Watermarks:
        """What the slot can promise now. The low ones never fall below those that it has sent."""
        self._current |= state.stream_times
        self._advance_idle_partitions(state, slot, now)
        low, newest, slowest = [FOREVER, FOREVER], [NEVER, NEVER], FOREVER
        for source, partition in self._partitions(slot):
            name = str(partition)
            time = state.stream_times.get(name, NEVER)
            sure = self._confirmed.get(name, NEVER) if source.topic in self.unordered else time
            slowest = slowest if partition in self._at_end else min(slowest, time)
            for side in source.sides:
                low[side] = min(low[side], max(sure, state.floors.get(name, NEVER)) - self.grace)
                newest[side] = max(newest[side], time)
        left, right = map(max, low, state.sent.low)
        return Watermarks((left, right), (newest[LEFT], newest[RIGHT]), slowest)

    def needed_from(self, state: JoinSlotState, side: int) -> int:
        """The event time before which a record of the side can meet no more partners, from any slot."""
        other = RIGHT if side == LEFT else LEFT
        return min(state.received.get(s, Watermarks()).low[other] for s in range(self.slots)) - self.within

    def partitions_to_pause(self, states: Mapping[int, JoinSlotState]) -> frozenset[Partition]:
        """Those that are so far ahead of the slowest that their records would only be held."""
        if sum(state.held for state in states.values()) < PAUSE_FROM_HELD:
            return frozenset()
        return frozenset(
            partition
            for slot, state in states.items()
            for _, partition in self._partitions(slot)
            if state.stream_times.get(str(partition), NEVER) > state.slowest + self.within + self.grace
        )

    def _partitions(self, slot: int) -> Iterator[tuple[JoinSource, Partition]]:
        return ((source, one) for source in self.sources for one in source.partitions(slot, self.slots))

    def _advance_idle_partitions(self, state: JoinSlotState, slot: int, now: int) -> None:
        """One that is idle for `grace` counts as level with its side; if all that is idle, with the other."""
        newest, check, floors = state.newest, state.idleness, state.floors
        sides = {str(partition): source.sides[0] for source, partition in self._partitions(slot)}
        if check and check.began + self.grace <= self._settled:
            for name in sides.keys() - check.active:
                then = check.newest[sides[name]]
                level = then if newest[sides[name]] > then else max(check.newest)
                floors[name] = max(floors.get(name, NEVER), level)
            state.idleness = None
        reached = (max(state.stream_times.get(name, NEVER), floors.get(name, NEVER)) for name in sides)
        if state.idleness is None and min(reached, default=FOREVER) < max(newest):
            state.idleness = IdlenessCheck(now, newest)
