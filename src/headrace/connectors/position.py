"""How far a walk has been delivered, and the one page in hand. No I/O."""

import struct
import time
from collections import deque
from datetime import timedelta
from typing import Any

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from headrace.connectors.api import Fetched
from headrace.connectors.checkpoint import MAX_GAPS, Checkpoint, Gap
from headrace.connectors.errors import PagingLoop
from headrace.connectors.items import Item, as_text

RECENT_ITEMS = 500
_TRAIL = 32
_MAX_EQUAL_PAGES = 4
_GAP_TEXT = 200


class Position:
    def __init__(self, start: Checkpoint, lifetime: timedelta | None) -> None:
        #: As of the start of the page in hand.
        self.at = start
        self.page: Fetched | None = None
        self._lifetime = lifetime
        self._recent = deque(struct.unpack(f"<{len(start.recent) // 8}Q", start.recent), RECENT_ITEMS)
        self._pending: deque[int] = deque()
        self._delivered = 0
        self._last_page: list[int] = []
        self._equal_pages = 0

    def load(self, page: Fetched) -> None:
        """Takes the page that `at.token` asked for. One with nothing new is turned at once."""
        self._count_equal_pages(page)
        items, known = page.items, set(self._recent)
        fresh = range(self._resume_index(items), len(items))
        self._pending = deque(i for i in fresh if items[i].digest not in known or items[i].id is None)
        self.page = page
        if not self._pending:
            self._turn(page.next)

    def take(self, count: int | None = None) -> list[Item]:
        """Delivers `count` items of the page in hand, or all that are left."""
        if self.page is None:
            return []
        indexes = [self._pending.popleft() for _ in range(count or len(self._pending))]
        items = [self.page.items[index] for index in indexes]
        self._recent.extend([item.digest for item in items if item.id is not None])
        self._delivered = indexes[-1] + 1
        if not self._pending:
            self._turn(self.page.next)
        return items

    def skip(self, to: Any, reason: str) -> Gap:
        at = self.checkpoint()
        gap = Gap(time.time(), reason[:_GAP_TEXT], _shown(at.token), at.index, _shown(to))
        self._turn(to)
        self._equal_pages, self._last_page = 0, []
        self.at = replace(self.at, gaps=(*at.gaps, gap)[-MAX_GAPS:], trail=(), landmark=None)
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

    def _turn(self, token: Any) -> None:
        at, visited = self.at, _token_digest(self.at.token)
        self.at = Checkpoint(
            query=at.query,
            snapshot=self.snapshot,
            token=token,
            expires=None if token is None else self._expiry(),
            finished=token is None,
            pages=at.pages + 1,
            trail=(*at.trail, visited)[-_TRAIL:],
            landmark=visited if at.pages.bit_count() == 1 else at.landmark,  # Brent's cycle detection
            gaps=at.gaps,
        )
        self.page, self._delivered = None, 0

    def _expiry(self) -> float | None:
        if self._lifetime is None:
            return None
        return (self.page.asked_at if self.page else time.time()) + self._lifetime.total_seconds()

    def _count_equal_pages(self, page: Fetched) -> None:
        digests = [item.digest for item in page.items]
        self._equal_pages = self._equal_pages + 1 if digests and digests == self._last_page else 1
        self._last_page = digests
        if self._equal_pages > _MAX_EQUAL_PAGES:
            raise PagingLoop(
                f"the API gave the same items for {self._equal_pages} pages in a row; check paging.param, "
                "or say how the walk ends with paging.hasMore, total or totalPages"
            )


def _token_digest(token: Any) -> str:
    return xxh3_64_hexdigest(msgspec.json.encode(token, order="sorted"))


def _shown(token: Any) -> str | None:
    return None if token is None else as_text(token)[:_GAP_TEXT]
