"""All that a connector must remember between runs, as one versioned JSON value."""

from headrace.connectors.checkpoint import Checkpoint, Gap, Natural, Stored
from headrace.connectors.seen import ROW


class Cursor(Stored, frozen=True, kw_only=True):
    #: A digest of the query.
    query: str
    #: Every row before this mark has been delivered. `Incremental.describe` shows it.
    watermark: int | None = None
    #: When the last whole pass ended, in seconds since 1970.
    finished_at: float | None = None
    #: A digest of the paging by which it ended.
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
    #: Rows that will be read again.
    seen: bytes = b""
    #: How many rows the query under way has given, delivered or not; None if they were not counted.
    listed: Natural | None = None
    #: The most rows that one query has given. A walk with fewer has met no cap.
    most_rows: Natural = 0
    #: The number of passes before the last one that delivered a row.
    fresh_pass: Natural = 0

    def __post_init__(self) -> None:
        if len(self.seen) % ROW.size:
            raise ValueError("seen is cut short")
        if any(abs(mark or 0) > 1e300 for mark in (self.watermark, self.settled, self.since, self.high)):
            raise ValueError("a mark is out of range")

    @property
    def finished(self) -> bool:
        """Whether a whole pass is done and no other is under way."""
        return self.checkpoint is None and self.finished_at is not None
