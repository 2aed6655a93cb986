"""Our own quality rule: a SQL condition that each record must meet."""

from collections.abc import Sequence

import polars as pl

from headrace.config.documents import suggestion
from headrace.contracts.odcs.node import YamlNode
from headrace.contracts.odcs.properties import FrameField, RecordLayout
from headrace.contracts.rules.rule import about_check
from headrace.contracts.sql.compiler import compile_condition
from headrace.contracts.sql.terms import Term


def check(sql: YamlNode, field: FrameField, layout: RecordLayout) -> tuple[pl.Expr, pl.Expr] | None:
    """Where the rule is broken, and its message; None if it was reported as faulty."""
    with sql.reporting("the check cannot be used: "):
        return _compile(sql.text, field, layout)
    return None


def _compile(sql: str, field: FrameField, layout: RecordLayout) -> tuple[pl.Expr, pl.Expr]:
    read: dict[str, FrameField] = {}

    def resolve(names: Sequence[str]) -> Term:
        found = field_named(names, field, layout)
        read[found.path] = found
        return Term.read(found.column, found.dtype, layout.timezones.get(found.path, "UTC"))

    try:
        holds = compile_condition(sql, resolve)
        field.blank().select(holds)
    except pl.exceptions.PolarsError as error:
        raise ValueError(str(error).splitlines()[0]) from None
    if not read:
        raise ValueError("it names no field, so it would judge every record alike")
    applies = field.column.is_not_null() if field.children else field.expected
    return applies & ~holds, about_check(sql, list(read.values()), layout.personal)


def field_named(names: Sequence[str], field: FrameField, layout: RecordLayout) -> FrameField:
    """What a dotted name means in a check that stands under `field`. Raises ValueError."""
    found = _named(names[0], _visible(field, layout))
    for name in names[1:]:
        if isinstance(found.dtype, pl.List):
            raise ValueError(f"{found.path} has many values; put the rule under its items")
        found = _named(name, layout.members(found))
    return found


def _visible(field: FrameField, layout: RecordLayout) -> dict[str, FrameField]:
    """The nearest name wins. Within an array's item, that is the item and the record's other fields."""
    names = layout.members(field)
    if field.is_element:
        names.setdefault("value", field)
        if field.parent and field.path.endswith("}"):
            names.setdefault("key", field.parent.entry("key"))
    outer = field.parent
    while outer is not None:
        if outer.scope is field.scope:
            names = layout.members(outer) | names
        elif outer.parent is None:
            # An array would be copied for each item.
            names = {name: each for name, each in layout.members(outer).items() if _is_flat(each)} | names
        outer = outer.parent
    return ({"value": field} if field.path else {}) | names


def _is_flat(field: FrameField) -> bool:
    return not any(isinstance(inner.dtype, pl.List) for inner in field.beneath())


def _named(name: str, fields: dict[str, FrameField]) -> FrameField:
    """Case does not matter, as in SQL, unless two fields differ only by it."""
    alike = {field.path: field for known, field in fields.items() if known.lower() == name.lower()}
    if name in fields or len(alike) == 1:
        return fields.get(name) or alike.popitem()[1]
    hint = suggestion(name, fields) or "; if it is text, put it in single quotes"
    raise ValueError(f"there is no field {name} here{hint}")
