"""The resumable iterator over a paginated API, and what it can guarantee while the data changes."""

import re
import threading
import time
from collections.abc import Callable, Set
from dataclasses import replace
from enum import Enum
from functools import partial
from types import EllipsisType
from typing import Any, Generic, Self, TypeVar

from headrace.connectors import errors
from headrace.connectors.api import Api, FetchedPage
from headrace.connectors.config.connector import Connector
from headrace.connectors.errors import CheckpointExpired, CheckpointRefused, Closed, TokenExpired
from headrace.connectors.http.pagers import PAGERS, PositionalPager
from headrace.connectors.items import Item
from headrace.connectors.paging.cursor import Checkpoint, Cursor, Gap
from headrace.connectors.paging.position import WalkPosition
from headrace.connectors.source import PageRequest
from headrace.core.errors import Refused

T = TypeVar("T")

#: How many pages are read backwards to find a known row.
_MAX_PAGES_BACK = 20
#: Unless the oldest come first, finding none may only mean that the rows differ at every request.
_MAX_PAGES_BACK_UNORDERED = 3
_COUNTING_LINK = re.compile(r"[?&](page|page\[number\]|page%5Bnumber%5D|offset|(\$|%24)?skip)=\d+(&|$)", re.I)


class ItemIterator:
    """One walk through an API's pages. Holds one page, and fetches at most one ahead.

    A call that needs a page blocks, and may raise ApiUnavailable, a PermanentError or Closed. After an error
    nothing has moved, and the next call asks for the same page. Only `close()` may overlap another call.
    """

    def __init__(
        self,
        source: Connector | Api,
        checkpoint: str | bytes | Checkpoint | None = None,
        *,
        since: str | int | EllipsisType | None = ...,
    ) -> None:
        """Makes no request. Raises CheckpointRefused.

        `since` goes to `incremental.param` as it is, in place of `incremental.start`.
        """
        connector, floor = source.connector if isinstance(source, Api) else source, None
        if isinstance(since, EllipsisType):
            marks = connector.incremental
            floor = marks.since(None) if marks else None
            since = marks.render(floor) if marks and floor is not None else None
        start = _start(checkpoint, connector.walk_digest(since))
        self._position = WalkPosition(start, connector.paging, floor)
        self._api = source if isinstance(source, Api) else Api(source)
        self._since = since
        #: How many rows a page is known to hold.
        self._width = 0
        self._ahead: BackgroundCall[FetchedPage] | None = None
        self._lock = SingleCallerLock()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        with self._lock:
            if not self._fill():
                raise StopIteration
            return self._position.take(1)[0]

    def has_next(self) -> bool:
        """Fetches as far as it must to know, and delivers nothing."""
        with self._lock:
            return self._fill()

    def next_page(self, timeout: float | None = None) -> list[Item] | None:
        """Delivers the rest of one page, which may be nothing. None if no page came within `timeout`."""
        with self._lock:
            self._api.require_open()
            if self._needs_page() and not self._load(timeout):
                return None
            return self._position.take()

    @property
    def finished(self) -> bool:
        return self._position.at.finished

    @property
    def position(self) -> Checkpoint:
        with self._lock:
            return self._position.checkpoint()

    def checkpoint(self) -> str:
        """JSON that covers what has been delivered, and no more. Works after `close()` too."""
        return self.position.dumps()

    def skip(self, reason: str, *, to: Any = None, rest: bool = False) -> Gap:
        """Records a gap, and leaves out the rest of this page, all before the token `to`, or the `rest`."""
        with self._lock:
            self._api.require_open()
            if self.finished:
                raise Refused("the walk has finished, so there is no page to skip")
            token = None if rest else self._token_after() if to is None else self._api.storable(to)
            self._ahead = None
            return self._position.skip(token, reason)

    def close(self) -> None:
        """Cancels a prefetch and closes the API. A call that is waiting raises Closed."""
        self._api.close()
        if ahead := self._ahead:
            ahead.abandon()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fill(self) -> bool:
        self._api.require_open()
        while self._needs_page():
            self._load(None)
        return self._position.page is not None

    def _needs_page(self) -> bool:
        return self._position.page is None and not self.finished

    def _load(self, timeout: float | None) -> bool:
        position, token = self._position, self._position.at.token
        if position.was_visited(token):
            raise errors.PagingLoop(
                "the API gave a page token that it had given before; check paging, or skip the page"
            )
        ahead = self._ahead or self._prefetch(token)
        if not ahead.wait(timeout):
            return False
        self._ahead = None
        self._api.require_open()
        position.load(page := ahead.result())
        if token is None:
            self._width = len(page.items)
        if page.next not in (None, token) and not position.was_visited(page.next):
            self._prefetch(page.next)
        return True

    def _prefetch(self, token: Any) -> "BackgroundCall[FetchedPage]":
        request = PageRequest(token, self._position.snapshot, self._since)
        known = self._position.known() if self._api.connector.rereads_page_edges else set()
        fetch = partial(_fetch_with_overlap, self._api, request, known, self._width)
        ahead = self._ahead = BackgroundCall(fetch)
        if self._api.closed.is_set():
            ahead.abandon()
        return ahead

    def _token_after(self) -> Any:
        if self._position.page is not None:
            return self._position.page.next
        if (token := self._api.token_after(self._position.at.token)) is not None:
            return token
        try:
            return (self._ahead or self._prefetch(self._position.at.token)).result().next
        except (errors.ApiUnavailable, errors.PermanentError) as error:
            raise Refused(
                f"only this page knows the next one, and it cannot be read ({error}); "
                "name the token to go on from, or skip the rest of the walk"
            ) from None
        finally:
            self._ahead = None


