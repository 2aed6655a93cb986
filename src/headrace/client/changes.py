"""Decoded change events as an application gets them."""

import json
from typing import Any

import polars as pl

from headrace.contracts.stream import Stream
from headrace.schemas.debezium.records import ChangeBatch
from headrace.schemas.debezium.rows import json_key
from headrace.schemas.model.types import Type, within


def change_fields(stream: Stream, decoded: ChangeBatch) -> dict[int, dict[str, Any]]:
    """By position, the fields of a `Record` that come from its event."""
    root, key, names = stream.schema.root, stream.contract.primary_key, stream.schema.columns.names()
    in_key = [json_key(one) for one in root.fields if any(within(path, one.name) for path in key)]
    rows, befores = (_rows(root, frame) for frame in (decoded.frame, decoded.before(names)))
    placeholders, columns, found = decoded.placeholders(names).rows(), list(map(json_key, root.fields)), {}
    for at, kind, row, before, held in zip(
        decoded.rows.tolist(), decoded.changes["kind"], rows, befores, placeholders, strict=True
    ):
        unchanged = tuple(name for name, is_held in zip(columns, held, strict=True) if is_held)
        own, told = (
            {name: row[name] for name in in_key},
            {name for name in before if before[name] is not None},
        )
        value = {name: row[name] for name in row if name not in unchanged} if unchanged else row
        found[at] = {
            "kind": kind,
            "value": value if kind in ("create", "update", "read") else None,
            "primary_key": own if own and None not in own.values() else None,
            "before": before if told.difference(in_key) else None,
            "unchanged": unchanged,
        }
    return found


def _rows(root: Type, frame: pl.DataFrame) -> list[dict[str, Any]]:
    is_plain = not any(one.kind == "map" or one.is_text for one in root.walk())
    is_plain &= not any(field.aliases for one in root.walk() for field in one.fields)
    return frame.to_dicts() if is_plain else [_python(root, row) for row in frame.to_dicts()]


def _python(node: Type, value: Any) -> Any:
    """A frame has a map as a list of entries, and a value of any type as JSON text."""
    if value is None:
        return None
    match (node := node.present).kind:
        case "record":
            return {json_key(one): _python(one.type, value[one.name]) for one in node.fields}
        case "array":
            return [_python(node.inner, item) for item in value]
        case "map":
            return {entry["key"]: _python(node.inner, entry["value"]) for entry in value}
    return json.loads(value) if node.is_text else value
