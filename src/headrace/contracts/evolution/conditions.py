"""What a rule asks, in a form that has no spelling, so that two rules can be ordered.

As in SQL, a record fails a condition only where that is false; null passes.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from fractions import Fraction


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
class Every:
    parts: frozenset[Condition]


@dataclass(frozen=True)
class Some:
    parts: frozenset[Condition]


Condition = Bound | Among | Multiple | Present | Opaque | Every | Some


def bound(subject: Hashable, sign: int, limit: Fraction, strict: bool, *, whole: bool) -> Bound:
    """For whole numbers, `> 0` is `>= 1`."""
    if not whole:
        return Bound(subject, sign, limit, strict)
    return Bound(
        subject, sign, Fraction(sign * (math.floor(sign * limit) + 1 if strict else math.ceil(sign * limit)))
    )


def every(parts: Iterable[Condition]) -> Every:
    return Every(frozenset(inner for part in parts for inner in conjuncts(part)))


def conjuncts(condition: Condition) -> Collection[Condition]:
    return condition.parts if isinstance(condition, Every) else (condition,)


def implies(known: Condition, wanted: Condition) -> bool:
    """Whether all that passes `known` is sure to pass `wanted`. False also where that cannot be told."""
    if known == wanted or (isinstance(known, Every) and wanted in known.parts):
        return True
    if isinstance(wanted, Every):
        return all(implies(known, part) for part in wanted.parts)
    if isinstance(known, Some):
        return all(implies(part, wanted) for part in known.parts)
    if isinstance(known, Every) and any(implies(part, wanted) for part in known.parts):
        return True
    if isinstance(wanted, Some):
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
