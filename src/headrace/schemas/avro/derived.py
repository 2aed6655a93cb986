"""The schema of a pair of records. Its encoding is the two records' own, one after the other."""

import json
import re
from typing import Any

from headrace.schemas.format import RecordSchema

_PRIMITIVES = ("null", "boolean", "int", "long", "float", "double", "bytes", "string")
_NAMED = ("record", "error", "enum", "fixed")


def pair_schema(name: str, left: RecordSchema, right: RecordSchema) -> RecordSchema:
    """Each side's named types go under a namespace of its own, since both sides may use one name."""
    namespace = "headrace." + re.sub(r"\W|^(?=\d)", "_", name)
    fields = [
        {"name": side, "type": _moved(json.loads(schema.text), f"{namespace}.{side}.", "")}
        for side, schema in (("left", left), ("right", right))
    ]
    fields.append({"name": "distance_m", "type": "double", "doc": "Great-circle distance in metres."})
    return RecordSchema.parse(json.dumps({"type": "record", "name": f"{namespace}.Match", "fields": fields}))


def _moved(schema: Any, stem: str, namespace: str) -> Any:
    if isinstance(schema, list):
        return [_moved(branch, stem, namespace) for branch in schema]
    if isinstance(schema, str):
        return schema if schema in _PRIMITIVES else stem + _full(schema, namespace)
    moved = dict(schema)
    if schema["type"] in _NAMED:
        name = _full(schema["name"], moved.pop("namespace", namespace))
        namespace = name.rpartition(".")[0]
        moved["name"] = stem + name
    if "aliases" in schema:
        moved["aliases"] = [stem + _full(alias, namespace) for alias in schema["aliases"]]
    if "fields" in schema:
        moved["fields"] = [{**one, "type": _moved(one["type"], stem, namespace)} for one in schema["fields"]]
    return moved | {key: _moved(schema[key], stem, namespace) for key in ("items", "values") if key in schema}


def _full(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace and "." not in name else name
