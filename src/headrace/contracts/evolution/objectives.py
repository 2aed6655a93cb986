"""Objectives that were relaxed or raised, and how long records are kept."""

from collections.abc import Hashable, Iterator
from datetime import timedelta
from fractions import Fraction

from headrace.contracts.evolution.changes import CONSUMERS, Change, Weight
from headrace.contracts.evolution.conditions import Bound, Condition, Opaque, every, implies
from headrace.contracts.evolution.demands import counted
from headrace.contracts.evolution.version import Version
from headrace.contracts.objectives import AT_LEAST, AT_MOST, Objective

_BOUNDS = {
    AT_LEAST: (1, False),
    AT_MOST: (-1, False),
    "mustBeGreaterThan": (1, True),
    "mustBeLessThan": (-1, True),
    "min_value": (1, False),
    "max_value": (-1, False),
    "mostly": (1, False),
}


def objective_changes(old: Version, new: Version) -> Iterator[Change]:
    before, after = _promises(old), _promises(new)
    was, now = every(before.values()), every(after.values())
    places = {one.name: one.place for one in after}
    relaxed = {one.name for one, promise in before.items() if not implies(now, promise)}
    for name in sorted(relaxed):
        what = "is relaxed, or measures something else" if name in places else "is gone"
        place, message = (
            places.get(name, new.contract.source["slaProperties"].place),
            f"the objective {name} {what}",
        )
        yield Change(Weight.BREAKING, "objective", place, message, "keep it as it was", CONSUMERS)
    for one, promise in after.items():
        if one.name not in relaxed and not implies(was, promise):
            yield Change(Weight.SAFE, "objective", one.place, f"the objective {one.name} promises more")
    yield from _retention(old, new)


def _retention(old: Version, new: Version) -> Iterator[Change]:
    before, after = (side.contract.retention or timedelta.max for side in (old, new))
    place = new.contract.source["slaProperties"].place
    if after < before:
        message = "records are deleted sooner"
        yield Change(Weight.BREAKING, "objective", place, message, "keep the retention as it was", CONSUMERS)
    elif after > before:
        weight = Weight.RISKY if new.contract.personal else Weight.SAFE
        yield Change(weight, "objective", place, "records are kept longer")


def _promises(version: Version) -> dict[Objective, Condition]:
    metrics = {
        rule.place: counted(rule, prop)
        for prop in version.properties.values()
        for rule in prop.part["quality"].entries()
    }
    return {
        one: every(_promise(one, metrics.get(one.place) if one.kind == "metric" else None))
        for one in version.contract.objectives
    }


def _promise(objective: Objective, metric: Condition | None) -> Iterator[Condition]:
    """The window of an age is that age itself."""
    window = 0 if objective.unit == "seconds" else objective.window_ms
    kind, limits = objective.expectation or (objective.kind, objective.bounds)
    fixed = frozenset(
        (key, str(value)) for key, value in limits.items() if objective.expectation and key not in _BOUNDS
    )
    measure: Hashable = (kind, objective.unit, window, metric, objective.counterpart, fixed)
    yield Bound((measure, "least records"), -1, Fraction(objective.least_records))
    for key, limit in limits.items():
        if key in ("mustBe", "mustBeBetween"):
            low, high = limit if isinstance(limit, list) else (limit, limit)
            yield from (_limit(measure, AT_LEAST, low), _limit(measure, AT_MOST, high))
        else:
            yield _limit((measure, key) if objective.expectation else measure, key, limit)


def _limit(measure: Hashable, key: str, limit: object) -> Condition:
    if key in _BOUNDS and isinstance(limit, int | float) and abs(limit) < float("inf"):
        sign, strict = _BOUNDS[key]
        return Bound(measure, sign, Fraction(limit), strict)
    return Opaque((measure, key, str(limit)))
