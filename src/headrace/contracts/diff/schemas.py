"""Compares two schemas: their compatibility, and the formats, limits, types, defaults and aliases."""

from collections.abc import Collection, Iterable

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
from headrace.schemas.debezium.rows import RowSchema
from headrace.schemas.format import RecordSchema
from headrace.schemas.model.resolution import Incompatibility, level_checks
from headrace.schemas.model.types import NO_DEFAULT, Field, Type, within

#: The folder in which a stream with a transitive level keeps its earlier schemas.
KEPT_SCHEMAS = "schemas/kept"
_FIXES = {
    **dict.fromkeys(("type", "logical"), "keep the type, and add a new field beside it"),
    "symbols": "keep the symbols as they were",
    "default": "give the field a default",
    "limit": "keep the schema as it was",
}


def incompatibilities(old: RecordSchema, new: ComparedVersion, level: Collection[str], name: str) -> Changes:
    """`name` stands for the old schema in messages. What would be misread is breaking at any level."""
    schema, misread = new.stream.schema, set()
    if old.format is not schema.format:
        message = f"{name} is {old.format.name}, and this schema is {schema.format.name}"
        yield breaking("format", new.schema_place(""), message, "keep the format", BOTH)
        return
    for one in _differences(schema, old):
        place, fix = new.schema_place(one.path), one.fixes[0] if one.fixes else _FIXES.get(one.cause, "")
        if one.cause == "logical":
            misread.add(one.path)
            message = f"{one.path} is {one.written} in {name} and {one.read} now"
            message += ", so its values would be misread"
            yield breaking("meaning", place, message, fix, BOTH, one.path)
        elif "BACKWARD" in level and not one.tolerated:
            message = f"not BACKWARD compatible with {name}: {one.reason('that', 'this')}"
            yield breaking("compatibility", place, message, fix, PRODUCERS, one.path)
    for one in _differences(old, schema) if "FORWARD" in level else ():
        if one.path not in misread and (one.cause == "logical" or not one.tolerated):
            message = f"not FORWARD compatible with {name}: {one.reason('this', 'that')}"
            fix = "keep the field" if one.cause == "default" else _FIXES.get(one.cause, "")
            fix = one.fixes[1] if one.fixes else fix
            yield breaking("compatibility", new.schema_place(one.path), message, fix, CONSUMERS, one.path)


def kept_changes(kept: RecordSchema, new: ComparedVersion, level: Collection[str], file: str) -> Changes:
    yield from incompatibilities(kept, new, level, file)
    for before, after in renumbered(kept, new.stream.schema).items():
        message = f"{after} has the number of {before} in {file}, so its values would be misread"
        yield breaking(
            "meaning", new.schema_place(after), message, "give it a number of its own", BOTH, after
        )


def renumbered(old: RecordSchema, new: RecordSchema) -> dict[str, str]:
    """Old paths to new, for each field whose number has passed to another name."""
    named = (one for one in _differences(new, old) if one.cause == "name")
    return {one.path.removesuffix(one.read) + one.written: one.path for one in named}


def limit_changes(old: ComparedVersion, new: ComparedVersion, unshared: Iterable[str]) -> Changes:
    """As a rule does, a stricter keyword breaks producers and a looser one consumers, at any level."""
    before, after, skipped = old.stream.schema, new.stream.schema, list(unshared)
    for kind, how, found, breaks, words in (
        ("tightened", "stricter", _differences(after, before), PRODUCERS, ("that", "this")),
        ("loosened", "looser", _differences(before, after), CONSUMERS, ("this", "that")),
    ):
        for one in found:
            # `type_changes` rates a wider type, but cannot see one with the same column, such as null.
            is_type = one.cause == "type" and (kind == "tightened" or not _is_retyped(old, new, one.path))
            is_limit = one.cause == "limit" or (is_type and after.format.is_json)
            if is_limit and not any(within(one.path, path) for path in skipped):
                message = f"the schema is {how} than version {old.contract.version}: {one.reason(*words)}"
                yield breaking(kind, new.schema_place(one.path), message, _FIXES["limit"], breaks, one.path)


def declared_type_changes(old: ComparedVersion, new: ComparedVersion) -> Changes:
    """For a stream with no schema file, whose other limits are the contract's rules."""
    for one in _differences(new.stream.schema, old.stream.schema):
        was, now = (side.types.get(one.path) for side in (old, new))
        if was and now and str(was.present) != str(now.present) and now.present.kind != "enum":
            message = f"{one.path} was {was.present} and is now {now.present}"
            yield breaking("type", new.schema_place(one.path), message, _FIXES["type"], BOTH, one.path)


