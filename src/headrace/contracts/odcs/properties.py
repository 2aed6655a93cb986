"""The fields of a record as a tree, each with the expression that reads it.

Pairs each property of a contract with its field in the Avro schema.

What a contract says of its fields taken together: keys, personal data, time zones and names.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from zoneinfo import ZoneInfo, available_timezones

import polars as pl

from headrace.config.documents import suggestion
from headrace.contracts.odcs.node import YamlNode
from headrace.contracts.odcs.standard import conform_options


@dataclass(frozen=True, eq=False)
class FrameField:
    """The record itself, one of its fields at any depth, an array's item or a map's entry.

    `column` reads the frame of `scope`: the batch, or else one row for each element of that array or map.
    """

    path: str
    dtype: pl.DataType
    column: pl.Expr
    parent: FrameField | None = None
    scope: FrameField | None = None

    @classmethod
    def record(cls, columns: pl.Schema) -> FrameField:
        return cls("", pl.Struct(columns), pl.lit(True))

    @cached_property
    def children(self) -> dict[str, pl.DataType]:
        return dict(pl.Schema(self.dtype.to_schema())) if isinstance(self.dtype, pl.Struct) else {}

    @property
    def is_map(self) -> bool:
        """True also for an array of key and value records, which has the same columns."""
        inner = self.dtype.inner if isinstance(self.dtype, pl.List) else None
        return isinstance(inner, pl.Struct) and [part.name for part in inner.fields] == ["key", "value"]

    @property
    def is_element(self) -> bool:
        return self.scope is not None and self.scope is self.parent

    @property
    def expected(self) -> pl.Expr:
        """Whether the record that would hold this field is there."""
        if self.parent is None or self.is_element:
            return pl.lit(True)
        return self.parent.column.is_not_null()

    def child(self, name: str) -> FrameField:
        if self.parent is None:
            return FrameField(name, self.children[name], pl.col(name), self)
        column = self.column.struct.field(name)
        return FrameField(f"{self.path}.{name}", self.children[name], column, self, self.scope)

    def item(self) -> FrameField:
        assert isinstance(self.dtype, pl.List)
        return FrameField(
            f"{self.path}[]", pl.Schema({"": self.dtype.inner})[""], pl.col(self.slot), self, self
        )

    def entry(self, side: str) -> FrameField:
        """A map's `key` or `value`."""
        part = self.item().child(side)
        return FrameField(
            self.path + ("{}" if side == "value" else "{key}"), part.dtype, part.column, self, self
        )

    @property
    def slot(self) -> str:
        """The column that holds the elements in this field's own scope. No Avro name looks like it."""
        return f"{self.path}[]"

    def blank(self) -> pl.DataFrame:
        """One row of nulls in this field's scope, to try an expression on."""
        record = self
        while record.parent is not None:
            record = record.parent
        element = {self.scope.slot: self.scope.item().dtype} if self.scope else {}
        return pl.DataFrame(schema=record.children | element).clear(1)

    def beneath(self) -> Iterator[FrameField]:
        """This field and all within it; what may be a map or an array comes in both spellings."""
        yield self
        inner = [self.child(name) for name in self.children]
        if isinstance(self.dtype, pl.List):
            inner.append(self.item())
        if self.is_map:
            inner += [self.entry("key"), self.entry("value")]
        for field in inner:
            yield from field.beneath()


# The logical types that may describe a column, the most fitting first. The standard has no type for
# bytes, and 3.0 has only `date` for all times.
_LOGICAL_TYPES: dict[type, tuple[str, ...]] = {
    pl.String: ("string", "date", "timestamp", "time"),
    pl.Binary: ("string", "vector"),
    pl.Int32: ("integer", "number"),
    pl.Int64: ("integer", "number"),
    pl.Float32: ("number",),
    pl.Float64: ("number",),
    pl.Decimal: ("number",),
    pl.Boolean: ("boolean",),
    pl.Date: ("date",),
    pl.Time: ("time", "date"),
    pl.Datetime: ("timestamp", "date"),
    pl.Struct: ("object",),
    pl.List: ("array", "vector"),
}


@dataclass(frozen=True, eq=False)
class Property:
    """The schema object, or one of its properties at any depth."""

    part: YamlNode
    field: FrameField
    logical_type: str
    options: YamlNode
    zone: str | None = None


def bind(schema_object: YamlNode, record: FrameField) -> list[Property]:
    """In the file's order. A property that does not fit its field is reported, and its options dropped."""
    whole = Property(schema_object, record, "object", schema_object["logicalTypeOptions"])
    return [whole, *_fields(schema_object, record)]


