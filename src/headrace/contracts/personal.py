"""Every path whose values are personal, from the places that a contract marks."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import polars as pl

from headrace.contracts.fields import Field
from headrace.contracts.parts import Part
from headrace.contracts.privacy_labels import says_personal
from headrace.contracts.properties import Property
from headrace.schemas.personal import with_recursions
from headrace.schemas.types import within


def personal_paths(
    contract: Part, properties: Sequence[Property], recursions: Mapping[str, str]
) -> frozenset[str]:
    whole, record = properties[0], properties[0].field
    labelled = [*_labelled(whole.part, record), *_labelled_apart(contract, whole)]
    tagged = [record] if says_personal(contract) else labelled
    marked = _spellings(record, (inner.path for field in tagged for inner in field.beneath()))
    return _spellings(record, with_recursions(marked, recursions))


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
