"""Minimum and maximum, for numbers, dates, times and sizes."""

import operator
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple

import polars as pl

from headrace.contracts.parts import Part
from headrace.contracts.sql.exact import Operator


class Constraint(NamedTuple):
    """`complaint` follows the value in a message. Where `holds` is null, the record passes."""

    name: str
    holds: pl.Expr
    complaint: str


class Limit(NamedTuple):
    """A bound as it was read: its place in the order of values, and how to hold a field against it."""

    rank: Fraction
    test: Callable[[Operator], pl.Expr]


_BOUNDS = {
    "minimum": (operator.ge, "is below the minimum {}"),
    "exclusiveMinimum": (operator.gt, "is not above {}"),
    "maximum": (operator.le, "is above the maximum {}"),
    "exclusiveMaximum": (operator.lt, "is not below {}"),
}


def value_bounds(options: Part, read: Callable[[Part], Limit]) -> Iterator[Constraint]:
    limits: dict[str, tuple[Part, Fraction]] = {}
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


def size_bounds(options: Part, suffix: str, size: pl.Expr, unit: str) -> Iterator[Constraint]:
    """`minLength` and `maxLength`, and their like."""
    lower, upper = options[f"min{suffix}"], options[f"max{suffix}"]
    if lower and upper and lower.value > upper.value:
        lower.fault(f"no value fits both {lower.key} {lower.text} and {upper.key} {upper.text}; change one")
    for part, how, words in ((lower, operator.ge, "fewer"), (upper, operator.le, "more")):
        if part:
            holds = how(size.cast(pl.Int64), int(min(part.value, 2**62)))
            yield Constraint(part.key, holds, f"has {words} than {part.text} {unit}")


def written_bounds(options: Part) -> Iterator[tuple[str, Part]]:
    """In 3.0, `exclusiveMinimum: true` makes `minimum` exclusive."""
    for name in ("minimum", "maximum"):
        plain, strict = options[name], options[f"exclusive{name.title()}"]
        if strict.value is True and not plain and not options.is_faulty:
            strict.fault(f"{strict.key}: true needs a {name} beside it; or give the bound itself here")
        if plain:
            yield strict.key if strict.value is True else name, plain
        if strict and not isinstance(strict.value, bool):
            yield strict.key, strict
