"""Values that a contract writes out, read as the type of the field that they belong to.

Minimum and maximum, for numbers, dates, times and sizes.

The logicalTypeOptions of dates, timestamps and times, whether Avro keeps them as such or as text.

What `logicalTypeOptions` ask of a field, for each logical type.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from headrace.contracts.odcs.node import YamlNode
from headrace.contracts.odcs.properties import Property
from headrace.contracts.rules.string_formats import ANY_TEXT, has_format
from headrace.contracts.sql import patterns, terms, times
from headrace.contracts.sql.exact import Operator, Ratio
from headrace.contracts.sql.operators import among, compare
from headrace.contracts.sql.patterns import ParsedTime, Unenforceable, matches
from headrace.contracts.sql.terms import NUMBERS, Term, in_numpy, nearest_float
from headrace.contracts.sql.times import read_like


def term_of(prop: Property) -> Term:
    return Term.read(prop.field.column, prop.field.dtype, prop.zone or "UTC")


def constant(part: YamlNode, like: Term) -> Term:
    """Raises ValueError if no value of that field could be this one."""
    if isinstance(part.value, list | dict):
        raise ValueError("expected a single value, not a list or a mapping")
    if like.kind == "text":
        return Term.text(part.text)
    if like.kind in NUMBERS:
        return Term.constant(part.number)
    if like.kind in ("timestamp", "date", "time"):
        return read_like(part.text, like)
    if like.kind == "boolean" and part.text.lower() in ("true", "false"):
        return Term("boolean", pl.lit(part.text.lower() == "true"))
    if like.kind == "bytes":
        return Term("bytes", pl.lit(part.text.encode()))
    raise ValueError(f"{part.text!r} is not a value of a field of type {like.kind}; remove it")


def one_of(prop: Property, values: Sequence[YamlNode]) -> tuple[pl.Expr, str]:
    """Whether the field is one of `values`, and what to say if it is not. Null always is."""
    term, allowed = term_of(prop), []
    for value in filter(None, values):
        with value.reporting():
            allowed.append(constant(value, term))
    listed = ", ".join(value.text for value in values if value)
    return prop.field.column.is_null() | among(term, allowed), f"is not one of {listed}"


class Constraint(NamedTuple):
    """`complaint` follows the value in a message. Where `holds` is null, the record passes."""

    name: str
    holds: pl.Expr
    complaint: str


class _OptionBound(NamedTuple):
    """A bound as it was read: its place in the order of values, and how to hold a field against it."""

    rank: Fraction
    test: Callable[[Operator], pl.Expr]


_BOUNDS = {
    "minimum": (operator.ge, "is below the minimum {}"),
    "exclusiveMinimum": (operator.gt, "is not above {}"),
    "maximum": (operator.le, "is above the maximum {}"),
    "exclusiveMaximum": (operator.lt, "is not below {}"),
}


def value_bounds(options: YamlNode, read: Callable[[YamlNode], _OptionBound]) -> Iterator[Constraint]:
    limits: dict[str, tuple[YamlNode, Fraction]] = {}
    for name, part in written_bounds(options):
        with part.reporting(f"{part.key}: "):
            how, complaint = _BOUNDS[name]
            limit = read(part)
            limits[name] = part, limit.rank
            yield Constraint(name, limit.test(how), complaint.format(part.text))
    for low in limits.keys() & {"minimum", "exclusiveMinimum"}:
        for high in limits.keys() & {"maximum", "exclusiveMaximum"}:
            (lower, least), (upper, most) = limits[low], limits[high]
            if least > most or (least == most and (low, high) != ("minimum", "maximum")):
                lower.fault(f"no value fits both {low} {lower.text} and {high} {upper.text}; change one")


def size_bounds(options: YamlNode, suffix: str, size: pl.Expr, unit: str) -> Iterator[Constraint]:
    """`minLength` and `maxLength`, and their like."""
    lower, upper = options[f"min{suffix}"], options[f"max{suffix}"]
    if lower and upper and lower.value > upper.value:
        lower.fault(f"no value fits both {lower.key} {lower.text} and {upper.key} {upper.text}; change one")
    for part, how, words in ((lower, operator.ge, "fewer"), (upper, operator.le, "more")):
        if part:
            holds = how(size.cast(pl.Int64), int(min(part.value, 2**62)))
            yield Constraint(part.key, holds, f"has {words} than {part.text} {unit}")


def written_bounds(options: YamlNode) -> Iterator[tuple[str, YamlNode]]:
    """In 3.0, `exclusiveMinimum: true` makes `minimum` exclusive."""
    for name in ("minimum", "maximum"):
        plain, strict = options[name], options[f"exclusive{name.title()}"]
        if strict.value is True and not plain and not options.is_faulty:
            strict.fault(f"{strict.key}: true needs a {name} beside it; or give the bound itself here")
        if plain:
            yield strict.key if strict.value is True else name, plain
        if strict and not isinstance(strict.value, bool):
            yield strict.key, strict


# The standard's default format has a time of day, also for a date.
_UNSTATED = patterns.ISO | {"date": "yyyy-MM-dd['T'HH:mm[:ss.F][XXX]]"}


def time_constraints(prop: Property) -> Iterator[Constraint]:
    if prop.field.dtype == pl.String:
        yield from _as_text(prop)
        return
    if prop.options["timezone"].value and not term_of(prop).is_instant:
        prop.options["timezone"].fault(
            f"{prop.field.path} has no time zone in the Avro schema; change one of them"
        )
    yield from value_bounds(prop.options, partial(_native_limit, prop))


def reading_of(prop: Property) -> ParsedTime:
    """Of a time that is kept as text. Raises Unenforceable."""
    return patterns.parse_time_column(
        prop.field.column, prop.options["format"].value or _UNSTATED[prop.logical_type]
    )


def _native_limit(prop: Property, part: YamlNode) -> _OptionBound:
    term = term_of(prop)
    bound = read_like(iso_bound(prop, part), term)
    return _OptionBound(bound.fixed or Fraction(), lambda how: compare(how, term, bound))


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


def _text_limit(prop: Property, reading: ParsedTime, part: YamlNode) -> _OptionBound:
    text, zone = iso_bound(prop, part), prop.zone or "UTC"
    if prop.logical_type == "time":
        instant = local = times.time_of_day(text)
        reading = reading._replace(zoned=reading.zoned % (terms.DAY * 10**6))
    else:
        instant, local = times.instant(text, zone), times.wall_clock(text, zone)
    sides = ((reading.zoned, int(instant * 10**6)), (reading.local, int(local * 10**6)))
    return _OptionBound(instant, lambda how: pl.coalesce(how(micros, bound) for micros, bound in sides))


def iso_bound(prop: Property, part: YamlNode) -> str:
    """A bound may be written in the property's own format."""
    try:
        reading = patterns.parse_time_column(pl.lit(part.text), prop.options["format"].value or "")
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


