"""Two versions under one major number: what differs, and whether the new number fits that.

A stream against its base: each major version against its own, and the coming and going of those.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from datetime import date

from headrace.contracts.diff.fields import (
    key_changes,
    meaning_changes,
    only_in,
    presence_changes,
    privacy_changes,
    renames,
)
from headrace.contracts.diff.model import (
    BOTH,
    CONSUMERS,
    ChangeRating,
    ComparedStream,
    ComparedVersion,
    ContractChange,
)
from headrace.contracts.diff.objectives import objective_changes
from headrace.contracts.diff.pipelines import changed_keys, pipeline_changes
from headrace.contracts.diff.rules import rule_changes
from headrace.contracts.diff.schemas import (
    KEPT_SCHEMAS,
    alias_changes,
    default_changes,
    fallback_changes,
    incompatibilities,
    same_shape,
    type_changes,
)
from headrace.core.errors import Finding
from headrace.schemas.model.resolution import level_checks


def differences(
    old: ComparedVersion, new: ComparedVersion, level: Collection[str], today: date
) -> list[ContractChange]:
    """All that calls for a new version number."""
    avro = list(incompatibilities(old.stream.schema, new, level, f"version {old.contract.version}"))
    renamed, told = renames(old, new), {change.field for change in avro}
    rules = [
        change
        for change in rule_changes(old, new, only_in(new, old), only_in(old, new))
        if change.field not in renamed.values()
        and not (change.field in told and change.place.file == new.stream.pipeline.schema_file)
    ]
    told |= {change.field for change in rules if change.weight >= ChangeRating.BREAKING and change.field}
    changes = [
        *avro,
        *(change for change in type_changes(old, new) if change.field not in told),
        *default_changes(old, new),
        *alias_changes(old, new),
        *fallback_changes(old, new),
        *presence_changes(old, new, today),
        *meaning_changes(old, new),
        *key_changes(old, new),
        *privacy_changes(old, new, renamed),
        *rules,
        *objective_changes(old, new),
    ]
    once = {change.message: change for change in reversed(changes)}
    return [_naming_consumers(change, old, new) for change in reversed(once.values())]


def numbering(
    old: ComparedVersion, new: ComparedVersion, changes: list[ContractChange]
) -> Iterator[ContractChange]:
    """For a version that takes the place of the old one."""
    before, after = old.number, new.number
    was, now = old.contract.version, new.contract.version
    breaking = any(change.weight == ChangeRating.BREAKING for change in changes)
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
        fix = (
            f"make it {before.major}.{before.minor + 1}.0; or, if it breaks something that the files "
            f"do not show, keep {was} beside it under `previous` in the pipeline"
        )
        yield _misnumbered(new, f"{now} is a new major version, but nothing in it breaks {was}", fix)
    elif changes and after[:2] == before[:2]:
        fix = f"make it {before.major}.{before.minor + 1}.0"
        yield _misnumbered(new, f"the change from {was} needs a new minor version", fix)


def declarations(old: ComparedVersion, new: ComparedVersion) -> Iterator[ContractChange]:
    """Who owns and who reads a stream may change under the same version number."""
    now = {one.name: one for one in new.contract.consumers}
    for before in old.contract.consumers:
        after = now.pop(before.name, None)
        if after is None:
            message = f"the consumer {before.name} is no longer declared"
            yield ContractChange(
                ChangeRating.RISKY, "consumer", new.place(""), message, "make sure that it has stopped"
            )
        elif before[:-1] != after[:-1]:
            weaker = after.tolerates_unknown > before.tolerates_unknown or not before.reads <= after.reads
            message = f"the consumer {after.name} " + ("asks for less" if weaker else "is declared anew")
            yield ContractChange(
                ChangeRating.RISKY if weaker else ChangeRating.SAFE,
                "consumer",
                after.place,
                message,
                "ask its team",
            )
    for one in now.values():
        yield ContractChange(ChangeRating.SAFE, "consumer", one.place, f"the consumer {one.name} is new")
    owners = [side.contract.responsible("").owner for side in (old, new)]
    if owners[0] != owners[1]:
        weight, message = (
            ChangeRating.RISKY if owners[0] else ChangeRating.SAFE,
            f"the owner is now {owners[1] or 'nobody'}",
        )
        yield ContractChange(
            weight, "owner", new.contract.source["team"].place, message, "make sure that they know"
        )
    was, status = (side.contract.source["status"] for side in (old, new))
    if status.text.lower() in {"deprecated", "retired"} - {was.text.lower()}:
        message = f"the contract is {status.text} now"
        yield ContractChange(
            ChangeRating.RISKY, "status", status.place, message, "make sure that its users know", BOTH
        )
    if old.contract.version != new.contract.version:
        message = f"version {old.contract.version} becomes {new.contract.version}"
        yield ContractChange(ChangeRating.SAFE, "version", new.contract.source["version"].place, message)


def _misnumbered(new: ComparedVersion, message: str, fix: str) -> ContractChange:
    return ContractChange(ChangeRating.REFUSED, "version", new.contract.source["version"].place, message, fix)


def _naming_consumers(change: ContractChange, old: ComparedVersion, new: ComparedVersion) -> ContractChange:
    if change.consumers or "consumers" not in change.breaks:
        return change
    consumers = (*old.contract.consumers, *new.contract.consumers)
    return replace(change, consumers=tuple(sorted({one.name for one in consumers if one.sees(change.field)})))


def kept_schema_changes(edition: ComparedStream) -> Iterator[ContractChange]:
    """A transitive level holds whatever the base."""
    level = level_checks(edition.pipeline.compatibility)
    for version in edition.versions if "TRANSITIVE" in level else ():
        for file, schema in version.kept.items():
            yield from incompatibilities(schema, version, level, file)


def stream_changes(old: ComparedStream, new: ComparedStream, today: date) -> Iterator[ContractChange]:
    """The base's compatibility level holds too, so that a change cannot excuse itself."""
    level = level_checks(old.pipeline.compatibility) | level_checks(new.pipeline.compatibility)
    by_major = {version.major: version for version in reversed(new.versions)}
    for version in old.versions:
        if successor := by_major.get(version.major):
            yield from _succession(version, successor, level, today)
        elif version is old.previous:
            yield _retirement(old, new, today)
        else:
            yield from _succession(version, new.current, level, today)
    yield from kept_schema_changes(new)
    yield from _window(old, new, today)
    yield from pipeline_changes(old.pipeline, new.pipeline, new.document, read=bool(old.consumers))


