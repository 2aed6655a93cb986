"""Comparison, arithmetic and CASE on terms. Each raises ValueError for types that do not go together."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np
import polars as pl

from headrace.contracts.sql.exact import BoundedInt, Operator, Ratio, align
from headrace.contracts.sql.terms import DAY, MOMENTS, NUMBERS, Term, in_numpy, nearest_float, require_small
from headrace.contracts.sql.times import read_like, same_clock

NULL = Term("null", pl.lit(None))
_EXACT_NULL = Ratio(BoundedInt(pl.lit(None, pl.Int64), 0))
_SIGNS: dict[str, Operator] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": operator.mod,
}
_RESULTS = {
    **{("number", sign, "number"): "number" for sign in _SIGNS},
    **{(kind, sign, "interval"): "timestamp" for kind in MOMENTS for sign in "+-"},
    **{(kind, sign, "interval"): kind for kind in ("time", "interval") for sign in "+-"},
    **{(kind, "-", other): "interval" for kind in MOMENTS for other in MOMENTS},
    **{("interval", sign, "number"): "interval" for sign in "*/"},
    ("time", "-", "time"): "interval",
    ("number", "*", "interval"): "interval",
    ("interval", "/", "interval"): "number",
}


def compare(how: Operator, left: Term, right: Term) -> pl.Expr:
    """NaN equals nothing, and is neither above nor below anything."""
    if "null" in (left.kind, right.kind):
        return pl.lit(None, pl.Boolean)
    if left.kind == "float" and right.kind == "number" and right.fixed is not None:
        return _compare_float(how, left.column, nearest_float(right.fixed, left.dtype))
    left, right = _coerced(left, right), _coerced(right, left)
    if _family(left) != _family(right) or left.kind in ("array", "record"):
        raise ValueError(f"cannot compare {left.kind} with {right.kind}; mend it or add a CAST")
    if isinstance(left.value, Ratio):
        return left.exact.compare(how, right.exact)
    result: pl.Expr = how(left.column, right.column)
    if left.kind != "float":
        return result
    odd = left.column.is_nan() | right.column.is_nan()
    return pl.when(result.is_not_null()).then(result | odd if how is operator.ne else result & ~odd)


def among(term: Term, options: Sequence[Term]) -> pl.Expr:
    """SQL's IN. A long list of constants costs one look-up."""
    if term.kind == "text" and all(option.literal is not None for option in options):
        return term.column.is_in(pl.Series([option.literal for option in options], dtype=pl.String).implode())
    if term.kind == "number" and all(one.kind == "number" and one.fixed is not None for one in options):
        top, bottom = term.exact.top, term.exact.bottom.value
        if isinstance(bottom, int) and top.bound < 2**127:
            scaled = [(option.fixed or Fraction()) * bottom for option in options]
            possible = [int(one) for one in scaled if one.denominator == 1 and abs(one) <= top.bound]
            return top.column(2**63).is_in(pl.Series(possible, dtype=pl.Int128).implode())
    return pl.any_horizontal(pl.lit(False), *(compare(operator.eq, term, option) for option in options))


def compute(sign: str, left: Term, right: Term) -> Term:
    """`left sign right`; null where it divides by zero."""
    if {left.kind, right.kind} <= set(NUMBERS) and "float" in (left.kind, right.kind):
        return Term("float", _compute_floats(sign, left.floating(), right.floating()))
    if sign == "+" and right.kind in MOMENTS:
        left, right = right, left
    if left.kind == "date" and right.kind == "number" and sign in "+-":
        return replace(compute(sign, left, Term("interval", right.exact * Ratio.of(DAY))), kind="date")
    left, right = _coerced(left, right), _coerced(right, left)
    kind = _RESULTS.get((left.kind, sign, right.kind))
    if kind is None:
        hint = "; write a length of time like INTERVAL '5 minutes'" if left.kind in MOMENTS else ""
        raise ValueError(f"cannot compute {left.kind} {sign} {right.kind}{hint}")
    result = _SIGNS[sign](left.exact, right.exact)
    if left.kind == right.kind == "date":
        return Term("number", result / Ratio.of(DAY))
    return Term(kind, result, zone=left.zone, is_instant=left.is_instant and kind == "timestamp")


def choose(condition: pl.Expr, yes: Term, no: Term) -> Term:
    """`yes` where the condition is true, else `no`. Only the branch that is taken can fail to compute."""

    def pick(left: pl.Expr | bool, right: pl.Expr | bool) -> pl.Expr:
        return pl.when(condition).then(left).otherwise(right)

    def pick_integer(left: BoundedInt, right: BoundedInt) -> BoundedInt:
        bound = max(left.bound, right.bound)
        return BoundedInt(pick(left.column(bound), right.column(bound)), bound)

    faults = [False if side.fault is None else side.fault for side in (yes, no)]
    fault = None if yes.fault is None and no.fault is None else pick(*faults)
    yes, no = _coerced(yes, no), _coerced(no, yes)
    if _family(yes) != _family(no) or yes.kind in ("array", "record"):
        raise ValueError(f"cannot choose between {yes.kind} and {no.kind}; give every branch one type")
    value: pl.Expr | Ratio
    if not isinstance(yes.value, Ratio):
        value = pick(yes.column, no.column)
    elif all(isinstance(side.exact.bottom.value, int) for side in (yes, no)):
        tops, bottom = align([yes.exact, no.exact])
        value = Ratio(pick_integer(*tops), bottom)
    else:
        top = pick_integer(yes.exact.top, no.exact.top)
        value = Ratio(top, pick_integer(yes.exact.bottom, no.exact.bottom))
    kind = yes.kind if yes.kind == no.kind else "timestamp"
    dtype = yes.dtype if yes.dtype == no.dtype else None
    return require_small(replace(yes, kind=kind, value=value, dtype=dtype, literal=None, fault=fault))


def _compare_float(how: Operator, column: pl.Expr, limit: float) -> pl.Expr:
    """Polars orders NaN above every number."""
    result: pl.Expr = how(column, limit)
    return result & column.is_not_nan() if how in (operator.gt, operator.ge) else result


def _family(term: Term) -> str:
    return "timestamp" if term.kind in MOMENTS else term.kind


def _coerced(term: Term, other: Term) -> Term:
    """`term`, converted to the type of `other` where SQL does that implicitly."""
    if term.kind == "null":
        return replace(other, value=_EXACT_NULL if isinstance(other.value, Ratio) else term.value)
    if term.literal is not None and other.kind in (*MOMENTS, "time"):
        return read_like(term.literal, other)
    if term.kind in MOMENTS and other.kind in MOMENTS:
        return same_clock(term, other)
    if term.kind == "number" and other.kind == "float":
        fixed = term.fixed
        if fixed is None:
            return Term("float", term.floating())
        return Term("float", pl.lit(nearest_float(fixed, other.dtype)), other.dtype)
    return term


def _compute_floats(sign: str, left: pl.Expr, right: pl.Expr) -> pl.Expr:
    if sign in "/%":
        return in_numpy(np.divide if sign == "/" else np.fmod, left, pl.when(right != 0).then(right))
    result: pl.Expr = _SIGNS[sign](left, right)
    return result
