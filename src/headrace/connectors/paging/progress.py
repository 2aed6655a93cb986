"""How pages move a cursor: the watermark, and which rows are new. No I/O."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from headrace.connectors.config.connector import Connector
from headrace.connectors.errors import CheckpointRefused
from headrace.connectors.items import Item
from headrace.connectors.paging.caps import LARGEST_CAP
from headrace.connectors.paging.cursor import MAX_GAPS, Checkpoint, Cursor, Gap, SeenRows

#: After so many passes in a row with nothing new, the API may have lowered its cap, so that is checked anew.
_QUIET_PASSES = 20


class CursorTracker:
    def __init__(self, connector: Connector, cursor: Cursor | None, note: Callable[[str], None]) -> None:
        #: Current, but for `checkpoint` and `seen`, which `cursor()` brings up to date.
        self.state = cursor or Cursor(query=connector.query_digest())
        if self.state.query != connector.query_digest():
            raise CheckpointRefused(
                "the cursor is from another query; undo the change, or reset the connector"
            )
        self._incremental, self._paging, self._note = connector.incremental, connector.paging_digest(), note
        reads_all_again = connector.interval and not connector.incremental
        if self.state.paging not in (None, self._paging) and not reads_all_again:
            raise CheckpointRefused(
                "the last pass ended by other paging, and may have missed items; "
                "undo the change, or reset the connector"
            )
        self._seen = SeenRows(self.state.seen) if connector.interval or connector.incremental else None

    def begin_pass(self) -> None:
        self.state = replace(self.state, started_at=time.time(), high=None)
        self.begin_query(self._since())

    @property
    def since(self) -> str | int | None:
        """What the pass under way asks the API for."""
        mark = self.state.since
        return self._incremental.render(mark) if self._incremental and mark is not None else None

    def admit(self, page: list[Item]) -> list[Item]:
        """The items to deliver."""
        if self._incremental:
            self._note_marks(page)
            if self._incremental.param and any(_is_before(item, self.state.since) for item in page):
                self._note(
                    f"the API ignores {self._incremental.param}, so older rows are read and dropped; "
                    "check incremental.param"
                )
            page = [item for item in page if not self._is_old(item)]
        fresh = self._seen.fresh(page) if self._seen else page
        self.state = replace(self.state, items=self.state.items + len(fresh))
        if fresh:
            self.state = replace(self.state, fresh_pass=self.state.passes)
        return fresh

    def has_reached_old_rows(self, page: list[Item]) -> bool:
        """Ends a pass early, through a newest-first list that cannot be filtered."""
        incremental = self._incremental
        unfiltered = (
            incremental is not None and incremental.param is None and incremental.order == "newest_first"
        )
        return unfiltered and bool(page) and self._is_old(page[-1])

    @property
    def oldest_known(self) -> float | None:
        """The lowest mark of the rows that are remembered."""
        return self._seen.oldest if self._seen else None

    def may_be_capped(self) -> bool:
        """Whether the query that has ended gave as many rows as any before."""
        state = self.state
        return state.high is not None and max(state.most_rows, 2) <= (state.listed or 0) <= LARGEST_CAP

    def end_query(self) -> None:
        self.state = replace(self.state, most_rows=max(self.state.most_rows, self.state.listed or 0))

    def begin_query(self, since: int | None) -> None:
        """A pass has several where the API caps its results."""
        self.state = replace(self.state, checkpoint=None, since=since, listed=0)

    def give_up_before(self, mark: int) -> None:
        """The pass goes on from the mark, and no later one looks back before it."""
        self.state = replace(self.state, settled=_highest(self.state.settled, mark))
        self.begin_query(mark)

    def end_pass(self) -> None:
        self._raise_watermark()
        self._settle()
        passes = self.state.passes + 1
        if (passes - self.state.fresh_pass) % _QUIET_PASSES == 0:
            self.state = replace(self.state, most_rows=0)
        self.state = replace(
            self.state, checkpoint=None, finished_at=time.time(), passes=passes, paging=self._paging
        )

    def record(self, gap: Gap) -> None:
        gaps = (*self.state.gaps, gap)[-MAX_GAPS:]
        self.state = replace(self.state, gaps=gaps, gap_count=self.state.gap_count + 1)

    def cursor(self, checkpoint: Checkpoint | None) -> Cursor:
        if self._seen:
            self._seen.trim(_highest(self._since(), self.state.settled))
        self.state = replace(self.state, checkpoint=checkpoint, seen=self._seen.pack() if self._seen else b"")
        return self.state

    def _since(self) -> int | None:
        if self._incremental is None:
            return None
        settled = self.state.settled and self.state.settled + self._incremental.look_back
        return self._incremental.since(_highest(self.state.watermark, settled))

    def _is_old(self, item: Item) -> bool:
        return _is_before(item, self.state.since) or _is_before(item, self.state.settled)

    def _settle(self) -> None:
        """Shortens a look-back that holds more rows than can be remembered, or they would come for ever."""
        state = self.state
        if self._incremental and self._seen and state.watermark is not None:
            self._seen.trim(self._since())
            if self._seen.is_full:
                settled = self._incremental.settled(state.watermark, state.started_at)
                self.state = replace(state, settled=_highest(state.settled, settled))

    def _note_marks(self, page: list[Item]) -> None:
        high, listed = _highest(self.state.high, *(item.mark for item in page)), self.state.listed
        self.state = replace(self.state, high=high, listed=None if listed is None else listed + len(page))
        if self._incremental and self._incremental.order == "oldest_first":
            self._raise_watermark()

    def _raise_watermark(self) -> None:
        """A time stops at the start of the pass, since a row behind the walk may have changed after that."""
        high, watermark = self.state.high, self.state.watermark
        if high is None or self._incremental is None:
            return
        if self._incremental.format != "number":
            high = min(high, int(self.state.started_at * 1e6))
        self.state = replace(self.state, watermark=_highest(high, watermark))


def _highest(*marks: int | None) -> int | None:
    return max((mark for mark in marks if mark is not None), default=None)


def _is_before(item: Item, mark: int | None) -> bool:
    return item.mark is not None and mark is not None and item.mark < mark
