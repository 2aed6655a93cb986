"""The paging styles: what a page token adds to a request, and how a reply gives the next token."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from msgspec import Raw

from headrace.connectors.config.paths import MISSING, find
from headrace.connectors.config.sections import PagingSection
from headrace.connectors.errors import BadReply
from headrace.connectors.http.transport import HttpReply
from headrace.connectors.items import as_text
from headrace.core.errors import ConfigError

_LINK = re.compile(r'<([^>]*)>((?:"[^"]*"|[^<"])*)')
_REL = re.compile(r';\s*rel\s*=\s*"?([^";,]*)', re.IGNORECASE)


@dataclass(frozen=True)
class Pager:
    """A paging style. The first page's token is None. `body` is a reply's JSON."""

    paging: PagingSection
    id_paths: Sequence[str]

    def params(self, token: Any) -> dict[str, Any]:
        """The parameters that ask for the page."""
        return {}

    def next(self, token: Any, reply: HttpReply, body: Any, rows: Sequence[Any]) -> Any:
        """The next page's token, or None after the last page. A short page never ends a walk."""
        more, path = self._has_more(body), self.paging.has_more
        following = None if more is False else self._next(token, reply, body, rows)
        if more and following is None:
            raise BadReply(f"{path} promises more, but the reply gives no way on; check paging")
        return following

    def after(self, token: Any) -> Any:
        """The next page's token if it can be computed without a reply, else None."""

    def _next(self, token: Any, reply: HttpReply, body: Any, rows: Sequence[Any]) -> Any:
        raise NotImplementedError

    def _has_more(self, body: Any) -> bool | None:
        if self.paging.has_more is None:
            return None
        return _required(body, self.paging.has_more, "hasMore") not in (None, False, "", "false", "0")


class TokenPager(Pager):
    def params(self, token: Any) -> dict[str, Any]:
        return {} if token is None else {self.paging.param[0]: token}

    def _next(self, token: Any, reply: HttpReply, body: Any, rows: Sequence[Any]) -> Any:
        return token_in(reply, body, self.paging.path, self.paging.header)


class LinkPager(Pager):
    """The token is the next page's URL, from the body (`next_url`) or the Link header (`link_header`)."""

    def _next(self, token: Any, reply: HttpReply, body: Any, rows: Sequence[Any]) -> Any:
        path = self.paging.path
        link = token_in(reply, body, path, None) if path else _next_link(reply.headers.get("link", ""))
        if not isinstance(link, str | None):
            raise BadReply(f"{path} is not an address; correct paging.path, or use style: token")
        return None if link is None else reply.url.follow(link).text


class LastIdPager(Pager):
    def params(self, token: Any) -> dict[str, Any]:
        if token is None:
            return {}
        if len(parts := token if isinstance(token, list) else [token]) != len(self.paging.param):
            raise ConfigError(f"a page token here is a list of {len(self.paging.param)} values")
        return dict(zip(self.paging.param, parts, strict=True))

    def _next(self, token: Any, reply: HttpReply, body: Any, rows: Sequence[Any]) -> Any:
        if not rows:
            return None
        last = [_plain(find(rows[-1], path)) for path in self.id_paths]
        if None in last:
            raise BadReply(f"the page's last item has no {' and '.join(self.id_paths)}; correct id")
        # An API that includes the id it was given ends with a page of that item alone.
        return None if last == token and len(rows) == 1 else last


class PositionalPager(Pager):
    """The token counts rows or pages, so earlier pages can be asked for too."""

    default_param: ClassVar[str]
    default_first: ClassVar[int]

    def params(self, token: Any) -> dict[str, Any]:
        return {(*self.paging.param, self.default_param)[0]: self._position(token)}

    def before(self, token: Any, rows: int) -> int | None:
        """The token of the page before, given that a page holds at least `rows`. None for the first page."""
        raise NotImplementedError

    def probe(self, token: Any) -> int | None:
        """The token of a page whose reply can answer `ends_before(token)`."""
        return None

    def ends_before(self, token: Any, body: Any) -> bool:
        """Whether the reply says that the list has no page at `token`."""
        if not (path := self.paging.total or self.paging.total_pages):
            return self._has_more(body) is False
        key = "total" if self.paging.total else "totalPages"
        if not (total := as_text(_required(body, path, key))).isdecimal():
            raise BadReply(f"the reply's {path} is not a whole number; correct paging.{key}")
        return self._position(token) - self._position(None) >= int(total)

    def _position(self, token: Any) -> int:
        if token is None:
            return self.default_first if self.paging.first is None else self.paging.first
        if not str(token).isdecimal():
            raise ConfigError("a page token here is a whole number")
        return int(token)


class OffsetPager(PositionalPager):
    default_param, default_first = "offset", 0

    def after(self, token: Any) -> Any:
        return self.paging.size and self._position(token) + self.paging.size

    def before(self, token: Any, rows: int) -> int | None:
        return offset if (offset := self._position(token) - rows) > self._position(None) else None

    def _next(self, token: Any, reply: HttpReply, body: Any, rows: Sequence[Any]) -> Any:
        offset = self._position(token) + len(rows)
        if self.paging.total and self.ends_before(offset, body):
            return None
        if self.paging.total and not rows:
            raise BadReply(
                f"the page at {offset:,} is empty, though {self.paging.total} promises more; "
                "check paging.total, or skip the rest"
            )
        return offset if rows else None


class PageNumberPager(PositionalPager):
    default_param, default_first = "page", 1

    def after(self, token: Any) -> Any:
        return self._position(token) + 1

    def before(self, token: Any, rows: int) -> int | None:
        return number if (number := self._position(token) - 1) > self._position(None) else None

    def probe(self, token: Any) -> int | None:
        return None if self.paging.total_pages else self.before(token, 0)

    def _next(self, token: Any, reply: HttpReply, body: Any, rows: Sequence[Any]) -> Any:
        number = self.after(token)
        if self.paging.total_pages:
            return None if self.ends_before(number, body) else number
        return number if rows or self._has_more(body) else None


PAGERS: dict[str, type[Pager]] = {
    "token": TokenPager,
    "next_url": LinkPager,
    "link_header": LinkPager,
    "last_id": LastIdPager,
    "offset": OffsetPager,
    "page_number": PageNumberPager,
}


def token_in(reply: HttpReply, body: Any, path: str | None, header: str | None) -> Any:
    """The token at `path` in the body, or else in `header`. None if it is missing, false or empty."""
    token = find(body, path) if path else reply.headers.get(str(header).lower())
    return None if token is False or token in ("", [], {}) else _plain(token)


def _next_link(header: str) -> str | None:
    for link in _LINK.finditer(header):
        if (rel := _REL.search(link[2])) and "next" in rel[1].lower().split():
            return link[1]
    return None


def _plain(value: Any) -> Any:
    return as_text(value) if isinstance(value, Raw) else value


def _required(body: Any, path: str, key: str) -> Any:
    if (value := find(body, path, MISSING)) is MISSING:
        raise BadReply(f"the reply has no {path}; correct paging.{key}")
    return value
