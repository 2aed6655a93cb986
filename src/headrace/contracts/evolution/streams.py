"""A stream against its base: each major version against its own, and the coming and going of those."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from datetime import date

from headrace.contracts.evolution.changes import BOTH, CONSUMERS, Change, Weight
from headrace.contracts.evolution.contracts import declarations, differences, numbering
from headrace.contracts.evolution.pipelines import changed_keys, pipeline_changes
from headrace.contracts.evolution.shapes import KEPT, incompatibilities, same_shape
from headrace.contracts.evolution.version import Version
from headrace.contracts.pipeline import Pipeline
from headrace.documents import Document
from headrace.errors import Finding
from headrace.schemas.compatibility import demands


@dataclass(frozen=True)
class Edition:
    """A stream as one workspace has it."""

    document: Document
    current: Version
    previous: Version | None

    @property
    def pipeline(self) -> Pipeline:
        return self.current.stream.pipeline

    @property
    def versions(self) -> list[Version]:
        return [self.current, self.previous] if self.previous else [self.current]

    @property
    def consumers(self) -> tuple[str, ...]:
        return tuple(sorted({one.name for version in self.versions for one in version.contract.consumers}))


def kept_faults(edition: Edition) -> Iterator[Change]:
    """A transitive level holds whatever the base."""
    level = demands(edition.pipeline.compatibility)
    for version in edition.versions if "TRANSITIVE" in level else ():
        for file, schema in version.kept.items():
            yield from incompatibilities(schema, version, level, file)


def stream_changes(old: Edition, new: Edition, today: date) -> Iterator[Change]:
    """The base's compatibility level holds too, so that a change cannot excuse itself."""
    level = demands(old.pipeline.compatibility) | demands(new.pipeline.compatibility)
    by_major = {version.major: version for version in reversed(new.versions)}
    for version in old.versions:
        if successor := by_major.get(version.major):
            yield from _succession(version, successor, level, today)
        elif version is old.previous:
            yield _retirement(old, new, today)
        else:
            yield from _succession(version, new.current, level, today)
    yield from kept_faults(new)
    yield from _window(old, new, today)
    yield from pipeline_changes(old.pipeline, new.pipeline, new.document, read=bool(old.consumers))


def removal(old: Edition) -> Change:
    place, name = Finding(old.document.file, 1, ""), old.current.stream.name
    if old.consumers:
        message = f"the stream {name} is removed, though it has consumers"
        fix = "first take them out of its contract, in a change of its own"
        return Change(Weight.REFUSED, "removed", place, message, fix, CONSUMERS, consumers=old.consumers)
    return Change(
        Weight.RISKY, "removed", place, f"the stream {name} is removed", "make sure that nobody uses it", BOTH
    )


def _succession(old: Version, new: Version, level: Collection[str], today: date) -> Iterator[Change]:
    changes = differences(old, new, level, today)
    yield from (*changes, *numbering(old, new, changes), *declarations(old, new))
    if "TRANSITIVE" in level and old.major == new.major:
        yield from _keeping(old, new, level)


def _keeping(old: Version, new: Version, level: Collection[str]) -> Iterator[Change]:
    place, schema = new.schema_place(""), old.stream.schema
    if not any(same_shape(schema, one) for one in (new.stream.schema, *new.kept.values())):
        message = f"the schema of {old.contract.version} is not kept, so later ones could not be held to it"
        target = f"{KEPT}/{new.stream.name}/{old.contract.version}.avsc"
        fix = f"save the base's {old.stream.pipeline.schema_file} as {target}"
        yield Change(Weight.REFUSED, "kept", place, message, fix)
    enforced = "TRANSITIVE" in demands(new.stream.pipeline.compatibility)
    for file, kept in old.kept.items():
        if not (stays := any(same_shape(kept, one) for one in new.kept.values())):
            message, fix = f"{file} is no longer kept as it was", "make sure that no record or program has it"
            yield Change(Weight.RISKY, "kept", place, message, fix, BOTH)
        if not (stays and enforced):
            yield from incompatibilities(kept, new, level, file)


def _retirement(old: Edition, new: Edition, today: date) -> Change:
    assert old.previous and old.pipeline.previous
    last, contract = old.pipeline.previous.retires, old.previous.contract
    place, names = new.document.finding(["previous"], ""), tuple(one.name for one in contract.consumers)
    if today <= last:
        message, fix = (
            f"version {contract.version} is dropped, though it is promised until {last}",
            "keep it until then",
        )
        return Change(Weight.REFUSED, "retirement", place, message, fix, BOTH, consumers=names)
    message, fix = (
        f"version {contract.version} is dropped after its retirement",
        "see in `status` that nobody reads it",
    )
    return Change(Weight.RISKY, "retirement", place, message, fix, CONSUMERS, consumers=names)


def _window(old: Edition, new: Edition, today: date) -> Iterator[Change]:
    before, after = old.pipeline.previous, new.pipeline.previous
    if not (after and new.previous):
        return
    place, version = new.document.finding(["previous", "retires"], ""), new.previous.contract.version
    goes_on = bool(before and old.previous and old.previous.major == new.previous.major)
    earliest = before.retires if before and goes_on else today
    if after.retires < earliest:
        message = f"version {version} would retire on {after.retires}, before its users can expect it"
        yield Change(Weight.REFUSED, "retirement", place, message, f"make it {earliest} or later", BOTH)
    if before and goes_on:
        for key, *_ in changed_keys(before, after):
            if key not in ("contract", "schema"):
                weight, at = (
                    Weight.SAFE if key == "retires" else Weight.RISKY,
                    new.document.finding(["previous", key], ""),
                )
                yield Change(
                    weight, "migration", at, f"previous.{key} changes", "tell the consumers of both versions"
                )
        return
    message = (
        f"version {new.current.contract.version} stands beside {version}, which retires on {after.retires}"
    )
    yield Change(Weight.RISKY, "version", place, message, "move producers and consumers over by then")
    for change in differences(new.previous, new.current, (), today):
        yield replace(change, weight=Weight.SAFE, message=f"in the new major version, {change.message}")
