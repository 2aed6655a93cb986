"""Every path whose values are personal, from the places that a contract or its Avro schema marks."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import polars as pl

from headrace.contracts.fields import Field
from headrace.contracts.parts import Part
from headrace.contracts.privacy_labels import attributes_say_personal, says_personal
from headrace.contracts.properties import Property
from headrace.schemas.avro import AvroSchema
from headrace.schemas.personal import with_recursions
from headrace.schemas.types import within


def personal_paths(
    contract: Part,
    properties: Sequence[Property],
    recursions: Mapping[str, str],
    in_schema: Collection[str] = (),
) -> frozenset[str]:
    whole, record = properties[0], properties[0].field
    labelled = [*_labelled(whole.part, record), *_labelled_apart(contract, whole)]
    places = set(map(_as_map, in_schema))
    labelled += [field for field in record.beneath() if _as_map(field.path) in places]
    tagged = [record] if says_personal(contract) else labelled
    marked = _spellings(record, (inner.path for field in tagged for inner in field.beneath()))
    return _spellings(record, with_recursions(marked, recursions))


def labelled_in_schema(schema: AvroSchema) -> set[str]:
    """The paths of the fields and named types that an attribute such as `confluent:tags` marks."""
    labels, paths = set(_labelled_names(schema.parsed, ("", ""))), set()
    for node in schema.root.walk():
        if (node.name, "") in labels:
            paths.add(node.path)
        paths.update(field.type.path for field in node.fields if (node.name, field.name) in labels)
    return paths


def _labelled_names(schema: Any, holder: tuple[str, str]) -> Iterator[tuple[str, str]]:
    """Pairs of a type's full name and a field's name, if any. A type with no name marks its field."""
    if isinstance(schema, list):
        for branch in schema:
            yield from _labelled_names(branch, holder)
    elif isinstance(schema, dict):
        if attributes_say_personal(schema):
            yield (schema["name"], "") if schema["type"] in ("record", "error", "enum", "fixed") else holder
        yield from _labelled_names([schema.get("items"), schema.get("values")], holder)
        for field in schema.get("fields", ()) if schema["type"] in ("record", "error") else ():
            if attributes_say_personal(field):
                yield schema["name"], field["name"]
            yield from _labelled_names(field["type"], (schema["name"], field["name"]))


def outermost(paths: Collection[str]) -> list[str]:
    """Sorted, and without those that lie beneath another."""
    return sorted(path for path in paths if not any(path != other and within(path, other) for other in paths))


def _labelled(part: Part, field: Field) -> Iterator[Field]:
    """It goes by the file and not by the properties that have rules, since a measure's label counts too."""
    if says_personal(part):
        yield field
    for child in part["properties"].entries():
        if name := _name_in(field, child):
            yield from _labelled(child, field.child(name))
    if part["items"] and field.dtype == pl.List:
        yield from _labelled(part["items"], field.item())
    for side in ("key", "value"):
        if part["map"][side] and field.is_map:
            yield from _labelled(part["map"][side], field.entry(side))


def _labelled_apart(contract: Part, whole: Property) -> Iterator[Field]:
    """Another schema object may describe a nested record: one that has every property that it lists."""
    for other in contract["schema"].entries():
        if other.location != whole.part.location and (listed := other["properties"].entries()):
            for field in whole.field.beneath():
                if field.path and all(_name_in(field, child) for child in listed):
                    yield from _labelled(other, field)


def _name_in(record: Field, part: Part) -> str | None:
    names = part["physicalName"].text, part["name"].text
    return next((name for name in names if name in record.children), None)


def _spellings(record: Field, paths: Iterable[str]) -> frozenset[str]:
    """A contract may describe a map as an array of entries; what is personal as one is so as the other."""
    wanted = set(map(_as_map, paths)) - {""}
    return frozenset(field.path for field in record.beneath() if _as_map(field.path) in wanted)


def _as_map(path: str) -> str:
    return path.replace("[].value", "{}").replace("[].key", "{key}")
