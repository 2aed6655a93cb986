"""Every path whose values are personal, from the places that a contract marks."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from headrace.contracts.fields import Field
from headrace.contracts.parts import Part
from headrace.contracts.privacy_labels import says_personal
from headrace.contracts.properties import Property
from headrace.schemas.personal import with_recursions
from headrace.schemas.types import within


def personal_paths(
    contract: Part, properties: Sequence[Property], recursions: Mapping[str, str]
) -> frozenset[str]:
    record = properties[0].field
    tagged = [record] if says_personal(contract) else _labelled(properties)
    marked = _spellings(record, (inner.path for field in tagged for inner in field.beneath()))
    return _spellings(record, with_recursions(marked, recursions))


def outermost(paths: Collection[str]) -> list[str]:
    """Sorted, and without those that lie beneath another."""
    return sorted(path for path in paths if not any(path != other and within(path, other) for other in paths))


def _labelled(properties: Sequence[Property]) -> Iterator[Field]:
    """A measure has no rules and so is not among the properties, but its label counts."""
    for prop in properties:
        if says_personal(prop.part):
            yield prop.field
        for part in prop.part["properties"].entries():
            if part["semanticType"].value == "measure" and says_personal(part):
                names = {part["name"].text, part["physicalName"].text}
                yield from map(prop.field.child, names.intersection(prop.field.children))


def _spellings(record: Field, paths: Iterable[str]) -> frozenset[str]:
    """A contract may describe a map as an array of entries; what is personal as one is so as the other."""
    wanted = set(map(_as_map, paths)) - {""}
    return frozenset(field.path for field in record.beneath() if _as_map(field.path) in wanted)


def _as_map(path: str) -> str:
    return path.replace("[].value", "{}").replace("[].key", "{key}")
