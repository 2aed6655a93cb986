"""The sections of a connector's file. docs/connectors.md describes every key."""

import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from msgspec import Raw
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from headrace.config.documents import Section
from headrace.config.units import Duration, parse_duration
from headrace.connectors.config.paths import JsonPath
from headrace.connectors.config.secrets import VARIABLE
from headrace.connectors.config.urls import check_url

RequestPart = Literal["query", "body", "header"]
Count = Annotated[int, Field(gt=0, strict=True)]
AsList = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Url = Annotated[str, AfterValidator(check_url)]


def braces_hint(text: str) -> str | None:
    """The advice for `$NAME` where `${NAME}` is meant, if `text` has that mistake."""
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
_KeysByKind = Mapping[str, tuple[set[str], set[str]]]
_SENT = {"place", "has_more"}
_STYLES: _KeysByKind = {
    "token": ({"param"}, {"path", "header", *_SENT}),
    "next_url": ({"path"}, {"has_more"}),
    "link_header": (set(), {"has_more"}),
    "offset": (set(), {"param", "first", "total", *_SENT}),
    "page_number": (set(), {"param", "first", "total_pages", *_SENT}),
    "last_id": ({"param"}, _SENT),
}
_AUTH_TYPES: _KeysByKind = {
    "bearer": ({"token"}, set()),
    "basic": ({"username"}, {"password"}),
    "api_key": ({"key"}, {"header", "param"}),
    "oauth2": ({"token_url", "client_id", "client_secret"}, {"scope", "audience", "client_auth"}),
}


def _check_keys(section: Section, kind: str, kinds: _KeysByKind) -> None:
    needed, allowed = kinds[kind]
    given = {key for key in section.model_fields_set if getattr(section, key) not in (None, ())}
    of_others = set().union(*(one | other for one, other in kinds.values())) - needed - allowed
    for keys, fault in ((needed - given, "needs"), (given & of_others, "does not take")):
        if keys:
            names = sorted(type(section).model_fields[key].alias or key for key in keys)
            raise ValueError(f"{kind} {fault} {' and '.join(names)}")


class PagingSection(Section):
    style: Literal["token", "next_url", "link_header", "offset", "page_number", "last_id"]
    path: JsonPath | None = None
    header: str | None = None
    param: Annotated[tuple[str, ...], AsList] = ()
    place: RequestPart | None = Field(None, alias="in")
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


class SnapshotSection(Section):
    path: JsonPath | None = None
    header: str | None = None
    param: str
    place: RequestPart | None = Field(None, alias="in")

    @model_validator(mode="after")
    def _has_path_or_header(self) -> Self:
        if (self.path is None) == (self.header is None):
            raise ValueError("give either path or header, to say where a reply has the snapshot token")
        return self


class AuthSection(Section):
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


class RetrySection(Section):
    attempts: Count = 6
    backoff: Duration = timedelta(milliseconds=500)
    max_backoff: Duration = timedelta(seconds=30)


class LimitsSection(Section):
    reply_bytes: Count = 16 * 2**20
    reply_time: Duration = timedelta(seconds=60)


class BudgetSection(Section):
    requests: Count
    per: Duration
    name: str | None = None


_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_QUARTER_HOUR = timedelta(minutes=15) // _MICROSECOND
_UNITS = {"seconds": 1_000_000, "milliseconds": 1_000, "number": 1}
#: From a microsecond to a day.
_STEPS = (1, 1_000, 10**6, 60 * 10**6, 3_600 * 10**6, 86_400 * 10**6)


