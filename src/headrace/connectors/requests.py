"""The HTTP request for a page: the file's address, headers and body, with the walk's tokens in place."""

import copy
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from typing import Any

from headrace.connectors.connector import Connector
from headrace.connectors.items import as_text, encode
from headrace.connectors.origins import Address, expanded_url
from headrace.connectors.page import PageRequest
from headrace.connectors.paging import Pager
from headrace.connectors.paths import place
from headrace.connectors.secrets import Secrets
from headrace.connectors.sections import Place


@dataclass(frozen=True)
class Request:
    address: Address
    headers: dict[str, str] = field(repr=False)
    body: bytes | None = field(repr=False)

    @property
    def method(self) -> str:
        return "GET" if self.body is None else "POST"

    def redirected(self, address: Address, status: int) -> "Request":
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

    def build(self, page: PageRequest) -> Request:
        values = self._values(page)
        headers = self._headers | _headers(values["header"])
        return Request(self._address(page, values["query"]), headers, self._encoded_body(values["body"]))

    def _address(self, page: PageRequest, params: dict[str, Any]) -> Address:
        if page.token is None or not (self._pager and self._pager.follows_links):
            return self.home.with_params(_query(params))
        link, snapshot = self.home.follow(str(page.token)).within(self.home), self._connector.snapshot
        if snapshot and snapshot.param in params and link.param(snapshot.param) is None:
            return link.with_params(_query({snapshot.param: params[snapshot.param]}))
        return link

    def _values(self, page: PageRequest) -> dict[Place, dict[str, Any]]:
        values: dict[Place, dict[str, Any]] = {"query": {}, "body": {}, "header": {}}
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
