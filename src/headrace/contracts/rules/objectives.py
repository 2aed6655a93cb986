"""What a stream promises over many records, or over time. The monitor judges these.

The standard's `slaProperties`: objectives, and how long records are kept.

Quality rules that are judged over a window: ours, and those for Great Expectations.
"""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Literal, NamedTuple

import polars as pl
from pydantic.alias_generators import to_snake

from headrace.config.documents import suggestion
from headrace.config.units import milliseconds, parse_duration
from headrace.contracts.odcs.node import YamlNode, known_keys, length_ms, unfolded
from headrace.contracts.odcs.properties import Property, RecordLayout, subject
from headrace.core.errors import Finding

HOUR_MS = 3_600_000

ObjectiveKind = Literal[
    "freshness",
    "frequency",
    "completeness",
    "violationRate",
    "volume",
    "availability",
    "silentPartition",
    "quarantineAge",
    "reconciliation",
    "metric",
    "expectation",
]

#: The standard's operators, each with its test and its words.
OPERATORS: dict[str, tuple[Any, str]] = {
    "mustBe": (operator.eq, "exactly"),
    "mustNotBe": (operator.ne, "other than"),
    "mustBeGreaterThan": (operator.gt, "above"),
    "mustBeGreaterOrEqualTo": (operator.ge, "at least"),
    "mustBeLessThan": (operator.lt, "below"),
    "mustBeLessOrEqualTo": (operator.le, "at most"),
    "mustBeBetween": (lambda value, ends: ends[0] < value < ends[1], "strictly between"),
    "mustNotBeBetween": (lambda value, ends: not ends[0] < value < ends[1], "not strictly between"),
}
AT_LEAST, AT_MOST = "mustBeGreaterOrEqualTo", "mustBeLessOrEqualTo"


class Counterpart(NamedTuple):
    """The second stream of a reconciliation, and the fields to add up, if not a count."""

    stream: str
    sums: tuple[str, str] | None
    delay_ms: int


class ExpectationSpec(NamedTuple):
    type: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Objective:
    name: str
    kind: ObjectiveKind
    #: Where the contract says it.
    place: Finding
    #: By operator. Ages are in seconds.
    bounds: Mapping[str, Any]
    unit: Literal["seconds", "percent", "rows", ""]
    window_ms: int = HOUR_MS
    #: With fewer records in the window, a share is neither met nor breached.
    least_records: int = 100
    #: For a metric: the rows that count against it.
    counted: pl.Expr | None = None
    counterpart: Counterpart | None = None
    expectation: ExpectationSpec | None = None

    def allows(self, value: float) -> bool:
        return all(OPERATORS[name][0](value, limit) for name, limit in self.bounds.items())


_AGES: dict[str, ObjectiveKind] = {"freshness": "freshness", "latency": "freshness", "frequency": "frequency"}
_SHARES: dict[str, ObjectiveKind] = {
    "completeness": "completeness",
    "availability": "availability",
    "errorrate": "violationRate",
}
_SHORT = {
    "ly": "latency",
    "fy": "frequency",
    "av": "availability",
    "er": "errorrate",
    "th": "throughput",
    "re": "retention",
}
_SECONDS = {
    spelling: seconds
    for spellings, seconds in {
        "ms millisecond milliseconds": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3_600,
        "d day days": 86_400,
        "w wk week weeks": 7 * 86_400,
        "mo month months": 30.4375 * 86_400,
        "y yr yrs year years": 365.25 * 86_400,
    }.items()
    for spelling in spellings.split()
}
_LONGEST = 1_000 * _SECONDS["y"]
_KNOWN = (*_AGES, *_SHARES, "throughput", "retention")


def service_levels(contract: YamlNode) -> Iterator[tuple[Objective, YamlNode]]:
    for level in contract["slaProperties"].entries():
        if _name(level) != "retention" and not level.is_faulty:
            with level.reporting(f"{level['property'].text}: "):
                yield from ((objective, level) for objective in _service_level(level))


def retention(contract: YamlNode) -> timedelta | None:
    """The longest, if there are several."""
    lengths = []
    for level in contract["slaProperties"].entries():
        if _name(level) == "retention" and not level.is_faulty:
            with level.reporting("retention: "):
                if level["unit"].text.lower() == "m":
                    raise ValueError("the unit m could be minutes or months; write one of those")
                lengths.append(_length(level))
    return max(lengths, default=None)


def age_objective(name: str, kind: ObjectiveKind, part: YamlNode, limit: timedelta) -> Objective:
    return Objective(name, kind, part.place, {AT_MOST: limit.total_seconds()}, "seconds", milliseconds(limit))


