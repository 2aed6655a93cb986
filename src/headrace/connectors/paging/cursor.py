"""The stored positions, as versioned JSON: a Checkpoint within a walk, and a Cursor across passes."""

import math
import struct
from collections.abc import Iterable
from typing import Annotated, Any, Self

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from headrace.connectors.errors import CheckpointRefused
from headrace.connectors.items import Item

VERSION = 1
MAX_GAPS = 50
#: A row of `Cursor.seen`: a hash of its id, its mark, and its digest.
SEEN_ROW = struct.Struct("<QdQ")
_MAX_SEEN_ROWS = 8_000
Natural = Annotated[int, msgspec.Meta(ge=0)]


class VersionedJson(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION

    def dumps(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def loads(cls, text: str | bytes) -> Self:
        """Raises CheckpointRefused."""
        what = cls.__name__.lower()
        try:
            if (version := msgspec.json.decode(text, type=_VersionField).version) != VERSION:
                raise CheckpointRefused(f"the {what} has version {version}, not {VERSION}; upgrade Headrace")
            return msgspec.json.decode(text, type=cls)
        except (ValueError, RecursionError) as error:
            raise CheckpointRefused(f"the {what} is damaged ({error}); start again without it") from None


class _VersionField(msgspec.Struct):
    version: int


class Gap(msgspec.Struct, frozen=True):
    """Rows that an operator skipped. It is kept only for people to read, so long texts are cut."""

    #: Seconds since 1970.
    at: float
    reason: str
    #: The token of the first page that was left out; None for a walk's first page.
    page: str | None
    #: How many of that page's items had been delivered.
    index: int
    #: The token where the walk went on; None if it ended.
    resumed: str | None


class Checkpoint(VersionedJson, frozen=True, kw_only=True):
    #: A digest of the query.
    query: str
    snapshot: Any = None
    #: Asks for the page that holds the next item.
    token: Any = None
    #: How many items of that page have been delivered, and the last of them.
    index: Natural = 0
    last_id: str | None = None
    last_digest: str | None = None
    #: Seconds since 1970.
    expires: float | None = None
    finished: bool = False
    pages: Natural = 0
    #: Digests of the latest items, eight bytes each, to drop those that come again.
    recent: bytes = b""
    #: A digest of the last page that had items, to notice the same page again.
    previous: str | None = None
    #: Digests of the latest tokens, and of one from further back, to detect a cycle of any length.
    trail: tuple[str, ...] = ()
    landmark: str | None = None
    gaps: tuple[Gap, ...] = ()

    def __post_init__(self) -> None:
        if len(self.recent) % 8:
            raise ValueError("recent is cut short")


class Cursor(VersionedJson, frozen=True, kw_only=True):
    #: A digest of the query.
    query: str
    #: Every row before this mark has been delivered. `IncrementalSection.describe` shows it.
    watermark: int | None = None
    #: When the last whole pass ended, in seconds since 1970.
    finished_at: float | None = None
    #: A digest of the `paging` settings of that pass.
    paging: str | None = None
    #: Rows before this mark are not delivered again, though the look-back reaches them.
    settled: int | None = None
    passes: Natural = 0
    #: Items delivered, ever.
    items: Natural = 0
    #: The latest gaps, and how many there ever were.
    gaps: tuple[Gap, ...] = ()
    gap_count: Natural = 0
    #: The pass under way, if any: its place, when it began, the mark it asked for, and the highest it met.
    checkpoint: Checkpoint | None = None
    started_at: float = 0
    since: int | None = None
    high: int | None = None
    #: The packed SeenRows.
    seen: bytes = b""
    #: How many rows the query under way has given, delivered or not; None if they were not counted.
    listed: Natural | None = None
    #: The most rows that one query has given. A walk with fewer has met no cap.
    most_rows: Natural = 0
    #: The number of passes before the last one that delivered a row.
    fresh_pass: Natural = 0

    def __post_init__(self) -> None:
        if len(self.seen) % SEEN_ROW.size:
            raise ValueError("seen is cut short")
        if any(abs(mark or 0) > 1e300 for mark in (self.watermark, self.settled, self.since, self.high)):
            raise ValueError("a mark is out of range")

    @property
    def finished(self) -> bool:
        """Whether a whole pass is done and no other is under way."""
        return self.checkpoint is None and self.finished_at is not None

    def with_gaps(self, *gaps: Gap) -> Self:
        return replace(self, gaps=(*self.gaps, *gaps)[-MAX_GAPS:], gap_count=self.gap_count + len(gaps))


class SeenRows:
    """The rows that the next pass will read again, so that it delivers only those that changed.

    Forgetting a row can only deliver it again, never lose it.
    """

    def __init__(self, packed: bytes) -> None:
        self._rows = {id: (mark, digest) for id, mark, digest in SEEN_ROW.iter_unpack(packed)}

    def fresh(self, items: Iterable[Item]) -> list[Item]:
        """Those of `items` that are new or changed. Remembers them, by content where they have no id."""
        rows, fresh = self._rows, []
        for item in items:
            id = item.digest if item.id is None else xxh3_64_intdigest(item.id)
            if (known := rows.get(id)) and known[1] == item.digest:
                continue
            rows[id] = (-math.inf if item.mark is None else float(item.mark), item.digest)
            fresh.append(item)
        return fresh

    def trim(self, since: int | None) -> None:
        """Forgets rows before `since`, then the oldest of those over the capacity."""
        rows = list(self._rows.items())
        if since is not None:
            floor = float(since)
            rows = [row for row in rows if not -math.inf < row[1][0] < floor]
        if len(rows) > _MAX_SEEN_ROWS:
            rows = sorted(rows, key=lambda row: row[1][0], reverse=True)[:_MAX_SEEN_ROWS]
        self._rows = dict(rows)

    @property
    def oldest(self) -> float | None:
        return min((mark for mark, _ in self._rows.values() if mark > -math.inf), default=None)

    @property
    def is_full(self) -> bool:
        return len(self._rows) >= _MAX_SEEN_ROWS

    def pack(self) -> bytes:
        return b"".join([SEEN_ROW.pack(id, *row) for id, row in self._rows.items()])