def _fields(holder: YamlNode, record: FrameField) -> Iterator[Property]:
    seen: dict[str, YamlNode] = {}
    for part in holder["properties"].entries():
        if part["semanticType"].value == "measure":
            part.unenforced(f"{part['name'].text} is a measure over many records")
        elif (name := _avro_name(part, record)) in seen:
            part.fault(
                f"{record.child(name).path} is already described on line {seen[name].line}; merge the two"
            )
        elif name:
            seen[name] = part
            yield from _property(part, record.child(name))


def _avro_name(part: YamlNode, record: FrameField) -> str:
    names = [name for name in (part["physicalName"], part["name"]) if name]
    found = next((name.text for name in names if name.text in record.children), "")
    if names and not found and not part["physicalName"].is_faulty:
        hint = (
            suggestion(names[0].text, record.children)
            or "; add it there, or give its name there as physicalName"
        )
        path = f"{record.path}.{names[0].text}".lstrip(".")
        names[0].fault(f"the Avro schema has no field {path}{hint}")
    return found


def _property(part: YamlNode, field: FrameField) -> Iterator[Property]:
    fitting, declared, options = fitting_types(field), part["logicalType"], part["logicalTypeOptions"]
    if declared.is_faulty or (declared and declared.value not in fitting):
        if declared:
            declared.fault(
                f"{field.path} is {declared.value} here but {fitting[0]} in the Avro schema; change one"
            )
        yield Property(part, field, fitting[0], options.holding(None))
        if not field.dtype.is_nested():
            return
    else:
        logical_type = declared.value or ("array" if part["items"] and "array" in fitting else fitting[0])
        options = options if declared else conform_options(options, logical_type)
        yield Property(part, field, logical_type, options, _zone(options["defaultTimezone"]))
    yield from _nested(part, field)


def _nested(part: YamlNode, field: FrameField) -> Iterator[Property]:
    fits = {"properties": field.dtype == pl.Struct, "items": field.dtype == pl.List, "map": field.is_map}
    for key in fits:
        if part[key] and not fits[key]:
            actual = fitting_types(field)[0]
            fix = "describe it with logicalType: map" if field.is_map else "remove them"
            part[key].fault(f"{field.path} is {actual} in the Avro schema, so it has no {key}; {fix}")
    if fits["properties"]:
        yield from _fields(part, field)
    if fits["items"] and part["items"]:
        yield from _property(part["items"], field.item())
    for side in ("key", "value"):
        if fits["map"] and part["map"][side]:
            yield from _property(part["map"][side], field.entry(side))


def fitting_types(field: FrameField) -> tuple[str, ...]:
    if field.is_map:
        return ("map", "object", "array")
    if isinstance(field.dtype, pl.Decimal) and field.dtype.scale == 0:
        return ("number", "integer")
    return _LOGICAL_TYPES.get(field.dtype.base_type(), ("null",))


def _zone(part: YamlNode) -> str | None:
    if not part:
        return None
    try:
        ZoneInfo(part.text)
        pl.Series([0]).cast(pl.Datetime("ms", "UTC")).dt.convert_time_zone(part.text)
    except (ValueError, KeyError, OSError, pl.exceptions.PolarsError):
        hint = suggestion(part.text, available_timezones()) or "; use a name like Europe/Paris"
        part.fault(f"unknown time zone {part.text}{hint}")
        return None
    return part.text


class RecordLayout:
    def __init__(self, properties: Sequence[Property], personal: frozenset[str]) -> None:
        self.properties = properties
        self.primary_key = _key(properties, "primaryKey", "primaryKeyPosition")
        self.partitioned = _key(properties, "partitioned", "partitionKeyPosition")
        self.timezones = {prop.field.path: prop.zone for prop in properties if prop.zone}
        self.personal = personal
        self._names = {prop.field.path: prop.part["name"].text for prop in properties if prop.part["name"]}

    def members(self, record: FrameField) -> dict[str, FrameField]:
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


def subject(settings: YamlNode, holder: Property, layout: RecordLayout) -> Property | None:
    """The property that `field` names, or else the one that the rule stands under."""
    named, listed = (
        settings["field"],
        {prop.field.path: prop for prop in layout.properties if prop.field.path},
    )
    if not named:
        if not holder.field.path:
            settings.fault(f"{settings.key} needs a field; name one with field, or put the rule under it")
        return listed.get(holder.field.path)
    listed = {prop.part["name"].text: prop for path, prop in listed.items() if path.isidentifier()} | listed
    if named.text not in listed:
        hint = suggestion(named.text, listed) or "; list it under properties"
        named.fault(f"the contract has no field {named.text}{hint}")
    return listed.get(named.text)
