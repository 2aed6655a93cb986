"""What a sink's converter would refuse, drop or misread in a repaired row, though its format can hold it."""

from functools import lru_cache
from typing import Any

from headrace.schemas.debezium.logical import column_path
from headrace.schemas.format import RecordSchema
from headrace.schemas.model.json_data import from_json
from headrace.schemas.model.types import FieldError, child_path

NO_PLACE = "has no place in this event: its table had no such column"
NOT_NULL = "cannot be null under the event's schema"
#: A converter keeps only so many of a number's bits.
_BITS = {"int8": 8, "int16": 16, "int32": 32}


def check_value(declared: Any, path: str, value: Any) -> None:
    """`declared` is a part of a JSON Schema, or of the wrapper's `schema`. Raises FieldError."""
    own = _present(declared)
    if value is None:
        if own.get("optional") is False or (own is declared and "connect.index" in own):
            raise FieldError(path, NOT_NULL)
        if own and (own | declared).get("default") is not None:
            raise FieldError(path, "cannot be null, since a sink would read the column's default")
    elif isinstance(value, list):
        for item in value:
            check_value(own.get("items"), f"{path}[]", item)
    elif isinstance(value, dict) and (members := members_of(own)):
        for name, one in value.items():
            if name not in members and one is not None:
                raise FieldError(child_path(path, name), NO_PLACE)
            check_value(members.get(name), child_path(path, name), one)
    elif isinstance(value, int) and (bits := _BITS.get(str(own.get("connect.type", own.get("type"))))):
        most = 2 ** (bits - 1)
        if not -most <= value < most:
            raise FieldError(path, f"does not fit the column's {bits} bits")


def members_of(declared: Any) -> dict[str, Any]:
    own = _present(declared)
    if isinstance(fields := own.get("fields"), list):
        return {str(one.get("field")): one for one in fields if isinstance(one, dict)}
    return properties if isinstance(properties := own.get("properties"), dict) else {}


@lru_cache(64)
def declaration_of(schema: RecordSchema) -> Any:
    """For `check_value`. A binary format's codec knows its columns and nulls, but no narrow integers."""
    if schema.format.is_json:
        return from_json(schema.text.encode())
    kinds = {
        column_path(path): kind
        for kind in _BITS
        for path in schema.format.annotated_paths(schema, lambda one: one.get("connect.type") == kind)  # noqa: B023
    }
    declared: dict[str, dict[str, Any]] = {}
    for node in reversed(list(schema.root.walk())):
        declared[node.path] = {
            "type": kinds.get(column_path(node.path)),
            "items": declared.get(f"{node.path}[]"),
            "properties": {one.name: declared.get(one.type.path) for one in node.present.fields},
        }
    return declared[""]


def _present(declared: Any) -> dict[str, Any]:
    """Connect writes an optional value as one of null and its type."""
    match declared:
        case {"oneOf": [{"type": "null"}, dict() as own]}:
            return own
    return declared if isinstance(declared, dict) and "oneOf" not in declared else {}
