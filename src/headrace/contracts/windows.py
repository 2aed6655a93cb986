"""Quality rules that are judged over a window: ours, and those for Great Expectations."""

from dataclasses import replace
from datetime import timedelta
from typing import Any

from pydantic.alias_generators import to_snake

from headrace.contracts.implementation import known_keys, length_ms, subject, unfolded
from headrace.contracts.layout import Layout
from headrace.contracts.levels import age_objective, percent, share_objective
from headrace.contracts.objectives import AT_LEAST, AT_MOST, Counterpart, Expectation, Kind, Objective
from headrace.contracts.parts import Part
from headrace.contracts.properties import Property
from headrace.durations import parse_duration

_WINDOW = ("window", "minRecords")
_KEYS: dict[Kind, tuple[str, ...]] = {
    "freshness": ("maxAge",),
    "frequency": ("maxGap",),
    "silentPartition": ("maxGap",),
    "quarantineAge": ("maxAge",),
    "completeness": ("minPercent", *_WINDOW),
    "violationRate": ("maxPercent", *_WINDOW),
    "availability": ("minPercent", "window"),
    "volume": ("min", "max", "window"),
    "reconciliation": ("with", "maxPercent", "field", "theirField", "delay", *_WINDOW),
}


def window_rule(name: str, settings: Part, holder: Property, layout: Layout) -> Objective | None:
    """None if it was reported as faulty."""
    kind = next(kind for kind in _KEYS if kind == settings.key)
    known_keys(settings, _KEYS[kind])
    if not settings.is_faulty:
        with settings.reporting(f"{kind}: "):
            return _windowed(_objective(name, kind, settings, holder, layout), settings)
    return None


def expectation(name: str, rule: Part, holder: Property) -> Objective | None:
    """Only the monitor loads Great Expectations, so only it can tell whether the arguments fit."""
    settings = unfolded(rule["implementation"])
    known_keys(settings, ("type", "kwargs", *_WINDOW))
    if not settings["type"] or not isinstance(settings["kwargs"].value, dict | None):
        settings.fault("write it like {type: expect_column_mean_to_be_between, kwargs: {min_value: 1}}")
        return None
    kind = to_snake(settings["type"].text)
    arguments = {_argument(key): value for key, value in (settings["kwargs"].value or {}).items()}
    if holder.field.path and kind.startswith("expect_column_") and "_pair_" not in kind:
        arguments.setdefault("column", holder.field.path)
    wanted = Expectation(kind, arguments)
    with settings.reporting():
        return _windowed(
            Objective(name or kind, "expectation", rule.place, {}, "", expectation=wanted), settings
        )
    return None


def _argument(key: Any) -> str:
    """The standard's examples spell `min_value` as `minValue`."""
    return str(key) if "_" in str(key) else to_snake(str(key))


def _objective(name: str, kind: Kind, settings: Part, holder: Property, layout: Layout) -> Objective:
    first = _KEYS[kind][0]
    if kind == "volume":
        bounds = {
            op: _count(settings[key]) for key, op in (("min", AT_LEAST), ("max", AT_MOST)) if settings[key]
        }
        if not bounds or bounds.get(AT_LEAST, 0) > bounds.get(AT_MOST, float("inf")):
            raise ValueError("give min, max, or both with min no higher than max")
        return Objective(name, kind, settings.place, bounds, "rows")
    if not settings[first]:
        raise ValueError(f"{first} is missing")
    if kind == "reconciliation":
        bound = {AT_MOST: percent(settings["maxPercent"])}
        other = _counterpart(settings, holder, layout)
        return Objective(name, kind, settings.place, bound, "percent", counterpart=other)
    if first.endswith("Percent"):
        return share_objective(name, kind, settings, settings[first])
    limit: timedelta = parse_duration(settings[first].text)
    return age_objective(name, kind, settings, limit)


def _counterpart(settings: Part, holder: Property, layout: Layout) -> Counterpart:
    sums = None
    if (settings["field"] or settings["theirField"] or holder.field.path) and (
        summed := subject(settings, holder, layout)
    ):
        if summed.field.scope or not summed.field.dtype.is_numeric():
            raise ValueError(f"{summed.field.path} must be a number, outside any array or map")
        sums = summed.field.path, settings["theirField"].text or summed.field.path
    return Counterpart(settings["with"].text, sums, length_ms(settings["delay"]) or 60_000)


def _windowed(objective: Objective, settings: Part) -> Objective:
    least = _count(settings["minRecords"]) if settings["minRecords"] else objective.least_records
    window_ms = length_ms(settings["window"]) or objective.window_ms
    return replace(objective, window_ms=window_ms, least_records=max(1, least))


def _count(part: Part) -> int:
    if type(part.value) is not int or part.value < 0:
        raise ValueError(f"{part.key} must be a whole number, 0 or more")
    return part.value
