"""Infers the types of JSON records from all of their values: as Avro, or for a contract alone."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC
from decimal import Decimal
from typing import Any

from headrace.contracts.odcs.declared_types import optional
from headrace.core.errors import ConfigError
from headrace.ops.draft.heuristics import (
    avro_field,
    field_names,
    is_discriminator_name,
    is_personal_value,
    type_name,
)
from headrace.schemas.avro.format import AVRO
from headrace.schemas.format import RecordSchema
from headrace.schemas.json.scalars import time_number
from headrace.schemas.json_schema.format import JSON_SCHEMA
from headrace.schemas.model.json_data import parse_object
from headrace.schemas.model.types import Field, FieldError, Type, child_path

_NAME = re.compile(r"(?!.*\d{4})[@$#_]?[^\W\d][\w .()%/-]{0,80}")
_TYPE_NAME = re.compile(r"[A-Za-z][\w.:-]*", re.ASCII)
_MAX_KEYS, _MAX_TYPES = 1_000, 50
_RFC_3339 = re.compile(r"\d{4}-\d\d-\d\d(T\d\d:\d\d:\d\d(?:\.\d+)?(Z|[+-]\d\d:\d\d)?)?", re.ASCII)
_NUMBERS = {"long", "huge", "double"}
_TIMES = [
    Type("int", "", logical="date"),
    Type("long", "", logical="local-timestamp-micros"),
    Type("long", "", logical="timestamp-micros"),
]


@dataclass
class _JsonShape:
    """The JSON types that have been seen at one path."""

    values: int = 0
    objects: int = 0
    scalars: set[str] = field(default_factory=set)
    times: list[Type] = field(default_factory=lambda: list(_TIMES))
    members: dict[str, "_JsonShape"] = field(default_factory=dict)
    #: The kinds of time among its text by RFC 3339, which is stricter, and "" for any other text.
    formats: set[str] = field(default_factory=set)
    items: "_JsonShape | None" = None
    nullable: bool = False

    def add(self, value: Any) -> None:
        self.nullable |= value is None
        self.values += value is not None
        if isinstance(value, dict):
            self.objects += 1
            for key, inner in value.items():
                (self.members.get(key) or self.members.setdefault(key, _JsonShape())).add(inner)
        elif isinstance(value, list):
            self.items = self.items or _JsonShape()
            for inner in value:
                self.items.add(inner)
        elif value is not None:
            self.scalars.add(_scalar(value))
            if isinstance(value, str):
                self.times = [node for node in self.times if _is_time(node, value)]
                self.formats.add(_format(value) if self.times else "")

    def merge(self, other: "_JsonShape") -> None:
        self.values, self.objects = self.values + other.values, self.objects + other.objects
        self.scalars, self.nullable = self.scalars | other.scalars, self.nullable or other.nullable
        self.times = [node for node in self.times if node in other.times]
        self.formats |= other.formats
        for key, inner in other.members.items():
            self.members.setdefault(key, _JsonShape()).merge(inner)
        if other.items:
            self.items = self.items or _JsonShape()
            self.items.merge(other.items)

    @property
    def merged_members(self) -> "_JsonShape":
        values = _JsonShape()
        for inner in self.members.values():
            values.merge(inner)
        return values

    @property
    def is_map(self) -> bool:
        """Whether the keys look like data, which a draft must not copy: unlike names, or seldom repeated."""
        once = sum(one.values <= 1 for one in self.members.values())
        rare = len(self.members) > 8 and 2 * once > len(self.members)
        odd = not self.members or len(self.members) > _MAX_KEYS or not all(map(_is_name, self.members))
        return odd or (rare and self.objects > 3)


def infer_from_json(values: Iterable[bytes], stream: str) -> RecordSchema:
    """Skips values that are not JSON objects, and top-level keys that look like data. Raises ConfigError."""
    whole = _shape_of(_objects(values))
    try:
        return AVRO.parse(json.dumps(_record(whole, type_name(stream), set())))
    except ValueError as error:
        raise ConfigError(f"the records have no schema that Headrace could use: {error}") from None


def infer_types(values: Sequence[bytes], stream: str) -> list[tuple[RecordSchema, list[int]]]:
    """A JSON Schema for each type, with the positions of its records. Raises ConfigError.

    There are several if a key such as `type` holds a few names, and other keys come and go with them.
    """
    records = {at: record for at, value in enumerate(values) for record in _objects([value])}
    whole = _shape_of(records.values())
    types = [(_type(whole, "", type_name(stream)), list(records))]
    for key in filter(is_discriminator_name, whole.members):
        if split := _split(records, key):
            types = split
            break
    try:
        return [(JSON_SCHEMA.declare(root), positions) for root, positions in types]
    except ValueError as error:
        raise ConfigError(f"the records have no schema that Headrace could use: {error}") from None


def infer_record(records: Iterable[dict[str, Any]], name: str) -> Type:
    """Raises ConfigError."""
    return _type(_shape_of(records), "", name)


def _split(records: dict[int, dict[str, Any]], key: str) -> list[tuple[Type, list[int]]]:
    """A type for each value of the key, if one of them always has a field that another never has."""
    groups = defaultdict(list)
    for at, record in records.items():
        if not (isinstance(name := record.get(key), str) and _TYPE_NAME.fullmatch(name) and _is_name(name)):
            return []
        groups[name].append(at)
    if not len(groups) == len({name.lower() for name in groups}) <= _MAX_TYPES:
        return []
    roots = [_type(_shape_of(map(records.__getitem__, own)), "", name) for name, own in groups.items()]
    for root in roots:
        next(one for one in root.fields if one.name == key).type = Type("enum", key, symbols=(root.name,))
    fields = [[one.type for node in root.walk() for one in node.fields] for root in roots]
    shared = set.intersection(*({node.path for node in own} for own in fields))
    differ = any(node.path not in shared and not node.nullable for own in fields for node in own)
    return list(zip(roots, groups.values(), strict=True)) if differ else []


def _type(shape: _JsonShape, path: str, name: str = "") -> Type:
    """A value that is of several JSON types, or always null, may be anything."""
    scalars = {"double"} if shape.scalars - {"long"} and shape.scalars <= _NUMBERS else set(shape.scalars)
    if len(scalars) + bool(shape.items) + bool(shape.objects) != 1:
        return Type("string", path, is_text=True)
    if shape.items:
        return Type("array", path, members=(optional(_type(shape.items, path + "[]")),))
    if scalars:
        time = next((one for one in shape.times if shape.formats == {one.logical}), None)
        return replace(time, path=path) if time else Type(scalars.pop(), path)
    if path and shape.is_map:
        return Type("map", path, members=(optional(_type(shape.merged_members, path + "{}")),))
    fields = (
        Field(key, own if inner.values == shape.objects else optional(own))
        for key, inner in shape.members.items()
        for own in [_type(inner, child_path(path, key))]
    )
    return Type("record", path, name, fields=tuple(fields))


def _objects(values: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for value in values:
        with suppress(FieldError):
            yield parse_object(value)


def _shape_of(records: Iterable[dict[str, Any]]) -> _JsonShape:
    whole = _JsonShape()
    for record in records:
        whole.add(record)
    whole.members = {key: shape for key, shape in whole.members.items() if _is_name(key)}
    if not 0 < len(whole.members) <= _MAX_KEYS:
        raise ConfigError(
            f"the records are not JSON objects with 1 to {_MAX_KEYS:,} named fields; draft from a schema"
        )
    return whole


def _record(shape: _JsonShape, name: str, taken: set[str]) -> dict[str, Any]:
    while name in taken:
        name += "_"
    taken.add(name)
    fields = []
    for key, known in field_names(shape.members).items():
        inner = shape.members[key]
        kinds = _kinds(inner, name + type_name(known), taken)
        fields.append(avro_field(key, known, kinds, optional=inner.values < shape.objects))
    return {"type": "record", "name": name, "fields": fields}


def _kinds(shape: _JsonShape, name: str, taken: set[str]) -> list[Any]:
    kinds: list[Any] = [kind for kind in ("boolean",) if kind in shape.scalars]
    if "huge" in shape.scalars and "double" not in shape.scalars:
        kinds.append({"type": "bytes", "logicalType": "decimal", "precision": 38, "scale": 0})
    else:
        kinds += [kind for kind in ("double", "long") if kind in shape.scalars][:1]
    if shape.scalars == {"string"} and shape.times:
        kinds.append({"type": shape.times[0].kind, "logicalType": shape.times[0].logical})
    elif "string" in shape.scalars:
        kinds.append("string")
    if shape.items:
        kinds.append({"type": "array", "items": _element(shape.items, name, taken)})
    if shape.objects and shape.is_map:
        kinds.append({"type": "map", "values": _element(shape.merged_members, name, taken)})
    elif shape.objects:
        kinds.append(_record(shape, name, taken))
    return kinds or ["string"]


def _element(shape: _JsonShape, name: str, taken: set[str]) -> Any:
    return avro_field("", "", _kinds(shape, name, taken), shape.nullable)["type"]


def _scalar(value: bool | int | Decimal | str) -> str:
    if type(value) is int:
        return "long" if abs(value) < 2**63 else "huge" if abs(value) < 10**38 else "double"
    return "boolean" if isinstance(value, bool) else "string" if isinstance(value, str) else "double"


def _is_time(node: Type, text: str) -> bool:
    with suppress(FieldError):
        time_number(node, text, UTC)
        return text[4:5] == "-" and (node.logical != "date" or len(text) == 10)
    return False


def _format(text: str) -> str:
    found = _RFC_3339.fullmatch(text)
    return _TIMES[sum(map(bool, found.groups()))].logical if found else ""


def _is_name(key: str) -> bool:
    return bool(_NAME.fullmatch(key)) and not is_personal_value(key)
