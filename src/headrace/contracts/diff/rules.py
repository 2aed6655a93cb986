"""What a new field holds in the records of producers that know nothing of it.

Rules that were tightened or loosened.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from fractions import Fraction

import polars as pl

from headrace.contracts.diff.conditions import Among, Bound, Condition, Opaque, Present, all_of, implies
from headrace.contracts.diff.model import (
    BOTH,
    CONSUMERS,
    PRODUCERS,
    ChangeRating,
    ComparedVersion,
    ContractChange,
)
from headrace.contracts.diff.requirements import Requirement, requirements_of
from headrace.contracts.sql.patterns import Unenforceable, matches
from headrace.schemas.model.types import NO_DEFAULT, Field, within

_SIZES = {str: "Length", list: "Items", dict: "Properties"}


def holds_nothing(field: Field) -> bool:
    """By default. A record's `{}` stands for the defaults of its own fields."""
    is_record = any(one.kind == "record" for one in field.type.branches)
    return field.default in (None, []) or (field.default == {} and not is_record)


def as_old_producers_send(
    new: ComparedVersion, path: str, demands: Iterable[Requirement]
) -> Iterator[Condition]:
    field, inside = new.fields[path], {one: node for one, node in new.types.items() if within(one, path)}
    if field.default is None or (field.default is NO_DEFAULT and field.type.nullable):
        yield from (Present(one, False) for one in inside)
    elif field.default is not NO_DEFAULT:
        yield from (Present(one) for one, node in inside.items() if one == path or not node.nullable)
        if not any(one.logical or one.kind == "record" for one in field.type.branches):
            yield from _met_by(field.default, path, demands)


def _met_by(value: object, path: str, demands: Iterable[Requirement]) -> Iterator[Condition]:
    if isinstance(value, str | list | dict):
        yield from (Bound((_SIZES[type(value)], path), sign, Fraction(len(value))) for sign in (1, -1))
    if isinstance(value, str):
        yield Among(path, frozenset([value]))
        yield from (one.condition for one in demands if _is_matched(one.condition, path, value))
    elif type(value) in (int, float):
        with suppress(ValueError):  # It is not finite.
            yield Among(path, frozenset([Fraction(str(value))]))


def _is_matched(condition: Condition, path: str, text: str) -> bool:
    match condition:
        case Opaque(("pattern", subject, str(pattern))) if subject == path:
            with suppress(Unenforceable):
                return bool(pl.select(matches(pl.lit(text), pattern)).item())
    return False


_VERBS = {"move": "move from", "start": "start as"}


def rule_changes(
    old: ComparedVersion, new: ComparedVersion, added: Collection[str], gone: Collection[str]
) -> Iterator[ContractChange]:
    """`added` and `gone` are the outermost fields that only one side has."""
    before, after = _demands(old, new, mode_of=new)
    blank = [path for path in added if holds_nothing(new.fields[path])]
    given = [fact for path in added for fact in as_old_producers_send(new, path, after)]
    for demand in _unmet(after, before, given):
        if not any(within(demand.scope, path) for path in blank):
            yield _tightened(demand, before)
    before, after = _demands(old, new, mode_of=old)
    for demand in _unmet(before, after, []):
        if not any(within(read, path) for read in (demand.path, *demand.reads) for path in gone):
            yield _loosened(demand, after, new)
    yield from _lifetimes(old, new)


def _demands(
    old: ComparedVersion, new: ComparedVersion, mode_of: ComparedVersion
) -> tuple[list[Requirement], list[Requirement]]:
    """Both in one mode, since a change of that is judged with the pipeline."""
    observed = mode_of.stream.pipeline.mode == "observe"
    return requirements_of(old, observed=observed), requirements_of(new, observed=observed)


def _unmet(
    wanted: list[Requirement], known: list[Requirement], given: list[Condition]
) -> Iterator[Requirement]:
    """Those of `wanted` that a record could fail though it passes `known`."""
    groups: dict[tuple[str, bool], list[Condition]] = defaultdict(list)
    for demand in known:
        for refuses in {False, demand.refuses}:
            groups[demand.scope, refuses].append(demand.condition)
    premises = {key: all_of([*groups[key], *given]) for key in {(one.scope, one.refuses) for one in wanted}}
    return (one for one in wanted if not implies(premises[one.scope, one.refuses], one.condition))