def layout_changes(old: ComparedVersion, new: ComparedVersion) -> Changes:
    """An unframed record names no writer's schema, so a format that needs one cannot evolve."""
    before, after = (
        [
            side.stream.schema.in_union,
            *((one.path, one.kind, one.size, one.symbols) for one in side.stream.wire_schema.root.walk()),
        ]
        for side in (old, new)
    )
    if new.stream.is_unframed and new.stream.schema.format.needs_writer and before != after:
        message = f"unframed {new.stream.schema.format.name} can be read only by the schema that wrote it"
        yield breaking(
            "format", new.schema_place(""), message, "keep its fields, their types and their order", BOTH
        )


def history_changes(old: ComparedVersion, new: ComparedVersion, level: Collection[str]) -> Changes:
    """Under a transitive level, the base's schema must be kept, and those that it kept still count."""
    place, schema, file = new.schema_place(""), old.stream.schema, old.stream.pipeline.schema_file
    if old.stream.pipeline.has_schema and not _is_among(schema, [new.stream.schema, *new.kept.values()]):
        message = f"the schema of {old.contract.version} is not kept, so later ones could not be held to it"
        target = f"{KEPT_SCHEMAS}/{new.stream.name}/{old.contract.version}"
        fix = f"save the base's {file} as {target}{schema.format.suffix}"
        if len(old.texts) > 1:
            fix = f"save the base's {', '.join(old.texts)} under {target}/, each with its path"
        yield refused("kept", place, message, fix)
    is_checked_anyway = "TRANSITIVE" in level_checks(new.stream.pipeline.compatibility)
    for file, schema in old.kept.items():
        if not (stays := _is_among(schema, new.kept.values())):
            fix = "make sure that no record or program has it"
            yield risky("kept", place, f"{file} is no longer kept as it was", fix, BOTH)
        if not (stays and is_checked_anyway):
            yield from kept_changes(schema, new, level, file)


def type_changes(old: ComparedVersion, new: ComparedVersion) -> Changes:
    """A change that the compatibility level allows is breaking only if a declared consumer reads it."""
    is_json, unread = new.stream.schema.format.is_json, _differences(old.stream.schema, new.stream.schema)
    declared = {
        one.path: (one.read, one.written)
        for one in unread
        if one.path and (one.cause == "type" if is_json else one.fixes)
    }
    for path in sorted(old.types):
        if _is_retyped(old, new, path):
            before, after = declared.get(path, (old.written_types[path], new.written_types[path]))
            place, message = new.schema_place(path), f"{path or 'the record'} was {before} and is now {after}"
            if not path and is_json and not (old.stream.is_member and new.stream.is_member):
                yield risky("type", place, message, "make sure that no subject is named after it", BOTH)
            elif not path:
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


def _differences(reader: RecordSchema, writer: RecordSchema) -> list[Incompatibility]:
    """Of change events, only those in the row, by its paths. The rest is the connector's."""
    same_format = reader.format is writer.format
    found = reader.format.incompatibilities(_written(reader), _written(writer)) if same_format else []
    if not (row := next((one for one in (reader, writer) if isinstance(one, RowSchema)), None)):
        return found
    return list(dict.fromkeys(one._replace(path=path) for one in found if (path := row.row_path(one.path))))


def _written(schema: RecordSchema) -> RecordSchema:
    return schema.event if isinstance(schema, RowSchema) else schema


def _is_retyped(old: ComparedVersion, new: ComparedVersion, path: str) -> bool:
    before, after = old.written_types, new.written_types
    return path in before and path in after and _signature(before[path]) != _signature(after[path])


def _is_among(schema: RecordSchema, others: Iterable[RecordSchema]) -> bool:
    alike = (one for one in others if one.format is schema.format and _shape(one) == _shape(schema))
    return any(not (_differences(one, schema) or _differences(schema, one)) for one in alike)


def _shape(schema: RecordSchema) -> set[object]:
    """Equal for schemas that differ only in layout, descriptions and the order of fields."""
    nodes = list(_written(schema).root.walk())
    types = {(node.path, _signature(node), frozenset(node.symbols)) for node in nodes}
    return {*types, *((one.type.path, repr(one.default)) for node in nodes for one in node.fields)}


def _signature(node: Type) -> frozenset[object]:
    branches = (
        (one.kind, one.name, one.logical, one.precision, one.scale, one.size, one.limits)
        for one in node.branches
    )
    return frozenset(branches)
