"""Turns what a contract says of each field into rules, and notes what no rule can hold."""

from collections.abc import Iterator
from typing import get_args

import polars as pl

from headrace.contracts.checks import check
from headrace.contracts.contract import Rule, Severity, Transitions
from headrace.contracts.fields import Field
from headrace.contracts.implementation import RECORD_KINDS, implementation_of
from headrace.contracts.layout import Layout
from headrace.contracts.messages import about, brief
from headrace.contracts.metrics import Test, metric, metric_name
from headrace.contracts.objectives import Objective
from headrace.contracts.options import constraints
from headrace.contracts.parts import Part
from headrace.contracts.properties import Property
from headrace.contracts.timeliness import timeliness
from headrace.contracts.transitions import transitions
from headrace.contracts.values import one_of
from headrace.contracts.windows import expectation, window_rule
from headrace.documents import suggestion

_ENGINE = "headrace"
_EXPECTATIONS = "greatExpectations"

Compiled = Rule | Transitions | Objective


def compile_rules(layout: Layout) -> list[tuple[Compiled, Part | None]]:
    """The standard's keys first, then the quality rules, each of those with its place in the file."""
    _check_ids(layout)
    rules = list(_required(layout))
    for prop in layout.properties:
        rules += _built_in(prop, layout)
        _note_unenforced(prop, layout)
    return [(rule, None) for rule in rules] + [
        (rule, part)
        for prop in layout.properties
        for part in prop.part["quality"].entries()
        for rule in _quality(part, prop, layout)
    ]


def _check_ids(layout: Layout) -> None:
    ids = (rule["id"] for prop in layout.properties for rule in prop.part["quality"].entries() if rule["id"])
    first: dict[str, Part] = {}
    for part in sorted(ids, key=lambda part: part.line):
        if first.setdefault(part.text, part) is not part:
            part.fault(f"the rule id {part.text} is already used on line {first[part.text].line}; rename one")


def _required(layout: Layout) -> Iterator[Rule]:
    """A key is needed even when the record that holds it is optional."""
    keys = {*layout.primary_key, *layout.partitioned}
    fields = {field.path: field for prop in layout.properties for field in _required_by(prop, layout, keys)}
    for path, field in fields.items():
        missing = field.column.is_null()
        yield Rule(
            "required",
            field,
            missing if path in keys else field.expected & missing,
            pl.lit("the value is missing"),
        )


def _required_by(prop: Property, layout: Layout, keys: set[str]) -> Iterator[Field]:
    if prop.part["required"].value or prop.field.path in keys:
        yield prop.field
    for name in prop.options["required"].entries() if prop.field.children else ():
        members = layout.members(prop.field)
        if name.text in members:
            yield members[name.text]
        else:
            name.fault(
                f"{prop.field.path} has no field {name.text}{suggestion(name.text, members) or '; remove it'}"
            )


def _built_in(prop: Property, layout: Layout) -> Iterator[Rule]:
    if entries := prop.part["enum"].entries():
        holds, complaint = one_of(prop, [entry["value"] for entry in entries])
        yield Rule("enum", prop.field, ~holds, about(prop.field, layout.personal, complaint))
    for name, holds, complaint in constraints(prop):
        yield Rule(name, prop.field, ~holds, about(prop.field, layout.personal, complaint))


def _note_unenforced(prop: Property, layout: Layout) -> None:
    if prop.part["unique"].value and (prop.field.path,) != layout.primary_key:
        prop.part["unique"].unenforced(
            f"unique on {prop.field.path}; only the whole primary key is kept unique"
        )
    for relationship in prop.part["relationships"].entries():
        relationship.unenforced("a relationship needs other records")


def _quality(rule: Part, prop: Property, layout: Layout) -> Iterator[Compiled]:
    engine = rule["engine"].text.lower()
    if engine == _ENGINE:
        yield from _ours(rule, prop, layout)
    elif "".join(filter(str.isalpha, engine)) == _EXPECTATIONS.lower():
        yield from filter(None, [expectation(_name(rule, ""), rule, prop)])
    elif isinstance(test := _test(rule, prop, layout), Objective):
        yield test
    elif test:
        yield Rule(_name(rule, "check"), prop.field, *test, _severity(rule["severity"]))


def _ours(rule: Part, prop: Property, layout: Layout) -> Iterator[Compiled]:
    if not rule["type"].value and not rule["type"].is_faulty:
        rule["engine"].fault("a rule with an engine needs type: custom; add it")
    severity, settings = _severity(rule["severity"]), implementation_of(rule)
    if settings is None:
        return
    name = _name(rule, settings.key)
    if settings.key not in RECORD_KINDS:
        yield from filter(None, [window_rule(name, settings, prop, layout)])
    elif settings.key == "check" and (test := check(settings, prop.field, layout)):
        yield Rule(name, prop.field, *test, severity)
    elif settings.key == "arrival" and (timely := timeliness(settings, prop, layout)):
        yield Rule(name, timely[0].field, *timely[1], severity)
    elif settings.key == "transitions" and (moves := transitions(settings, prop, layout, name, severity)):
        yield moves


def _name(rule: Part, kind: str) -> str:
    return brief(rule["id"].value or rule["name"].value or metric_name(rule) or kind)


def _test(rule: Part, prop: Property, layout: Layout) -> Test | Objective | None:
    kind, engine = rule["type"].value, rule["engine"]
    if engine and (hint := suggestion(engine.text, [_ENGINE, _EXPECTATIONS], sure=True)):
        engine.fault(f"unknown engine {engine.text}{hint}")
    elif kind in ("text", "sql", "custom"):
        whose = f"a rule for {engine.text}" if engine else f"a {kind} rule"
        rule.unenforced(f"{whose}; to judge each record, write a check for engine: headrace")
    elif metric_name(rule):
        return metric(_name(rule, "check"), rule, prop, layout)
    elif rule.is_faulty:
        pass
    elif kind or any(key.startswith(("must", "query", "engine", "implem", "argum")) for key in rule.value):
        rule.fault("the rule does not say what to measure; add a metric, or its type")
    else:
        rule.unenforced("a rule in words only")
    return None


def _severity(part: Part) -> Severity:
    known: tuple[Severity, ...] = get_args(Severity)
    for severity in known:
        if not part or part.text.lower() == severity:
            return severity
    part.fault(
        f"severity cannot be {part.text}{suggestion(part.text, known) or '; use error, warning or info'}"
    )
    return "error"
