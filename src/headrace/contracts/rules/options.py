"""`enum` and `logicalTypeOptions`: the constraints that the standard has for each logical type."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from headrace.contracts.odcs.node import YamlNode
from headrace.contracts.odcs.properties import Property
from headrace.contracts.sql import patterns, times
from headrace.contracts.sql.exact import Operator, Ratio
from headrace.contracts.sql.operators import among, compare
from headrace.contracts.sql.terms import DAY, NUMBERS, Term, in_numpy, nearest_float

_BOUNDS = {
    "minimum": (operator.ge, "is below the minimum {}"),
    "exclusiveMinimum": (operator.gt, "is not above {}"),
    "maximum": (operator.le, "is above the maximum {}"),
    "exclusiveMaximum": (operator.lt, "is not below {}"),
}
_LARGEST_FLOATS = {"f32": 3.4028235e38, "float32": 3.4028235e38, "bfloat16": 3.3895314e38, "float16": 65504.0}
_SMALL_INTEGERS = {"int8": (-128, 127), "uint8": (0, 255), "binary": (0, 1)}
_NORM_TOLERANCE = 0.01
# The standard's default format has a time of day, also for a date.
_DEFAULT_TIME_FORMATS = patterns.ISO | {"date": "yyyy-MM-dd['T'HH:mm[:ss.F][XXX]]"}

#: A minimum or maximum: its rank among the field's values, and the field's comparison with it.
_Bound = tuple[Fraction, Callable[[Operator], pl.Expr]]


class Constraint(NamedTuple):
    """A record passes where `holds` is true or null. In a message, `complaint` follows the value."""

    name: str
    holds: pl.Expr
    complaint: str


def constraints(prop: Property) -> Iterator[Constraint]:
    """A property's constraints. Reports the options that are faulty or cannot be enforced."""
    if entries := prop.node["enum"].entries():
        yield one_of(prop, [entry["value"] for entry in entries])
    match prop.logical_type:
        case "string":
            yield from _strings(prop)
        case "integer" | "number":
            yield from _numbers(prop)
        case "date" | "timestamp" | "time":
            yield from _text_times(prop) if prop.field.dtype == pl.String else _native_times(prop)
        case "array":
            yield from _arrays(prop)
        case "object":
            yield from _objects(prop)
        case "vector":
            yield from _vectors(prop)
        case other if prop.options.value:
            prop.options.unenforced(f"the standard gives a {other} no logicalTypeOptions")


def one_of(prop: Property, values: Sequence[YamlNode]) -> Constraint:
    """The field must have one of `values`. Reports those that its type cannot hold."""
    term, allowed = prop.term, []
    for value in filter(None, values):
        with value.reporting():
            allowed.append(constant_like(value, term))
    listed = ", ".join(value.text for value in values if value)
    return Constraint("enum", prop.field.column.is_null() | among(term, allowed), f"is not one of {listed}")


def constant_like(node: YamlNode, like: Term) -> Term:
    """A value from the contract, read as the type of `like`. Raises ValueError if it is not of that type."""
    if isinstance(node.value, list | dict):
        raise ValueError("expected a single value, not a list or a mapping")
    if like.kind == "text":
        return Term.text(node.text)
    if like.kind in NUMBERS:
        return Term.constant(node.number)
    if like.kind in ("timestamp", "date", "time"):
        return times.read_like(node.text, like)
    if like.kind == "boolean" and node.text.lower() in ("true", "false"):
        return Term("boolean", pl.lit(node.text.lower() == "true"))
    if like.kind == "bytes":
        return Term("bytes", pl.lit(node.text.encode()))
    raise ValueError(f"{node.text!r} is not a value of a field of type {like.kind}; remove it")


def matching(text: pl.Expr, pattern: YamlNode) -> Iterator[Constraint]:
    with pattern.reporting():
        yield Constraint("pattern", patterns.matches(text, pattern.text), f"does not match {pattern.text}")


def written_bounds(options: YamlNode) -> Iterator[tuple[str, YamlNode]]:
    """Each minimum and maximum by its name in 3.1. In 3.0, `exclusiveMinimum: true` modifies `minimum`."""
    for name in ("minimum", "maximum"):
        plain, strict = options[name], options[f"exclusive{name.title()}"]
        if strict.value is True and not plain and not options.is_faulty:
            strict.fault(f"{strict.key}: true needs a {name} beside it; or give the bound itself here")
        if plain:
            yield strict.key if strict.value is True else name, plain
        if strict and not isinstance(strict.value, bool):
            yield strict.key, strict