def stream_removal(old: ComparedStream) -> ContractChange:
    place, name = Finding(old.document.file, 1, ""), old.current.stream.name
    if old.consumers:
        message = f"the stream {name} is removed, though it has consumers"
        fix = "first take them out of its contract, in a change of its own"
        return ContractChange(
            ChangeRating.REFUSED, "removed", place, message, fix, CONSUMERS, consumers=old.consumers
        )
    return ContractChange(
        ChangeRating.RISKY,
        "removed",
        place,
        f"the stream {name} is removed",
        "make sure that nobody uses it",
        BOTH,
    )


def _succession(
    old: ComparedVersion, new: ComparedVersion, level: Collection[str], today: date
) -> Iterator[ContractChange]:
    changes = differences(old, new, level, today)
    yield from (*changes, *numbering(old, new, changes), *declarations(old, new))
    if "TRANSITIVE" in level and old.major == new.major:
        yield from _keeping(old, new, level)


def _keeping(old: ComparedVersion, new: ComparedVersion, level: Collection[str]) -> Iterator[ContractChange]:
    place, schema = new.schema_place(""), old.stream.schema
    if not any(same_shape(schema, one) for one in (new.stream.schema, *new.kept.values())):
        message = f"the schema of {old.contract.version} is not kept, so later ones could not be held to it"
        target = f"{KEPT_SCHEMAS}/{new.stream.name}/{old.contract.version}.avsc"
        fix = f"save the base's {old.stream.pipeline.schema_file} as {target}"
        yield ContractChange(ChangeRating.REFUSED, "kept", place, message, fix)
    enforced = "TRANSITIVE" in level_checks(new.stream.pipeline.compatibility)
    for file, kept in old.kept.items():
        if not (stays := any(same_shape(kept, one) for one in new.kept.values())):
            message, fix = f"{file} is no longer kept as it was", "make sure that no record or program has it"
            yield ContractChange(ChangeRating.RISKY, "kept", place, message, fix, BOTH)
        if not (stays and enforced):
            yield from incompatibilities(kept, new, level, file)


def _retirement(old: ComparedStream, new: ComparedStream, today: date) -> ContractChange:
    assert old.previous and old.pipeline.previous
    last, contract = old.pipeline.previous.retires, old.previous.contract
    place, names = new.document.finding(["previous"], ""), tuple(one.name for one in contract.consumers)
    if today <= last:
        message, fix = (
            f"version {contract.version} is dropped, though it is promised until {last}",
            "keep it until then",
        )
        return ContractChange(ChangeRating.REFUSED, "retirement", place, message, fix, BOTH, consumers=names)
    message, fix = (
        f"version {contract.version} is dropped after its retirement",
        "see in `status` that nobody reads it",
    )
    return ContractChange(ChangeRating.RISKY, "retirement", place, message, fix, CONSUMERS, consumers=names)


def _window(old: ComparedStream, new: ComparedStream, today: date) -> Iterator[ContractChange]:
    before, after = old.pipeline.previous, new.pipeline.previous
    if not (after and new.previous):
        return
    place, version = new.document.finding(["previous", "retires"], ""), new.previous.contract.version
    goes_on = bool(before and old.previous and old.previous.major == new.previous.major)
    earliest = before.retires if before and goes_on else today
    if after.retires < earliest:
        message = f"version {version} would retire on {after.retires}, before its users can expect it"
        yield ContractChange(
            ChangeRating.REFUSED, "retirement", place, message, f"make it {earliest} or later", BOTH
        )
    if before and goes_on:
        for key, *_ in changed_keys(before, after):
            if key not in ("contract", "schema"):
                weight, at = (
                    ChangeRating.SAFE if key == "retires" else ChangeRating.RISKY,
                    new.document.finding(["previous", key], ""),
                )
                yield ContractChange(
                    weight, "migration", at, f"previous.{key} changes", "tell the consumers of both versions"
                )
        return
    message = (
        f"version {new.current.contract.version} stands beside {version}, which retires on {after.retires}"
    )
    yield ContractChange(
        ChangeRating.RISKY, "version", place, message, "move producers and consumers over by then"
    )
    for change in differences(new.previous, new.current, (), today):
        yield replace(change, weight=ChangeRating.SAFE, message=f"in the new major version, {change.message}")
