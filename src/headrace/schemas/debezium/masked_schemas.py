"""Masked schemas in which Kafka Connect's converters still find the type of each column that is kept."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from headrace.schemas.debezium.logical import column_path
from headrace.schemas.format import BARE_KEY, MaskAction, RecordSchema
from headrace.schemas.model.json_data import from_json, to_json
from headrace.schemas.model.types import child_path, respelt

ActionAt = Callable[[str], MaskAction]

_IN_AVRO = ("connect.name", "connect.type", "connect.version", "connect.parameters")
#: The keys that say where a value is, and those that say what it is. A default or a doc may be personal.
_PLACE = ("field", "connect.index")
_KIND = ("$schema", "type", "optional", "name", "title", "version", "connect.version", "connect.type", "keys")


def with_connect_types(source: RecordSchema, masked: RecordSchema, action: ActionAt) -> RecordSchema:
    """`masked` is as its format writes it: Protobuf's has its options, and the others have only types."""
    if source.format.is_json and '"$ref"' not in source.text:
        text = {"oneOf": [{"type": "null"}, {"type": "string"}]}
        return source.format.parse(
            to_json(_edited(from_json(source.text.encode()), "", action, text)).decode()
        )
    if not source.format.needs_writer:
        return masked
    declared = _annotated(json.loads(masked.text), "", action, _avro_attributes(source))
    if source.name == BARE_KEY:  # A record of one field has that field's bytes.
        return replace(masked, text=json.dumps(declared["fields"][0]["type"]))
    return source.format.parse(json.dumps(declared))


def masked_inline(schema: bytes, action: ActionAt) -> bytes:
    """For the `schema` of the JSON wrapper."""
    return to_json(_edited(from_json(schema), "", action, {"type": "string", "optional": True}))


def _edited(declared: Any, path: str, action: ActionAt, text: dict[str, Any]) -> Any:
    """A JSON Schema or an inline schema, with `text` for each value that is hashed or redacted."""

    def inner(one: Any, at: str) -> Any:
        return _edited(one, at, action, text)

    if not isinstance(declared, dict):
        return {}
    if action(path) == "keep":
        return declared
    edited = {key: declared[key] for key in _PLACE if key in declared}
    if action(path) != "descend":
        return text | edited
    for key, value in declared.items():
        match key, value:
            case "fields", list():
                named = (one for one in value if isinstance(one, dict))
                edited[key] = [inner(one, child_path(path, respelt(str(one.get("field"))))) for one in named]
            case "properties", dict():
                edited[key] = {name: inner(value[name], child_path(path, respelt(name))) for name in value}
            case "oneOf" | "anyOf", list():
                edited[key] = [inner(one, path) for one in value]
            case "items" | "values" | "additionalProperties", dict():
                edited[key] = inner(value, path + ("[]" if key == "items" else "{}"))
            case _ if key in _KIND:
                edited[key] = value
    return edited


def _avro_attributes(schema: RecordSchema) -> dict[str, Any]:
    """By path. Those of an array's items are under the array's own path."""

    def of(attributes: Mapping[str, Any]) -> str:
        return json.dumps({key: attributes[key] for key in _IN_AVRO if key in attributes})

    kinds: dict[str, None] = {}
    schema.format.annotated_paths(schema, lambda one: bool(kinds.setdefault(of(one))))
    return {
        column_path(path): json.loads(kind)
        for kind in filter("{}".__ne__, kinds)
        for path in schema.format.annotated_paths(schema, lambda one: of(one) == kind)  # noqa: B023
    }


def _annotated(declared: Any, path: str, action: ActionAt, attributes: Mapping[str, Any]) -> Any:
    def inner(one: Any, at: str) -> Any:
        return _annotated(one, at, action, attributes) if action(at) in ("keep", "descend") else one

    own = attributes.get(column_path(path), {})
    match declared:
        case list():
            return [inner(one, path) for one in declared]
        case {"items": items}:
            return declared | {"items": inner(items, f"{path}[]")}
        case {"fields": fields}:
            typed = [one | {"type": inner(one["type"], child_path(path, one["name"]))} for one in fields]
            return declared | own | {"fields": typed}
        case "int" | "long" | "float" | "double" | "string" | "bytes" if own:
            return {"type": declared} | own
    return declared | own if isinstance(declared, dict) else declared
