"""The `incremental` section, and its marks: whole numbers, or times as microseconds since 1970."""

import math
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, Literal

from msgspec import Raw
from pydantic import Field, ValidationInfo, field_validator

from headrace.connectors.paths import JsonPath
from headrace.connectors.sections import Place
from headrace.documents import Section
from headrace.durations import parse_duration

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_QUARTER_HOUR = timedelta(minutes=15) // _MICROSECOND
_UNITS = {"seconds": 1_000_000, "milliseconds": 1_000, "number": 1}
#: From a microsecond to a day.
_STEPS = (1, 1_000, 10**6, 60 * 10**6, 3_600 * 10**6, 86_400 * 10**6)


class Incremental(Section):
    field: JsonPath
    format: Literal["iso8601", "seconds", "milliseconds", "number"] = "iso8601"
    param: str | None = None
    place: Place | None = Field(None, alias="in")
    template: str | None = None
    time_format: str = "%Y-%m-%dT%H:%M:%SZ"
    order: Literal["any", "oldest_first", "newest_first"] = "any"
    #: A mark.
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
    def _has_a_slot(cls, value: str | None) -> str | None:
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
        """Where a pass begins: behind the watermark by the look-back, as coarsely as the API is asked."""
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
        """The mark for people."""
        if self.format == "number":
            return str(mark)
        return (_EPOCH + max(mark, _YEAR_1) * _MICROSECOND).isoformat()

    def settled(self, watermark: int, started_at: float) -> int | None:
        """The mark before which no row can appear that a whole pass, begun at that time, has not met."""
        if self.format == "number":
            return None
        # The API may cut its times down to minutes, or to dates: midnight is on a quarter hour in any zone.
        cut = timedelta(minutes=1) if watermark % _QUARTER_HOUR else timedelta(days=2)
        return min(watermark + 1, int(started_at * 1e6) - self.look_back - cut // _MICROSECOND)

    def after(self, mark: int) -> int:
        """The lowest later mark that the API can be given."""
        return next(later for step in _STEPS if (later := self.rounded_down(mark + step)) > mark)

    def rounded_down(self, mark: int) -> int:
        """The mark as coarsely as the API is given it."""
        if self.format != "iso8601":
            return mark - mark % _UNITS[self.format]
        return _microseconds(datetime.strptime(str(self.render(max(mark, _YEAR_1000))), self.time_format))


def _microseconds(time: datetime) -> int:
    return ((time if time.tzinfo else time.replace(tzinfo=UTC)) - _EPOCH) // _MICROSECOND


_YEAR_1 = _microseconds(datetime.min)
_YEAR_1000 = _microseconds(datetime(1000, 1, 1))  # strftime does not pad earlier years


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
