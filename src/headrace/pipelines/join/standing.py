"""Where one slot of a join stands: its clocks, and the extent of what it holds. One value in its state."""

from typing import Self

import msgspec

from headrace.pipelines.join.parcels import FOREVER, Beat
from headrace.pipelines.state.overlay import Overlay, state_key

_KEY = state_key(b"standing/1")


class Row(msgspec.Struct):
    """One side's chunks, by number, and how many points they hold."""

    first: int = 0
    next: int = 0
    held: int = 0


class Lull(msgspec.Struct):
    """A stretch of time in which we listen for partitions that stay silent."""

    began: int
    #: By side: its newest event time then.
    newest: tuple[int, int]
    spoke: set[str] = set()


class Standing(msgspec.Struct):
    #: By source partition: its newest event time.
    clocks: dict[str, int] = {}
    #: By source partition: the event time that it counts as having reached, for having been silent.
    floors: dict[str, int] = {}
    lull: Lull | None = None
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
    def newest(self) -> tuple[int, int]:
        """By side, of all slots."""
        left, right = zip(Beat().newest, *(beat.newest for beat in self.heard.values()), strict=True)
        return max(left), max(right)

    @property
    def pace(self) -> int:
        return min((beat.pace for beat in self.heard.values()), default=FOREVER)
