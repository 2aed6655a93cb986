"""Finds out whether a walk ended because the API caps the results of one query.

Such an API does not say so. The evidence is a row that one query lists and a wider query leaves out.
"""

import math
from collections.abc import Iterable
from itertools import islice, pairwise
from typing import NamedTuple

from headrace.connectors.api import Api
from headrace.connectors.errors import PermanentError, ResultsCapped
from headrace.connectors.items import Item
from headrace.connectors.paging.cursor import Cursor
from headrace.connectors.paging.iterator import ItemIterator

#: A query that gives more rows is taken to have no cap.
LARGEST_CAP = 100_000
#: How many of a walk's newest marks are asked for again, to see whether rows were left out between them.
_SAMPLE = 20
#: Fewer rows may be in order by chance, or lack a new row only because of a cache.
_MANY = 10

#: Each row's mark by its id, in the API's order.
MarksById = dict[bytes, int]


class NextQuery(NamedTuple):
    """The pass must go on with another walk, from this mark."""

    since: int | None


def marks_of(items: Iterable[Item]) -> MarksById:
    return {item.id: item.mark for item in items if item.id is not None and item.mark is not None}


class CapCheck:
    """Makes further queries after one walk, and delivers none of their rows."""

    def __init__(self, api: Api, cursor: Cursor, marks: MarksById | None, oldest_known: float | None) -> None:
        """`marks` is what the walk listed, or None if it was resumed.

        `oldest_known` is the lowest mark of the delivered rows that the cursor remembers.
        """
        assert api.connector.incremental and cursor.high is not None
        self._api, self._section, self._cursor = api, api.connector.incremental, cursor
        self._high, self._marks, self._oldest_known = cursor.high, marks or {}, oldest_known
        self._resumed = marks is None
        #: The watermark stops at the start of the pass, so the next pass covers later rows.
        self._limit = math.inf if self._section.format == "number" else cursor.started_at * 1e6
        self._answers: dict[int | None, MarksById] = {}

    def run(self) -> NextQuery | None:
        """None if no row is left for this pass. Raises ResultsCapped, ApiUnavailable or Closed."""
        try:
            return self._check()
        except ResultsCapped:
            raise
        except PermanentError as error:
            self._api.note(f"cannot check whether the API caps its results: {error}")
            return None

    def _check(self) -> NextQuery | None:
        order, since, cap_raised = self._section.order, self._cursor.since, False
        if self._resumed:  # The cap may have been raised since it stopped the connector.
            self._marks = self._cached_list(since)
            cap_raised = sum(mark <= self._high for mark in self._marks.values()) > (self._cursor.listed or 0)
        if len(self._marks) < 2:
            return None
        steps = [later - earlier for earlier, later in pairwise(self._marks.values())]
        rises, falls = sum(step > 0 for step in steps), sum(step < 0 for step in steps)
        if cap_raised and order != "oldest_first":
            return NextQuery(since)
        if order == "newest_first" or falls > 3 * rises:  # Edits disturb a list that is by creation.
            self._require_overlap()
        if order == "newest_first" or (falls and not rises and len(self._marks) >= _MANY):
            return None
        if not (self._section.param or self._api.connector.python):
            return None
        if order == "any":
            self._require_none_between()
        return self._next_query(cap_raised) if self._high < self._limit else None

    def _next_query(self, cap_raised: bool) -> NextQuery | None:
        """For a cap that cuts off the newest rows: asks again from the newest mark that came."""
        section, high, since = self._section, self._high, self._cursor.since
        start, beyond = section.rounded_down(high), section.after(high)
        if start != since and all(mark > high for mark in self._cached_list(start).values()):
            start, beyond = section.rounded_down(start - 1), start  # The filter is `>`, and not `>=`.
        listed = self._marks if since is not None and start <= since else self._cached_list(start)
        if len(listed) > len(self._marks):
            return None
        unseen = (mark > high or (mark == high and id not in self._marks) for id, mark in listed.items())
        if cap_raised or any(unseen):
            return NextQuery(start)
        if len(listed) == len(self._marks):
            self._require_whole_tie(start, beyond)
        return None

    def _require_whole_tie(self, start: int, beyond: int) -> None:
        """The filter cannot split the rows between the two marks, so they must fit in one query."""
        high, count = self._high, len(self._marks)
        if later := [mark for mark in self._first_page(beyond).values() if mark > high]:
            tie = self._list(start)  # Asked again, since those rows may have come just now.
            capped = len(tie) >= count and max(tie.values()) <= high and self._were_due(later)
        else:
            # With older rows in it, a query for everything still gives no more.
            everything = self._list(self._section.since(None), count + 1)
            capped = len(everything) == count and bool(self._marks.keys() - everything.keys())
            capped = capped and min(everything.values()) < min(self._marks.values())
        if capped:
            raise ResultsCapped(
                f"the API gives at most {count:,} rows for one query, and at least that many have "
                f"{self._section.field} {self._section.describe(high)}, so the rest are out of reach",
                "raise the API's limit, page by id, or send a finer time with incremental.timeFormat",
                beyond,
            )

    def _require_none_between(self) -> None:
        """In an order other than by age, a cap leaves out rows that the watermark would pass."""
        newest, since = sorted({self._high, *self._marks.values()}), self._cursor.since
        start = self._section.rounded_down(newest[-min(_SAMPLE, (len(newest) + 1) // 2)])
        if start == self._high or (since is not None and start <= since):
            return
        listed, end = self._cached_list(start), min(self._high, self._limit)
        missed = {id: mark for id, mark in listed.items() if start <= mark < end and id not in self._marks}
        if not missed or not len(listed) <= len(again := self._list(since)) == len(self._marks):
            return
        if self._were_due(mark for id, mark in missed.items() if id not in again):
            raise ResultsCapped(
                f"the API gives at most {len(again):,} rows for one query, and not the oldest first",
                f"have it sort by {self._section.field}, oldest first",
                self._section.rounded_down(self._high),
            )

    def _require_overlap(self) -> None:
        """For a cap that cuts off the oldest rows. No query lists those, so the evidence is weaker:
        a row that was delivered is gone, all rows are new, and their number looks like a cap.
        """
        watermark, known, count = self._cursor.watermark, self._oldest_known, len(self._marks)
        if watermark is None or known is None:
            return
        oldest = min(self._marks.values())
        if not known <= watermark < oldest:
            return
        everything = self._list(self._section.since(None), count + 1)
        if len(everything) != count or min(everything.values()) <= watermark:
            return
        between = f"between {self._section.describe(watermark)} and {self._section.describe(oldest)}"
        if count % 10 == 0 or count % 25 == 0 or count == self._cursor.most_rows >= _MANY // 2:
            raise ResultsCapped(
                f"the API lists only its newest {count:,} rows, so those {between} are out of reach",
                f"raise the API's limit, or have it sort by {self._section.field}, oldest first; "
                "if it keeps only current rows, remove `incremental`",
                self._section.rounded_down(oldest),
            )
        self._api.note("all of the API's rows are new, so it has left some out if it caps its results")

    def _were_due(self, marks: Iterable[int]) -> bool:
        """Whether the walk would have listed a row with one of these marks, but for a cap."""
        settled = self._limit - self._section.look_back
        return any(len(self._marks) >= _MANY or mark < settled for mark in marks)

    def _cached_list(self, since: int | None) -> MarksById:
        if since not in self._answers:
            self._answers[since] = self._list(since)
        return self._answers[since]

    def _list(self, since: int | None, most: int = LARGEST_CAP + 1) -> MarksById:
        return marks_of(islice(self._walk(since), most))

    def _first_page(self, since: int) -> MarksById:
        walk = self._walk(since)
        return marks_of(walk.next_page() or []) if walk.has_next() else {}

    def _walk(self, since: int | None) -> ItemIterator:
        return ItemIterator(self._api, since=None if since is None else self._section.render(since))
