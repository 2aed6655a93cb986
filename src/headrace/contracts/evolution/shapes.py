"""Avro compatibility, and types that changed within it."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from headrace.contracts.evolution.changes import BOTH, CONSUMERS, PRODUCERS, Change, Weight
from headrace.contracts.evolution.version import Version
from headrace.schemas.avro import AvroSchema
from headrace.schemas.compatibility import Mismatch, mismatches
from headrace.schemas.types import NO_DEFAULT, Type

KEPT = "schemas/kept"
_FIXES = {
    "type": "keep the type, and add a new field beside it",
    "logical": "keep the type, and add a new field beside it",
    "symbols": "keep the symbols as they were",
    "default": "give the field a default",
}


def incompatibilities(old: AvroSchema, new: Version, level: Collection[str], name: str) -> Iterator[Change]:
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


def type_changes(old: Version, new: Version) -> Iterator[Change]:
    """Those that the compatibility level lets through break only a consumer that is known to be there."""
    for path in sorted(old.types.keys() & new.types.keys()):
        before, after = old.types[path], new.types[path]
        if _signature(before) != _signature(after):
            read = any(one.sees(path) for one in (*old.contract.consumers, *new.contract.consumers))
            weight, fix = (
                (Weight.BREAKING, _FIXES["type"]) if read else (Weight.RISKY, "update its readers first")
            )
            message = f"{path or 'the record'} was {before} and is now {after}"
            yield Change(
                weight if path else Weight.BREAKING,
                "type",
                new.schema_place(path),
                message,
                fix,
                CONSUMERS,
                path,
            )


def default_changes(old: Version, new: Version) -> Iterator[Change]:
    for path in sorted(old.fields.keys() & new.fields.keys()):
        before, after = old.fields[path], new.fields[path]
        if repr(before.default) == repr(after.default) or _signature(before.type) != _signature(after.type):
            continue
        place, fix = new.schema_place(path), "keep the default as it was"
        if before.default is NO_DEFAULT:
            yield Change(Weight.SAFE, "default", place, f"{path} has a default now", field=path)
        elif after.default is NO_DEFAULT:
            yield Change(
                Weight.BREAKING, "default", place, f"{path} has lost its default", fix, PRODUCERS, path
            )
        else:
            message = f"{path} has another default, so leaving it out means something else"
            yield Change(Weight.BREAKING, "default", place, message, fix, BOTH, path)


def same_shape(one: AvroSchema, other: AvroSchema) -> bool:
    """Whatever their spelling, descriptions and order."""
    return _shape(one.root) == _shape(other.root)


def _shape(root: Type) -> set[object]:
    nodes = {(node.path, _signature(node), frozenset(node.symbols)) for node in root.walk()}
    return {*nodes, *((one.type.path, repr(one.default)) for node in root.walk() for one in node.fields)}


def _signature(node: Type) -> frozenset[object]:
    return frozenset(
        (one.kind, one.name, one.logical, one.precision, one.scale, one.size) for one in node.branches
    )


def _breaking(new: Version, mismatch: Mismatch, message: str, breaks: tuple[str, ...]) -> Change:
    kind, place = "meaning" if breaks == BOTH else "compatibility", new.schema_place(mismatch.path)
    return Change(Weight.BREAKING, kind, place, message, _FIXES[mismatch.cause], breaks, mismatch.path)


def _reason(mismatch: Mismatch, writer: str, reader: str) -> str:
    path = mismatch.path or "the record"
    if mismatch.cause == "default":
        return f"{writer} schema lacks {path}, and {reader} one has no default for it"
    unread = f"which {reader} one's {mismatch.read} cannot read"
    return f"{writer} schema writes {path} as {mismatch.written}, {unread}"
