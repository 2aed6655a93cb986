"""Lints a contract that has no Avro schema beside it, by the types that it gives its own fields."""

from dataclasses import replace

import polars as pl

from headrace.contracts.compiler import compile_rules
from headrace.contracts.consumers import declared_consumers
from headrace.contracts.fields import Field
from headrace.contracts.layout import Layout
from headrace.contracts.levels import retention, service_levels
from headrace.contracts.odcs import owner_of, version_three
from headrace.contracts.parts import Part, Report
from headrace.contracts.policy import unknown_fields
from headrace.contracts.properties import Property, bind
from headrace.contracts.standard import conform
from headrace.documents import Document

_MOMENT = pl.Datetime("us", "UTC")
_DTYPES: dict[str, pl.DataType] = {
    "integer": pl.Int64(),
    "number": pl.Float64(),
    "boolean": pl.Boolean(),
    "date": _MOMENT,
    "timestamp": _MOMENT,
    "time": pl.Time(),
    "vector": pl.List(pl.Float64),
}
_NUMERIC = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_WHATEVER_THE_TYPES = ("not valid SQL", "only on its own record")


def lint_alone(document: Document) -> tuple[Report, str | None]:
    """Its faults and what is not enforced, and its owner. Raises InvalidFiles for another standard."""
    report = Report(document)
    contract = conform(version_three(Part(report, document.data)))
    list(service_levels(contract))
    retention(contract)
    objects = contract["schema"].entries()
    for whole in objects:
        properties = bind(whole, Field.record(pl.Schema(_columns(whole))))
        layout, before = Layout(list(map(_keyless_if_vague, properties)), frozenset()), len(report.faults)
        compile_rules(layout)
        if not all(prop.part["logicalType"] for prop in properties[1:]):
            report.faults[before:] = [one for one in report.faults[before:] if _is_sure(one[1].message)]
        if len(objects) == 1:
            unknown_fields(contract, layout)
            declared_consumers(contract, layout)
    return report, owner_of(contract).owner


def _keyless_if_vague(prop: Property) -> Property:
    """Tools that export a table call a column of a type they do not know an object, even a key."""
    part = prop.part
    if not (prop.field.children and part["primaryKey"].value) or part["properties"]:
        return prop
    part["primaryKey"].unenforced(f"{prop.field.path} is an object, and a key must be a single value")
    return replace(prop, part=part.holding(part.value | {"primaryKey": False}))


def _is_sure(message: str) -> bool:
    """With a type left to the schema, a check that seems to misuse the field may be right."""
    return not message.startswith("the check") or any(words in message for words in _WHATEVER_THE_TYPES)


def _columns(holder: Part) -> dict[str, pl.DataType]:
    named = ((part["physicalName"] or part["name"], part) for part in holder["properties"].entries())
    return {name.text: _dtype(part) for name, part in named if name}


def _dtype(part: Part) -> pl.DataType:
    kind = part["logicalType"].text
    if kind == "map" or part["map"]:
        return pl.List(pl.Struct({side: _dtype(part["map"][side]) for side in ("key", "value")}))
    if kind == "array" or (part["items"] and not kind):
        return pl.List(_dtype(part["items"]))
    if kind == "object" or (part["properties"] and not kind):
        required = [name.text for name in part["logicalTypeOptions"]["required"].entries()]
        return pl.Struct(_columns(part) or dict.fromkeys(required or [""], pl.String()))
    bounds = [part["logicalTypeOptions"][key].value for key in _NUMERIC if part["logicalTypeOptions"][key]]
    if bounds and not kind:
        return _MOMENT if isinstance(bounds[0], str) else pl.Float64()
    return _DTYPES.get(kind, pl.String())
