"""What a rule asks, in a form that has no spelling, so that two rules can be ordered.

As in SQL, a record fails a condition only where that is false; null passes.

A SQL check as a condition: the same for every spelling of it.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import sqlglot
from sqlglot import exp

from headrace.contracts.odcs.properties import FrameField, RecordLayout
from headrace.contracts.rules.check import field_named


@dataclass(frozen=True)
class Bound:
    """`sign` is 1 for a lower bound and -1 for an upper one."""

    subject: Hashable
    sign: int
    limit: Fraction
    strict: bool = False


@dataclass(frozen=True)
class Among:
    subject: Hashable
    values: frozenset[Fraction | str]


@dataclass(frozen=True)
class Multiple:
    subject: Hashable
    step: Fraction


@dataclass(frozen=True)
class Present:
    subject: Hashable
    wanted: bool = True


@dataclass(frozen=True)
class Opaque:
    """Comparable only with its equal. It passes when any field of `excused_by` is null."""

    form: Hashable
    excused_by: frozenset[str] = frozenset()


@dataclass(frozen=True)
class AllOf:
    parts: frozenset[Condition]


@dataclass(frozen=True)
class AnyOf:
    parts: frozenset[Condition]


Condition = Bound | Among | Multiple | Present | Opaque | AllOf | AnyOf


def bound(subject: Hashable, sign: int, limit: Fraction, strict: bool, *, whole: bool) -> Bound:
    """For whole numbers, `> 0` is `>= 1`."""
    if not whole:
        return Bound(subject, sign, limit, strict)
    return Bound(
        subject, sign, Fraction(sign * (math.floor(sign * limit) + 1 if strict else math.ceil(sign * limit)))
    )


def all_of(parts: Iterable[Condition]) -> AllOf:
    return AllOf(frozenset(inner for part in parts for inner in conjuncts(part)))


def conjuncts(condition: Condition) -> Collection[Condition]:
    return condition.parts if isinstance(condition, AllOf) else (condition,)


def implies(known: Condition, wanted: Condition) -> bool:
    """Whether all that passes `known` is sure to pass `wanted`. False also where that cannot be told."""
    if known == wanted or (isinstance(known, AllOf) and wanted in known.parts):
        return True
    if isinstance(wanted, AllOf):
        return all(implies(known, part) for part in wanted.parts)
    if isinstance(known, AnyOf):
        return all(implies(part, wanted) for part in known.parts)
    if isinstance(known, AllOf) and any(implies(part, wanted) for part in known.parts):
        return True
    if isinstance(wanted, AnyOf):
        return any(implies(known, part) for part in wanted.parts)
    return _follows(known, wanted)


def _follows(known: Condition, wanted: Condition) -> bool:
    match known, wanted:
        case Present(subject, False), Opaque(_, excused_by):
            return subject in excused_by
        case Present(subject, False), Bound(other) | Among(other) | Multiple(other):
            return subject == other or (isinstance(other, tuple) and other[1:] == (subject,))
        case Bound(subject, sign, limit, strict), Bound() if (subject, sign) == (wanted.subject, wanted.sign):
            return (sign * limit, strict) >= (sign * wanted.limit, wanted.strict)
        case Among(subject, values), Among(other, allowed):
            return subject == other and values <= allowed
        case Among(subject, values), Bound(_, sign):
            return all(not isinstance(v, str) and _follows(Bound(subject, sign, v), wanted) for v in values)
        case Multiple(subject, step), Multiple(other, smaller):
            return subject == other and step % smaller == 0
    return False


#: The sign of the bound that each puts on its left side, and whether it is strict.
_ORDERS = {exp.GT: (1, True), exp.GTE: (1, False), exp.LT: (-1, True), exp.LTE: (-1, False)}
_EITHER_WAY = (exp.EQ, exp.NEQ, exp.Add, exp.Mul, exp.And, exp.Or, exp.NullSafeEQ, exp.NullSafeNEQ)
#: These are null whenever an operand is.
_PASS_NULL_ON = (
    *_ORDERS,
    *(exp.EQ, exp.NEQ, exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Mod, exp.Neg, exp.Not, exp.Paren, exp.Abs),
    *(exp.Round, exp.Length, exp.Lower, exp.Upper, exp.Trim, exp.Like, exp.ILike, exp.RegexpLike),
)


class CheckNormalizer:
    """Of a check that has compiled. `paths` gathers the fields that it reads."""

    def __init__(self, field: FrameField, layout: RecordLayout) -> None:
        self._field, self._layout = field, layout
        self.paths: set[str] = set()

    def condition(self, sql: str) -> Condition:
        return self._condition(next(filter(None, sqlglot.parse(sql, read="duckdb"))))

    def _condition(self, node: Any) -> Condition:
        node = node.unnest()
        if isinstance(node, exp.And):
            return all_of(map(self._condition, node.flatten()))
        if isinstance(node, exp.Or):
            return AnyOf(frozenset(map(self._condition, node.flatten())))
        if isinstance(node, exp.Between) and not node.args.get("symmetric"):
            ends = (1, node.args["low"]), (-1, node.args["high"])
            return all_of(self._order(node.this, sign, False, end) for sign, end in ends)
        if type(node) in _ORDERS:
            return self._order(node.this, *_ORDERS[type(node)], node.expression)
        return self._presence(node) or self._among(node) or Opaque(self._form(node), self._excuses(node))

    def _order(self, left: Any, sign: int, strict: bool, right: Any) -> Condition:
        for subject, way, other in (left, sign, right), (right, -sign, left):
            if isinstance(limit := _constant(other), Fraction):
                whole = _is_column(subject) and self._named(subject).dtype.is_integer()
                condition = bound(self._form(subject), way, limit, strict, whole=whole)
                if _is_column(subject) or not (excuses := self._excuses(subject)):
                    return condition
                return AnyOf(frozenset([condition, *(Present(path, False) for path in excuses)]))
        sides = (self._form(left), self._form(right))[::sign]
        return Opaque(("above", strict, sides), self._excuses(left) | self._excuses(right))

    def _presence(self, node: Any) -> Condition | None:
        negated = isinstance(node, exp.Not)
        node = node.this.unnest() if negated else node
        if isinstance(node, exp.Is) and isinstance(node.expression, exp.Null):
            return Present(self._form(node.this), negated != bool(node.args.get("negate")))
        return None

    def _among(self, node: Any) -> Condition | None:
        if isinstance(node, exp.In):
            ways = [(node.this, node.expressions)]
        elif isinstance(node, exp.EQ):
            ways = [(node.this, [node.expression]), (node.expression, [node.this])]
        else:
            return None
        for subject, listed in ways:
            values = [value for value in map(_constant, listed) if value is not None]
            if values and len(values) == len(listed):
                return Among(self._form(subject), frozenset(values))
        return None

    def _form(self, node: Any) -> Hashable:
        if isinstance(node, list):
            return tuple(map(self._form, node))
        if not hasattr(node, "unnest"):
            return str(node).lower()
        if _is_column(node := node.unnest()):
            return self._named(node).path
        if (value := _constant(node)) is not None:
            return "constant", value, ""
        if isinstance(node, _EITHER_WAY):
            return node.key, frozenset([self._form(node.this), self._form(node.expression)])
        if isinstance(node, exp.In):
            return node.key, self._form(node.this), frozenset(map(self._form, node.expressions))
        return node.key, frozenset((key, self._form(part)) for key, part in node.args.items() if part)

    def _excuses(self, node: Any) -> frozenset[str]:
        if _is_column(node):
            return frozenset([self._named(node).path])
        if isinstance(node, exp.In):
            return self._excuses(node.this)
        operands = node.iter_expressions() if isinstance(node, _PASS_NULL_ON) else ()
        return frozenset().union(*map(self._excuses, operands))

    def _named(self, column: Any) -> FrameField:
        found = field_named([part.name for part in column.unnest().parts], self._field, self._layout)
        self.paths.add(found.path)
        return found


def _is_column(node: Any) -> bool:
    return isinstance(node.unnest(), exp.Column)


def _constant(node: Any) -> Fraction | str | None:
    node = node.unnest()
    if isinstance(node, exp.Neg) and isinstance(inner := _constant(node.this), Fraction):
        return -inner
    if isinstance(node, exp.Literal):
        return str(node.this) if node.is_string else Fraction(node.this)
    return None
