"""The resumable iterator over a paginated API."""

import time
from functools import partial
from types import EllipsisType
from typing import Any, Self

from headrace.connectors.api import Api, Fetched
from headrace.connectors.checkpoint import Checkpoint, Gap
from headrace.connectors.connector import Connector
from headrace.connectors.errors import (
    ApiUnavailable,
    CheckpointExpired,
    CheckpointRefused,
    Closed,
    PagingLoop,
    PermanentError,
)
from headrace.connectors.exclusive import Exclusive
from headrace.connectors.items import Item
from headrace.connectors.page import PageRequest
from headrace.connectors.position import Position
from headrace.connectors.prefetch import Prefetch
from headrace.connectors.seams import fetch_with_seam
from headrace.errors import Refused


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
        self._position = Position(_start(checkpoint, connector.walk_digest(since)), connector.paging, floor)
        self._api = source if isinstance(source, Api) else Api(source)
        self._since = since
        #: The rows that a counted page is known to hold.
        self._width = 0
        self._ahead: Prefetch[Fetched] | None = None
        self._exclusive = Exclusive()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        with self._exclusive:
            if not self._fill():
                raise StopIteration
            return self._position.take(1)[0]

    def has_next(self) -> bool:
        """Fetches as far as it must to know, and delivers nothing."""
        with self._exclusive:
            return self._fill()

    def next_page(self, timeout: float | None = None) -> list[Item] | None:
        """Delivers the rest of one page, which may be nothing. None if no page came within `timeout`."""
        with self._exclusive:
            self._check_open()
            if self._needs_page() and not self._load(timeout):
                return None
            return self._position.take()

    @property
    def finished(self) -> bool:
        return self._position.at.finished

    @property
    def position(self) -> Checkpoint:
        with self._exclusive:
            return self._position.checkpoint()

    def checkpoint(self) -> str:
        """JSON that covers what has been delivered, and no more. Works after `close()` too."""
        return self.position.dumps()

    def skip(self, reason: str, *, to: Any = None, rest: bool = False) -> Gap:
        """An operator's order: leaves out the rest of this page, all before the token `to`, or the `rest`."""
        with self._exclusive:
            self._check_open()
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
        self._check_open()
        while self._needs_page():
            self._load(None)
        return self._position.page is not None

    def _needs_page(self) -> bool:
        return self._position.page is None and not self.finished

    def _load(self, timeout: float | None) -> bool:
        position, token = self._position, self._position.at.token
        if position.was_visited(token):
            raise PagingLoop(
                "the API gave a page token that it had given before; check paging, or skip the page"
            )
        ahead = self._ahead or self._prefetch(token)
        if not ahead.wait(timeout):
            return False
        self._ahead = None
        self._check_open()
        position.load(page := ahead.result())
        if token is None:
            self._width = len(page.items)
        if page.next not in (None, token) and not position.was_visited(page.next):
            self._prefetch(page.next)
        return True

    def _prefetch(self, token: Any) -> Prefetch[Fetched]:
        request = PageRequest(token, self._position.snapshot, self._since)
        known = self._position.known() if self._api.connector.checks_seams else set()
        ahead = self._ahead = Prefetch(partial(fetch_with_seam, self._api, request, known, self._width))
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
        except (ApiUnavailable, PermanentError) as error:
            raise Refused(
                f"only this page knows the next one, and it cannot be read ({error}); "
                "name the token to go on from, or skip the rest of the walk"
            ) from None
        finally:
            self._ahead = None

    def _check_open(self) -> None:
        if self._api.closed.is_set():
            raise Closed


def _start(saved: str | bytes | Checkpoint | None, query: str) -> Checkpoint:
    if saved is None:
        return Checkpoint(query=query)
    checkpoint = saved if isinstance(saved, Checkpoint) else Checkpoint.loads(saved)
    if checkpoint.query != query:
        raise CheckpointRefused("the checkpoint is from another query; undo the change, or start again")
    if checkpoint.expires is not None and checkpoint.expires <= time.time():
        raise CheckpointExpired("the checkpoint is older than paging.expiresAfter; the walk must start again")
    return checkpoint
