"""Values as a violation's message shows them: short, printable, and never personal."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import polars as pl

from headrace.contracts.odcs.properties import FrameField
from headrace.contracts.sql.times import on_calendar
from headrace.core.errors import Finding

_VALUE_LENGTH = 40
_TEXT_LENGTH = 120
_VALUES_SHOWN = 4


def brief(text: str) -> str:
    """A contract's own words, on one line and cut to length."""
    text = " ".join(text.split())
    return text if len(text) <= _TEXT_LENGTH else text[: _TEXT_LENGTH - 1] + "…"


def about(field: FrameField, personal: Collection[str], complaint: str) -> pl.Expr:
    """`-3.50 is below the minimum 0`, or `the value is ...` where it may not be shown."""
    if not _showable(field, personal):
        return pl.lit(f"the value {brief(complaint)}")
    return _shown(field) + pl.lit(f" {brief(complaint)}")


def about_check(check: str, fields: Sequence[FrameField], personal: Collection[str]) -> pl.Expr:
    """`a < b does not hold: a = 2, b = 1`. Beside a personal value, any other could give it away."""
    opening = f"{brief(check)} does not hold"
    if any(inner.path in personal for field in fields for inner in field.beneath()):
        return pl.lit(opening)
    showable = [field for field in fields if _showable(field, personal)][:_VALUES_SHOWN]
    values = [pl.lit(f"{field.path[-_VALUE_LENGTH:]} = ") + _shown(field) for field in showable]
    return pl.lit(f"{opening}: ") + pl.concat_str(values, separator=", ") if values else pl.lit(opening)


def _showable(field: FrameField, personal: Collection[str]) -> bool:
    """Records, arrays and bytes are never shown, so nothing personal leaves inside one."""
    return field.path not in personal and not field.dtype.is_nested() and field.dtype != pl.Binary


def _shown(field: FrameField) -> pl.Expr:
    column = field.column
    if field.dtype == pl.String:
        start = column.str.head(_VALUE_LENGTH).str.replace_all(r"[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]", "\ufffd")
        end = pl.when(column.str.len_chars() > _VALUE_LENGTH).then(pl.lit('…"')).otherwise(pl.lit('"'))
        text = pl.lit('"') + start + end
    elif field.dtype.is_temporal():
        number = column.to_physical().cast(pl.String) + pl.lit(" (off the calendar)")
        text = on_calendar(column, field.dtype).dt.to_string(_spelling(field.dtype)).fill_null(number)
    else:
        text = column.cast(pl.String)
    return text.fill_null("null")


def _spelling(dtype: pl.DataType) -> str:
    if isinstance(dtype, pl.Datetime):
        return "%Y-%m-%dT%H:%M:%S%.f" + ("Z" if dtype.time_zone else "")
    return "%Y-%m-%d" if dtype == pl.Date else "%H:%M:%S%.f"


Severity = Literal["error", "warning", "info"]

#: A column that rules may read beside the record's own: its first arrival, in milliseconds.
ARRIVED = "#arrived"


@dataclass(frozen=True, eq=False)
class Rule:
    """`broken` and `message` read the frame of `field.scope`, row by row, and raise for no value.

    Where `broken` is null, the row passes.
    """

    name: str
    field: FrameField
    broken: pl.Expr
    message: pl.Expr
    severity: Severity = "error"


@dataclass(frozen=True)
class Transitions:
    """The moves that one field may make within a home key. States are spelt as keys are."""

    name: str
    path: str
    first: frozenset[str]
    moves: frozenset[tuple[str, str]]
    lifetime_ms: int
    severity: Severity
    #: Every state that it names, with the place where it first does.
    states: Mapping[str, Finding]
