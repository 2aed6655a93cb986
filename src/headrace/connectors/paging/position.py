"""Tracks an ItemIterator's checkpoint as items are delivered, and detects paging loops. No I/O."""

import struct
import time
from collections import deque
from typing import Any

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from headrace.connectors.api import FetchedPage
from headrace.connectors.config.sections import PagingSection
from headrace.connectors.errors import PagingLoop
from headrace.connectors.items import Item, as_text
from headrace.connectors.paging.cursor import MAX_GAPS, Checkpoint, Gap

RECENT_ITEMS = 500
_TRAIL = 32
_MAX_EQUAL_PAGES = 4
_MAX_EMPTY_PAGES = 1_000
_GAP_TEXT = 200


class WalkPosition:
    def __init__(self, start: Checkpoint, paging: PagingSection | None, floor: int | None) -> None:
        """Items with a mark before `floor` are not delivered."""
        #: The checkpoint at the start of the current page.
        self.at = start
        self.page: FetchedPage | None = None
        self._lifetime = paging.expires_after if paging else None
        self._positional, self._floor = paging is not None and paging.is_positional, floor
        self._recent = deque(struct.unpack(f"<{len(start.recent) // 8}Q", start.recent), RECENT_ITEMS)
        #: The indexes of the current page's items that are still to be delivered.
        self._pending: deque[int] = deque()
        self._delivered = 0
        self._digest: str | None = None
        self._equal_pages = self._empty_pages = 0

    def load(self, page: FetchedPage) -> None:
        """Takes the page that `at.token` asked for. One with nothing new is passed at once."""
        items, known, digest = page.items, set(self._recent), _page_digest(page.items)
        equal = digest is not None and digest == self.at.previous
        repeated = equal and not _is_run_of_equal_rows(items)
        self._check_for_loop(page, equal, repeated)
        fresh = range(len(items) if repeated else self._resume_index(items), len(items))
        self._pending = deque(i for i in fresh if items[i].digest not in known or items[i].id is None)
        if (floor := self._floor) is not None:
            self._pending = deque(i for i in self._pending if (at := items[i].mark) is None or at >= floor)
        self.page, self._digest = page, digest
        if not self._pending:
            self._advance(page.next)

    def known(self) -> set[int]:
        """Digests of rows that are known to come before the next page."""
        if self.page:
            return {*self._recent, *(item.digest for item in self.page.items)}
        return set(self._recent) if self.at.previous else set()

    def take(self, count: int | None = None) -> list[Item]:
        """Delivers `count` items of the current page, or all that are left."""
        if self.page is None:
            return []
        indexes = [self._pending.popleft() for _ in range(count or len(self._pending))]
        items = [self.page.items[index] for index in indexes]
        self._recent.extend([item.digest for item in items if item.id is not None])
        self._delivered = indexes[-1] + 1
        if not self._pending:
            self._advance(self.page.next)
        return items

    def skip(self, to: Any, reason: str) -> Gap:
        at = self.checkpoint()
        gap = Gap(time.time(), reason[:_GAP_TEXT], _shown(at.token), at.index, _shown(to))
        self._advance(to)
        self._equal_pages = self._empty_pages = 0
        self.at = replace(self.at, gaps=(*at.gaps, gap)[-MAX_GAPS:], trail=(), landmark=None, previous=None)
        return gap

    def was_visited(self, token: Any) -> bool:
        return (digest := _token_digest(token)) in self.at.trail or digest == self.at.landmark

    def checkpoint(self) -> Checkpoint:
        at = replace(self.at, recent=struct.pack(f"<{len(self._recent)}Q", *self._recent))
        if self.page is None or not self._delivered:
            return at
        last = self.page.items[self._delivered - 1]
        return replace(
            at,
            snapshot=self.snapshot,
            index=self._delivered,
            last_id=last.id.decode() if last.id else None,
            last_digest=f"{last.digest:x}",
            expires=at.expires or self._expiry(),
        )

    @property
    def snapshot(self) -> Any:
        return self.at.snapshot if self.page is None or self.page.snapshot is None else self.page.snapshot

    def _resume_index(self, items: list[Item]) -> int:
        """After the last item delivered, wherever it is now. One that changed may have overtaken others."""
        if not self.at.index:
            return 0
        last = (self.at.last_id.encode() if self.at.last_id else None, self.at.last_digest)
        places = [place for place, item in enumerate(items, 1) if (item.id, f"{item.digest:x}") == last]
        return self.at.index if self.at.index in places else min(places, default=0)

    def _advance(self, token: Any) -> None:
        at, visited = self.at, _token_digest(self.at.token)
        self.at = Checkpoint(
            query=at.query,
            snapshot=self.snapshot,
            token=token,
            expires=None if token is None else self._expiry(),
            finished=token is None,
            pages=at.pages + 1,
            previous=self._digest or at.previous,
            trail=(*at.trail, visited)[-_TRAIL:],
            landmark=visited if at.pages.bit_count() == 1 else at.landmark,  # Brent's cycle detection
            gaps=at.gaps,
        )
        self.page, self._digest, self._delivered = None, None, 0

    def _expiry(self) -> float | None:
        if self._lifetime is None:
            return None
        return (self.page.asked_at if self.page else time.time()) + self._lifetime.total_seconds()

    def _check_for_loop(self, page: FetchedPage, equal: bool, repeated: bool) -> None:
        self._equal_pages = self._equal_pages + 1 if equal else 0
        self._empty_pages = 0 if page.items or page.next is None else self._empty_pages + 1
        if self._equal_pages >= _MAX_EQUAL_PAGES or (repeated and self._positional and page.next is None):
            raise PagingLoop(
                f"the API gave the same items for {self._equal_pages + 1} pages in a row; "
                "check paging.param, or say how the walk ends with paging.hasMore, total or totalPages"
            )
        if self._empty_pages > _MAX_EMPTY_PAGES:
            raise PagingLoop(
                f"the API gave over {_MAX_EMPTY_PAGES:,} empty pages in a row; "
                "say how the walk ends with paging.hasMore, or start the worker again to read on"
            )


def _page_digest(items: list[Item]) -> str | None:
    digests = [item.digest for item in items]
    return xxh3_64_hexdigest(struct.pack(f"<{len(digests)}Q", *digests)) if digests else None


def _is_run_of_equal_rows(items: list[Item]) -> bool:
    """Equal rows without ids can fill two equal pages legitimately."""
    return all(item.id is None and item.digest == items[0].digest for item in items)


def _token_digest(token: Any) -> str:
    return xxh3_64_hexdigest(msgspec.json.encode(token, order="sorted"))


def _shown(token: Any) -> str | None:
    return None if token is None else as_text(token)[:_GAP_TEXT]
