"""`check: total >= 0`: a SQL condition that each record must meet."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import polars as pl

from headrace.contracts.odcs.properties import FrameField, RecordLayout
from headrace.contracts.rules.rule import Rule, RuleDefinition, condition_message
from headrace.contracts.sql.compiler import compile_condition, match_name
from headrace.contracts.sql.terms import Term
from headrace.schemas.debezium.records import BEFORE


def compile_check(rule: RuleDefinition) -> Iterator[Rule]:
    sql, field, layout = rule.settings.text, rule.holder.field, rule.layout
    read: dict[str, FrameField] = {}
    sides = ("", "before.") if layout.has_before else ("",)
    zones = {side + path: zone for side in sides for path, zone in layout.timezones.items()}

    def resolve(names: Sequence[str]) -> Term:
        found = field_named(names, field, layout)
        read[found.path] = found
        return Term.read(found.column, found.dtype, zones.get(found.path, "UTC"))

    with rule.settings.reporting("the check cannot be used: "):
        try:
            holds = compile_condition(sql, resolve)
            _null_row(field, layout).select(holds)
        except pl.exceptions.PolarsError as error:
            raise ValueError(str(error).splitlines()[0]) from None
        if not read:
            raise ValueError("it names no field, so it would judge every record alike")
        applies = field.column.is_not_null() if field.children else field.parent_present
        personal = {side + path for side in sides for path in layout.personal}
        message = condition_message(sql, read.values(), personal)
        yield Rule(rule.name, field, applies & ~holds, message, rule.severity)


def field_named(names: Sequence[str], holder: FrameField, layout: RecordLayout) -> FrameField:
    """The field that a dotted name means in a check that is written under `holder`. Raises ValueError."""
    visible, side = _visible(holder, layout), names[0].lower()
    if (
        layout.has_before
        and names[1:]
        and side in ("before", "after")
        and side not in map(str.lower, visible)
    ):
        found, names = _look_up(names[1], layout.members(layout.properties[0].field)), names[1:]
        if side == "before":
            found = replace(found, path=f"before.{found.path}", column=pl.col(BEFORE + found.path))
    else:
        found = _look_up(names[0], visible)
    for name in names[1:]:
        if isinstance(found.dtype, pl.List):
            raise ValueError(f"{found.path} has many values; put the rule under its items")
        found = _look_up(name, layout.members(found))
    return found


def _look_up(name: str, fields: dict[str, FrameField]) -> FrameField:
    return fields[match_name(name, {known: field.path for known, field in fields.items()}, " here")]


def _visible(field: FrameField, layout: RecordLayout) -> dict[str, FrameField]:
    """The nearest name wins. An array's item sees its own fields and those of the whole record."""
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
            # An array of the record would be copied for each item.
            names = {name: one for name, one in layout.members(outer).items() if _has_no_array(one)} | names
        outer = outer.parent
    return ({"value": field} if field.path else {}) | names


def _has_no_array(field: FrameField) -> bool:
    return not any(isinstance(inner.dtype, pl.List) for inner in field.walk())


def _null_row(field: FrameField, layout: RecordLayout) -> pl.DataFrame:
    """One row of nulls in the field's scope, on which Polars reports an expression's type errors."""
    element = {field.scope.element_column: field.scope.item().dtype} if field.scope else {}
    columns = layout.properties[0].field.children
    earlier = {BEFORE + name: dtype for name, dtype in columns.items() if layout.has_before}
    return pl.DataFrame(schema=columns | earlier | element).clear(1)
