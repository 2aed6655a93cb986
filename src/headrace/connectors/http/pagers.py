"""The paging styles: what a token puts into a request, and how a reply gives the next token."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec import Raw

from headrace.connectors.config.paths import MISSING, find
from headrace.connectors.config.sections import PagingSection
from headrace.connectors.errors import BadReply
from headrace.connectors.http.transport import HttpReply
from headrace.connectors.items import as_text
from headrace.core.errors import ConfigError

_LINK = re.compile(r'<([^>]*)>((?:"[^"]*"|[^<"])*)')
_REL = re.compile(r';\s*rel\s*=\s*"?([^";,]*)', re.IGNORECASE)


class Pager:
    """What the styles share."""

    #: Whether a token is the next page's whole address.
    follows_links = False

    def __init__(self, paging: PagingSection, id_paths: Sequence[str]) -> None:
        self.paging, self.id_paths = paging, id_paths

    def params(self, token: Any) -> dict[str, Any]:
        return {}

    def after(self, token: Any) -> Any:
        """The next token where it follows without a reply."""
        return None

    def before(self, token: Any, rows: int) -> Any:
        """The token of the page before, which has at least `rows`. None for the first page."""
        return None

    def witness(self, token: Any) -> Any:
        """The token of a page whose reply can tell `ends_before`."""
        return None

    def ends_before(self, token: Any, body: Any) -> bool:
        return self._has_more(body) is False

    def next(self, token: Any, reply: HttpReply, body: Any, rows: Sequence[Any]) -> Any:
        """None after the last page. How many rows came never ends a walk that has a token."""
        more = self._has_more(body)
        following = None if more is False else self._following(token, reply, body, rows, bool(more))
        if more and following is None:
            raise BadReply(
                f"{self.paging.has_more} promises more, but the reply gives no way on; check paging"
            )
        return following

    def _following(self, token: Any, reply: HttpReply, body: Any, rows: Sequence[Any], more: bool) -> Any:
        raise NotImplementedError

    def _has_more(self, body: Any) -> bool | None:
        if self.paging.has_more is None:
            return None
        return _required(body, self.paging.has_more, "hasMore") not in (None, False, "", "false", "0")


class TokenPager(Pager):
    def params(self, token: Any) -> dict[str, Any]:
        return {} if token is None else {self.paging.param[0]: token}

    def _following(self, token: Any, reply: HttpReply, body: Any, rows: Sequence[Any], more: bool) -> Any:
        return token_in(reply, body, self.paging.path, self.paging.header)


class NextUrlPager(Pager):
    follows_links = True

    def _following(self, token: Any, reply: HttpReply, body: Any, rows: Sequence[Any], more: bool) -> Any:
        link = token_in(reply, body, self.paging.path, None)
        if link is not None and not isinstance(link, str):
            raise BadReply(f"{self.paging.path} is not an address; correct paging.path, or use style: token")
        return link


class LinkHeaderPager(Pager):
    follows_links = True

    def _following(self, token: Any, reply: HttpReply, body: Any, rows: Sequence[Any], more: bool) -> Any:
        for link, attributes in _LINK.findall(reply.headers.get("link", "")):
            if (rel := _REL.search(attributes)) and "next" in rel[1].lower().split():
                return link
        return None


class OffsetPager(Pager):
    def params(self, token: Any) -> dict[str, Any]:
        return {(*self.paging.param, "offset")[0]: _position(token, self.paging.first or 0)}

    def after(self, token: Any) -> Any:
        return self.paging.size and _position(token, self.paging.first or 0) + self.paging.size

    def _following(self, token: Any, reply: HttpReply, body: Any, rows: Sequence[Any], more: bool) -> Any:
        offset = _position(token, self.paging.first or 0) + len(rows)
        if self.paging.total and self.ends_before(offset, body):
            return None
        if self.paging.total and not rows:
            raise BadReply(
                f"the page at {offset:,} is empty, though {self.paging.total} promises more; "
                "check paging.total, or skip the rest"
            )
        return offset if rows else None

    def before(self, token: Any, rows: int) -> Any:
        return offset if (offset := _position(token, 0) - rows) > (self.paging.first or 0) else None

    def ends_before(self, token: Any, body: Any) -> bool:
        if not self.paging.total:
            return super().ends_before(token, body)
        return _position(token, 0) - (self.paging.first or 0) >= _count(body, self.paging.total, "total")


class PageNumberPager(Pager):
    def params(self, token: Any) -> dict[str, Any]:
        return {(*self.paging.param, "page")[0]: _position(token, self._first)}

    def after(self, token: Any) -> Any:
        return _position(token, self._first) + 1

    @property
    def _first(self) -> int:
        return 1 if self.paging.first is None else self.paging.first

    def _following(self, token: Any, reply: HttpReply, body: Any, rows: Sequence[Any], more: bool) -> Any:
        number = self.after(token)
        if self.paging.total_pages:
            return None if self.ends_before(number, body) else number
        return number if rows or more else None

    def before(self, token: Any, rows: int) -> Any:
        return number if (number := _position(token, 0) - 1) > self._first else None

    def witness(self, token: Any) -> Any:
        return None if self.paging.total_pages else self.before(token, 0)

    def ends_before(self, token: Any, body: Any) -> bool:
        if not self.paging.total_pages:
            return super().ends_before(token, body)
        return _position(token, 0) - self._first >= _count(body, self.paging.total_pages, "totalPages")


class LastIdPager(Pager):
    def params(self, token: Any) -> dict[str, Any]:
        parts = token if isinstance(token, list) else [token]
        if token is not None and len(parts) != len(self.paging.param):
            raise ConfigError(f"a page token here is a list of {len(self.paging.param)} values")
        return {} if token is None else dict(zip(self.paging.param, parts, strict=True))

    def _following(self, token: Any, reply: HttpReply, body: Any, rows: Sequence[Any], more: bool) -> Any:
        if not rows:
            return None
        last = [_plain(find(rows[-1], path)) for path in self.id_paths]
        if None in last:
            raise BadReply(f"the page's last item has no {' and '.join(self.id_paths)}; correct id")
        # An API that includes the id it was given ends with a page of that item alone.
        return None if last == token and len(rows) == 1 else last


PAGERS: dict[str, type[Pager]] = {
    "token": TokenPager,
    "next_url": NextUrlPager,
    "link_header": LinkHeaderPager,
    "offset": OffsetPager,
    "page_number": PageNumberPager,
    "last_id": LastIdPager,
}


def token_in(reply: HttpReply, body: Any, path: str | None, header: str | None) -> Any:
    token = find(body, path) if path else reply.headers.get(str(header).lower())
    return None if token is False or token in ("", [], {}) else _plain(token)


def _plain(value: Any) -> Any:
    return as_text(value) if isinstance(value, Raw) else value


def _required(body: Any, path: str, key: str) -> Any:
    if (value := find(body, path, MISSING)) is MISSING:
        raise BadReply(f"the reply has no {path}; correct paging.{key}")
    return value


def _count(body: Any, path: str, key: str) -> int:
    if not (text := as_text(_required(body, path, key))).isdecimal():
        raise BadReply(f"the reply's {path} is not a whole number; correct paging.{key}")
    return int(text)


def _position(token: Any, first: int) -> int:
    if token is not None and not str(token).isdecimal():
        raise ConfigError("a page token here is a whole number")
    return first if token is None else int(token)
