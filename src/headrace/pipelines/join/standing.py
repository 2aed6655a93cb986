"""Where one slot of a join stands: its clocks, and the extent of what it holds. One value in its state."""

from typing import Self

import msgspec

from headrace.pipelines.join.parcels import FOREVER, NEVER, Beat
from headrace.pipelines.state.overlay import Overlay, state_key

_KEY = state_key(b"standing/1")


class Row(msgspec.Struct):
    """One side's chunks, by number, and how many points they hold."""

    first: int = 0
    next: int = 0
    held: int = 0


class Standing(msgspec.Struct):
    #: By source partition: its newest event time.
    clocks: dict[str, int] = {}
    #: All that arrived before this time has been joined.
    settled: int = NEVER
    #: No partition's clock counts as earlier than this, however quiet it is.
    floor: int = NEVER
    #: A time, and the newest event time that had been seen by then: the next floor.
    next_floor: tuple[int, int] | None = None
    told: Beat = Beat()
    told_at: int = 0
    heard: dict[int, Beat] = {}

    rows: tuple[Row, Row] = msgspec.field(default_factory=lambda: (Row(), Row()))
    #: Points are numbered as they come, whatever their side.
    next_point: int = 0
    #: Changes whenever those do, so that an index in memory can tell whether it is of this state.
    token: int = 0
    #: How many points of the next parcel in the inbox have been joined already.
    done: int = 0
    written: int = 0

    @classmethod
    def read(cls, state: Overlay) -> Self:
        saved = state.read([_KEY]).get(_KEY)
        return msgspec.msgpack.decode(saved, type=cls) if saved else cls()

    def write(self, state: Overlay, now: int) -> None:
        if self != self.read(state):
            self.written = now
            state.changes[_KEY] = msgspec.msgpack.encode(self)

    def mark(self, side: int, slots: int) -> int:
        """No record of the side from before this event time is still to come, from any slot."""
        return min(self.heard.get(slot, Beat()).marks[side] for slot in range(slots))

    @property
    def held(self) -> int:
        return sum(row.held for row in self.rows)

    @property
    def pace(self) -> int:
        return min((beat.pace for beat in self.heard.values()), default=FOREVER)