def _value_bounds(options: YamlNode, read: Callable[[YamlNode], _Bound]) -> Iterator[Constraint]:
    ranks: dict[str, tuple[YamlNode, Fraction]] = {}
    for name, node in written_bounds(options):
        with node.reporting(f"{node.key}: "):
            (how, complaint), (rank, compared) = _BOUNDS[name], read(node)
            ranks[name] = node, rank
            yield Constraint(name, compared(how), complaint.format(node.text))
    for low in ranks.keys() & {"minimum", "exclusiveMinimum"}:
        for high in ranks.keys() & {"maximum", "exclusiveMaximum"}:
            (lower, least), (upper, most) = ranks[low], ranks[high]
            if least > most or (least == most and (low, high) != ("minimum", "maximum")):
                lower.fault(f"no value fits both {low} {lower.text} and {high} {upper.text}; change one")


def _size_bounds(options: YamlNode, suffix: str, size: pl.Expr, unit: str) -> Iterator[Constraint]:
    """`minLength` and `maxLength` for the suffix `Length`, and so on."""
    lower, upper = options[f"min{suffix}"], options[f"max{suffix}"]
    if lower and upper and lower.value > upper.value:
        lower.fault(f"no value fits both {lower.key} {lower.text} and {upper.key} {upper.text}; change one")
    for node, how, comparative in ((lower, operator.ge, "fewer"), (upper, operator.le, "more")):
        if node:
            holds = how(size.cast(pl.Int64), int(min(node.value, 2**62)))
            yield Constraint(node.key, holds, f"has {comparative} than {node.text} {unit}")


def _strings(prop: Property) -> Iterator[Constraint]:
    column, pattern, name = prop.field.column, prop.options["pattern"], prop.options["format"]
    if prop.field.dtype == pl.Binary:
        yield from _size_bounds(prop.options, "Length", column.bin.size(), "bytes")
        for node in (pattern, name):
            if node and node.value not in ("byte", *patterns.ANY_TEXT):
                node.unenforced(f"{prop.field.path} holds bytes, and {node.key} is about text")
        return
    yield from _size_bounds(prop.options, "Length", column.str.len_chars(), "characters")
    if pattern:
        yield from matching(column, pattern)
    if name and name.text.lower() not in patterns.ANY_TEXT:
        with name.reporting():
            holds = patterns.has_format(column, name.text.lower())
            yield Constraint("format", holds, f"is not a valid {name.text}")


def _numbers(prop: Property) -> Iterator[Constraint]:
    term, step, name = prop.term, prop.options["multipleOf"], prop.options["format"]
    yield from _value_bounds(prop.options, lambda node: _term_bound(term, Term.constant(node.number)))
    if step:
        with step.reporting():
            holds = _is_multiple(term, step.number)
            yield Constraint("multipleOf", holds, f"is not a multiple of {step.text}")
    if name and name.value != "f64":
        yield Constraint("format", _fits_number_format(term, name.text), f"does not fit in {name.text}")


def _term_bound(term: Term, bound: Term) -> _Bound:
    return bound.fixed or Fraction(), partial(compare, left=term, right=bound)


def _is_multiple(term: Term, step: Fraction) -> pl.Expr:
    """A float may miss by its own rounding error: 0.1 + 0.2 is a multiple of 0.1."""
    if term.kind == "number":
        units = step * term.exact.bottom.bound
        return Ratio(term.exact.top % Ratio.of(units).top).compare(operator.eq, Ratio.of(0))
    slack = np.finfo(np.float32).eps if term.dtype == pl.Float32 else 4 * np.finfo(np.float64).eps
    size = pl.lit(nearest_float(step))
    miss = in_numpy(lambda value, by: np.abs(value - np.rint(value / by) * by), term.column, size)
    return (miss <= term.column.abs() * float(slack)) & term.column.is_finite()


def _fits_number_format(term: Term, name: str) -> pl.Expr:
    if name in _LARGEST_FLOATS:
        return _fits_float(term.floating(), name)
    bits = int(name[1:])
    low, high = (0, 2**bits - 1) if name[0] == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return compare(operator.ge, term, Term.constant(low)) & compare(operator.le, term, Term.constant(high))


def _fits_float(number: pl.Expr, name: str) -> pl.Expr:
    """Every float format also holds NaN and the infinities."""
    return (number.abs() <= _LARGEST_FLOATS[name]) | ~number.is_finite()


def _native_times(prop: Property) -> Iterator[Constraint]:
    term, zoned = prop.term, prop.options["timezone"]
    if zoned.value and not term.is_instant:
        zoned.fault(f"{prop.field.path} has no time zone in the {zoned.findings.schema}; change one of them")
    yield from _value_bounds(
        prop.options, lambda node: _term_bound(term, times.read_like(iso_bound(prop, node), term))
    )


def _text_times(prop: Property) -> Iterator[Constraint]:
    text, written, zoned = prop.field.column, prop.options["format"], prop.options["timezone"]
    with written.reporting(f"the options of {prop.field.path}, since "):
        parsed = parsed_time(prop)
        shape = f"in the format {written.text}" if written else "in ISO 8601"
        yield Constraint("format", text.is_null() | parsed.readable, f"is not a {prop.logical_type} {shape}")
        if zoned:
            wrong, complaint = (parsed.local, "has no") if zoned.value else (parsed.zoned, "has a")
            yield Constraint("timezone", text.is_null() | wrong.is_null(), f"{complaint} time zone")
        yield from _value_bounds(prop.options, partial(_text_time_bound, prop, parsed))


