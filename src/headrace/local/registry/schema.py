"""A schema as clients send it, and what makes two of them the same."""

import hashlib
import json
import uuid
from typing import Any

import msgspec

from headrace.local.registry.faults import Code, Fault

TYPES = ("AVRO", "JSON", "PROTOBUF")


class Reference(msgspec.Struct, frozen=True):
    name: str
    subject: str
    version: int


class Schema(msgspec.Struct, frozen=True, rename="camel"):
    schema: str
    schema_type: str | None = None
    references: list[Reference] | None = None
    metadata: dict[str, Any] | None = None
    rule_set: dict[str, Any] | None = None

    @property
    def kind(self) -> str:
        return self.schema_type or "AVRO"

    def fields(self) -> dict[str, Any]:
        """As the REST interface gives them."""
        given = {name: value for name, value in msgspec.to_builtins(self).items() if value}
        return {**given, "schemaType": self.kind}

    def guid(self) -> str:
        """Equal for Avro schemas that differ only in spelling. Docs and defaults do count."""
        text = _normal(self.json()) if self.kind == "AVRO" else self.schema
        identity = json.dumps({**self.fields(), "schema": text}, sort_keys=True)
        return str(uuid.UUID(bytes=hashlib.sha256(identity.encode()).digest()[:16]))

    def json(self) -> Any:
        try:
            return json.loads(self.schema)
        except (ValueError, RecursionError) as error:
            raise Fault(Code.INVALID_SCHEMA, f"Invalid schema: not JSON: {error}") from None


_PRIMITIVES = ("null", "boolean", "int", "long", "float", "double", "bytes", "string")


def _normal(node: Any, namespace: str = "") -> Any:
    """Full names throughout, and `"string"` for `{"type": "string"}`."""
    if isinstance(node, str):
        return node if node in _PRIMITIVES else _full_name(node, namespace)
    if isinstance(node, list):
        return [_normal(branch, namespace) for branch in node]
    if not isinstance(node, dict):
        return node
    if node.keys() == {"type"}:
        return _normal(node["type"], namespace)
    if node.get("type") in ("record", "error", "enum", "fixed"):
        return _normal_named(node, namespace)
    return {
        key: _normal(part, namespace) if key in ("items", "values") else part for key, part in node.items()
    }


def _normal_named(node: dict[str, Any], namespace: str) -> dict[str, Any]:
    name = _full_name(str(node.get("name")), node.get("namespace", namespace))
    named = {**node, "name": name, "namespace": None}
    if isinstance(node.get("fields"), list):
        named["fields"] = [_normal_field(field, name.rpartition(".")[0]) for field in node["fields"]]
    return named


def _normal_field(field: Any, namespace: str) -> Any:
    return {**field, "type": _normal(field.get("type"), namespace)} if isinstance(field, dict) else field


def _full_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace and "." not in name else name