def share_objective(name: str, kind: ObjectiveKind, part: YamlNode, limit: YamlNode) -> Objective:
    """Raises ValueError."""
    bounds = {AT_MOST if kind == "violationRate" else AT_LEAST: percent(limit)}
    return Objective(
        name, kind, part.place, bounds, "percent", HOUR_MS * (24 if kind == "availability" else 1)
    )


def percent(part: YamlNode) -> float:
    """Raises ValueError."""
    if (value := _number(part.text.removesuffix("%"))) is None or not 0 <= value <= 100:
        raise ValueError(f"{part.key} must be a percentage, such as 99.5")
    return value


def _name(level: YamlNode) -> str:
    name = level["property"].text.lower()
    return _SHORT.get(name, name)


def _service_level(level: YamlNode) -> Iterator[Objective]:
    name, written = _name(level), level["property"].text
    title = level["id"].text or written
    if name in _AGES:
        yield age_objective(title, _AGES[name], level, _length(level))
    elif name in _SHARES:
        _require_percent(level)
        yield share_objective(title, _SHARES[name], level, level["value"])
    elif name == "throughput" and (hourly := _hourly(level)) is not None:
        yield Objective(title, "volume", level.place, {AT_LEAST: hourly}, "rows")
    else:
        hint = "; give it in records/s, records/m or records/h" if name == "throughput" else ""
        level.unenforced(f"the service level {written}{hint or suggestion(name, _KNOWN, sure=True)}")


def _require_percent(level: YamlNode) -> None:
    unit, text = level["unit"].text.lower(), level["value"].text
    could_be_a_fraction = not unit and not text.endswith("%") and 0 < (_number(text) or 0) <= 1
    if could_be_a_fraction or unit not in ("", "%", "percent", "percentage", "pct"):
        raise ValueError("give it as a percentage, with unit: percent")


def _length(level: YamlNode) -> timedelta:
    value, unit = _number(level["value"].text), level["unit"].text.lower()
    if value is None and not unit:
        return parse_duration(level["value"].text)
    if value is None or unit not in _SECONDS or not 0.001 <= value * _SECONDS[unit] < _LONGEST:
        raise ValueError("needs a positive value and a unit of time, such as value: 15, unit: minutes")
    return timedelta(seconds=value * _SECONDS[unit])


def _hourly(level: YamlNode) -> float | None:
    what, _, per = level["unit"].text.lower().replace(" per ", "/").partition("/")
    value = _number(level["value"].text)
    if value is None or what not in ("records", "rows", "messages", "events") or per not in _SECONDS:
        return None
    return value * 3_600 / _SECONDS[per]


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


_WINDOW = ("window", "minRecords")
_KEYS: dict[ObjectiveKind, tuple[str, ...]] = {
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


def window_rule(name: str, settings: YamlNode, holder: Property, layout: RecordLayout) -> Objective | None:
    """None if it was reported as faulty."""
    kind = next(kind for kind in _KEYS if kind == settings.key)
    known_keys(settings, _KEYS[kind])
    if not settings.is_faulty:
        with settings.reporting(f"{kind}: "):
            return _windowed(_objective(name, kind, settings, holder, layout), settings)
    return None


def expectation(name: str, rule: YamlNode, holder: Property) -> Objective | None:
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
    wanted = ExpectationSpec(kind, arguments)
    with settings.reporting():
        return _windowed(
            Objective(name or kind, "expectation", rule.place, {}, "", expectation=wanted), settings
        )
    return None


def _argument(key: Any) -> str:
    """The standard's examples spell `min_value` as `minValue`."""
    return str(key) if "_" in str(key) else to_snake(str(key))


def _objective(
    name: str, kind: ObjectiveKind, settings: YamlNode, holder: Property, layout: RecordLayout
) -> Objective:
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


def _counterpart(settings: YamlNode, holder: Property, layout: RecordLayout) -> Counterpart:
    sums = None
    if (settings["field"] or settings["theirField"] or holder.field.path) and (
        summed := subject(settings, holder, layout)
    ):
        if summed.field.scope or not summed.field.dtype.is_numeric():
            raise ValueError(f"{summed.field.path} must be a number, outside any array or map")
        sums = summed.field.path, settings["theirField"].text or summed.field.path
    return Counterpart(settings["with"].text, sums, length_ms(settings["delay"]) or 60_000)


def _windowed(objective: Objective, settings: YamlNode) -> Objective:
    least = _count(settings["minRecords"]) if settings["minRecords"] else objective.least_records
    window_ms = length_ms(settings["window"]) or objective.window_ms
    return replace(objective, window_ms=window_ms, least_records=max(1, least))


def _count(part: YamlNode) -> int:
    if type(part.value) is not int or part.value < 0:
        raise ValueError(f"{part.key} must be a whole number, 0 or more")
    return part.value
