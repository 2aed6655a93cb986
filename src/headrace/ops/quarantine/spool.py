"""Replays on their way out, put in their original order in a nameless file, so that memory stays flat."""

import heapq
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter

import msgspec
import xxhash

from headrace.catalog.quarantine import InboxCommand
from headrace.kafka.headers import Headers

#: Parcels are filed by stretches of this many raw offsets. One stretch of each partition is in memory.
_STRETCH = 256
#: A block whose parcels are bigger than this on average keeps their contents apart.
_LIGHT_BYTES = 2_048

_TABLES = """
PRAGMA journal_mode = OFF;
CREATE TABLE blocks (topic, part, stretch, parcels);
CREATE INDEX in_order ON blocks (topic, part, stretch);
CREATE TABLE contents (packed);
CREATE TABLE away (owner, slot, PRIMARY KEY (owner, slot)) WITHOUT ROWID;
"""
_BLOCKS = "SELECT stretch, parcels FROM blocks WHERE topic = ? AND part = ? ORDER BY stretch"
_AWAY = "SELECT owner, slot FROM away WHERE owner IN (SELECT value FROM json_each(?)) ORDER BY owner, slot"


class PendingReplay(msgspec.Struct, array_like=True, gc=False):
    key: bytes | None
    value: bytes | None
    headers: Headers
    command: InboxCommand
    #: Its home key, if it has one, and the slot where it would be accepted.
    owner: bytes | None
    home: int
    #: The slots that it is to visit, which are known once it leaves the spool.
    route: tuple[int, ...] = ()
    #: The row that holds its key, value and headers, if they are kept apart.
    apart: int | None = None
    #: What names its row, in a stream whose rows change.
    row: bytes | None = None


_BLOCK = msgspec.msgpack.Decoder(list[PendingReplay])
_CONTENTS = msgspec.msgpack.Decoder(tuple[bytes | None, bytes | None, Headers])


class ReplaySpool:
    def __init__(self) -> None:
        #: With any that were added twice, which come out once.
        self.added = 0
        self._any_away = False
        self._db = sqlite3.connect("")
        self._db.executescript(_TABLES)

    def add(self, parcels: Sequence[PendingReplay]) -> None:
        self.added += len(parcels)
        away = {(_number(one.owner), one.command.slot) for one in parcels if one.home != one.command.slot}
        self._any_away |= bool(away)
        self._db.executemany("INSERT OR IGNORE INTO away VALUES (?, ?)", sorted(away))
        blocks: defaultdict[tuple[str, int, int], list[PendingReplay]] = defaultdict(list)
        for parcel in parcels:
            topic, part, offset = parcel.command.source
            blocks[topic, part, offset // _STRETCH].append(parcel)
        rows = [(*place, self._packed(block)) for place, block in blocks.items()]
        self._db.executemany("INSERT INTO blocks VALUES (?, ?, ?, ?)", rows)

    def in_order(self) -> Iterator[PendingReplay]:
        partitions = self._db.execute("SELECT DISTINCT topic, part FROM blocks").fetchall()
        for _, _, parcel in heapq.merge(
            *(self._of(rank, *one) for rank, one in enumerate(sorted(partitions)))
        ):
            yield self._whole(parcel) if parcel.apart else parcel

    def close(self) -> None:
        self._db.close()

    def _of(self, rank: int, topic: str, part: int) -> Iterator[tuple[int, int, PendingReplay]]:
        """Within a raw partition, offsets say which came first, whatever producers' clocks say."""
        latest = 0
        for _, rows in groupby(self._db.execute(_BLOCKS, (topic, part)), itemgetter(0)):
            parcels = {
                (one.command.source[2], one.command.slot, one.command.number): one
                for _, block in rows
                for one in _BLOCK.decode(block)
            }
            self._route(list(parcels.values()))
            for parcel in map(parcels.__getitem__, sorted(parcels)):
                if parcel.command.arrived > latest:
                    latest = parcel.command.arrived
                yield latest, rank, parcel

    def _route(self, parcels: list[PendingReplay]) -> None:
        """Where a home key has records away from home, each of its records visits all those slots, and home
        last. None can then overtake another, whenever and by whichever workers they are read.
        """
        for parcel in parcels:
            parcel.route = (parcel.home,)
        if self._any_away:
            owners = [_number(parcel.owner) for parcel in parcels]
            away = self._away(owners)
            for parcel, owner in zip(parcels, owners, strict=True):
                if parcel.owner is not None and owner in away:
                    parcel.route = (*away[owner], parcel.home)

    def _away(self, owners: Iterable[int]) -> dict[int, list[int]]:
        rows = self._db.execute(_AWAY, (msgspec.json.encode(set(owners)).decode(),))
        return {owner: [slot for _, slot in slots] for owner, slots in groupby(rows, itemgetter(0))}

    def _packed(self, block: list[PendingReplay]) -> bytes:
        if len(packed := msgspec.msgpack.encode(block)) <= _LIGHT_BYTES * len(block):
            return packed
        for parcel in block:
            contents = msgspec.msgpack.encode((parcel.key, parcel.value, parcel.headers))
            parcel.apart = self._db.execute("INSERT INTO contents VALUES (?)", (contents,)).lastrowid
            parcel.key, parcel.value, parcel.headers = None, None, []
        return msgspec.msgpack.encode(block)

    def _whole(self, parcel: PendingReplay) -> PendingReplay:
        (packed,) = self._db.execute(
            "SELECT packed FROM contents WHERE rowid = ?", (parcel.apart,)
        ).fetchone()
        key, value, headers = _CONTENTS.decode(packed)
        return msgspec.structs.replace(parcel, key=key, value=value, headers=headers)


def _number(owner: bytes | None) -> int:
    return xxhash.xxh3_64_intdigest(owner or b"") >> 1