def _tightened(demand: Requirement, before: list[Requirement]) -> ContractChange:
    kind, twin = "tightened", _twin(demand, before)
    message = f"{_title(demand)} is {'stricter, or cannot be shown not to be' if twin else 'new'}"
    if twin and twin.refuses != demand.refuses and twin.condition == demand.condition:
        message = f"{_title(demand)} now quarantines"
    elif twin and (values := _further_values(twin, demand)):
        message = f"{demand.path} may no longer {values}"
    elif demand.name == "required":
        message = f"{demand.path} is now required"
    if not demand.refuses:
        return ContractChange(
            ChangeRating.SAFE, kind, demand.place, f"{message}, and only warns", field=demand.path
        )
    in_schema = demand.place.file.endswith(".avsc")
    fix = "keep the schema as it was" if in_schema else "try it as a rule with severity: warning"
    return ContractChange(ChangeRating.BREAKING, kind, demand.place, message, fix, PRODUCERS, demand.path)


def _loosened(demand: Requirement, after: list[Requirement], new: ComparedVersion) -> ContractChange:
    kind, twin = "loosened", _twin(demand, after)
    message = f"{_title(demand)} is {'looser, or cannot be shown not to be' if twin else 'gone'}"
    if twin and twin.refuses != demand.refuses and twin.condition == demand.condition:
        message = f"{_title(demand)} now only warns"
    elif twin and (values := _further_values(twin, demand)):
        kind = "transition" if not values.startswith("be ") else "enum"
        message = f"{demand.path} may now {values}"
    elif demand.name == "required":
        message = f"{demand.path} is no longer required"
    place = twin.place if twin else new.place(demand.path)
    if not demand.refuses:
        return ContractChange(
            ChangeRating.SAFE, kind, place, f"{message}, where it only warned", field=demand.path
        )
    path = demand.path or (min(demand.reads) if len(demand.reads) == 1 else "")
    return ContractChange(
        ChangeRating.BREAKING, kind, place, message, "keep the rule as it was", CONSUMERS, path
    )


def _twin(demand: Requirement, others: list[Requirement]) -> Requirement | None:
    """The same rule on the other side."""
    twins = [one for one in others if (one.name, one.path) == (demand.name, demand.path)]
    subject = getattr(demand.condition, "subject", None)

    def distance(one: Requirement) -> tuple[bool, bool]:
        return getattr(one.condition, "subject", None) != subject, one.place.file != demand.place.file

    return min(twins, key=distance, default=None)


def _further_values(wide: Requirement, narrow: Requirement) -> str:
    match wide.condition, narrow.condition:
        case Among(subject, values), Among(other, fewer) if subject == other and values - fewer and wide.path:
            verb = _VERBS.get(subject[0], "be") if isinstance(subject, tuple) else "be"
            shown = sorted(one if isinstance(one, str) else f"{float(one):.15g}" for one in values - fewer)
            return f"{verb} {', '.join(shown)}"
    return ""


def _title(demand: Requirement) -> str:
    return f"the rule {demand.name}" + (f" on {demand.path}" if demand.path else "")


def _lifetimes(old: ComparedVersion, new: ComparedVersion) -> Iterator[ContractChange]:
    lifetimes = {rule.path: rule.lifetime_ms for rule in old.contract.transitions}
    for rule in new.contract.transitions:
        place, before = min(rule.states.values()), lifetimes.get(rule.path, rule.lifetime_ms)
        if rule.lifetime_ms < before:
            message = f"the rule {rule.name} forgets a state sooner"
            yield ContractChange(
                ChangeRating.BREAKING, "transition", place, message, "keep its lifetime", BOTH, rule.path
            )
        elif rule.lifetime_ms > before:
            yield ContractChange(
                ChangeRating.RISKY, "transition", place, f"the rule {rule.name} remembers a state longer"
            )
