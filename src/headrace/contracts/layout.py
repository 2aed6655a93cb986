"""What a contract says of its fields taken together: keys, personal data, time zones and names."""

from collections.abc import Sequence

from headrace.contracts.fields import Field
from headrace.contracts.properties import Property


class Layout:
    def __init__(self, properties: Sequence[Property], personal: frozenset[str]) -> None:
        self.properties = properties
        self.primary_key = _key(properties, "primaryKey", "primaryKeyPosition")
        self.partitioned = _key(properties, "partitioned", "partitionKeyPosition")
        self.timezones = {prop.field.path: prop.zone for prop in properties if prop.zone}
        self.personal = personal
        self._names = {prop.field.path: prop.part["name"].text for prop in properties if prop.part["name"]}

    def members(self, record: Field) -> dict[str, Field]:
        """A record's fields by their Avro names, and by the contract's where those differ."""
        fields = {name: record.child(name) for name in record.children}
        return {
            self._names[field.path]: field for field in fields.values() if field.path in self._names
        } | fields


def _key(properties: Sequence[Property], flag: str, position: str) -> tuple[str, ...]:
    places: dict[str, float] = {}
    for prop in properties:
        path, place = prop.field.path, prop.part[position]
        numbered = bool(place) and place.value > 0
        if not prop.part[flag].value:
            if numbered:
                place.unenforced(f"{position} has no effect without {flag}: true")
        elif prop.field.scope or prop.field.dtype.is_nested():
            prop.part[flag].fault(
                f"{path} is not a single value, so it cannot take {flag}; choose a plain field"
            )
        else:
            places[path] = place.value if numbered else float("inf")
    return tuple(sorted(places, key=places.__getitem__))
