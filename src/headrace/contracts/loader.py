"""Reads a contract in the Open Data Contract Standard, version 3.

Lints a contract that has no Avro schema beside it, by the types that it gives its own fields.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import polars as pl

from headrace.config.documents import Document
from headrace.contracts.contract import Contract
from headrace.contracts.odcs.custom_properties import (
    Ownership,
    declared_consumers,
    responsible,
    unknown_fields,
)
from headrace.contracts.odcs.node import ContractFindings, YamlNode
from headrace.contracts.odcs.personal import personal_paths
from headrace.contracts.odcs.properties import FrameField, Property, RecordLayout, bind
from headrace.contracts.odcs.standard import conform
from headrace.contracts.rules.compiler import Compiled, compile_rules
from headrace.contracts.rules.objectives import Objective, retention, service_levels
from headrace.contracts.rules.rule import Rule, Transitions
from headrace.core.errors import InvalidFiles


def load_contract(
    document: Document,
    record: str,
    columns: pl.Schema,
    recursions: Mapping[str, str] = {},
    personal: Collection[str] = (),
) -> Contract:
    """The contract for the Avro record with that full name. Raises InvalidFiles with every fault."""
    report = ContractFindings(document)
    contract = conform(version_three(YamlNode(report, document.data)))
    properties = bind(_schema_object(contract["schema"], record), FrameField.record(columns))
    layout = RecordLayout(properties, personal_paths(contract, properties, recursions, personal))
    placed = list(_told_apart([*service_levels(contract), *compile_rules(layout)]))
    rules, unknown, kept = (
        [rule for rule, _ in placed],
        unknown_fields(contract, layout),
        retention(contract),
    )
    whole = responsible(properties[0].part, owner_of(contract))
    consumers = declared_consumers(contract, layout)
    owners = {rule.name: responsible(part, whole) for rule, part in placed if part}
    if report.faults:
        raise InvalidFiles(finding for _, finding in report.faults)
    return Contract(
        id=contract["id"].text,
        version=contract["version"].text,
        label=f"{contract['id'].text}@{contract['version'].text}",
        owner=_owner(contract["team"]),
        primary_key=layout.primary_key,
        partitioned=layout.partitioned,
        personal=layout.personal,
        timezones=layout.timezones,
        forbids_unknown=unknown == "forbid",
        drops_unknown=unknown == "drop",
        unenforced=tuple(sorted(set(report.unenforced))),
        source=contract,
        layout=layout,
        consumers=consumers,
        rules=tuple(rule for rule in rules if isinstance(rule, Rule)),
        transitions=tuple(rule for rule in rules if isinstance(rule, Transitions)),
        objectives=tuple(rule for rule in rules if isinstance(rule, Objective)),
        retention=kept,
        semantics={
            prop.field.path: said if isinstance(said := entry["value"].value, dict) else {"meaning": said}
            for prop in properties
            for entry in prop.part["customProperties"].entries()
            if entry["property"].value == "semantics"
        },
        owners={**owners, "": whole},
    )


def owner_of(contract: YamlNode) -> Ownership:
    return responsible(contract, Ownership(_owner(contract["team"])))


def _told_apart(placed: list[tuple[Compiled, YamlNode | None]]) -> Iterator[tuple[Compiled, YamlNode | None]]:
    """A breach goes by its objective's name, so a second `nullValues` becomes `nullValues-2`."""
    seen: Counter[str] = Counter()
    for rule, part in placed:
        if isinstance(rule, Objective):
            seen[rule.name] += 1
            rule = replace(rule, name=f"{rule.name}-{seen[rule.name]}") if seen[rule.name] > 1 else rule
        yield rule, part


def version_three(contract: YamlNode) -> YamlNode:
    """Another version has other keys, so nothing more is said of it."""
    version = contract["apiVersion"]
    if version and not re.fullmatch(r"v3\.\d+\.\d+", version.text):
        message = f"apiVersion {version.text} is not version 3 of the standard; write one like v3.2.0"
        if not version.text.lstrip("v").startswith("3"):
            raise InvalidFiles([contract.report.document.finding(version.location, message)])
        version.fault(message)
    return contract


def _schema_object(schema: YamlNode, record: str) -> YamlNode:
    objects = schema.entries()
    chosen = objects if len(objects) == 1 else _named_for(objects, record)
    if objects and len(chosen) != 1:
        if not any(each["name"].is_faulty for each in objects):
            count = "more than one" if chosen else "no"
            schema.fault(
                f"{count} schema object is named for the record {record}; give one that physicalName"
            )
        return schema.holding(None)
    for other in objects:
        if other is not chosen[0]:
            other.unenforced(f"{other['name'].text} describes another record than {record}")
    return chosen[0] if chosen else schema.holding(None)


def _named_for(objects: list[YamlNode], record: str) -> list[YamlNode]:
    """By the full name if any has it, else by the short one."""
    for name in (record.lower(), record.rpartition(".")[2].lower()):
        for key in ("physicalName", "name"):
            if found := [each for each in objects if each[key] and each[key].text.lower() == name]:
                return found
    return []


def _owner(team: YamlNode) -> str | None:
    """The member who is the owner now, else the team. In 3.0 a team is just the list of its members."""
    members = (member for member in team.entries() or team["members"].entries() if not member["dateOut"])
    owners = (member["username"] for member in members if "owner" in member["role"].text.lower())
    owner: str | None = next(owners, team["name"]).value
    return owner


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


def lint_without_schema(document: Document) -> tuple[ContractFindings, str | None]:
    """Its faults and what is not enforced, and its owner. Raises InvalidFiles for another standard."""
    report = ContractFindings(document)
    contract = conform(version_three(YamlNode(report, document.data)))
    list(service_levels(contract))
    retention(contract)
    objects = contract["schema"].entries()
    for whole in objects:
        properties = bind(whole, FrameField.record(pl.Schema(_columns(whole))))
        layout, before = (
            RecordLayout(list(map(_keyless_if_vague, properties)), frozenset()),
            len(report.faults),
        )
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


def _columns(holder: YamlNode) -> dict[str, pl.DataType]:
    named = ((part["physicalName"] or part["name"], part) for part in holder["properties"].entries())
    return {name.text: _dtype(part) for name, part in named if name}


def _dtype(part: YamlNode) -> pl.DataType:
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
