"""The HTTP request for a page: the file's address, headers and body, with the walk's tokens in place.

The source that a connector's `url` describes.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from typing import Any

from headrace.connectors.config.connector import Connector
from headrace.connectors.config.paths import MISSING, find, place
from headrace.connectors.config.secrets import Secrets
from headrace.connectors.config.sections import RequestPart
from headrace.connectors.config.urls import HttpUrl, expanded_url
from headrace.connectors.errors import BadReply, SnapshotExpired, TokenExpired
from headrace.connectors.http import replies
from headrace.connectors.http.auth import credentials
from headrace.connectors.http.pagers import PAGERS, PageNumberPager, Pager, token_in
from headrace.connectors.http.transport import HttpReply, HttpTransport
from headrace.connectors.items import as_text, encode
from headrace.connectors.source import Page, PageRequest


@dataclass(frozen=True)
class HttpRequest:
    address: HttpUrl
    headers: dict[str, str] = field(repr=False)
    body: bytes | None = field(repr=False)

    @property
    def method(self) -> str:
        return "GET" if self.body is None else "POST"

    def redirected(self, address: HttpUrl, status: int) -> "HttpRequest":
        return replace(self, address=address, body=None if status == HTTPStatus.SEE_OTHER else self.body)


class RequestBuilder:
    def __init__(self, connector: Connector, pager: Pager | None, secrets: Secrets) -> None:
        self._connector, self._pager = connector, pager
        url = expanded_url(secrets.expand(connector.url), "url")
        self.home = url.with_params(_query(secrets.expand(connector.query)))
        self._headers = {"Content-Type": "application/json"} if connector.has_body else {}
        self._headers |= _headers(secrets.expand(connector.headers))
        self._body = secrets.expand(
            connector.graphql.variables if connector.graphql else connector.body or {}
        )

    def build(self, page: PageRequest) -> HttpRequest:
        values = self._values(page)
        headers = self._headers | _headers(values["header"])
        return HttpRequest(self._address(page, values["query"]), headers, self._encoded_body(values["body"]))

    def _address(self, page: PageRequest, params: dict[str, Any]) -> HttpUrl:
        if page.token is None or not (self._pager and self._pager.follows_links):
            return self.home.with_params(_query(params))
        link, snapshot = self.home.follow(str(page.token)).within(self.home), self._connector.snapshot
        if snapshot and snapshot.param in params and link.param(snapshot.param) is None:
            return link.with_params(_query({snapshot.param: params[snapshot.param]}))
        return link

    def _values(self, page: PageRequest) -> dict[RequestPart, dict[str, Any]]:
        values: dict[RequestPart, dict[str, Any]] = {"query": {}, "body": {}, "header": {}}
        where, snapshot, incremental = (
            self._connector.place_of,
            self._connector.snapshot,
            self._connector.incremental,
        )
        if self._pager:
            paging = self._pager.paging
            values[where(paging.place)] |= self._pager.params(page.token)
            if paging.size:
                values[where(None if paging.place == "header" else paging.place)][paging.size_param] = (
                    paging.size
                )
        if snapshot and page.snapshot is not None:
            values[where(snapshot.place)][snapshot.param] = page.snapshot
        if incremental and incremental.param and page.since is not None:
            since = (
                incremental.template.replace("{since}", str(page.since))
                if incremental.template
                else page.since
            )
            values[where(incremental.place)][incremental.param] = since
        return values

    def _encoded_body(self, values: dict[str, Any]) -> bytes | None:
        if not self._connector.has_body:
            return None
        body, graphql = copy.deepcopy(self._body), self._connector.graphql
        for path, value in values.items():
            place(body, path, value)
        return encode({"query": graphql.query, "variables": body} if graphql else body)


def _query(params: dict[str, Any]) -> dict[str, list[str]]:
    lists = {name: value if isinstance(value, list) else [value] for name, value in params.items()}
    return {name: ["" if v is None else as_text(v) for v in each] for name, each in lists.items()}


def _headers(values: dict[str, Any]) -> dict[str, str]:
    return {name: as_text(value) for name, value in values.items()}


_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 5


class HttpSource:
    def __init__(
        self, connector: Connector, secrets: Secrets, spend: Callable[[], None], note: Callable[[str], None]
    ) -> None:
        """`spend` is called before each request to the API, and may block."""
        self._connector, self._secrets, self._spend = connector, secrets, spend
        self._note, paging = note, connector.paging
        self._pager = PAGERS[paging.style](paging, connector.id) if paging else None
        self._builder = RequestBuilder(connector, self._pager, secrets)
        self._transport = HttpTransport(connector.limits)
        self._credentials = credentials(connector.auth, secrets, self._transport)

    def fetch(self, request: PageRequest) -> Page:
        reply = self._send(request)
        if reply.status == HTTPStatus.UNAUTHORIZED and self._credentials.forget():
            reply = self._send(request)
        self._check_expiry(request, reply)
        if reply.status == HTTPStatus.NO_CONTENT or self._is_past_the_last_page(request, reply):
            self._check_end(request, reply.status)
            return Page([])
        return self._page(self._secrets.reveal(request.token), reply)

    def token_after(self, token: Any) -> Any:
        return self._pager and self._pager.after(token)

    def close(self) -> None:
        self._transport.close()

    def _send(self, page: PageRequest) -> HttpReply:
        self._spend()
        identity = self._credentials.headers()  # first, since a link may hold the access token
        token, snapshot = self._secrets.reveal([page.token, page.snapshot])
        request = self._builder.build(replace(page, token=token, snapshot=snapshot))
        for _ in range(_MAX_REDIRECTS + 1):
            reply = self._send_as(identity, request)
            if reply.status not in _REDIRECTS or "location" not in reply.headers:
                return reply
            target = reply.address.follow(reply.headers["location"]).within(self._builder.home)
            request = request.redirected(target, reply.status)
            self._spend()
        raise BadReply(f"more than {_MAX_REDIRECTS} redirects; check url")

    def _send_as(self, identity: dict[str, str], request: HttpRequest) -> HttpReply:
        address, keys = request.address, self._credentials.params
        address = address.with_params({name: key for name, key in keys.items() if address.param(name) != key})
        return self._transport.send(request.method, address, request.headers | identity, request.body)

    def _check_expiry(self, request: PageRequest, reply: HttpReply) -> None:
        if self._pager and reply.status in self._pager.paging.expired_status:
            remedy = f"has expired (HTTP {reply.status}); the walk must start again"
            if request.snapshot is not None:
                raise SnapshotExpired(f"the snapshot {remedy}")
            if request.token is not None:
                raise TokenExpired(f"the page token {remedy}")

    def _is_past_the_last_page(self, request: PageRequest, reply: HttpReply) -> bool:
        """Django REST framework, among others, says so with a 404. A proxy's 404 is not JSON."""
        numbered = isinstance(self._pager, PageNumberPager) and request.token is not None
        return numbered and reply.status == 404 and "json" in reply.headers.get("content-type", "")

    def _check_end(self, request: PageRequest, status: int) -> None:
        """With one of these keys, a later page is asked for only because the one before promised it."""
        if request.token is None or self._pager is None:
            return
        paging = self._pager.paging
        promise = paging.has_more or paging.total or paging.total_pages
        if promise and not (paging.is_positional and self._has_shrunk(self._pager, request)):
            raise BadReply(
                f"{promise} promised more, but the next page is HTTP {status}; try again, or skip the rest"
            )

    def _has_shrunk(self, pager: Pager, request: PageRequest) -> bool:
        reply = self._send(replace(request, token=pager.witness(request.token)))
        if reply.status in (HTTPStatus.NO_CONTENT, HTTPStatus.NOT_FOUND):
            return False
        return pager.ends_before(request.token, replies.parse(reply, self._secrets))

    def _check_first_reply(self, body: Any) -> None:
        """A list of one page may lack the token too, so this is no error."""
        paging = self._connector.paging
        if paging and paging.path and not paging.has_more and find(body, paging.path, MISSING) is MISSING:
            self._note(
                f"the first reply has no {paging.path}{_keys(body)}, so the walk ends there; "
                "if there are more pages, correct paging.path"
            )

    def _page(self, token: Any, reply: HttpReply) -> Page:
        connector, pager = self._connector, self._pager
        body = replies.parse(reply, self._secrets)
        replies.check_success(body, connector.expect, connector.items, self._secrets)
        rows = self._rows(body)
        if token is None:
            self._check_first_reply(body)
        following = pager.next(token, reply, body, rows) if pager else None
        if pager and pager.follows_links and following is not None:
            following = reply.address.follow(following).url
        snapshot = connector.snapshot and token_in(
            reply, body, connector.snapshot.path, connector.snapshot.header
        )
        return Page(rows, following, snapshot)

    def _rows(self, body: Any) -> list[Any]:
        rows = find(body, self._connector.items)
        if rows is None and self._connector.items_optional:
            return []
        if not isinstance(rows, list):
            raise BadReply(f"the reply has no list at {self._connector.items}{_keys(body)}; correct items")
        return _named(rows, find(body, self._connector.columns))


def _keys(body: Any) -> str:
    return f" (its keys are {', '.join(list(body)[:20])})" if isinstance(body, dict) and body else ""


def _named(rows: list[Any], columns: Any) -> list[Any]:
    """Makes objects of rows that come as lists beside their column names."""
    if not isinstance(columns, list) or not all(isinstance(name, str) for name in columns):
        return rows
    if len(set(columns)) < len(columns):
        return rows
    width = len(columns)
    return [
        dict(zip(columns, row, strict=True)) if type(row) is list and len(row) == width else row
        for row in rows
    ]
