"""Dates and times as exact seconds, which no value can overflow: since 1970, or since midnight."""

import re
from datetime import UTC, datetime, time, timedelta
from fractions import Fraction
from zoneinfo import ZoneInfo

import polars as pl

DAY = 86_400
# From the year 1 to the year 9999, with room for any time zone.
CALENDAR = (-719_162 * DAY, 2_932_897 * DAY - 1)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TICKS = {"ms": 10**3, "us": 10**6, "ns": 10**9}


def tick(dtype: pl.DataType) -> Fraction:
    """The seconds that one unit of a temporal column stands for."""
    if isinstance(dtype, pl.Datetime):
        return Fraction(1, _TICKS[dtype.time_unit])
    return Fraction(DAY) if dtype == pl.Date else Fraction(1, 10**9)


def on_calendar(column: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Null for the values that Polars would panic on when it spells them."""
    first, last = (0, DAY) if dtype == pl.Time else CALENDAR
    low, high = max(first // tick(dtype), -(2**63)), min((last + 1) // tick(dtype) - 1, 2**63 - 1)
    return pl.when(column.to_physical().cast(pl.Int64).is_between(low, high)).then(column)


def parse_moment(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text.strip())
    except ValueError:
        raise ValueError(
            f"{text!r} is not a date; write one like 2024-01-31 or 2024-01-31T09:30:00Z"
        ) from None


def instant(text: str, zone: str) -> Fraction:
    """Reads a time that names no offset as local to `zone`."""
    moment = parse_moment(text)
    return _seconds(moment if moment.tzinfo else moment.replace(tzinfo=ZoneInfo(zone))) + _nanoseconds(text)


def wall_clock(text: str, zone: str) -> Fraction:
    """What a clock in `zone` shows at that time."""
    moment = parse_moment(text)
    try:
        moment = moment.astimezone(ZoneInfo(zone)) if moment.tzinfo else moment
    except OverflowError:
        return instant(text, zone)
    return _seconds(moment.replace(tzinfo=UTC)) + _nanoseconds(text)


def localize(seconds: Fraction, zone: str) -> Fraction:
    """The instant at which a clock in `zone` shows `seconds`."""
    shown = _EPOCH + timedelta(seconds=min(max(int(seconds), CALENDAR[0]), CALENDAR[1]))
    offset = shown.replace(tzinfo=ZoneInfo(zone)).utcoffset() or timedelta()
    return seconds - int(offset.total_seconds())


def time_of_day(text: str) -> Fraction:
    try:
        clock = time.fromisoformat(text.strip())
    except ValueError:
        raise ValueError(f"{text!r} is not a time of day; write one like 09:30:00") from None
    if clock.utcoffset():
        raise ValueError(f"{text!r} has an offset, which a time of day cannot honour; leave it out")
    return _seconds(datetime.combine(_EPOCH, clock, UTC)) + _nanoseconds(text)


def _seconds(moment: datetime) -> Fraction:
    return Fraction((moment - _EPOCH) // timedelta(microseconds=1), 10**6)


def _nanoseconds(text: str) -> Fraction:
    """The digits that Python's own times drop."""
    match = re.search(r"[.,]\d{6}(\d{1,3})", text)
    return Fraction(f"0.000000{match[1]}") if match else Fraction()
