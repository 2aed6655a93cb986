"""Compares rules. A stricter one breaks producers, and a looser one breaks consumers."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from headrace.contracts.diff.conditions import Among, Condition, all_of, implies
from headrace.contracts.diff.model import (
    BOTH,
    CONSUMERS,
    PRODUCERS,
    Changes,
    ComparedVersion,
    ContractChange,
    breaking,
    risky,
    safe,
)
from headrace.contracts.diff.requirements import Requirement, facts_of_default, requirements_of
from headrace.schemas.model.types import Field, within
from headrace.schemas.supported import SCHEMA_SUFFIXES

_VERBS = {"move": "move from", "start": "start as"}


def rule_changes(
    old: ComparedVersion, new: ComparedVersion, added: Collection[str], gone: Collection[str]
) -> Changes:
    """`added` and `gone` are the outermost fields that only one side has."""
    # Both sides are read in one mode at a time, since a change of mode is rated with the pipeline.
    before, after = (requirements_of(side, observed=new.stream.observes) for side in (old, new))
    empty = [path for path in added if _is_empty_by_default(new.fields[path])]
    facts = [fact for path in added for fact in facts_of_default(new, path, after)]
    for rule in _not_implied(after, before, facts):
        if not any(within(rule.scope, path) for path in empty):
            yield _tightened(rule, before)
    before, after = (requirements_of(side, observed=old.stream.observes) for side in (old, new))
    for rule in _not_implied(before, after, []):
        if not any(within(read, path) for read in (rule.path, *rule.reads) for path in gone):
            yield _loosened(rule, after, new)
    yield from _lifetime_changes(old, new)


def _is_empty_by_default(field: Field) -> bool:
    """A record's default of `{}` is not empty: it stands for the defaults of its own fields."""
    is_record = any(one.kind == "record" for one in field.type.branches)
    return field.default in (None, []) or (field.default == {} and not is_record)


def _not_implied(
    wanted: list[Requirement], known: list[Requirement], facts: list[Condition]
) -> Iterator[Requirement]:
    """Those of `wanted` that a record could fail though it passes `known`, and `facts` hold for it."""
    groups: dict[tuple[str, bool], list[Condition]] = defaultdict(list)
    for rule in known:
        for rejects in {False, rule.rejects}:
            groups[rule.scope, rejects].append(rule.condition)
    premises = {key: all_of([*groups[key], *facts]) for key in {(one.scope, one.rejects) for one in wanted}}
    return (one for one in wanted if not implies(premises[one.scope, one.rejects], one.condition))


def _tightened(rule: Requirement, before: list[Requirement]) -> ContractChange:
    peer = _same_rule(rule, before)
    message = f"{rule.title} is {'stricter, or cannot be shown not to be' if peer else 'new'}"
    if peer and peer.rejects != rule.rejects and peer.condition == rule.condition:
        message = f"{rule.title} now quarantines"
    elif peer and (values := _further_values(peer, rule)):
        message = f"{rule.path} may no longer {values}"
    elif rule.name == "required":
        message = f"{rule.path} is now required"
    if not rule.rejects:
        return safe("tightened", rule.place, f"{message}, and only warns", field=rule.path)
    in_schema = rule.place.file.endswith(SCHEMA_SUFFIXES)
    fix = "keep the schema as it was" if in_schema else "try it as a rule with severity: warning"
    return breaking("tightened", rule.place, message, fix, PRODUCERS, rule.path)


def _loosened(rule: Requirement, after: list[Requirement], new: ComparedVersion) -> ContractChange:
    kind, peer = "loosened", _same_rule(rule, after)
    message = f"{rule.title} is {'looser, or cannot be shown not to be' if peer else 'gone'}"
    if peer and peer.rejects != rule.rejects and peer.condition == rule.condition:
        message = f"{rule.title} now only warns"
    elif peer and (values := _further_values(peer, rule)):
        kind, message = "enum" if values.startswith("be ") else "transition", f"{rule.path} may now {values}"
    elif rule.name == "required":
        message = f"{rule.path} is no longer required"
    place = peer.place if peer else new.place(rule.path)
    if not rule.rejects:
        return safe(kind, place, f"{message}, where it only warned", field=rule.path)
    path = rule.path or (min(rule.reads) if len(rule.reads) == 1 else "")
    return breaking(kind, place, message, "keep the rule as it was", CONSUMERS, path)


def _same_rule(rule: Requirement, others: list[Requirement]) -> Requirement | None:
    """The requirement of that name and field in `others`; of several, that with its subject and file."""
    subject = getattr(rule.condition, "subject", None)

    def distance(one: Requirement) -> tuple[bool, bool]:
        return getattr(one.condition, "subject", None) != subject, one.place.file != rule.place.file

    named = (one for one in others if (one.name, one.path) == (rule.name, rule.path))
    return min(named, key=distance, default=None)


def _further_values(wide: Requirement, narrow: Requirement) -> str:
    """What only `wide` allows, as a phrase such as `be A, B` or `move from A to B`."""
    match wide.condition, narrow.condition:
        case Among(subject, values), Among(other, fewer) if subject == other and values - fewer and wide.path:
            verb = _VERBS.get(subject[0], "be") if isinstance(subject, tuple) else "be"
            shown = sorted(one if isinstance(one, str) else f"{float(one):.15g}" for one in values - fewer)
            return f"{verb} {', '.join(shown)}"
    return ""


def _lifetime_changes(old: ComparedVersion, new: ComparedVersion) -> Changes:
    lifetimes = {rule.path: rule.lifetime_ms for rule in old.contract.transitions}
    for rule in new.contract.transitions:
        place, before = min(rule.states.values()), lifetimes.get(rule.path, rule.lifetime_ms)
        if rule.lifetime_ms < before:
            message = f"the rule {rule.name} forgets a state sooner"
            yield breaking("transition", place, message, "keep its lifetime", BOTH, rule.path)
        elif rule.lifetime_ms > before:
            yield risky("transition", place, f"the rule {rule.name} remembers a state longer")
