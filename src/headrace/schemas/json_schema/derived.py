"""The JSON Schemas that Headrace makes from a type: for a contract, and for a masked topic."""

from collections.abc import Callable
from typing import Any

from headrace.schemas.format import MaskAction
from headrace.schemas.json_schema.documents import DRAFT_7
from headrace.schemas.json_schema.shapes import key_of, takes_null
from headrace.schemas.model.types import NO_DEFAULT, Type

_TYPES = {"int": "integer", "long": "integer", "float": "number", "double": "number", "boolean": "boolean"}
_FORMATS = {"timestamp": "date-time", "local-timestamp": "date-time-local", "time": "time-local"}


class JsonSchemaWriter:
    """With an `action` it writes a masked schema. That is closed, so that a field can be added to it."""

    def __init__(self, *roots: Type, action: Callable[[Type], MaskAction] | None = None) -> None:
        self._roots, self._action, self._definitions = roots, action, dict[str, Any]()
        shared = [
            *roots[: len(roots) * (len(roots) > 1)],
            *(n.target for r in roots for n in r.walk() if n.target),
        ]
        self._names = {node: f"Record{at}" for at, node in enumerate(dict.fromkeys(shared), 1)}

    def document(self) -> dict[str, Any]:
        first, *others = self._roots
        top = {"oneOf": list(map(self._declared, self._roots))} if others else self._record(first)
        return {
            "$schema": DRAFT_7,
            **top,
            **({"definitions": self._definitions} if self._definitions else {}),
        }

    def _declared(self, node: Type, null: bool = True) -> dict[str, Any]:
        if self._action and self._action(node) in ("hash", "redact"):
            return {"type": ["string", "null"]}
        if node.present.is_text:
            return {}
        if (node.target,) == self._roots:
            return {"$ref": "#"}
        if (record := node.target or node) in self._names:
            if (name := self._names[record]) not in self._definitions:
                self._definitions[name] = {}
                self._definitions[name] = self._record(record)
            return {"$ref": f"#/definitions/{name}"}
        match node.kind:
            case "optional" | "union":
                branches = [self._declared(one) for one in node.members if one.kind != "null"]
                return _either(branches, null and node.nullable)
            case "record":
                return self._record(node)
            case "array":
                return {"type": "array", "items": self._declared(node.inner)}
            case "map":
                return {"type": "object", "additionalProperties": self._declared(node.inner)}
        return _scalar(node)

    def _record(self, node: Type) -> dict[str, Any]:
        properties, required = {}, []
        for one in node.fields:
            properties[key_of(one)] = self._declared(one.type, takes_null(one)) | _annotations(one.type)
            masked = self._action and self._action(one.type) in ("hash", "redact")
            required += [key_of(one)] * (one.default is NO_DEFAULT and not (masked or one.type.nullable))
        title = {"title": node.name, **_annotations(node)} if node in self._roots else {}
        more = {"required": required} if required else {}
        closed = {"additionalProperties": False} if self._action else {}
        return {**title, "type": "object", "properties": properties, **more, **closed}


def _either(branches: list[dict[str, Any]], null: bool) -> dict[str, Any]:
    if len(branches) == 1 and not null:
        return branches[0]
    if len(branches) == 1 and isinstance((only := branches[0]).get("type"), str):
        return (
            only
            | {"type": [only["type"], "null"]}
            | ({"enum": [*only["enum"], None]} if "enum" in only else {})
        )
    return {"anyOf": branches + [{"type": "null"}] * (null or not branches)}


def _scalar(node: Type) -> dict[str, Any]:
    if node.logical == "decimal":
        return {"type": "number", "format": "decimal", "precision": node.precision, "scale": node.scale}
    if node.logical:
        return {
            "type": "string",
            "format": getattr(node, "format", "") or _FORMATS.get(node.meaning, node.logical),
        }
    if node.kind in ("bytes", "fixed"):
        return {"type": "string", "contentEncoding": "base64"}
    if node.kind == "enum" and not node.is_open:
        return {"type": "string", "enum": list(node.symbols)}
    bounds = dict(zip(("minimum", "maximum"), node.bounds, strict=True)) if node.kind == "int" else {}
    return {"type": "null" if node.kind == "null" else _TYPES.get(node.kind, "string"), **bounds}


def _annotations(node: Type) -> dict[str, Any]:
    return {key: one for key, one in (("description", node.doc), ("confluent:tags", list(node.tags))) if one}
