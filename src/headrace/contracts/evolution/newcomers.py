"""What a new field holds in the records of producers that know nothing of it."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction

import polars as pl

from headrace.contracts.evolution.conditions import Among, Bound, Condition, Opaque, Present
from headrace.contracts.evolution.demands import Demand
from headrace.contracts.evolution.version import Version
from headrace.contracts.patterns import Unenforceable, matches
from headrace.schemas.types import NO_DEFAULT, Field, within

_SIZES = {str: "Length", list: "Items", dict: "Properties"}


def holds_nothing(field: Field) -> bool:
    """By default. A record's `{}` stands for the defaults of its own fields."""
    is_record = any(one.kind == "record" for one in field.type.branches)
    return field.default in (None, []) or (field.default == {} and not is_record)


def as_old_producers_send(new: Version, path: str, demands: Iterable[Demand]) -> Iterator[Condition]:
    field, inside = new.fields[path], {one: node for one, node in new.types.items() if within(one, path)}
    if field.default is None or (field.default is NO_DEFAULT and field.type.nullable):
        yield from (Present(one, False) for one in inside)
    elif field.default is not NO_DEFAULT:
        yield from (Present(one) for one, node in inside.items() if one == path or not node.nullable)
        if not any(one.logical or one.kind == "record" for one in field.type.branches):
            yield from _met_by(field.default, path, demands)


def _met_by(value: object, path: str, demands: Iterable[Demand]) -> Iterator[Condition]:
    if isinstance(value, str | list | dict):
        yield from (Bound((_SIZES[type(value)], path), sign, Fraction(len(value))) for sign in (1, -1))
    if isinstance(value, str):
        yield Among(path, frozenset([value]))
        yield from (one.condition for one in demands if _is_matched(one.condition, path, value))
    elif type(value) in (int, float):
        with suppress(ValueError):  # It is not finite.
            yield Among(path, frozenset([Fraction(str(value))]))


def _is_matched(condition: Condition, path: str, text: str) -> bool:
    match condition:
        case Opaque(("pattern", subject, str(pattern))) if subject == path:
            with suppress(Unenforceable):
                return bool(pl.select(matches(pl.lit(text), pattern)).item())
    return False
