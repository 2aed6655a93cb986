"""Infers an Avro schema for JSON records, from all of their values."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC
from decimal import Decimal
from typing import Any

from headrace.core.errors import ConfigError
from headrace.ops.draft.heuristics import avro_field, field_names, is_personal_value, type_name
from headrace.schemas.avro.format import AVRO
from headrace.schemas.format import RecordSchema
from headrace.schemas.json.scalars import time_number
from headrace.schemas.model.json_data import parse_object
from headrace.schemas.model.types import FieldError, Type

_NAME = re.compile(r"(?!.*\d{4})[@$#_]?[^\W\d][\w .()%/-]{0,80}")
_MAX_KEYS = 1_000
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

    def merge(self, other: "_JsonShape") -> None:
        self.values, self.objects = self.values + other.values, self.objects + other.objects
        self.scalars, self.nullable = self.scalars | other.scalars, self.nullable or other.nullable
        self.times = [node for node in self.times if node in other.times]
        for key, inner in other.members.items():
            self.members.setdefault(key, _JsonShape()).merge(inner)
        if other.items:
            self.items = self.items or _JsonShape()
            self.items.merge(other.items)

    @property
    def is_map(self) -> bool:
        """Whether the keys look like data, which a draft must not copy: unlike names, or seldom repeated."""
        once = sum(one.values <= 1 for one in self.members.values())
        rare = len(self.members) > 8 and 2 * once > len(self.members)
        odd = not self.members or len(self.members) > _MAX_KEYS or not all(map(_is_name, self.members))
        return odd or (rare and self.objects > 3)


def infer_from_json(values: Iterable[bytes], stream: str) -> RecordSchema:
    """Skips values that are not JSON objects, and top-level keys that look like data. Raises ConfigError."""
    whole = _JsonShape()
    for value in values:
        with suppress(FieldError):
            whole.add(parse_object(value))
    whole.members = {key: shape for key, shape in whole.members.items() if _is_name(key)}
    if not 0 < len(whole.members) <= _MAX_KEYS:
        raise ConfigError(
            f"the records are not JSON objects with 1 to {_MAX_KEYS:,} named fields; draft from a schema"
        )
    try:
        return AVRO.parse(json.dumps(_record(whole, type_name(stream), set())))
    except ValueError as error:
        raise ConfigError(f"the records have no schema that Headrace could use: {error}") from None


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
        values = _JsonShape()
        for inner in shape.members.values():
            values.merge(inner)
        kinds.append({"type": "map", "values": _element(values, name, taken)})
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


def _is_name(key: str) -> bool:
    return bool(_NAME.fullmatch(key)) and not is_personal_value(key)
