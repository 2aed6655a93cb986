"""Timestamps on the calendar of their field's time zone."""

from dataclasses import replace

import polars as pl

from headrace.contracts import moments
from headrace.contracts.sql.exact import Ratio, Whole
from headrace.contracts.sql.terms import MOMENTS, Term

_PARTS = {
    "YEAR": lambda at: at.year(),
    "QUARTER": lambda at: at.quarter(),
    "MONTH": lambda at: at.month(),
    "WEEK": lambda at: at.week(),
    "DAY": lambda at: at.day(),
    "DOY": lambda at: at.ordinal_day(),
    "DOW": lambda at: at.weekday() % 7,
    "ISODOW": lambda at: at.weekday(),
    "HOUR": lambda at: at.hour(),
    "MINUTE": lambda at: at.minute(),
    "SECOND": lambda at: at.second(),
}


def read_like(text: str, like: Term) -> Term:
    """Constant text as a time of the same sort as `like`."""
    if like.kind == "time":
        return Term.constant(moments.time_of_day(text), "time")
    seconds = (moments.instant if like.is_instant else moments.wall_clock)(text, like.zone)
    return Term("timestamp", Ratio.of(seconds), zone=like.zone, is_instant=like.is_instant)


def same_clock(term: Term, other: Term) -> Term:
    """`term` made comparable with `other`, when only one of the two is an instant."""
    if term.is_instant == other.is_instant:
        return term
    if term.is_instant:
        local = term if term.fixed is None else replace(term, zone=other.zone)
        return term if other.fixed is not None else on_the_wall(local)
    if term.fixed is None:
        return term
    return Term("timestamp", Ratio.of(moments.localize(term.fixed, other.zone)), is_instant=True)


def on_the_wall(term: Term) -> Term:
    """What a clock in the term's zone shows. Off the calendar there are no offsets."""
    if not term.is_instant or term.zone == "UTC":
        return replace(term, is_instant=False)
    local = _calendar(term).dt.replace_time_zone("UTC").dt.convert_time_zone(term.zone).dt
    offset = (local.base_utc_offset() + local.dst_offset()).dt.total_seconds().fill_null(0)
    return replace(term, value=term.exact + Ratio(Whole(offset, moments.DAY)), is_instant=False)


def date_of(term: Term) -> Term:
    day = Ratio.of(moments.DAY)
    return Term("date", (on_the_wall(term.need(*MOMENTS)).exact / day).floor() * day, zone=term.zone)


def extract(part: str, term: Term) -> Term:
    if part == "EPOCH":
        return Term("number", term.need(*MOMENTS, "time", "interval").exact)
    if part not in _PARTS:
        raise ValueError(f"{part} is not a part of a date; use EPOCH, {', '.join(_PARTS)}")
    at = _calendar(on_the_wall(term.need(*MOMENTS, "time")))
    return Term("number", Ratio(Whole(_PARTS[part](at.dt), 10_000)))


def _calendar(term: Term) -> pl.Expr:
    seconds = term.exact.floor().top.column().cast(pl.Int64, strict=False)
    return (pl.when(seconds.is_between(*moments.CALENDAR)).then(seconds) * 1000).cast(pl.Datetime("ms"))
