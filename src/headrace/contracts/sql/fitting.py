"""A value of SQL as the stored column of a field, in the rows where it plainly fits the field's type."""

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from headrace.contracts.sql.exact import Ratio
from headrace.contracts.sql.terms import DAY, Term
from headrace.schemas.model.column_resolution import repeated
from headrace.schemas.model.columns import Array
from headrace.schemas.model.types import COLUMN_DIGITS, Type

#: A float tells apart all numbers of this many digits.
_FLOAT_DIGITS = 15


def fitted(term: Term, node: Type, frame: pl.DataFrame) -> tuple[Array, NDArray[np.intp]]:
    """The column, and the other rows. Converting their values one by one tells whether they fit after all."""
    column, target = repeated(node, None, len(frame)), node.present
    if (values := _values(term, target, frame)) is None:
        return column, np.arange(len(frame))
    fits = values.is_not_null()
    if node.nullable and values.has_nulls():
        fits |= _computed(frame, term.column)[0].is_null()
    if term.fault is not None:
        fits &= ~_computed(frame, term.fault)[0].fill_null(False)
    if values.dtype == pl.Int128:
        values = values.cast(pl.Decimal(COLUMN_DIGITS, 0) if target.logical == "decimal" else pl.Int64)
    made = values.to_arrow()
    made = made.view(column.type) if pa.types.is_decimal(made.type) else made.cast(column.type)
    return made, np.flatnonzero(~fits.to_numpy())


def _values(term: Term, target: Type, frame: pl.DataFrame) -> pl.Series | None:
    """Null where it may not fit; None if that is so for every row."""
    is_exact = target.kind in ("int", "long") or 0 < target.precision <= COLUMN_DIGITS
    match term.kind, target.meaning or target.kind:
        case ("text", "string") | ("boolean", "boolean"):
            return _computed(frame, term.column)[0]
        case "text", "enum":
            (texts,) = _computed(frame, term.column.cast(pl.String))
            return _where(texts, texts.is_in(target.symbols))
        case "float" | "number", "float" | "double":
            floats = _floats(term, frame).cast(pl.Float32 if target.kind == "float" else pl.Float64)
            return _where(floats, floats.is_finite())
        case "float", "int" | "long" | "decimal" if is_exact and target.scale <= _FLOAT_DIGITS:
            floats, unit = _floats(term, frame), 10.0**target.scale
            whole = (floats * unit).round()
            exact = pl.Series(whole.to_numpy() / unit) == floats  # Polars would multiply by a reciprocal.
            return _bounded(
                whole.cast(pl.Int128, strict=False), exact & (whole.abs() < 10**_FLOAT_DIGITS), target
            )
        case "number", _ if is_exact:
            top, bottom = _parts(term.exact * Ratio.of(10**target.scale), frame)
            return _bounded(whole := top // bottom, whole * bottom == top, target)
    moment = "timestamp" if term.is_instant else "local-timestamp" if term.kind == "timestamp" else term.kind
    if isinstance(term.value, Ratio) and moment == target.meaning:
        top, bottom = _parts(term.value * Ratio.of(target.ticks), frame)
        return _bounded(top // bottom // (DAY if moment == "date" else 1), True, target)
    return None


def _floats(term: Term, frame: pl.DataFrame) -> pl.Series:
    if not isinstance(term.value, Ratio):
        return _computed(frame, term.value)[0].cast(pl.Float64)
    top, bottom = (
        _where(part, part.abs() < 10**_FLOAT_DIGITS).cast(pl.Float64) for part in _parts(term.value, frame)
    )
    return pl.Series(top.to_numpy() / bottom.to_numpy())


def _parts(ratio: Ratio, frame: pl.DataFrame) -> list[pl.Series]:
    return _computed(
        frame, *(part.column().cast(pl.Int128, strict=False) for part in (ratio.top, ratio.bottom))
    )


def _computed(frame: pl.DataFrame, *expressions: pl.Expr) -> list[pl.Series]:
    named = {f"#{index}": one for index, one in enumerate(expressions)}
    return frame.lazy().with_columns(**named).select(*named).collect().get_columns()


def _bounded(numbers: pl.Series, fits: pl.Series | bool, target: Type) -> pl.Series:
    least, most = (pl.lit(end, pl.Int128) for end in target.bounds)
    return _where(numbers, numbers.is_between(least, most) & fits)


def _where(values: pl.Series, fits: pl.Series) -> pl.Series:
    return pl.select(pl.when(fits).then(values)).to_series()
