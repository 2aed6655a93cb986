"""The logicalTypeOptions of dates, timestamps and times, whether Avro keeps them as such or as text."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from functools import partial

import polars as pl

from headrace.contracts import dateformats, moments
from headrace.contracts.bounds import Constraint, Limit, value_bounds
from headrace.contracts.dateformats import Reading
from headrace.contracts.parts import Part
from headrace.contracts.patterns import Unenforceable
from headrace.contracts.properties import Property
from headrace.contracts.sql.clock import read_like
from headrace.contracts.sql.operators import compare
from headrace.contracts.values import term_of

# The standard's default format has a time of day, also for a date.
_UNSTATED = dateformats.ISO | {"date": "yyyy-MM-dd['T'HH:mm[:ss.F][XXX]]"}


def time_constraints(prop: Property) -> Iterator[Constraint]:
    if prop.field.dtype == pl.String:
        yield from _as_text(prop)
        return
    if prop.options["timezone"].value and not term_of(prop).is_instant:
        prop.options["timezone"].fault(
            f"{prop.field.path} has no time zone in the Avro schema; change one of them"
        )
    yield from value_bounds(prop.options, partial(_native_limit, prop))


def reading_of(prop: Property) -> Reading:
    """Of a time that is kept as text. Raises Unenforceable."""
    return dateformats.read(prop.field.column, prop.options["format"].value or _UNSTATED[prop.logical_type])


def _native_limit(prop: Property, part: Part) -> Limit:
    term = term_of(prop)
    bound = read_like(iso_bound(prop, part), term)
    return Limit(bound.fixed or Fraction(), lambda how: compare(how, term, bound))


def _as_text(prop: Property) -> Iterator[Constraint]:
    text, written, zoned = prop.field.column, prop.options["format"], prop.options["timezone"]
    with written.reporting(f"the options of {prop.field.path}, since "):
        reading = reading_of(prop)
        shape = f"in the format {written.text}" if written else "in ISO 8601"
        yield Constraint("format", text.is_null() | reading.readable, f"is not a {prop.logical_type} {shape}")
        if zoned:
            wrong, complaint = (reading.local, "has no") if zoned.value else (reading.zoned, "has a")
            yield Constraint("timezone", text.is_null() | wrong.is_null(), f"{complaint} time zone")
        yield from value_bounds(prop.options, partial(_text_limit, prop, reading))


def _text_limit(prop: Property, reading: Reading, part: Part) -> Limit:
    text, zone = iso_bound(prop, part), prop.zone or "UTC"
    if prop.logical_type == "time":
        instant = local = moments.time_of_day(text)
        reading = reading._replace(zoned=reading.zoned % (moments.DAY * 10**6))
    else:
        instant, local = moments.instant(text, zone), moments.wall_clock(text, zone)
    sides = ((reading.zoned, int(instant * 10**6)), (reading.local, int(local * 10**6)))
    return Limit(instant, lambda how: pl.coalesce(how(micros, bound) for micros, bound in sides))


def iso_bound(prop: Property, part: Part) -> str:
    """A bound may be written in the property's own format."""
    try:
        reading = dateformats.read(pl.lit(part.text), prop.options["format"].value or "")
    except Unenforceable:
        return part.text
    zoned, local = pl.select(zoned=reading.zoned, local=reading.local).row(0)
    if zoned is None and local is None:
        return part.text
    try:
        moment = datetime(1970, 1, 1, tzinfo=None if zoned is None else UTC) + timedelta(
            microseconds=zoned or local or 0
        )
    except OverflowError:
        return part.text
    is_time = prop.logical_type == "time" or prop.field.dtype == pl.Time
    return (moment.time() if is_time else moment).isoformat()
