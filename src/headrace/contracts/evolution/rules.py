"""Rules that were tightened or loosened."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from fractions import Fraction

from headrace.contracts.evolution.changes import BOTH, CONSUMERS, PRODUCERS, Change, Weight
from headrace.contracts.evolution.conditions import Among, Condition, Present, every, implies
from headrace.contracts.evolution.demands import Demand, demands_of
from headrace.contracts.evolution.version import Version
from headrace.schemas.types import NO_DEFAULT, within

_VERBS = {"move": "move from", "start": "start as"}


def rule_changes(
    old: Version, new: Version, added: Collection[str], gone: Collection[str]
) -> Iterator[Change]:
    """`added` and `gone` are the outermost fields that only one side has."""
    before, after = demands_of(old), demands_of(new)
    blank = [path for path in added if new.fields[path].default in (None, [], {})]
    given = [fact for path in added for fact in _as_old_producers_send(new, path)]
    for demand in _unmet(after, before, given):
        if not any(within(demand.scope, path) for path in blank):
            yield _tightened(demand, before, new)
    for demand in _unmet(before, after, []):
        if not any(within(read, path) for read in (demand.path, *demand.reads) for path in gone):
            yield _loosened(demand, after, old, new)
    yield from _lifetimes(old, new)


def _as_old_producers_send(new: Version, path: str) -> Iterator[Condition]:
    field = new.fields[path]
    if field.default is None or (field.default is NO_DEFAULT and field.type.nullable):
        yield from (Present(inner, False) for inner in new.types if within(inner, path))
    elif field.default is not NO_DEFAULT:
        yield from (
            Present(inner) for inner, node in new.types.items() if within(inner, path) and not node.nullable
        )
        yield Present(path)
        if type(value := field.default) in (str, int) and not field.type.branches[0].logical:
            yield Among(path, frozenset([value if isinstance(value, str) else Fraction(value)]))
        elif type(value) is float and abs(value) < float("inf"):
            yield Among(path, frozenset([Fraction(str(value))]))


def _unmet(wanted: list[Demand], known: list[Demand], given: list[Condition]) -> Iterator[Demand]:
    """Those of `wanted` that a record could fail though it passes `known`."""
    groups: dict[tuple[str, bool], list[Condition]] = defaultdict(list)
    for demand in known:
        for refuses in {False, demand.refuses}:
            groups[demand.scope, refuses].append(demand.condition)
    premises = {key: every([*groups[key], *given]) for key in {(one.scope, one.refuses) for one in wanted}}
    return (one for one in wanted if not implies(premises[one.scope, one.refuses], one.condition))


def _tightened(demand: Demand, before: list[Demand], new: Version) -> Change:
    kind, twin = "tightened", _twin(demand, before)
    message = f"{_title(demand)} is {'stricter, or cannot be shown not to be' if twin else 'new'}"
    if twin and twin.refuses != demand.refuses and twin.condition == demand.condition:
        message = f"{_title(demand)} now quarantines"
    elif twin and (values := _further_values(twin, demand)):
        message = f"{demand.path} may no longer {values}"
    elif demand.name == "required":
        message = f"{demand.path} is now required"
    if not demand.refuses or new.stream.pipeline.mode == "observe":
        return Change(Weight.SAFE, kind, demand.place, f"{message}, and only warns", field=demand.path)
    fix = "try it as a rule with severity: warning"
    return Change(Weight.BREAKING, kind, demand.place, message, fix, PRODUCERS, demand.path)


def _loosened(demand: Demand, after: list[Demand], old: Version, new: Version) -> Change:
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
    if not demand.refuses or old.stream.pipeline.mode == "observe":
        return Change(Weight.SAFE, kind, place, f"{message}, where it only warned", field=demand.path)
    path = demand.path or (min(demand.reads) if len(demand.reads) == 1 else "")
    return Change(Weight.BREAKING, kind, place, message, "keep the rule as it was", CONSUMERS, path)


def _twin(demand: Demand, others: list[Demand]) -> Demand | None:
    """The same rule on the other side."""
    twins = [one for one in others if (one.name, one.path) == (demand.name, demand.path)]
    subject = getattr(demand.condition, "subject", None)

    def distance(one: Demand) -> tuple[bool, bool]:
        return getattr(one.condition, "subject", None) != subject, one.place.file != demand.place.file

    return min(twins, key=distance, default=None)


def _further_values(wide: Demand, narrow: Demand) -> str:
    match wide.condition, narrow.condition:
        case Among(subject, values), Among(other, fewer) if subject == other and values - fewer and wide.path:
            verb = _VERBS.get(subject[0], "be") if isinstance(subject, tuple) else "be"
            shown = sorted(one if isinstance(one, str) else f"{float(one):.15g}" for one in values - fewer)
            return f"{verb} {', '.join(shown)}"
    return ""


def _title(demand: Demand) -> str:
    return f"the rule {demand.name}" + (f" on {demand.path}" if demand.path else "")


def _lifetimes(old: Version, new: Version) -> Iterator[Change]:
    lifetimes = {rule.path: rule.lifetime_ms for rule in old.contract.transitions}
    for rule in new.contract.transitions:
        place, before = min(rule.states.values()), lifetimes.get(rule.path, rule.lifetime_ms)
        if rule.lifetime_ms < before:
            message = f"the rule {rule.name} forgets a state sooner"
            yield Change(Weight.BREAKING, "transition", place, message, "keep its lifetime", BOTH, rule.path)
        elif rule.lifetime_ms > before:
            yield Change(Weight.RISKY, "transition", place, f"the rule {rule.name} remembers a state longer")
