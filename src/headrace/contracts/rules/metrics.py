"""The standard's library metrics: judged on each record when they allow no exception, else over a window."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import polars as pl

from headrace.config.documents import suggestion
from headrace.contracts.odcs.node import YamlNode
from headrace.contracts.odcs.properties import Property, RecordLayout
from headrace.contracts.rules.objectives import Objective, ObjectiveKind
from headrace.contracts.rules.options import constant, one_of, term_of
from headrace.contracts.rules.rule import about
from headrace.contracts.sql.operators import among
from headrace.contracts.sql.patterns import matches

Test = tuple[pl.Expr, pl.Expr]

_ARGUMENTS = {
    "nullValues": (),
    "missingValues": ("missingValues",),
    "invalidValues": ("validValues", "pattern"),
    "duplicateValues": ("properties",),
    "rowCount": (),
}
# The names that 3.0 contracts give under `rule`.
_OLD_NAMES = {"nullCheck": "nullValues", "validValues": "invalidValues", "duplicateCount": "duplicateValues"}


def metric_name(rule: YamlNode) -> str:
    name: str = rule["metric"].value or rule["rule"].value or ""
    return _OLD_NAMES.get(name, name)


def metric(title: str, rule: YamlNode, prop: Property, layout: RecordLayout) -> Test | Objective | None:
    """Where the rule is broken and its message, or an objective; None if faulty or not enforced."""
    name = metric_name(rule)
    if name not in _ARGUMENTS:
        rule["rule"].unenforced(f"{name} is not a metric of the standard{suggestion(name, _ARGUMENTS)}")
    elif not _is_complete(rule, name) or _is_deduplication(rule, prop, layout):
        return None
    elif name == "duplicateValues":
        rule.unenforced(f"{name} is measured over many records")
    elif name == "rowCount":
        return _over_a_window(title, rule, None)
    elif not prop.field.path:
        rule.fault(f"{name} is about one field; move the rule under a property")
    elif allows_none(rule):
        return _test(name, rule, prop, layout)
    elif prop.field.scope:
        rule.unenforced(f"a threshold on {name} inside an array or map; mustBe: 0 is enforced on each record")
    elif test := _test(name, rule, prop, layout):
        return _over_a_window(title, rule, test[0])
    return None


def _test(name: str, rule: YamlNode, prop: Property, layout: RecordLayout) -> Test | None:
    if name == "invalidValues":
        return _invalid(rule, prop, layout)
    return _missing(rule, prop, layout) if name == "missingValues" else _null(prop)


def _over_a_window(title: str, rule: YamlNode, counted: pl.Expr | None) -> Objective | None:
    bounds, unit = {each.key: each.value for each in _operators(rule)}, rule["unit"].text.lower()
    numbers = [one for limit in bounds.values() for one in (limit if isinstance(limit, list) else [limit])]
    if not numbers or any(type(one) not in (int, float) for one in numbers):
        rule.fault(f"{metric_name(rule)} needs a number to be compared with, without quotes or a unit")
    elif key := next((key for key, ends in bounds.items() if _is_empty_range(ends)), None):
        rule[key].fault(f"no value lies between the bounds of {key}; give the lower first, then a higher one")
    elif unit in ("", "row", "rows"):
        kind: ObjectiveKind = "volume" if counted is None else "metric"
        return Objective(title, kind, rule.place, bounds, "rows", counted=counted)
    elif unit in ("percent", "%") and counted is not None:
        return Objective(title, "metric", rule.place, bounds, "percent", counted=counted)
    else:
        rule.unenforced(f"{metric_name(rule)} cannot be measured in {unit}")
    return None


def _is_empty_range(ends: Any) -> bool:
    return isinstance(ends, list) and len(ends) == 2 and ends[0] >= ends[1]


def _operators(rule: YamlNode) -> list[YamlNode]:
    return [rule[key] for key in rule.value if key.startswith("must")]


def _is_complete(rule: YamlNode, name: str) -> bool:
    arguments = rule["arguments"]
    for key in (arguments.value or {}).keys() - set(_ARGUMENTS[name]):
        takes = f"; {name} takes {' or '.join(_ARGUMENTS[name]) or 'none'}"
        arguments[key].fault(f"unknown argument {key}{suggestion(str(key), _ARGUMENTS[name]) or takes}")
    for key in set(_ARGUMENTS[name]) & (arguments.value or {}).keys():
        if not isinstance(arguments[key].value, str if key == "pattern" else list):
            arguments[key].fault(f"{key} must be {'text' if key == 'pattern' else 'a list'}")
    if "mustBe" in rule.value and type(rule["mustBe"].value) not in (int, float):
        rule["mustBe"].fault("mustBe must be a number, without quotes or a unit")
    if rule["metric"] and not _operators(rule) and not rule.is_faulty:
        rule.fault(f"{name} needs something to be compared with; add mustBe: 0")
    return not rule.is_faulty


def allows_none(rule: YamlNode) -> bool:
    """Whether the only count that passes is zero."""
    in_rows = rule["unit"].text.lower() in ("", "row", "rows")
    tests: dict[str, Callable[[Any], bool]] = {
        "mustBe": lambda limit: limit == 0,
        "mustBeLessOrEqualTo": lambda limit: limit == 0 or (in_rows and 0 < limit < 1),
        "mustBeLessThan": lambda limit: in_rows and 0 < limit <= 1,
    }
    return all(each.key in tests and tests[each.key](each.value) for each in _operators(rule))


def _is_deduplication(rule: YamlNode, prop: Property, layout: RecordLayout) -> bool:
    """No duplicates of the primary key: the gate sees to that without a rule."""
    if metric_name(rule) != "duplicateValues" or not allows_none(rule):
        return False
    members = layout.members(prop.field)
    names = [name.text for name in rule["arguments"]["properties"].entries()]
    paths = {members[name].path if name in members else name for name in names} or {prop.field.path}
    return paths == set(layout.primary_key)


def _null(prop: Property) -> Test:
    return prop.field.expected & prop.field.column.is_null(), pl.lit("the value is null")


def _missing(rule: YamlNode, prop: Property, layout: RecordLayout) -> Test:
    """One list often serves many fields, so a value that this field cannot hold is passed over."""
    listed = rule["arguments"]["missingValues"]
    values = (listed or listed.holding([None, ""])).each()
    term, possible = term_of(prop), []
    for value in filter(None, values):
        with suppress(ValueError):
            possible.append(constant(value, term))
    column = prop.field.column
    missing = (column.is_not_null() & among(term, possible)) | (column.is_null() & (not all(values)))
    return prop.field.expected & missing, about(prop.field, layout.personal, "counts as missing")


def _invalid(rule: YamlNode, prop: Property, layout: RecordLayout) -> Test | None:
    values, pattern = rule["arguments"]["validValues"] or rule["validValues"], rule["arguments"]["pattern"]
    tests = [one_of(prop, values.each())] if values else []
    if pattern:
        with pattern.reporting():
            if prop.field.dtype != pl.String and not prop.field.dtype.is_numeric():
                raise ValueError(
                    f"a pattern needs text or a number, and {prop.field.path} is neither; remove it"
                )
            text = prop.field.column.cast(pl.String)
            tests.append((matches(text, pattern.text), f"does not match {pattern.text}"))
    elif not values:
        rule.fault("invalidValues needs to know what is valid; add arguments with validValues or a pattern")
    if not tests:
        return None
    complaint = " or ".join(complaint for _, complaint in tests)
    return ~pl.all_horizontal(holds for holds, _ in tests), about(prop.field, layout.personal, complaint)
