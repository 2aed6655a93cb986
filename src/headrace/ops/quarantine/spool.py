"""Replays on their way out, put in their original order in a nameless file, so that memory stays flat."""

import sqlite3
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import xxhash

from headrace.client.headers import Headers
from headrace.client.homes import home_partitions
from headrace.ops.quarantine.held import Held
from headrace.pipelines.gate.commands import Command

_TABLES = """
PRAGMA journal_mode = OFF;
CREATE TABLE turns (slot, number, topic, part, position, arrived, owner, home, UNIQUE (slot, number));
CREATE TABLE parcels (turn INTEGER PRIMARY KEY, parcel);
CREATE TABLE scattered (owner INTEGER PRIMARY KEY, slots);
"""
_SCATTERED = """
INSERT INTO scattered SELECT owner, group_concat(DISTINCT slot) FROM turns
WHERE owner IS NOT NULL GROUP BY owner HAVING min(slot) < max(slot)
"""
# Within a raw partition, offsets say which came first, whatever producers' clocks say.
_IN_ORDER = """
SELECT rowid, home, (SELECT slots FROM scattered WHERE scattered.owner = turns.owner) FROM turns
ORDER BY max(arrived) OVER (PARTITION BY topic, part ORDER BY position), part, position
"""


class Parcel(NamedTuple):
    key: bytes | None
    value: bytes | None
    headers: Headers
    command: Command


class Turn(NamedTuple):
    parcel: Parcel
    #: The slots that it is to visit, and the one where it would be accepted.
    route: tuple[int, ...]
    home: int


_PARCEL = msgspec.msgpack.Decoder(Parcel)


class Spool:
    def __init__(self, slots: int) -> None:
        self._slots, self._turns = slots, 0
        self._db = sqlite3.connect("")
        self._db.executescript(_TABLES)

    def __len__(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM turns").fetchone()[0])

    def add(self, records: Sequence[Held], parcels: Sequence[Parcel], homes: Sequence[bytes | None]) -> None:
        turns = range(self._turns, self._turns + len(records))
        self._turns = turns.stop
        owners = (None if home is None else xxhash.xxh3_64_intdigest(home) >> 1 for home in homes)
        rows = zip(turns, records, owners, home_partitions(homes, self._slots), strict=True)
        self._db.executemany(
            "INSERT OR IGNORE INTO turns (rowid, slot, number, topic, part, position, arrived, owner, home) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (
                (turn, one.slot, one.number, *one.source, one.arrived, owner, one.slot if home < 0 else home)
                for turn, one, owner, home in rows
            ),
        )
        self._db.executemany(
            "INSERT INTO parcels VALUES (?, ?)", zip(turns, map(msgspec.msgpack.encode, parcels), strict=True)
        )

    def in_order(self) -> Iterator[Turn]:
        """Where several slots hold records of one home key, each of those records visits them all, and home
        last. None can then overtake another, whenever and by whichever workers they are read.
        """
        self._db.execute(_SCATTERED)
        for turn, home, slots in self._db.execute(_IN_ORDER):
            (packed,) = self._db.execute("SELECT parcel FROM parcels WHERE turn = ?", (turn,)).fetchone()
            parcel = _PARCEL.decode(packed)
            others = sorted(set(map(int, slots.split(","))) - {home}) if slots else None
            yield Turn(parcel, (*others, home) if others else (parcel.command.slot,), home)

    def close(self) -> None:
        self._db.close()
