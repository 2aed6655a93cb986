"""Values that a contract writes out, read as the type of the field that they belong to."""

from collections.abc import Sequence

import polars as pl

from headrace.contracts.parts import Part
from headrace.contracts.properties import Property
from headrace.contracts.sql.clock import read_like
from headrace.contracts.sql.operators import among
from headrace.contracts.sql.terms import NUMBERS, Term


def term_of(prop: Property) -> Term:
    return Term.read(prop.field.column, prop.field.dtype, prop.zone or "UTC")


def constant(part: Part, like: Term) -> Term:
    """Raises ValueError if no value of that field could be this one."""
    if isinstance(part.value, list | dict):
        raise ValueError("expected a single value, not a list or a mapping")
    if like.kind == "text":
        return Term.text(part.text)
    if like.kind in NUMBERS:
        return Term.constant(part.number)
    if like.kind in ("timestamp", "date", "time"):
        return read_like(part.text, like)
    if like.kind == "boolean" and part.text.lower() in ("true", "false"):
        return Term("boolean", pl.lit(part.text.lower() == "true"))
    if like.kind == "bytes":
        return Term("bytes", pl.lit(part.text.encode()))
    raise ValueError(f"{part.text!r} is not a value of a field of type {like.kind}; remove it")


def one_of(prop: Property, values: Sequence[Part]) -> tuple[pl.Expr, str]:
    """Whether the field is one of `values`, and what to say if it is not. Null always is."""
    term, allowed = term_of(prop), []
    for value in filter(None, values):
        with value.reporting():
            allowed.append(constant(value, term))
    listed = ", ".join(value.text for value in values if value)
    return prop.field.column.is_null() | among(term, allowed), f"is not one of {listed}"
