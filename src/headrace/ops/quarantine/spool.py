"""Sorting replays into their original order in a temporary database, so that memory stays flat."""

import heapq
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter

import msgspec
import xxhash

from headrace.catalog.quarantine import InboxCommand
from headrace.kafka.headers import Headers

#: Replays are stored in blocks of this many raw offsets. One block of each partition is in memory.
_BLOCK_OFFSETS = 256
#: If a block's replays are bigger than this on average, their contents are stored in a table of their own.
_INLINE_BYTES = 2_048

_TABLES = """
PRAGMA journal_mode = OFF;
CREATE TABLE blocks (topic, part, block, replays);
CREATE INDEX in_order ON blocks (topic, part, block);
CREATE TABLE contents (packed);
CREATE TABLE away (home_key, slot, PRIMARY KEY (home_key, slot)) WITHOUT ROWID;
"""
_BLOCKS = "SELECT block, replays FROM blocks WHERE topic = ? AND part = ? ORDER BY block"
_AWAY = "SELECT home_key, slot FROM away WHERE home_key IN (SELECT value FROM json_each(?)) ORDER BY 1, 2"
_CONTENTS = "SELECT packed FROM contents WHERE rowid = ?"


class PendingReplay(msgspec.Struct, array_like=True, gc=False):
    key: bytes | None
    value: bytes | None
    headers: Headers
    command: InboxCommand
    home_key: bytes | None
    #: The slot in which it would be accepted.
    home: int
    #: The slots that it must visit. The spool sets this on the way out.
    route: tuple[int, ...] = ()
    #: The row of the `contents` table that holds its key, value and headers, if they are not inline.
    contents: int | None = None
    #: The key of the row that it is a version of, in a stream whose rows change.
    row: bytes | None = None

    def addressed(self, now: int) -> tuple[int, bytes | None, bytes | None, Headers]:
        """The inbox partition, key, value and headers with which to send it now."""
        self.command.time, self.command.route = now, self.route[1:]
        return self.route[0], self.key, self.value, [*self.headers, self.command.header]


_unpack_block = msgspec.msgpack.Decoder(list[PendingReplay]).decode
_unpack_contents = msgspec.msgpack.Decoder(tuple[bytes | None, bytes | None, Headers]).decode


class ReplaySpool:
    def __init__(self) -> None:
        #: Counts a replay twice if it was added twice, though it comes out once.
        self.added = 0
        self._any_away, self._db = False, sqlite3.connect("")
        self._db.executescript(_TABLES)

    def add(self, replays: Sequence[PendingReplay]) -> None:
        self.added += len(replays)
        away = {(_hashed(one.home_key), one.command.slot) for one in replays if one.home != one.command.slot}
        self._any_away |= bool(away)
        self._db.executemany("INSERT OR IGNORE INTO away VALUES (?, ?)", sorted(away))
        blocks = defaultdict[tuple[str, int, int], list[PendingReplay]](list)
        for one in replays:
            topic, part, offset = one.command.source
            blocks[topic, part, offset // _BLOCK_OFFSETS].append(one)
        rows = [(*place, self._pack(block)) for place, block in blocks.items()]
        self._db.executemany("INSERT INTO blocks VALUES (?, ?, ?, ?)", rows)

    def in_order(self) -> Iterator[PendingReplay]:
        """By offset within a raw partition, whatever producers' clocks say, and else by time of arrival."""
        partitions = sorted(self._db.execute("SELECT DISTINCT topic, part FROM blocks"))
        for _, _, one in heapq.merge(*(self._read(rank, *place) for rank, place in enumerate(partitions))):
            if one.contents:
                (packed,) = self._db.execute(_CONTENTS, (one.contents,)).fetchone()
                key, value, headers = _unpack_contents(packed)
                one = msgspec.structs.replace(one, key=key, value=value, headers=headers)
            yield one

    def close(self) -> None:
        self._db.close()

    def _read(self, rank: int, topic: str, part: int) -> Iterator[tuple[int, int, PendingReplay]]:
        """One raw partition's replays by offset, each after a sort key that never decreases."""
        latest = 0
        for _, rows in groupby(self._db.execute(_BLOCKS, (topic, part)), itemgetter(0)):
            added = (one for _, block in rows for one in _unpack_block(block))
            replays = {(one.command.source[2], one.command.slot, one.command.number): one for one in added}
            self._route(list(replays.values()))
            for one in map(replays.__getitem__, sorted(replays)):
                if one.command.arrived > latest:
                    latest = one.command.arrived
                yield latest, rank, one

    def _route(self, replays: list[PendingReplay]) -> None:
        """If a home key has records quarantined in other slots, each of its records visits all those slots.

        Home comes last. None can then overtake another, whenever and by whichever workers they are read.
        """
        for one in replays:
            one.route = (one.home,)
        if self._any_away:
            hashes = [_hashed(one.home_key) for one in replays]
            rows = self._db.execute(_AWAY, (msgspec.json.encode(set(hashes)).decode(),))
            away = {hashed: [slot for _, slot in slots] for hashed, slots in groupby(rows, itemgetter(0))}
            for one, hashed in zip(replays, hashes, strict=True):
                if one.home_key is not None and hashed in away:
                    one.route = (*away[hashed], one.home)

    def _pack(self, block: list[PendingReplay]) -> bytes:
        if len(packed := msgspec.msgpack.encode(block)) <= _INLINE_BYTES * len(block):
            return packed
        for one in block:
            contents = msgspec.msgpack.encode((one.key, one.value, one.headers))
            one.contents = self._db.execute("INSERT INTO contents VALUES (?)", (contents,)).lastrowid
            one.key, one.value, one.headers = None, None, []
        return msgspec.msgpack.encode(block)


def _hashed(home_key: bytes | None) -> int:
    return xxhash.xxh3_64_intdigest(home_key or b"") >> 1