_LARGEST = {"f32": 3.4028235e38, "float32": 3.4028235e38, "bfloat16": 3.3895314e38, "float16": 65504.0}
_SMALL_INTEGERS = {"int8": (-128, 127), "uint8": (0, 255), "binary": (0, 1)}
_NORM_TOLERANCE = 0.01


def constraints(prop: Property) -> Iterator[Constraint]:
    if prop.logical_type in _BY_TYPE:
        yield from _BY_TYPE[prop.logical_type](prop)
    elif prop.options.value:
        prop.options.unenforced(f"the standard gives a {prop.logical_type} no logicalTypeOptions")


def _strings(prop: Property) -> Iterator[Constraint]:
    column, pattern, name = prop.field.column, prop.options["pattern"], prop.options["format"]
    if prop.field.dtype == pl.Binary:
        yield from size_bounds(prop.options, "Length", column.bin.size(), "bytes")
        for part in (pattern, name):
            if part and part.value not in ("byte", *ANY_TEXT):
                part.unenforced(f"{prop.field.path} holds bytes, and {part.key} is about text")
        return
    yield from size_bounds(prop.options, "Length", column.str.len_chars(), "characters")
    if pattern:
        with pattern.reporting():
            yield Constraint("pattern", matches(column, pattern.text), f"does not match {pattern.text}")
    if name and name.text.lower() not in ANY_TEXT:
        with name.reporting():
            yield Constraint("format", has_format(column, name.text.lower()), f"is not a valid {name.text}")


def _numbers(prop: Property) -> Iterator[Constraint]:
    term, step, name = term_of(prop), prop.options["multipleOf"], prop.options["format"]

    def limit(part: YamlNode) -> _OptionBound:
        return _OptionBound(part.number, lambda how: compare(how, term, Term.constant(part.number)))

    yield from value_bounds(prop.options, limit)
    if step:
        with step.reporting():
            yield Constraint(
                "multipleOf", _is_multiple(term, step.number), f"is not a multiple of {step.text}"
            )
    if name and name.value != "f64":
        yield Constraint("format", _fits(term, name.text), f"does not fit in {name.text}")


