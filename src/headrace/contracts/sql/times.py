"""Dates and times in SQL. They are exact seconds, since 1970 or since midnight, so no value can overflow.

An *instant* counts in UTC. Any other timestamp is *wall-clock* time: what a clock in its zone shows.
"""

import re
from dataclasses import replace
from datetime import UTC, datetime, time, timedelta
from fractions import Fraction
from zoneinfo import ZoneInfo

import polars as pl

from headrace.contracts.sql.exact import BoundedInt, Ratio
from headrace.contracts.sql.terms import DAY, MOMENTS, Term, tick

# From the year 1 to the year 9999, with room for any time zone.
CALENDAR = (-719_162 * DAY, 2_932_897 * DAY - 1)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
#: For each part that EXTRACT knows, the method of Polars that gives it.
_PARTS = {part.upper(): part for part in ("year", "quarter", "month", "week", "day")}
_PARTS |= {"DOY": "ordinal_day", "DOW": "weekday", "ISODOW": "weekday"}
_PARTS |= {part.upper(): part for part in ("hour", "minute", "second")}


def on_calendar(column: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """The column, with null for values that are out of range: Polars panics when it formats those."""
    first, last = (0, DAY) if dtype == pl.Time else CALENDAR
    low, high = max(first // tick(dtype), -(2**63)), min((last + 1) // tick(dtype) - 1, 2**63 - 1)
    return pl.when(column.to_physical().cast(pl.Int64).is_between(low, high)).then(column)


def parse_moment(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text.strip())
    except ValueError:
        hint = "write one like 2024-01-31 or 2024-01-31T09:30:00Z"
        raise ValueError(f"{text!r} is not a date; {hint}") from None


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


def _to_instant(seconds: Fraction, zone: str) -> Fraction:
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


def read_like(text: str, like: Term) -> Term:
    """Parse constant text as the same sort of time as `like`. Raises ValueError."""
    if like.kind == "time":
        return Term.constant(time_of_day(text), "time")
    seconds = (instant if like.is_instant else wall_clock)(text, like.zone)
    return Term("timestamp", Ratio.of(seconds), zone=like.zone, is_instant=like.is_instant)


def same_clock(term: Term, other: Term) -> Term:
    """`term` made comparable with `other`, when only one of the two is an instant."""
    if term.is_instant == other.is_instant:
        return term
    if term.is_instant:
        local = term if term.fixed is None else replace(term, zone=other.zone)
        return term if other.fixed is not None else to_wall_clock(local)
    if term.fixed is None:
        return term
    return Term("timestamp", Ratio.of(_to_instant(term.fixed, other.zone)), is_instant=True)


def to_wall_clock(term: Term) -> Term:
    """The term as wall-clock time in its zone. A value outside CALENDAR gets no offset."""
    if not term.is_instant or term.zone == "UTC":
        return replace(term, is_instant=False)
    local = _calendar(term).dt.replace_time_zone("UTC").dt.convert_time_zone(term.zone).dt
    offset = (local.base_utc_offset() + local.dst_offset()).dt.total_seconds().fill_null(0)
    return replace(term, value=term.exact + Ratio(BoundedInt(offset, DAY)), is_instant=False)


def date_of(term: Term) -> Term:
    day = Ratio.of(DAY)
    return Term("date", (to_wall_clock(term.need(*MOMENTS)).exact / day).floor() * day, zone=term.zone)


def extract(part: str, this: Term) -> Term:
    if part == "EPOCH":
        return Term("number", this.need(*MOMENTS, "time", "interval").exact)
    if part not in _PARTS:
        raise ValueError(f"{part} is not a part of a date; use EPOCH, {', '.join(_PARTS)}")
    at = _calendar(to_wall_clock(this.need(*MOMENTS, "time")))
    number = getattr(at.dt, _PARTS[part])()
    return Term("number", Ratio(BoundedInt(number % 7 if part == "DOW" else number, 10_000)))


def _calendar(term: Term) -> pl.Expr:
    seconds = term.exact.floor().top.column().cast(pl.Int64, strict=False)
    return (pl.when(seconds.is_between(*CALENDAR)).then(seconds) * 1000).cast(pl.Datetime("ms"))
