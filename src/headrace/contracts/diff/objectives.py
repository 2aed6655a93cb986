"""Objectives that were relaxed or raised, and how long records are kept."""

from collections.abc import Hashable, Iterator
from datetime import timedelta
from fractions import Fraction

from headrace.contracts.diff.conditions import Bound, Condition, Opaque, all_of, implies
from headrace.contracts.diff.model import CONSUMERS, ChangeRating, ComparedVersion, ContractChange
from headrace.contracts.diff.requirements import counted
from headrace.contracts.rules.objectives import AT_LEAST, AT_MOST, Objective

_BOUNDS = {
    AT_LEAST: (1, False),
    AT_MOST: (-1, False),
    "mustBeGreaterThan": (1, True),
    "mustBeLessThan": (-1, True),
    "min_value": (1, False),
    "max_value": (-1, False),
    "mostly": (1, False),
}


def objective_changes(old: ComparedVersion, new: ComparedVersion) -> Iterator[ContractChange]:
    before, after = _promises(old), _promises(new)
    was, now = all_of(before.values()), all_of(after.values())
    places = {one.name: one.place for one in after}
    relaxed = {one.name for one, promise in before.items() if not implies(now, promise)}
    for name in sorted(relaxed):
        what = "is relaxed, or measures something else" if name in places else "is gone"
        place, message = (
            places.get(name, new.contract.source["slaProperties"].place),
            f"the objective {name} {what}",
        )
        yield ContractChange(
            ChangeRating.BREAKING, "objective", place, message, "keep it as it was", CONSUMERS
        )
    for one, promise in after.items():
        if one.name not in relaxed and not implies(was, promise):
            yield ContractChange(
                ChangeRating.SAFE, "objective", one.place, f"the objective {one.name} promises more"
            )
    yield from _retention(old, new)
    yield from _repairs(old, new)


def _repairs(old: ComparedVersion, new: ComparedVersion) -> Iterator[ContractChange]:
    """The contract's own target, and that of each rule which both have."""
    had, has = _rule_names(old), _rule_names(new)
    place = new.contract.source["customProperties"].place
    for name in sorted(had & has & {"", *old.contract.owners, *new.contract.owners}):
        before, after = (
            side.contract.responsible(name).repair_within or timedelta.max for side in (old, new)
        )
        title = f"repairWithin of {name or 'the contract'}"
        if after > before:
            fix = "keep it as it was"
            yield ContractChange(
                ChangeRating.BREAKING, "objective", place, f"{title} is relaxed", fix, CONSUMERS
            )
        elif after < before:
            yield ContractChange(ChangeRating.SAFE, "objective", place, f"{title} promises more")


def _rule_names(version: ComparedVersion) -> set[str]:
    contract = version.contract
    return {"", *(one.name for one in contract.rules), *(one.name for one in contract.transitions)}


def _retention(old: ComparedVersion, new: ComparedVersion) -> Iterator[ContractChange]:
    before, after = (side.contract.retention or timedelta.max for side in (old, new))
    place = new.contract.source["slaProperties"].place
    if after < before:
        message = "records are deleted sooner"
        yield ContractChange(
            ChangeRating.BREAKING, "objective", place, message, "keep the retention as it was", CONSUMERS
        )
    elif after > before:
        weight = ChangeRating.RISKY if new.contract.personal else ChangeRating.SAFE
        yield ContractChange(weight, "objective", place, "records are kept longer")


def _promises(version: ComparedVersion) -> dict[Objective, Condition]:
    metrics = {
        rule.place: counted(rule, prop)
        for prop in version.properties.values()
        for rule in prop.part["quality"].entries()
    }
    return {
        one: all_of(_promise(one, metrics.get(one.place) if one.kind == "metric" else None))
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
        if key == "mustBe":
            yield from (_limit(measure, AT_LEAST, limit), _limit(measure, AT_MOST, limit))
        elif key == "mustBeBetween":
            yield _limit(measure, "mustBeGreaterThan", limit[0])
            yield _limit(measure, "mustBeLessThan", limit[1])
        else:
            yield _limit((measure, key) if objective.expectation else measure, key, limit)


def _limit(measure: Hashable, key: str, limit: object) -> Condition:
    if key in _BOUNDS and isinstance(limit, int | float) and abs(limit) < float("inf"):
        sign, strict = _BOUNDS[key]
        return Bound(measure, sign, Fraction(limit), strict)
    return Opaque((measure, key, str(limit)))
