"""Compares two schemas: their compatibility, and the types, defaults and aliases that changed within it."""

from collections.abc import Collection

from headrace.contracts.diff.model import (
    BOTH,
    CONSUMERS,
    PRODUCERS,
    Changes,
    ComparedVersion,
    breaking,
    parent_of,
    refused,
    risky,
    safe,
)
from headrace.schemas.format import RecordSchema
from headrace.schemas.model.resolution import level_checks
from headrace.schemas.model.types import NO_DEFAULT, Field, Type

#: The folder in which a stream with a transitive level keeps its earlier schemas.
KEPT_SCHEMAS = "schemas/kept"
_FIXES = {
    **dict.fromkeys(("type", "logical"), "keep the type, and add a new field beside it"),
    "symbols": "keep the symbols as they were",
    "default": "give the field a default",
}


def incompatibilities(old: RecordSchema, new: ComparedVersion, level: Collection[str], name: str) -> Changes:
    """`name` stands for the old schema in messages. A changed logical type is breaking at any level."""
    schema, misread = new.stream.schema, set()
    for one in schema.format.incompatibilities(schema, old):
        place, fix = new.schema_place(one.path), _FIXES[one.cause]
        if one.cause == "logical":
            misread.add(one.path)
            message = f"{one.path} is {one.written} in {name} and {one.read} now"
            message += ", so its values would be misread"
            yield breaking("meaning", place, message, fix, BOTH, one.path)
        elif "BACKWARD" in level:
            message = f"not BACKWARD compatible with {name}: {one.reason('that', 'this')}"
            yield breaking("compatibility", place, message, fix, PRODUCERS, one.path)
    for one in old.format.incompatibilities(old, schema) if "FORWARD" in level else ():
        if one.path not in misread:
            message = f"not FORWARD compatible with {name}: {one.reason('this', 'that')}"
            fix = "keep the field" if one.cause == "default" else _FIXES[one.cause]
            yield breaking("compatibility", new.schema_place(one.path), message, fix, CONSUMERS, one.path)


def history_changes(old: ComparedVersion, new: ComparedVersion, level: Collection[str]) -> Changes:
    """Under a transitive level, the base's schema must be kept, and those that it kept still count."""
    place, kept = new.schema_place(""), [_shape(one) for one in new.kept.values()]
    if _shape(old.stream.schema) not in (_shape(new.stream.schema), *kept):
        message = f"the schema of {old.contract.version} is not kept, so later ones could not be held to it"
        target = f"{KEPT_SCHEMAS}/{new.stream.name}/{old.contract.version}{old.stream.schema.format.suffix}"
        fix = f"save the base's {old.stream.pipeline.schema_file} as {target}"
        yield refused("kept", place, message, fix)
    is_checked_anyway = "TRANSITIVE" in level_checks(new.stream.pipeline.compatibility)
    for file, schema in old.kept.items():
        if not (stays := _shape(schema) in kept):
            fix = "make sure that no record or program has it"
            yield risky("kept", place, f"{file} is no longer kept as it was", fix, BOTH)
        if not (stays and is_checked_anyway):
            yield from incompatibilities(schema, new, level, file)


def type_changes(old: ComparedVersion, new: ComparedVersion) -> Changes:
    """A change that the compatibility level allows is breaking only if a declared consumer reads it."""
    for path in sorted(old.types.keys() & new.types.keys()):
        before, after = old.types[path], new.types[path]
        if _signature(before) != _signature(after):
            place, message = new.schema_place(path), f"{path or 'the record'} was {before} and is now {after}"
            if not path:
                yield breaking("type", place, message, "keep its name and namespace", CONSUMERS)
            elif any(one.sees(path) for one in (*old.contract.consumers, *new.contract.consumers)):
                yield breaking("type", place, message, _FIXES["type"], CONSUMERS, path)
            else:
                yield risky("type", place, message, "update its readers first", CONSUMERS, path)


def default_changes(old: ComparedVersion, new: ComparedVersion) -> Changes:
    for path in sorted(old.fields.keys() & new.fields.keys()):
        before, after = old.fields[path], new.fields[path]
        if repr(before.default) == repr(after.default) or _signature(before.type) != _signature(after.type):
            continue
        place, fix = new.schema_place(path), "keep the default as it was"
        if before.default is NO_DEFAULT:
            yield safe("default", place, f"{path} has a default now", field=path)
        elif after.default is NO_DEFAULT:
            yield breaking("default", place, f"{path} has lost its default", fix, PRODUCERS, path)
        else:
            message = f"{path} has another default, so leaving it out means something else"
            yield breaking("default", place, message, fix, BOTH, path)


def alias_changes(old: ComparedVersion, new: ComparedVersion) -> Changes:
    before, after = _aliases(old), _aliases(new)
    for (_, alias), path in before.items() - after.items():
        if path in new.types:
            message = f"{path or 'the record'} is no longer found under its alias {alias}"
            yield breaking("rename", new.schema_place(path), message, "keep the alias", PRODUCERS, path)
    for (_, alias), path in after.items() - before.items():
        if path in old.types:
            message = f"{path or 'the record'} is now also found under {alias}"
            fix = f"make sure that no producer means something else by {alias}"
            yield risky("rename", new.schema_place(path), message, fix, PRODUCERS, path)


def enum_default_changes(old: ComparedVersion, new: ComparedVersion) -> Changes:
    before, after = ({node.path: node.fallback for node in side.enums} for side in (old, new))
    for path in sorted(before.keys() & after.keys()):
        was, now, place = before[path], after[path], new.schema_place(path)
        outcomes = (f"read as {symbol}" if symbol else "quarantined" for symbol in (was, now))
        message = f"an unknown symbol in {path} was {' and is now '.join(outcomes)}"
        if was is None and now is not None:
            yield risky("default", place, message, "tell its consumers", BOTH, path)
        elif was != now:
            fix = "keep the enum's default as it was"
            yield breaking("default", place, message, fix, BOTH if now else PRODUCERS, path)


def _aliases(version: ComparedVersion) -> dict[tuple[str, str], str]:
    """The path that each alias leads to, by the alias's scope and name."""
    named: list[tuple[str, str, Field | Type]] = [
        *((parent_of(path), path, one) for path, one in version.fields.items()),
        *((f"type of {one.path}", one.path, one) for one in version.stream.schema.root.walk()),
    ]
    return {(scope, alias): path for scope, path, one in named for alias in one.aliases}


def _shape(schema: RecordSchema) -> set[object]:
    """Equal for schemas that differ only in layout, descriptions and the order of fields."""
    nodes = list(schema.root.walk())
    types = {(node.path, _signature(node), frozenset(node.symbols)) for node in nodes}
    return {*types, *((one.type.path, repr(one.default)) for node in nodes for one in node.fields)}


def _signature(node: Type) -> frozenset[object]:
    branches = (
        (one.kind, one.name, one.logical, one.precision, one.scale, one.size) for one in node.branches
    )
    return frozenset(branches)
