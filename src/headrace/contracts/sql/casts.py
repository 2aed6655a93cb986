"""CAST and INTERVAL. A value that cannot be cast becomes null."""

import operator
import re
from fractions import Fraction

import polars as pl
from sqlglot import exp

from headrace.contracts import dateformats, moments
from headrace.contracts.sql import clock
from headrace.contracts.sql.exact import Ratio, Whole
from headrace.contracts.sql.operators import compare
from headrace.contracts.sql.terms import MOMENTS, NUMBERS, Term, parse_number

_UNITS = {
    "millisecond": Fraction(1, 1000),
    "second": 1,
    "minute": 60,
    "hour": 3600,
    "day": 86_400,
    "week": 604_800,
}
_TIMES = {"DATE": "date", "TIME": "time"} | dict.fromkeys(
    ("TIMESTAMP", "TIMESTAMPNTZ", "TIMESTAMPTZ", "DATETIME"), "timestamp"
)


def interval(text: str) -> Term:
    """Months and years have no fixed length, so they are refused."""
    words = text.lower().split()
    units = [unit.removesuffix("s") for unit in words[1::2]]
    if not units or len(words) % 2 or not set(units) <= set(_UNITS):
        raise ValueError(f"write an interval like INTERVAL '90 minutes', in {'s, '.join(_UNITS)}s")
    lengths = (parse_number(count) * _UNITS[unit] for count, unit in zip(words[::2], units, strict=True))
    return Term.constant(sum(lengths, Fraction()), "interval")


def cast(term: Term, to: exp.DataType) -> Term:
    """Integers and decimals take no limit from the named type: they hold 24 digits before the point."""
    name = to.this.name
    if name in _TIMES:
        return _to_time(term, _TIMES[name])
    if to.is_type(*exp.DataType.TEXT_TYPES):
        return _to_text(term)
    if to.is_type(*exp.DataType.INTEGER_TYPES):
        return _to_exact(term, 0)
    if name == "DECIMAL":
        return _to_exact(term, min(int(to.expressions[1].name), 30) if len(to.expressions) > 1 else 0)
    if name in ("FLOAT", "DOUBLE"):
        column = term.need(*NUMBERS, "text").floating()
        return Term("float", column.cast(pl.Float64, strict=False))
    raise ValueError(f"cannot cast to {name}; use BIGINT, DECIMAL, DOUBLE, TEXT, DATE, TIME or TIMESTAMP")


def _to_text(term: Term) -> Term:
    if term.need("text", "boolean", *NUMBERS).kind != "number":
        return Term("text", term.column.cast(term.dtype or pl.String).cast(pl.String))
    top, bottom = term.exact.top, term.exact.bottom
    if bottom.bound == 1:
        return Term("text", top.column().cast(pl.String))
    if not isinstance(bottom.value, int) or not re.fullmatch("10+", str(bottom.value)):
        raise ValueError("a quotient has no exact text; cast it to DECIMAL(p, s) first")
    places = len(str(bottom.value)) - 1
    digits = abs(term.exact).top.column().cast(pl.String).str.zfill(places + 1)
    sign = pl.when(compare(operator.lt, term, Term.constant(0))).then(pl.lit("-")).otherwise(pl.lit(""))
    return Term("text", sign + digits.str.head(-places) + pl.lit(".") + digits.str.tail(places))


def _to_exact(term: Term, places: int) -> Term:
    if term.need(*NUMBERS, "text", "boolean").kind == "boolean":
        return Term.read(term.column.cast(pl.Int32), pl.Int32())
    if term.kind != "number":
        dtype = pl.Decimal(min(38, places + 28), places + 4)
        term = Term.read(term.column.cast(pl.String).str.strip_chars().cast(dtype, strict=False), dtype)
    return Term("number", term.exact.rounded(places))


def _to_time(term: Term, kind: str) -> Term:
    if term.literal is not None and kind == "time":
        return Term.constant(moments.time_of_day(term.literal), kind)
    if term.literal is not None:
        zoned = moments.parse_moment(term.literal).tzinfo is not None
        term = Term("timestamp", Ratio.of(moments.instant(term.literal, "UTC")), is_instant=zoned)
    elif term.kind == "text":
        micros = pl.coalesce(dateformats.read(term.column, dateformats.ISO[kind]))
        return Term(kind, Ratio(Whole(micros, 2**62), Whole.of(10**6)), is_instant=kind == "timestamp")
    if kind == "date":
        return clock.date_of(term)
    if kind == "time" and term.kind != "time":
        return Term(kind, clock.on_the_wall(term.need(*MOMENTS)).exact - clock.date_of(term).exact)
    return Term(kind, term.need(kind, *MOMENTS).value, zone=term.zone, is_instant=term.is_instant)
