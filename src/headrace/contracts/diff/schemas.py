"""Avro compatibility, and types that changed within it.

What a record is taken to say where it does not say it as the schema does: aliases and enum defaults.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

from headrace.contracts.diff.model import (
    BOTH,
    CONSUMERS,
    PRODUCERS,
    ChangeRating,
    ComparedVersion,
    ContractChange,
    parent_of,
)
from headrace.schemas.avro.compatibility import mismatches
from headrace.schemas.format import RecordSchema
from headrace.schemas.model.resolution import Incompatibility
from headrace.schemas.model.types import NO_DEFAULT, Field, Type

KEPT_SCHEMAS = "schemas/kept"
_FIXES = {
    "type": "keep the type, and add a new field beside it",
    "logical": "keep the type, and add a new field beside it",
    "symbols": "keep the symbols as they were",
    "default": "give the field a default",
}


def incompatibilities(
    old: RecordSchema, new: ComparedVersion, level: Collection[str], name: str
) -> Iterator[ContractChange]:
    """`name` is that of the old schema. A changed logical type is a changed meaning, at any level."""
    root = new.stream.schema.root
    for mismatch in mismatches(root, old.root):
        if mismatch.cause == "logical":
            message = f"{mismatch.path} is {mismatch.written} in {name} and {mismatch.read} now"
            yield _breaking(new, mismatch, f"{message}, so its values would be misread", BOTH)
        elif "BACKWARD" in level:
            message = f"not BACKWARD compatible with {name}: {_reason(mismatch, 'that', 'this')}"
            yield _breaking(new, mismatch, message, PRODUCERS)
    misread = {one.path for one in mismatches(root, old.root) if one.cause == "logical"}
    for mismatch in mismatches(old.root, root) if "FORWARD" in level else ():
        if mismatch.path not in misread:
            message = f"not FORWARD compatible with {name}: {_reason(mismatch, 'this', 'that')}"
            change = _breaking(new, mismatch, message, CONSUMERS)
            yield replace(change, fix="keep the field") if mismatch.cause == "default" else change


def type_changes(old: ComparedVersion, new: ComparedVersion) -> Iterator[ContractChange]:
    """Those that the compatibility level lets through break only a consumer that is known to be there."""
    for path in sorted(old.types.keys() & new.types.keys()):
        before, after = old.types[path], new.types[path]
        if _signature(before) != _signature(after):
            read = any(one.sees(path) for one in (*old.contract.consumers, *new.contract.consumers))
            weight, fix = (
                (ChangeRating.BREAKING, _FIXES["type"])
                if read
                else (ChangeRating.RISKY, "update its readers first")
            )
            fix = fix if path else "keep its name and namespace"
            message = f"{path or 'the record'} was {before} and is now {after}"
            yield ContractChange(
                weight if path else ChangeRating.BREAKING,
                "type",
                new.schema_place(path),
                message,
                fix,
                CONSUMERS,
                path,
            )


def default_changes(old: ComparedVersion, new: ComparedVersion) -> Iterator[ContractChange]:
    for path in sorted(old.fields.keys() & new.fields.keys()):
        before, after = old.fields[path], new.fields[path]
        if repr(before.default) == repr(after.default) or _signature(before.type) != _signature(after.type):
            continue
        place, fix = new.schema_place(path), "keep the default as it was"
        if before.default is NO_DEFAULT:
            yield ContractChange(ChangeRating.SAFE, "default", place, f"{path} has a default now", field=path)
        elif after.default is NO_DEFAULT:
            yield ContractChange(
                ChangeRating.BREAKING, "default", place, f"{path} has lost its default", fix, PRODUCERS, path
            )
        else:
            message = f"{path} has another default, so leaving it out means something else"
            yield ContractChange(ChangeRating.BREAKING, "default", place, message, fix, BOTH, path)


def same_shape(one: RecordSchema, other: RecordSchema) -> bool:
    """Whatever their spelling, descriptions and order."""
    return _shape(one.root) == _shape(other.root)


def _shape(root: Type) -> set[object]:
    nodes = {(node.path, _signature(node), frozenset(node.symbols)) for node in root.walk()}
    return {*nodes, *((one.type.path, repr(one.default)) for node in root.walk() for one in node.fields)}


def _signature(node: Type) -> frozenset[object]:
    return frozenset(
        (one.kind, one.name, one.logical, one.precision, one.scale, one.size) for one in node.branches
    )


def _breaking(
    new: ComparedVersion, mismatch: Incompatibility, message: str, breaks: tuple[str, ...]
) -> ContractChange:
    kind, place = "meaning" if breaks == BOTH else "compatibility", new.schema_place(mismatch.path)
    return ContractChange(
        ChangeRating.BREAKING, kind, place, message, _FIXES[mismatch.cause], breaks, mismatch.path
    )


def _reason(mismatch: Incompatibility, writer: str, reader: str) -> str:
    path = mismatch.path or "the record"
    if mismatch.cause == "default":
        return f"{writer} schema lacks {path}, and {reader} one has no default for it"
    unread = f"which {reader} one's {mismatch.read} cannot read"
    return f"{writer} schema writes {path} as {mismatch.written}, {unread}"


def alias_changes(old: ComparedVersion, new: ComparedVersion) -> Iterator[ContractChange]:
    before, after = _aliases(old), _aliases(new)
    for (_, alias), path in before.items() - after.items():
        if path in new.types:
            message = f"{path or 'the record'} is no longer found under its alias {alias}"
            place = new.schema_place(path)
            yield ContractChange(
                ChangeRating.BREAKING, "rename", place, message, "keep the alias", PRODUCERS, path
            )
    for (_, alias), path in after.items() - before.items():
        if path in old.types:
            message = f"{path or 'the record'} is now also found under {alias}"
            fix = f"make sure that no producer means something else by {alias}"
            yield ContractChange(
                ChangeRating.RISKY, "rename", new.schema_place(path), message, fix, PRODUCERS, path
            )


def fallback_changes(old: ComparedVersion, new: ComparedVersion) -> Iterator[ContractChange]:
    before, after = _fallbacks(old), _fallbacks(new)
    for path in sorted(before.keys() & after.keys()):
        was, now, place = before[path], after[path], new.schema_place(path)
        message = f"an unknown symbol in {path} was {_fate(was)} and is now {_fate(now)}"
        if was is None and now is not None:
            yield ContractChange(
                ChangeRating.RISKY, "default", place, message, "tell its consumers", BOTH, path
            )
        elif was != now:
            fix = "keep the enum's default as it was"
            yield ContractChange(
                ChangeRating.BREAKING, "default", place, message, fix, BOTH if now else PRODUCERS, path
            )


def _aliases(version: ComparedVersion) -> dict[tuple[str, str], str]:
    """The path that each leads to, by where it counts."""
    named: list[tuple[str, str, Field | Type]] = [
        *((parent_of(path), path, one) for path, one in version.fields.items()),
        *((f"type of {one.path}", one.path, one) for one in version.stream.schema.root.walk()),
    ]
    return {(scope, alias): path for scope, path, one in named for alias in one.aliases}


def _fallbacks(version: ComparedVersion) -> dict[str, str | None]:
    return {node.path: node.fallback for node in version.stream.schema.root.walk() if node.kind == "enum"}


def _fate(fallback: str | None) -> str:
    return f"read as {fallback}" if fallback else "quarantined"
