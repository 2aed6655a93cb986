"""A value of SQL as the stored column of a field, in the rows where it plainly fits the field's type."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from headrace.contracts.sql.exact import Ratio
from headrace.contracts.sql.terms import DAY, Term, in_numpy
from headrace.schemas.model.column_resolution import repeated
from headrace.schemas.model.columns import Array, stored_type
from headrace.schemas.model.types import COLUMN_DIGITS, Type

#: A float tells apart all numbers of this many digits.
_FLOAT_DIGITS = 15
#: The columns that are computed first: the value or its numerator, its denominator, and `Term.fault`.
_INPUTS = _VALUE, _BOTTOM, _FAULT = "#value", "#bottom", "#fault"


def fitted(term: Term, node: Type, frame: pl.DataFrame) -> tuple[Array, NDArray[np.intp]]:
    """The column, and the other rows. Converting their values one by one tells whether they fit after all."""
    target, fault = node.present, pl.lit(False) if term.fault is None else term.fault.fill_null(False)
    if target.is_text or (made := _made(term, target)) is None:
        return repeated(node, None, len(frame)), np.arange(len(frame))
    inputs = term.column, pl.lit(1), fault
    if isinstance(term.value, Ratio):
        ratio = term.value * Ratio.of(10**target.scale if term.kind == "number" else target.ticks)
        inputs = ratio.top.column(), ratio.bottom.column(), fault
    fits = pl.col("#").is_not_null() | (pl.col(_VALUE).is_null() & node.nullable)
    plan = frame.lazy().with_columns(map(pl.Expr.alias, inputs, _INPUTS)).with_columns(made.alias("#"))
    values, rest = plan.select("#", rest=~fits | pl.col(_FAULT)).collect()
    column, stored = values.to_arrow(), stored_type(target)
    return column.view(stored) if target.precision else column.cast(stored), np.flatnonzero(rest.to_numpy())


def _made(term: Term, target: Type) -> pl.Expr | None:
    """The stored value, or null where it may not fit. None if that is so for every row."""
    value, is_exact = pl.col(_VALUE), target.kind in ("int", "long") or 0 < target.precision <= COLUMN_DIGITS
    top, bottom = (pl.col(name).cast(pl.Int128, strict=False) for name in (_VALUE, _BOTTOM))
    moment = "timestamp" if term.is_instant else "local-timestamp" if term.kind == "timestamp" else term.kind
    match term.kind, target.meaning or target.kind:
        case ("text", "string") | ("boolean", "boolean"):
            return value
        case "text", "enum":
            return pl.when(value.cast(pl.String).is_in(target.symbols)).then(value)
        case "float" | "number", "float" | "double":
            if term.kind == "number":
                parts = (pl.when(one.abs() < 10**_FLOAT_DIGITS).then(one) for one in (top, bottom))
                value = in_numpy(np.divide, *(one.cast(pl.Float64) for one in parts))
            value = value.cast(pl.Float32 if target.kind == "float" else pl.Float64)
            return pl.when(value.is_finite()).then(value)
        case "float", "int" | "long" | "decimal" if is_exact and target.scale <= _FLOAT_DIGITS:
            whole = (value * (unit := pl.lit(10.0**target.scale))).round()
            exact = (in_numpy(np.divide, whole, unit) == value) & (whole.abs() < 10**_FLOAT_DIGITS)
            return _bounded(pl.when(exact).then(whole).cast(pl.Int128), target)
        case "number", _ if is_exact:
            is_whole = term.exact.bottom.bound == 1
            return _bounded(top if is_whole else pl.when(top % bottom == 0).then(top // bottom), target)
        case _, meaning if meaning == moment and isinstance(term.value, Ratio):
            return _bounded(top // bottom // (DAY if moment == "date" else 1), target)
    return None


def _bounded(number: pl.Expr, target: Type) -> pl.Expr:
    least, most = (pl.lit(end, pl.Int128) for end in target.bounds)
    within = pl.when(number.is_between(least, most)).then(number)
    return within.cast(pl.Decimal(COLUMN_DIGITS, 0) if target.precision else pl.Int64)