def _start(saved: str | bytes | Checkpoint | None, query: str) -> Checkpoint:
    if saved is None:
        return Checkpoint(query=query)
    checkpoint = saved if isinstance(saved, Checkpoint) else Checkpoint.loads(saved)
    if checkpoint.query != query:
        raise CheckpointRefused("the checkpoint is from another query; undo the change, or start again")
    if checkpoint.expires is not None and checkpoint.expires <= time.time():
        raise CheckpointExpired("the checkpoint is older than paging.expiresAfter; the walk must start again")
    return checkpoint


def _fetch_with_overlap(api: Api, request: PageRequest, known: Set[int], width: int) -> FetchedPage:
    """The page, preceded by the rows that slid back over its edge when earlier ones were edited or deleted.

    Reads earlier pages until it meets a `known` digest. In an oldest-first list rows only slide backwards, so
    that misses none. A page is known to hold `width` rows.
    """
    page, paging, token = api.fetch(request), api.connector.paging, request.token
    if not (paging and known) or token is None or any(item.digest in known for item in page.items):
        return page
    pager, items = PAGERS[paging.style](paging, api.connector.id), page.items
    assert isinstance(pager, PositionalPager)
    width, by_age = max(width, len(items), 1), api.connector.is_oldest_first
    for _ in range(_MAX_PAGES_BACK if by_age else _MAX_PAGES_BACK_UNORDERED):
        token = pager.before(token, width)
        earlier = api.fetch(replace(request, token=token)).items
        overlap = max((place for place, item in enumerate(earlier, 1) if item.digest in known), default=0)
        slid = {item.id for item in earlier[overlap:]} - {None}
        items = earlier[overlap:] + [item for item in items if item.id not in slid]
        if overlap or (token is None and by_age):
            return replace(page, items=items)
        if token is None:
            break
        width = max(width, len(earlier))
    if not by_age:
        return page
    raise TokenExpired(f"the rows have moved by over {_MAX_PAGES_BACK} pages; the walk must start again")


class Guarantee(Enum):
    SNAPSHOT = "Every row of the snapshot arrives once."
    KEYSET = "Every row that exists throughout the walk and keeps its place in the order arrives once."
    OPAQUE = "Each page arrives once; whether rows can slip between pages depends on the API's tokens."
    POSITIONAL = (
        "Exact only while the data stands still: a row deleted or moved behind the walk hides another."
    )
    SINGLE = "Every row of the one reply arrives once."


def guarantee(connector: Connector, cursor: Cursor | None = None) -> Guarantee:
    """With a cursor in mid-walk, also recognises next links that merely count rows or pages."""
    if connector.paging is None:
        return Guarantee.OPAQUE if connector.python else Guarantee.SINGLE
    if connector.snapshot:
        return Guarantee.SNAPSHOT
    if connector.paging.style == "last_id" or (connector.rereads_page_edges and connector.is_oldest_first):
        return Guarantee.KEYSET
    token = cursor.checkpoint.token if cursor and cursor.checkpoint else None
    if connector.paging.is_positional or _COUNTING_LINK.search(str(token)):
        return Guarantee.POSITIONAL
    return Guarantee.OPAQUE


class SingleCallerLock:
    """Raises ConcurrentCall for a second caller, instead of making it wait."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            raise errors.ConcurrentCall

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class BackgroundCall(Generic[T]):
    """A call on a daemon thread, which can be abandoned. An executor's thread would hold up the exit."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._outcome: T | BaseException = Closed()
        self._ready = threading.Event()
        threading.Thread(target=self._run, args=(call,), name="headrace-prefetch", daemon=True).start()

    def wait(self, timeout: float | None) -> bool:
        return self._ready.wait(timeout)

    def result(self) -> T:
        self._ready.wait()
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    def abandon(self) -> None:
        """Wakes whoever waits, with Closed, even if the call cannot be interrupted."""
        self._ready.set()

    def _run(self, call: Callable[[], T]) -> None:
        try:
            self._outcome = call()
        except BaseException as error:
            self._outcome = error
        self._ready.set()
