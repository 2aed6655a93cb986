"""The standard's `slaProperties`: objectives, and how long records are kept."""

from collections.abc import Iterator
from datetime import timedelta

from headrace.contracts.objectives import AT_LEAST, AT_MOST, HOUR_MS, Kind, Objective
from headrace.contracts.parts import Part
from headrace.documents import suggestion
from headrace.durations import milliseconds, parse_duration

_AGES: dict[str, Kind] = {"freshness": "freshness", "latency": "freshness", "frequency": "frequency"}
_SHARES: dict[str, Kind] = {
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


def service_levels(contract: Part) -> Iterator[tuple[Objective, Part]]:
    for level in contract["slaProperties"].entries():
        if _name(level) != "retention" and not level.is_faulty:
            with level.reporting(f"{level['property'].text}: "):
                yield from ((objective, level) for objective in _objective(level))


def retention(contract: Part) -> timedelta | None:
    """The longest, if there are several."""
    lengths = []
    for level in contract["slaProperties"].entries():
        if _name(level) == "retention" and not level.is_faulty:
            with level.reporting("retention: "):
                if level["unit"].text.lower() == "m":
                    raise ValueError("the unit m could be minutes or months; write one of those")
                lengths.append(_length(level))
    return max(lengths, default=None)


def age_objective(name: str, kind: Kind, part: Part, limit: timedelta) -> Objective:
    return Objective(name, kind, part.place, {AT_MOST: limit.total_seconds()}, "seconds", milliseconds(limit))


def share_objective(name: str, kind: Kind, part: Part, limit: Part) -> Objective:
    """Raises ValueError."""
    bounds = {AT_MOST if kind == "violationRate" else AT_LEAST: percent(limit)}
    return Objective(
        name, kind, part.place, bounds, "percent", HOUR_MS * (24 if kind == "availability" else 1)
    )


def percent(part: Part) -> float:
    """Raises ValueError."""
    if (value := _number(part.text.removesuffix("%"))) is None or not 0 <= value <= 100:
        raise ValueError(f"{part.key} must be a percentage, such as 99.5")
    return value


def _name(level: Part) -> str:
    name = level["property"].text.lower()
    return _SHORT.get(name, name)


def _objective(level: Part) -> Iterator[Objective]:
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


def _require_percent(level: Part) -> None:
    unit, text = level["unit"].text.lower(), level["value"].text
    could_be_a_fraction = not unit and not text.endswith("%") and 0 < (_number(text) or 0) <= 1
    if could_be_a_fraction or unit not in ("", "%", "percent", "percentage", "pct"):
        raise ValueError("give it as a percentage, with unit: percent")


def _length(level: Part) -> timedelta:
    value, unit = _number(level["value"].text), level["unit"].text.lower()
    if value is None and not unit:
        return parse_duration(level["value"].text)
    if value is None or unit not in _SECONDS or not 0.001 <= value * _SECONDS[unit] < _LONGEST:
        raise ValueError("needs a positive value and a unit of time, such as value: 15, unit: minutes")
    return timedelta(seconds=value * _SECONDS[unit])


def _hourly(level: Part) -> float | None:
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
