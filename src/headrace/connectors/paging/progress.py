"""Tracks a Reader's cursor as pages come: the watermark, and which rows are new. No I/O."""

import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from headrace.connectors.config.connector import Connector
from headrace.connectors.errors import CheckpointRefused
from headrace.connectors.items import Item
from headrace.connectors.paging.caps import LARGEST_CAP
from headrace.connectors.paging.cursor import Checkpoint, Cursor, Gap, SeenRows

#: After so many passes in a row with nothing new, the API may have lowered its cap, so that is checked anew.
_QUIET_PASSES = 20


class CursorTracker:
    def __init__(self, connector: Connector, cursor: Cursor | None, note: Callable[[str], None]) -> None:
        #: Current, but for `checkpoint` and `seen`, which `snapshot` brings up to date.
        self.cursor = cursor or Cursor(query=connector.query_digest())
        if self.cursor.query != connector.query_digest():
            raise CheckpointRefused(
                "the cursor is from another query; undo the change, or reset the connector"
            )
        self._incremental, self._paging, self._note = connector.incremental, connector.paging_digest(), note
        reads_all_again = connector.interval and not connector.incremental
        if self.cursor.paging not in (None, self._paging) and not reads_all_again:
            raise CheckpointRefused(
                "the last pass ended by other paging, and may have missed items; "
                "undo the change, or reset the connector"
            )
        self._seen = SeenRows(self.cursor.seen) if connector.interval or connector.incremental else None

    def begin_pass(self) -> None:
        self._update(started_at=time.time(), high=None)
        self.begin_query(self._since())

    @property
    def since(self) -> str | int | None:
        """What the pass under way asks the API for."""
        mark = self.cursor.since
        return self._incremental.render(mark) if self._incremental and mark is not None else None

    def admit(self, page: list[Item]) -> list[Item]:
        """Counts a page, and returns its items that are new or changed."""
        if self._incremental:
            self._note_marks(page)
            if self._incremental.param and any(_is_before(item, self.cursor.since) for item in page):
                self._note(
                    f"the API ignores {self._incremental.param}, so older rows are read and dropped; "
                    "check incremental.param"
                )
            page = [item for item in page if not self._is_old(item)]
        fresh = self._seen.fresh(page) if self._seen else page
        if fresh:
            self._update(items=self.cursor.items + len(fresh), fresh_pass=self.cursor.passes)
        return fresh

    def has_reached_old_rows(self, page: list[Item]) -> bool:
        """Whether a newest-first list with no filter has reached old rows, so that the pass can end."""
        marks = self._incremental
        unfiltered = marks is not None and marks.param is None and marks.order == "newest_first"
        return unfiltered and bool(page) and self._is_old(page[-1])

    @property
    def oldest_known(self) -> float | None:
        """The lowest mark of the rows that are remembered."""
        return self._seen.oldest if self._seen else None

    def may_be_capped(self) -> bool:
        """Whether the query that has ended gave as many rows as any before."""
        cursor = self.cursor
        return cursor.high is not None and max(cursor.most_rows, 2) <= (cursor.listed or 0) <= LARGEST_CAP

    def end_query(self) -> None:
        self._update(most_rows=max(self.cursor.most_rows, self.cursor.listed or 0))

    def begin_query(self, since: int | None) -> None:
        """A pass makes several queries if the API caps its results."""
        self._update(checkpoint=None, since=since, listed=0)

    def give_up_before(self, mark: int) -> None:
        """The pass goes on from the mark, and no later one looks back before it."""
        self._update(settled=_highest(self.cursor.settled, mark))
        self.begin_query(mark)

    def end_pass(self) -> None:
        self._raise_watermark()
        self._settle()
        passes = self.cursor.passes + 1
        if (passes - self.cursor.fresh_pass) % _QUIET_PASSES == 0:
            self._update(most_rows=0)
        self._update(checkpoint=None, finished_at=time.time(), passes=passes, paging=self._paging)

    def add_gap(self, gap: Gap) -> None:
        self.cursor = self.cursor.with_gaps(gap)

    def snapshot(self, checkpoint: Checkpoint | None) -> Cursor:
        """The cursor to store."""
        if self._seen:
            self._seen.trim(_highest(self._since(), self.cursor.settled))
        self._update(checkpoint=checkpoint, seen=self._seen.pack() if self._seen else b"")
        return self.cursor

    def _update(self, **changes: Any) -> None:
        self.cursor = replace(self.cursor, **changes)

    def _since(self) -> int | None:
        if self._incremental is None:
            return None
        settled = self.cursor.settled and self.cursor.settled + self._incremental.look_back
        return self._incremental.since(_highest(self.cursor.watermark, settled))

    def _is_old(self, item: Item) -> bool:
        return _is_before(item, self.cursor.since) or _is_before(item, self.cursor.settled)

    def _settle(self) -> None:
        """Shortens a look-back with more rows than SeenRows holds, or every pass would repeat them."""
        cursor = self.cursor
        if self._incremental and self._seen and cursor.watermark is not None:
            self._seen.trim(self._since())
            if self._seen.is_full:
                settled = self._incremental.settled(cursor.watermark, cursor.started_at)
                self._update(settled=_highest(cursor.settled, settled))

    def _note_marks(self, page: list[Item]) -> None:
        high, listed = _highest(self.cursor.high, *(item.mark for item in page)), self.cursor.listed
        self._update(high=high, listed=None if listed is None else listed + len(page))
        if self._incremental and self._incremental.order == "oldest_first":
            self._raise_watermark()

    def _raise_watermark(self) -> None:
        """A time watermark stops at the start of the pass: a row already read may have changed since."""
        high, watermark = self.cursor.high, self.cursor.watermark
        if high is None or self._incremental is None:
            return
        if self._incremental.format != "number":
            high = min(high, int(self.cursor.started_at * 1e6))
        self._update(watermark=_highest(high, watermark))


def _highest(*marks: int | None) -> int | None:
    return max((mark for mark in marks if mark is not None), default=None)


def _is_before(item: Item, mark: int | None) -> bool:
    return item.mark is not None and mark is not None and item.mark < mark
