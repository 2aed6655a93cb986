"""The `implementation` of a quality rule under `engine: headrace`: which kind it is, and its settings.

Turns what a contract says of each field into rules, and notes what no rule can hold.
"""

from collections.abc import Iterator
from typing import get_args

import polars as pl

from headrace.config.documents import suggestion
from headrace.contracts.odcs.node import YamlNode, known_keys, unfolded
from headrace.contracts.odcs.properties import FrameField, Property, RecordLayout
from headrace.contracts.rules.arrival import timeliness
from headrace.contracts.rules.check import check
from headrace.contracts.rules.metrics import Test, metric, metric_name
from headrace.contracts.rules.objectives import Objective, ObjectiveKind, expectation, window_rule
from headrace.contracts.rules.options import constraints, one_of
from headrace.contracts.rules.rule import Rule, Severity, Transitions, about, brief
from headrace.contracts.rules.transitions import transitions

RECORD_KINDS = ("check", "transitions", "arrival")
_WINDOW_KINDS = tuple(kind for kind in get_args(ObjectiveKind) if kind not in ("metric", "expectation"))


def implementation_of(rule: YamlNode) -> YamlNode | None:
    """The part under the one key that names the kind; None if it was reported as faulty."""
    whole = unfolded(rule["implementation"])
    kinds = known_keys(whole, RECORD_KINDS + _WINDOW_KINDS)
    if len(kinds) > 1:
        whole[kinds[1]].fault(f"the rule already has {kinds[0]}; give {kinds[1]} a rule of its own")
    elif kinds and (kinds != ["check"] or isinstance(whole["check"].value, str)):
        return whole[kinds[0]]
    elif whole and not whole.is_faulty:
        whole.fault("implementation needs a SQL condition; write it like {check: total >= 0}")
    return None


_ENGINE = "headrace"
_EXPECTATIONS = "greatExpectations"

Compiled = Rule | Transitions | Objective


def compile_rules(layout: RecordLayout) -> list[tuple[Compiled, YamlNode | None]]:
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


def _check_ids(layout: RecordLayout) -> None:
    ids = (rule["id"] for prop in layout.properties for rule in prop.part["quality"].entries() if rule["id"])
    first: dict[str, YamlNode] = {}
    for part in sorted(ids, key=lambda part: part.line):
        if first.setdefault(part.text, part) is not part:
            part.fault(f"the rule id {part.text} is already used on line {first[part.text].line}; rename one")


def _required(layout: RecordLayout) -> Iterator[Rule]:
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


def _required_by(prop: Property, layout: RecordLayout, keys: set[str]) -> Iterator[FrameField]:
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


def _built_in(prop: Property, layout: RecordLayout) -> Iterator[Rule]:
    if entries := prop.part["enum"].entries():
        holds, complaint = one_of(prop, [entry["value"] for entry in entries])
        yield Rule("enum", prop.field, ~holds, about(prop.field, layout.personal, complaint))
    for name, holds, complaint in constraints(prop):
        yield Rule(name, prop.field, ~holds, about(prop.field, layout.personal, complaint))


def _note_unenforced(prop: Property, layout: RecordLayout) -> None:
    if prop.part["unique"].value and (prop.field.path,) != layout.primary_key:
        prop.part["unique"].unenforced(
            f"unique on {prop.field.path}; only the whole primary key is kept unique"
        )
    for relationship in prop.part["relationships"].entries():
        relationship.unenforced("a relationship needs other records")


def _quality(rule: YamlNode, prop: Property, layout: RecordLayout) -> Iterator[Compiled]:
    engine = rule["engine"].text.lower()
    if engine == _ENGINE:
        yield from _ours(rule, prop, layout)
    elif "".join(filter(str.isalpha, engine)) == _EXPECTATIONS.lower():
        yield from filter(None, [expectation(_name(rule, ""), rule, prop)])
    elif isinstance(test := _test(rule, prop, layout), Objective):
        yield test
    elif test:
        yield Rule(_name(rule, "check"), prop.field, *test, _severity(rule["severity"]))


def _ours(rule: YamlNode, prop: Property, layout: RecordLayout) -> Iterator[Compiled]:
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


def _name(rule: YamlNode, kind: str) -> str:
    return brief(rule["id"].value or rule["name"].value or metric_name(rule) or kind)


def _test(rule: YamlNode, prop: Property, layout: RecordLayout) -> Test | Objective | None:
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


def _severity(part: YamlNode) -> Severity:
    known: tuple[Severity, ...] = get_args(Severity)
    for severity in known:
        if not part or part.text.lower() == severity:
            return severity
    part.fault(
        f"severity cannot be {part.text}{suggestion(part.text, known) or '; use error, warning or info'}"
    )
    return "error"
