"""Polling: a connector's passes over its API, as batches of whole pages with the cursor after them."""

import logging
import time
from dataclasses import dataclass
from typing import Any, Self

from headrace.connectors.api import Api
from headrace.connectors.errors import CheckpointExpired, ResultsCapped, TokenExpired
from headrace.connectors.items import Item
from headrace.connectors.paging.caps import LARGEST_CAP, CapCheck, MarksById, NextQuery, marks_of
from headrace.connectors.paging.cursor import Checkpoint, Cursor, Gap
from headrace.connectors.paging.iterator import BackgroundCall, ItemIterator, SingleCallerLock
from headrace.connectors.paging.progress import CursorTracker
from headrace.core.errors import HeadraceError, Refused

log = logging.getLogger(__name__)

BATCH_BYTES = 8 * 2**20
_MAX_RESTARTS = 3


@dataclass(frozen=True)
class Batch:
    """Store both together, or neither."""

    items: list[Item]
    cursor: Cursor


class Reader:
    """Cannot rewind: when a batch cannot be stored, close it and open another on the stored cursor."""

    def __init__(self, api: Api, cursor: Cursor | None = None, *, once: bool = False) -> None:
        """Makes no request. With `once`, makes one pass without waiting for it. Raises CheckpointRefused."""
        self._api, self._connector, self._once = api, api.connector, once
        self._tracker = CursorTracker(api.connector, cursor, api.note)
        self._passes_before = self._tracker.cursor.passes
        self._walk: ItemIterator | None = None
        #: The rows that the walk has listed, for the cap check. None if the walk was resumed.
        self._marks: MarksById | None = None
        self._check: BackgroundCall[NextQuery | None] | None = None
        #: Raised by the next `read`, once the pages before it have been returned.
        self._failure: HeadraceError | None = None
        #: A watermark, and how often the pass has restarted from it.
        self._restarts: tuple[int | None, int] = (None, 0)
        self._lock = SingleCallerLock()

    @property
    def done(self) -> bool:
        """Whether no batch will ever come."""
        cursor = self._tracker.cursor
        if self._walk or not cursor.finished:
            return False
        return self._connector.interval is None or (self._once and cursor.passes > self._passes_before)

    def read(self, items: int = 5_000, wait: float = 0.5, size: int = BATCH_BYTES) -> Batch | None:
        """Gathers whole pages until there are `items` or `size` bytes, `wait` seconds pass, or the pass ends.

        None if no page came. Raises ApiUnavailable (read again to retry), a PermanentError or Closed, but
        only once the pages before the failure have been returned.
        """
        with self._lock:
            self._api.require_open()
            if failure := self._failure:
                self._failure = None
                raise failure
            deadline = time.monotonic() + wait
            due = not self.done and self._wait_until_due(wait)
            return self._gather(items, size, deadline) if due else None

    def skip(self, reason: str, *, to: Any = None, rest: bool = False) -> Cursor:
        """As `ItemIterator.skip`; after ResultsCapped, leaves out the rows that are out of reach.

        Returns the cursor to store, with the gap in it.
        """
        with self._lock:
            if self.done:
                raise Refused("the connector has finished, so there is no page to skip")
            walk = self._walk or self._open_walk()
            if walk.finished:
                self._skip_capped_rows(reason)
            else:
                self._tracker.add_gap(walk.skip(reason, to=to, rest=rest))
                if walk.finished:
                    self._end_pass()
            self._failure = None
            return self._cursor()

    def close(self) -> None:
        """May be called from any thread. A call that is waiting raises Closed."""
        self._api.close()
        if walk := self._walk:
            walk.close()
        if check := self._check:
            check.abandon()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wait_until_due(self, wait: float) -> bool:
        cursor, interval = self._tracker.cursor, self._connector.interval
        if self._walk or self._once or not cursor.finished or interval is None:
            return True
        left = (cursor.finished_at or 0) + interval.total_seconds() - time.time()
        if left > interval.total_seconds():  # The cursor was written by a clock that is ahead.
            return True
        self._api.require_open(min(left, wait))
        return left <= wait

    def _gather(self, enough: int, max_bytes: int, deadline: float) -> Batch | None:
        items: list[Item] = []
        pages = size = 0
        try:
            while (page := self._next_page(deadline)) is not None:
                items += page
                pages, size = pages + 1, size + sum([len(item.value) for item in page])
                if self._walk and self._walk.finished and not self._end_walk(deadline):
                    break
                full = len(items) >= enough or size >= max_bytes
                if full or not self._walk or time.monotonic() >= deadline:
                    break
        except HeadraceError as error:
            if not pages:
                raise
            self._failure = error
        except BaseException:
            self.close()  # The cursor is past items that were never returned.
            raise
        return Batch(items, self._cursor()) if pages else None

    def _next_page(self, deadline: float) -> list[Item] | None:
        walk = self._walk or self._open_walk()
        if walk.finished:
            return [] if self._end_walk(deadline) else None
        try:
            page = walk.next_page(max(deadline - time.monotonic(), 0))
        except TokenExpired as error:
            self._restart(error)
            return self._next_page(deadline)
        if page is None:
            return None
        fresh = self._tracker.admit(page)
        if self._marks is not None and len(self._marks) <= LARGEST_CAP:
            self._marks |= marks_of(page)
        if self._tracker.has_reached_old_rows(page):
            self._end_pass()
        return fresh

    def _end_walk(self, deadline: float) -> bool:
        """Ends the pass, or starts its next walk if the API capped this one. False while the check runs."""
        following = None
        if self._check or self._tracker.may_be_capped():
            check = self._check = self._check or BackgroundCall(self._cap_check().run)
            if not check.wait(max(deadline - time.monotonic(), 0)):
                return False
            self._check = None
            following = check.result()
        self._tracker.end_query()
        if following is None:
            self._end_pass()
        else:
            self._tracker.begin_query(following.since)
            self._walk_from(None)
        return True

    def _cap_check(self) -> CapCheck:
        return CapCheck(self._api, self._tracker.cursor, self._marks, self._tracker.oldest_known)

    def _skip_capped_rows(self, reason: str) -> None:
        try:
            self._cap_check().run()
        except ResultsCapped as error:
            self._tracker.add_gap(Gap(time.time(), f"{error.fault}: {reason[:200]}", None, 0, None))
            self._tracker.give_up_before(error.resume)
            self._check = None
            self._walk_from(None)
        else:
            raise Refused("no row is out of reach now, so nothing was skipped; start the worker again")

    def _open_walk(self) -> ItemIterator:
        if (checkpoint := self._tracker.cursor.checkpoint) is None:
            return self._begin_pass()
        try:
            return self._walk_from(checkpoint)
        except CheckpointExpired as error:
            return self._restart(error)

    def _restart(self, error: TokenExpired) -> ItemIterator:
        """Starts the pass again, if the connector polls. Any other would send all its items twice."""
        watermark = self._tracker.cursor.watermark
        count = self._restarts[1] + 1 if self._restarts[0] == watermark else 1
        if not (self._connector.incremental or self._connector.interval) or count > _MAX_RESTARTS:
            raise error
        self._restarts = (watermark, count)
        log.warning("%s; starting from the watermark", error)
        return self._begin_pass()

    def _begin_pass(self) -> ItemIterator:
        self._tracker.begin_pass()
        return self._walk_from(None)

    def _walk_from(self, checkpoint: Checkpoint | None) -> ItemIterator:
        self._walk = ItemIterator(self._api, checkpoint, since=self._tracker.since)
        self._marks = None if checkpoint and checkpoint.pages else {}
        return self._walk

    def _end_pass(self) -> None:
        self._tracker.end_pass()
        self._walk, self._check, self._restarts = None, None, (None, 0)

    def _cursor(self) -> Cursor:
        return self._tracker.snapshot(self._walk.position if self._walk else None)
