"""The parts of a connector's file. docs/connectors.md describes every key."""

import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from headrace.connectors.origins import check_url
from headrace.connectors.paths import JsonPath
from headrace.connectors.secrets import VARIABLE
from headrace.documents import Section
from headrace.durations import Duration

Place = Literal["query", "body", "header"]
Count = Annotated[int, Field(gt=0, strict=True)]
AsList = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Url = Annotated[str, AfterValidator(check_url)]


def braces_hint(text: str) -> str | None:
    """For a variable that is written as a shell would take it."""
    bare = re.fullmatch(r"(?:\w+ )?\$([A-Z_][A-Z0-9_]*)", text)
    return f'a variable needs braces; write "${{{bare[1]}}}"' if bare else None


def _from_environment(text: str) -> str:
    if hint := braces_hint(text):
        raise ValueError(hint)
    if not VARIABLE.search(text):
        raise ValueError("a secret does not belong in this file; write ${VARIABLE} and set that variable")
    return text


Secret = Annotated[str, AfterValidator(_from_environment)]

#: For each kind of a section: the keys that it needs, and those that it may have.
Kinds = Mapping[str, tuple[set[str], set[str]]]
_SENT = {"place", "has_more"}
_STYLES: Kinds = {
    "token": ({"param"}, {"path", "header", *_SENT}),
    "next_url": ({"path"}, {"has_more"}),
    "link_header": (set(), {"has_more"}),
    "offset": (set(), {"param", "first", "total", *_SENT}),
    "page_number": (set(), {"param", "first", "total_pages", *_SENT}),
    "last_id": ({"param"}, _SENT),
}
_AUTH_TYPES: Kinds = {
    "bearer": ({"token"}, set()),
    "basic": ({"username"}, {"password"}),
    "api_key": ({"key"}, {"header", "param"}),
    "oauth2": ({"token_url", "client_id", "client_secret"}, {"scope", "audience", "client_auth"}),
}


def _check_keys(section: Section, kind: str, kinds: Kinds) -> None:
    needed, allowed = kinds[kind]
    given = {key for key in section.model_fields_set if getattr(section, key) not in (None, ())}
    of_others = set().union(*(one | other for one, other in kinds.values())) - needed - allowed
    for keys, fault in ((needed - given, "needs"), (given & of_others, "does not take")):
        if keys:
            names = sorted(type(section).model_fields[key].alias or key for key in keys)
            raise ValueError(f"{kind} {fault} {' and '.join(names)}")


class Paging(Section):
    style: Literal["token", "next_url", "link_header", "offset", "page_number", "last_id"]
    path: JsonPath | None = None
    header: str | None = None
    param: Annotated[tuple[str, ...], AsList] = ()
    place: Place | None = Field(None, alias="in")
    has_more: JsonPath | None = None
    size: Count | None = None
    size_param: str = "limit"
    first: Annotated[int, Field(ge=0)] | None = None
    total: JsonPath | None = None
    total_pages: JsonPath | None = None
    expires_after: Duration | None = None
    expired_status: Annotated[tuple[Annotated[int, Field(ge=400, le=599)], ...], AsList] = (410,)

    @model_validator(mode="after")
    def _fits_its_style(self) -> Self:
        _check_keys(self, self.style, _STYLES)
        if self.style == "token" and (self.path is None) == (self.header is None):
            raise ValueError("token needs either path or header, to say where a reply has the token")
        if len(self.param) > 1 and self.style != "last_id":
            raise ValueError(f"{self.style} takes one param")
        if "size_param" in self.model_fields_set and self.size is None:
            raise ValueError("sizeParam needs size")
        return self

    @property
    def is_positional(self) -> bool:
        return self.style in ("offset", "page_number")


class Snapshot(Section):
    path: JsonPath | None = None
    header: str | None = None
    param: str
    place: Place | None = Field(None, alias="in")

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.path is None) == (self.header is None):
            raise ValueError("give either path or header, to say where a reply has the snapshot token")
        return self


class Auth(Section):
    type: Literal["bearer", "basic", "api_key", "oauth2"]
    token: Secret | None = None
    username: str | None = None
    password: Secret | None = None
    key: Secret | None = None
    header: str | None = None
    param: str | None = None
    token_url: Url | None = None
    client_id: str | None = None
    client_secret: Secret | None = None
    scope: str | None = None
    audience: str | None = None
    client_auth: Literal["basic", "body"] = "basic"

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        _check_keys(self, self.type, _AUTH_TYPES)
        if self.type == "api_key" and (self.header is None) == (self.param is None):
            raise ValueError("api_key needs either header or param, to say where the key goes")
        if self.type == "basic" and self.password is None:
            _from_environment(self.username or "")
        return self


class Retry(Section):
    attempts: Count = 6
    backoff: Duration = timedelta(milliseconds=500)
    max_backoff: Duration = timedelta(seconds=30)


class Limits(Section):
    reply_bytes: Count = 16 * 2**20
    reply_time: Duration = timedelta(seconds=60)


class Budget(Section):
    requests: Count
    per: Duration
    name: str | None = None
