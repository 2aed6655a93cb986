"""Pairs each property of a contract with its field in the Avro schema."""

from collections.abc import Iterator
from dataclasses import dataclass
from zoneinfo import ZoneInfo, available_timezones

import polars as pl

from headrace.contracts.fields import Field
from headrace.contracts.parts import Part
from headrace.contracts.standard import conform_options
from headrace.documents import suggestion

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

    part: Part
    field: Field
    logical_type: str
    options: Part
    zone: str | None = None


def bind(schema_object: Part, record: Field) -> list[Property]:
    """In the file's order. A property that does not fit its field is reported, and its options dropped."""
    whole = Property(schema_object, record, "object", schema_object["logicalTypeOptions"])
    return [whole, *_fields(schema_object, record)]


def _fields(holder: Part, record: Field) -> Iterator[Property]:
    seen: dict[str, Part] = {}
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


def _avro_name(part: Part, record: Field) -> str:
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


def _property(part: Part, field: Field) -> Iterator[Property]:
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


def _nested(part: Part, field: Field) -> Iterator[Property]:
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


def fitting_types(field: Field) -> tuple[str, ...]:
    if field.is_map:
        return ("map", "object", "array")
    if isinstance(field.dtype, pl.Decimal) and field.dtype.scale == 0:
        return ("number", "integer")
    return _LOGICAL_TYPES.get(field.dtype.base_type(), ("null",))


def _zone(part: Part) -> str | None:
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
