"""What `logicalTypeOptions` ask of a field, for each logical type."""

import operator
from collections.abc import Callable, Iterator
from fractions import Fraction

import numpy as np
import polars as pl

from headrace.contracts.bounds import Constraint, Limit, size_bounds, value_bounds
from headrace.contracts.formats import ANY_TEXT, has_format
from headrace.contracts.parts import Part
from headrace.contracts.patterns import matches
from headrace.contracts.properties import Property
from headrace.contracts.sql.exact import Ratio
from headrace.contracts.sql.operators import compare
from headrace.contracts.sql.terms import Term, in_numpy, nearest_float
from headrace.contracts.timeoptions import time_constraints
from headrace.contracts.values import term_of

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

    def limit(part: Part) -> Limit:
        return Limit(part.number, lambda how: compare(how, term, Term.constant(part.number)))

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