def _text_time_bound(prop: Property, parsed: patterns.ParsedTime, node: YamlNode) -> _Bound:
    text, zone = iso_bound(prop, node), prop.zone or "UTC"
    if prop.logical_type == "time":
        instant = local = times.time_of_day(text)
        parsed = parsed._replace(zoned=parsed.zoned % (DAY * 10**6))
    else:
        instant, local = times.instant(text, zone), times.wall_clock(text, zone)
    sides = ((parsed.zoned, int(instant * 10**6)), (parsed.local, int(local * 10**6)))
    return instant, lambda how: pl.coalesce(how(micros, bound) for micros, bound in sides)


def parsed_time(prop: Property) -> patterns.ParsedTime:
    """Parse a text field that holds a date or time. Raises Unenforceable."""
    time_format = prop.options["format"].value or _DEFAULT_TIME_FORMATS[prop.logical_type]
    return patterns.parse_time_column(prop.field.column, time_format)


def iso_bound(prop: Property, node: YamlNode) -> str:
    """A bound in ISO 8601, if it is written in the property's own `format`; else as it is written."""
    with suppress(patterns.Unenforceable, OverflowError):
        parsed = patterns.parse_time_column(pl.lit(node.text), prop.options["format"].value or "")
        zoned, local = pl.select(zoned=parsed.zoned, local=parsed.local).row(0)
        if zoned is not None or local is not None:
            epoch = datetime(1970, 1, 1, tzinfo=None if zoned is None else UTC)
            moment = epoch + timedelta(microseconds=zoned or local or 0)
            is_time = prop.logical_type == "time" or prop.field.dtype == pl.Time
            return (moment.time() if is_time else moment).isoformat()
    return node.text


def _arrays(prop: Property) -> Iterator[Constraint]:
    items = prop.field.column.list
    yield from _size_bounds(prop.options, "Items", items.len(), "items")
    if prop.options["uniqueItems"].value:
        yield Constraint("uniqueItems", items.n_unique() == items.len(), "has the same item twice")


def _objects(prop: Property) -> Iterator[Constraint]:
    """The properties of a record are its fields that are not null, and those of a map are its keys."""
    field = prop.field
    if field.is_map:
        yield from _size_bounds(prop.options, "Properties", field.column.list.len(), "entries")
        if names := [name.text for name in prop.options["required"].entries()]:
            keys = field.column.list.eval(pl.element().struct.field("key"))
            present = pl.all_horizontal(keys.list.contains(pl.lit(name)) for name in names)
            yield Constraint("required", present, f"needs the keys {', '.join(names)}")
    elif prop.options:
        filled = (field.child(name).column.is_not_null().cast(pl.Int32) for name in field.children)
        count = pl.when(field.column.is_not_null()).then(pl.sum_horizontal(0, *filled))
        yield from _size_bounds(prop.options, "Properties", count, "properties")


def _vectors(prop: Property) -> Iterator[Constraint]:
    field, size, kind = prop.field, prop.options["dimensions"], prop.options["elementType"].value
    if size:
        wanted = int(min(size.value, 2**31))
        if field.dtype == pl.Binary:
            bits = 1 if kind == "binary" else int((kind or "float32").strip("bfloatuin"))
            holds = field.column.bin.size() == -(-wanted * bits // 8)
        else:
            holds = field.column.list.len() == wanted
        yield Constraint("dimensions", holds, f"does not have {size.text} dimensions")
    if field.dtype == pl.Binary:
        if prop.options["normalized"].value:
            prop.options["normalized"].unenforced(f"{field.path} holds packed bytes")
    elif field.item().dtype.is_numeric():
        yield from _vector_elements(prop, kind)
    else:
        prop.node["logicalType"].fault(f"{field.path} is not an array of numbers; use logicalType: array")


def _vector_elements(prop: Property, kind: str | None) -> Iterator[Constraint]:
    vector, element = prop.field.column.list, pl.element().cast(pl.Float64)
    if kind in _SMALL_INTEGERS:
        fits = element.is_between(*_SMALL_INTEGERS[kind]) & (element == element.floor())
        yield Constraint("elementType", vector.eval(fits).list.all(), f"has an element that is not {kind}")
    elif kind in _LARGEST_FLOATS:
        fits = _fits_float(element, kind)
        yield Constraint("elementType", vector.eval(fits).list.all(), f"has an element that is not {kind}")
    if prop.options["normalized"].value:
        length = vector.eval(element * element).list.sum().sqrt()
        yield Constraint("normalized", (length - 1).abs() <= _NORM_TOLERANCE, "is not of unit length")
