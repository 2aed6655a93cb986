"""Two versions under one major number: what differs, and whether the new number fits that."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from datetime import date

from headrace.contracts.evolution.changes import Change, Weight
from headrace.contracts.evolution.meanings import key_changes, meaning_changes
from headrace.contracts.evolution.objectives import objective_changes
from headrace.contracts.evolution.presence import only_in, presence_changes, renames
from headrace.contracts.evolution.privacy import privacy_changes
from headrace.contracts.evolution.rules import rule_changes
from headrace.contracts.evolution.shapes import default_changes, incompatibilities, type_changes
from headrace.contracts.evolution.version import Version


def differences(old: Version, new: Version, level: Collection[str], today: date) -> list[Change]:
    """All that calls for a new version number."""
    avro = list(incompatibilities(old.stream.schema, new, level, f"version {old.contract.version}"))
    renamed, told = renames(old, new), {change.field for change in avro}
    rules = [
        change
        for change in rule_changes(old, new, only_in(new, old), only_in(old, new))
        if change.field not in renamed.values()
        and not (change.field in told and change.place.file == new.stream.pipeline.schema_file)
    ]
    told |= {change.field for change in rules if change.weight >= Weight.BREAKING and change.field}
    changes = [
        *avro,
        *(change for change in type_changes(old, new) if change.field not in told),
        *default_changes(old, new),
        *presence_changes(old, new, today),
        *meaning_changes(old, new),
        *key_changes(old, new),
        *privacy_changes(old, new, renamed),
        *rules,
        *objective_changes(old, new),
    ]
    once = {change.message: change for change in reversed(changes)}
    return [_naming_consumers(change, old, new) for change in reversed(once.values())]


def numbering(old: Version, new: Version, changes: list[Change]) -> Iterator[Change]:
    """For a version that takes the place of the old one."""
    before, after = old.number, new.number
    was, now = old.contract.version, new.contract.version
    breaking = any(change.weight == Weight.BREAKING for change in changes)
    if before is None or after is None:
        if changes and was == now:
            yield _misnumbered(new, f"the contract changed, and is still {now}", "give it a new version")
    elif after < before:
        yield _misnumbered(new, f"the version goes back from {was} to {now}", f"make it {was} or later")
    elif breaking:
        fix = (
            f"undo the change, or make it {before.major + 1}.0.0 in files of its own, "
            f"and name those of {was} under `previous` in the pipeline"
        )
        yield _misnumbered(new, f"a breaking change takes the place of {was}", fix)
    elif after.major > before.major > 0:
        fix = f"make it {before.major}.{before.minor + 1}.0"
        yield _misnumbered(new, f"{now} is a new major version, but nothing in it breaks {was}", fix)
    elif changes and after[:2] == before[:2]:
        fix = f"make it {before.major}.{before.minor + 1}.0"
        yield _misnumbered(new, f"the change from {was} needs a new minor version", fix)


def declarations(old: Version, new: Version) -> Iterator[Change]:
    """Who owns and who reads a stream may change under the same version number."""
    now = {one.name: one for one in new.contract.consumers}
    for before in old.contract.consumers:
        after = now.pop(before.name, None)
        if after is None:
            message = f"the consumer {before.name} is no longer declared"
            yield Change(Weight.RISKY, "consumer", new.place(""), message, "make sure that it has stopped")
        elif before[:-1] != after[:-1]:
            weaker = after.tolerates_unknown > before.tolerates_unknown or not before.reads <= after.reads
            message = f"the consumer {after.name} " + ("asks for less" if weaker else "is declared anew")
            yield Change(
                Weight.RISKY if weaker else Weight.SAFE, "consumer", after.place, message, "ask its team"
            )
    for one in now.values():
        yield Change(Weight.SAFE, "consumer", one.place, f"the consumer {one.name} is new")
    owners = [side.contract.responsible("").owner for side in (old, new)]
    if owners[0] != owners[1]:
        weight, message = (
            Weight.RISKY if owners[0] else Weight.SAFE,
            f"the owner is now {owners[1] or 'nobody'}",
        )
        yield Change(weight, "owner", new.contract.source["team"].place, message, "make sure that they know")
    if old.contract.version != new.contract.version:
        message = f"version {old.contract.version} becomes {new.contract.version}"
        yield Change(Weight.SAFE, "version", new.contract.source["version"].place, message)


def _misnumbered(new: Version, message: str, fix: str) -> Change:
    return Change(Weight.REFUSED, "version", new.contract.source["version"].place, message, fix)


def _naming_consumers(change: Change, old: Version, new: Version) -> Change:
    if change.consumers or "consumers" not in change.breaks:
        return change
    consumers = (*old.contract.consumers, *new.contract.consumers)
    return replace(change, consumers=tuple(sorted({one.name for one in consumers if one.sees(change.field)})))