def _is_multiple(term: Term, step: Fraction) -> pl.Expr:
    """A float may miss by its own rounding error: 0.1 + 0.2 is a multiple of 0.1."""
    if term.kind == "number":
        units = step * term.exact.bottom.bound
        return Ratio(term.exact.top % Ratio.of(units).top).compare(operator.eq, Ratio.of(0))
    slack = np.finfo(np.float32).eps if term.dtype == pl.Float32 else 4 * np.finfo(np.float64).eps
    size = pl.lit(nearest_float(step))
    miss = in_numpy(lambda value, by: np.abs(value - np.rint(value / by) * by), term.column, size)
    return (miss <= term.column.abs() * float(slack)) & term.column.is_finite()


def _fits(term: Term, name: str) -> pl.Expr:
    if name in _LARGEST:
        return _within(term.floating(), _LARGEST[name])
    bits = int(name[1:])
    low, high = (0, 2**bits - 1) if name[0] == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return compare(operator.ge, term, Term.constant(low)) & compare(operator.le, term, Term.constant(high))


def _within(number: pl.Expr, largest: float) -> pl.Expr:
    """Every float format also holds NaN and the infinities."""
    return (number.abs() <= largest) | ~number.is_finite()


def _arrays(prop: Property) -> Iterator[Constraint]:
    items = prop.field.column.list
    yield from size_bounds(prop.options, "Items", items.len(), "items")
    if prop.options["uniqueItems"].value:
        yield Constraint("uniqueItems", items.n_unique() == items.len(), "has the same item twice")


def _objects(prop: Property) -> Iterator[Constraint]:
    """A record has the properties that are not null; a map has its keys."""
    field = prop.field
    if field.is_map:
        yield from size_bounds(prop.options, "Properties", field.column.list.len(), "entries")
        if names := [name.text for name in prop.options["required"].entries()]:
            keys = field.column.list.eval(pl.element().struct.field("key"))
            present = pl.all_horizontal(keys.list.contains(pl.lit(name)) for name in names)
            yield Constraint("required", present, f"needs the keys {', '.join(names)}")
    elif prop.options:
        filled = (field.child(name).column.is_not_null().cast(pl.Int32) for name in field.children)
        count = pl.when(field.column.is_not_null()).then(pl.sum_horizontal(0, *filled))
        yield from size_bounds(prop.options, "Properties", count, "properties")


def _vectors(prop: Property) -> Iterator[Constraint]:
    size, kind = prop.options["dimensions"], prop.options["elementType"]
    if size:
        wanted = int(min(size.value, 2**31))
        if prop.field.dtype == pl.Binary:
            bits = 1 if kind.value == "binary" else int((kind.value or "float32").strip("bfloatuin"))
            holds = prop.field.column.bin.size() == -(-wanted * bits // 8)
        else:
            holds = prop.field.column.list.len() == wanted
        yield Constraint("dimensions", holds, f"does not have {size.text} dimensions")
    if prop.field.dtype == pl.Binary:
        if prop.options["normalized"].value:
            prop.options["normalized"].unenforced(f"{prop.field.path} holds packed bytes")
    elif prop.field.item().dtype.is_numeric():
        yield from _vector_elements(prop, kind.value)
    else:
        prop.part["logicalType"].fault(
            f"{prop.field.path} is not an array of numbers; use logicalType: array"
        )


def _vector_elements(prop: Property, kind: str | None) -> Iterator[Constraint]:
    vector, element = prop.field.column.list, pl.element().cast(pl.Float64)
    if kind in _SMALL_INTEGERS:
        fits = element.is_between(*_SMALL_INTEGERS[kind]) & (element == element.floor())
        yield Constraint("elementType", vector.eval(fits).list.all(), f"has an element that is not {kind}")
    elif kind in _LARGEST:
        fits = _within(element, _LARGEST[kind])
        yield Constraint("elementType", vector.eval(fits).list.all(), f"has an element that is not {kind}")
    if prop.options["normalized"].value:
        length = vector.eval(element * element).list.sum().sqrt()
        yield Constraint("normalized", (length - 1).abs() <= _NORM_TOLERANCE, "is not of unit length")


_BY_TYPE: dict[str, Callable[[Property], Iterator[Constraint]]] = {
    "string": _strings,
    "integer": _numbers,
    "number": _numbers,
    "date": time_constraints,
    "timestamp": time_constraints,
    "time": time_constraints,
    "array": _arrays,
    "object": _objects,
    "vector": _vectors,
}
