"""Every path whose values are personal, from the places that a contract marks."""

from collections.abc import Iterable, Mapping, Sequence

from headrace.contracts.fields import Field
from headrace.contracts.parts import Part
from headrace.contracts.properties import Property, says_personal
from headrace.schemas.personal import with_recursions


def personal_paths(
    contract: Part, properties: Sequence[Property], recursions: Mapping[str, str]
) -> frozenset[str]:
    record = properties[0].field
    tagged = [record] if says_personal(contract) else [prop.field for prop in properties if prop.is_personal]
    marked = _spellings(record, (inner.path for field in tagged for inner in field.beneath()))
    return _spellings(record, with_recursions(marked, recursions))


def _spellings(record: Field, paths: Iterable[str]) -> frozenset[str]:
    """A contract may describe a map as an array of entries; what is personal as one is so as the other."""
    wanted = set(map(_as_map, paths)) - {""}
    return frozenset(field.path for field in record.beneath() if _as_map(field.path) in wanted)


def _as_map(path: str) -> str:
    return path.replace("[].value", "{}").replace("[].key", "{key}")