class IncrementalSection(Section):
    """A mark is a value on the watermark's scale: a whole number, or a time in microseconds since 1970."""

    field: JsonPath
    format: Literal["iso8601", "seconds", "milliseconds", "number"] = "iso8601"
    param: str | None = None
    place: RequestPart | None = Field(None, alias="in")
    template: str | None = None
    time_format: str = "%Y-%m-%dT%H:%M:%SZ"
    order: Literal["any", "oldest_first", "newest_first"] = "any"
    #: As a mark.
    start: int | None = None
    #: A distance between marks.
    look_back: int = Field(None, validate_default=True)

    @field_validator("start", mode="before")
    @classmethod
    def _start_as_mark(cls, value: Any, info: ValidationInfo) -> int | None:
        if value is None or "format" not in info.data:
            return None
        is_date = isinstance(value, str) and "-" in value[1:] and info.data["format"] != "number"
        return _mark(value, "iso8601" if is_date else info.data["format"])

    @field_validator("look_back", mode="before")
    @classmethod
    def _look_back_as_distance(cls, value: Any, info: ValidationInfo) -> int:
        if type(value) is int and value == 0:
            return 0
        if info.data.get("format") != "number":
            return parse_duration("5m" if value is None else value) // _MICROSECOND
        if value is not None and (type(value) is not int or value < 0):
            raise ValueError("must be a whole number, since the format is number")
        return value or 1

    @field_validator("template")
    @classmethod
    def _has_placeholder(cls, value: str | None) -> str | None:
        if value is not None and "{since}" not in value:
            raise ValueError("must hold {since}, where the watermark goes")
        return value

    @field_validator("time_format")
    @classmethod
    def _can_be_read_back(cls, value: str, info: ValidationInfo) -> str:
        if info.data.get("format", "iso8601") != "iso8601":
            raise ValueError("goes with format: iso8601 only")
        day = datetime(2020, 11, 23, tzinfo=UTC)
        if datetime.strptime(day.strftime(value), value).date() != day.date():
            raise ValueError("must hold a whole date, like %Y-%m-%d")
        return value

    def mark(self, value: Any) -> int:
        """Raises ValueError unless `value` has this format."""
        return _mark(value, self.format)

    def since(self, watermark: int | None) -> int | None:
        """Where a pass begins: the watermark less the look-back, rounded down."""
        if watermark is None:
            return None if self.start is None else self.rounded_down(self.start)
        floor = self.start if self.start is not None else min(watermark, 0)
        return self.rounded_down(max(watermark - self.look_back, floor))

    def render(self, mark: int) -> str | int:
        """The mark as the API is given it."""
        if self.format == "iso8601":
            return (_EPOCH + mark * _MICROSECOND).strftime(self.time_format)
        return mark // _UNITS[self.format]

    def describe(self, mark: int) -> str:
        """The mark as messages and `status` show it."""
        if self.format == "number":
            return str(mark)
        return (_EPOCH + max(mark, _YEAR_1) * _MICROSECOND).isoformat()

    def settled(self, watermark: int, started_at: float) -> int | None:
        """The mark before which no late row can still appear, after a whole pass begun at `started_at`."""
        if self.format == "number":
            return None
        # The API may cut its times down to minutes, or to dates: midnight is on a quarter hour in any zone.
        cut = timedelta(minutes=1) if watermark % _QUARTER_HOUR else timedelta(days=2)
        return min(watermark + 1, int(started_at * 1e6) - self.look_back - cut // _MICROSECOND)

    def after(self, mark: int) -> int:
        """The lowest later mark that the API can be given."""
        return next(later for step in _STEPS if (later := self.rounded_down(mark + step)) > mark)

    def rounded_down(self, mark: int) -> int:
        """The mark at the precision with which the API is given it."""
        if self.format != "iso8601":
            return mark - mark % _UNITS[self.format]
        return _microseconds(datetime.strptime(str(self.render(max(mark, _YEAR_1000))), self.time_format))


def _microseconds(time: datetime) -> int:
    return ((time if time.tzinfo else time.replace(tzinfo=UTC)) - _EPOCH) // _MICROSECOND


_YEAR_1 = _microseconds(datetime.min)
_YEAR_1000 = _microseconds(datetime(1000, 1, 1))  # strftime does not pad earlier years.


def _mark(value: Any, format: str) -> int:
    if type(value) is int and format != "iso8601" and abs(value) < 10**40:
        return value * _UNITS[format]
    text = bytes(value).decode() if isinstance(value, Raw) else str(value)
    try:
        if format == "iso8601":
            return _microseconds(datetime.fromisoformat(text))
        if abs(number := Decimal(text)) < 10**40:
            return math.floor(number * _UNITS[format])
    except (ValueError, ArithmeticError):
        pass
    expected = "a time like 2024-05-01T12:00:00Z" if format == "iso8601" else "a number"
    raise ValueError(f"is not {expected}, as format: {format} asks")
