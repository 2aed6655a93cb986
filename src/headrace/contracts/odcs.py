"""Reads a contract in the Open Data Contract Standard, version 3."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import polars as pl

from headrace.contracts.compiler import Compiled, compile_rules
from headrace.contracts.consumers import declared_consumers
from headrace.contracts.contract import Contract, Rule, Transitions
from headrace.contracts.fields import Field
from headrace.contracts.layout import Layout
from headrace.contracts.levels import retention, service_levels
from headrace.contracts.objectives import Objective
from headrace.contracts.owners import Responsible, responsible
from headrace.contracts.parts import Part, Report
from headrace.contracts.personal import personal_paths
from headrace.contracts.policy import unknown_fields
from headrace.contracts.properties import bind
from headrace.contracts.standard import conform
from headrace.documents import Document
from headrace.errors import InvalidFiles


def load_contract(
    document: Document,
    record: str,
    columns: pl.Schema,
    recursions: Mapping[str, str] = {},
    personal: Collection[str] = (),
) -> Contract:
    """The contract for the Avro record with that full name. Raises InvalidFiles with every fault."""
    report = Report(document)
    contract = conform(version_three(Part(report, document.data)))
    properties = bind(_schema_object(contract["schema"], record), Field.record(columns))
    layout = Layout(properties, personal_paths(contract, properties, recursions, personal))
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


def owner_of(contract: Part) -> Responsible:
    return responsible(contract, Responsible(_owner(contract["team"])))


def _told_apart(placed: list[tuple[Compiled, Part | None]]) -> Iterator[tuple[Compiled, Part | None]]:
    """A breach goes by its objective's name, so a second `nullValues` becomes `nullValues-2`."""
    seen: Counter[str] = Counter()
    for rule, part in placed:
        if isinstance(rule, Objective):
            seen[rule.name] += 1
            rule = replace(rule, name=f"{rule.name}-{seen[rule.name]}") if seen[rule.name] > 1 else rule
        yield rule, part


def version_three(contract: Part) -> Part:
    """Another version has other keys, so nothing more is said of it."""
    version = contract["apiVersion"]
    if version and not re.fullmatch(r"v3\.\d+\.\d+", version.text):
        message = f"apiVersion {version.text} is not version 3 of the standard; write one like v3.2.0"
        if not version.text.lstrip("v").startswith("3"):
            raise InvalidFiles([contract.report.document.finding(version.location, message)])
        version.fault(message)
    return contract


def _schema_object(schema: Part, record: str) -> Part:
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


def _named_for(objects: list[Part], record: str) -> list[Part]:
    """By the full name if any has it, else by the short one."""
    for name in (record.lower(), record.rpartition(".")[2].lower()):
        for key in ("physicalName", "name"):
            if found := [each for each in objects if each[key] and each[key].text.lower() == name]:
                return found
    return []


def _owner(team: Part) -> str | None:
    """The member who is the owner now, else the team. In 3.0 a team is just the list of its members."""
    members = (member for member in team.entries() or team["members"].entries() if not member["dateOut"])
    owners = (member["username"] for member in members if "owner" in member["role"].text.lower())
    owner: str | None = next(owners, team["name"]).value
    return owner
