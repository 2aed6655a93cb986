"""Columns as text keys. Partitions and stored identities depend on this text, so it must never change."""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import polars as pl

from headrace.schemas.model.types import single


def column_at(path: str) -> pl.Expr:
    """The column at a path through records."""
    first, *rest = path.split(".")
    column = pl.col(first)
    for name in rest:
        column = column.struct.field(name)
    return column


def key_text(column: pl.Series) -> pl.Series:
    """Each value as a Java producer would write it as a text key. Null stays null."""
    dtype = column.dtype
    if dtype == pl.Time:
        return (column.to_physical() // 1000).cast(pl.String)
    if dtype.is_temporal():
        return column.to_physical().cast(pl.String)
    if dtype == pl.Binary:
        return column.bin.encode("hex")
    if dtype == pl.Float64:  # In this range, Polars writes the same shortest digits as Java does.
        others = (~column.abs().is_between(1e-3, 1e7, closed="left")).arg_true()
        return column.cast(pl.String).scatter(others, _each(column[others], lambda x: _float_text(x, False)))
    if dtype.is_float():
        return _each(column, lambda number: _float_text(number, dtype == pl.Float32))
    return column if dtype == pl.String else column.cast(pl.String)


def _each(column: pl.Series, text: Callable[[Any], str]) -> pl.Series:
    return pl.Series(column.name, [None if v is None else text(v) for v in column.to_list()], pl.String)


def _float_text(number: float, is_single: bool) -> str:
    """The fewest correctly rounded digits that give the number back, laid out as Java does."""
    if not math.isfinite(number):
        return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"
    if number == 0:
        return "0.0"
    read = single if is_single else float
    text = next(text for places in range(1, 17) if read(float(text := f"{number:.{places}e}")) == number)
    digits, _, exponent = text.partition("e")
    if -3 <= int(exponent) < 7:
        return _with_point(format(Decimal(text), "f"))
    return f"{_with_point(digits)}E{int(exponent)}"


def _with_point(digits: str) -> str:
    whole, _, fraction = digits.partition(".")
    return f"{whole}.{fraction.rstrip('0') or '0'}"
