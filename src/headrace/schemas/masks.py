"""A schema with its personal fields taken out, and how a record becomes one of that schema."""

import json
import re
from collections.abc import Callable, Collection
from typing import Any

from headrace.schemas.format import RecordSchema
from headrace.schemas.model.types import NO_DEFAULT, Field, Type, decimal_text, holds_personal

Convert = Callable[[Any], Any]
Hash = Callable[[bytes], str]

#: Whatever a masked field was, it is this: null if it is redacted, and else its hash.
_MASKED = ["null", "string"]
_CONTAINERS = ("record", "array", "map", "optional")
_PLAIN = ("boolean", "int", "long", "float", "double", "string", "enum")


class Mask:
    """`hashed` are the personal paths that are hashed. All other personal paths are redacted."""

    def __init__(self, schema: RecordSchema, personal: Collection[str], hashed: Collection[str]) -> None:
        self._root, self._personal, self._hashed = schema.root, personal, hashed
        #: Those of `hashed` that can be: single values, in no union, recursion or map with personal keys.
        self.reached: set[str] = set()
        self.schema = RecordSchema.parse(json.dumps(self._declared(schema.root, set())))

    def converter(self, digest: Hash) -> Convert:
        """From a decoded record to a decoded masked record."""
        return self._converter(self._root, digest)

    def _treatment(self, node: Type) -> str:
        path, held = node.path, node.inner if node.kind == "optional" else node
        if not holds_personal(path, self._personal) or node.kind == "null":
            return "keep"
        if held.kind not in _CONTAINERS:
            return "hash" if path in self._hashed and held.kind not in ("union", "recursion") else "redact"
        whole = path in self._personal and not holds_personal(path, set(self._hashed) - {path})
        return "redact" if whole or f"{path}{{key}}" in self._personal else "open"

    def _converter(self, node: Type, digest: Hash) -> Convert:
        match self._treatment(node), node.kind:
            case "keep", _:
                return lambda value: value
            case "redact", _:
                return lambda value: None
            case "hash", _:
                scalar = node.inner if node.kind == "optional" else node
                return lambda value: None if value is None else digest(_text(scalar, value).encode())
            case _, "record":
                fields = [(field.name, self._converter(field.type, digest)) for field in node.fields]
                return lambda record: {name: convert(record[name]) for name, convert in fields}
        inner = self._converter(node.inner, digest)
        if node.kind == "array":
            return lambda items: list(map(inner, items))
        if node.kind == "map":
            return lambda items: {key: inner(item) for key, item in items.items()}
        return lambda value: None if value is None else inner(value)

    def _declared(self, node: Type, named: set[str]) -> Any:
        match self._treatment(node), node.kind:
            case "hash", _:
                self.reached.add(node.path)
                return _MASKED
            case "redact", _:
                return _MASKED
            case _, "optional" | "union":
                return [self._declared(branch, named) for branch in node.members]
            case _, "array" | "map":
                key = "items" if node.kind == "array" else "values"
                return {"type": node.kind, key: self._declared(node.inner, named)}
            case _, "record" | "enum" | "fixed" | "recursion":
                return self._definition(node, named)
        return {"type": node.kind, **_logical(node)} if node.logical else node.kind

    def _definition(self, node: Type, named: set[str]) -> Any:
        """One type may be masked in one place and not in another, so a masked one is named for its place."""
        name = f"masked.{node.name}"
        if node.path and self._treatment(node) == "open":
            place = re.sub(r"[\[\]{}]", "", node.path)
            name = f"masked.{self._root.name}.{place}.{node.name.rpartition('.')[2]}"
        if name in named:
            return name
        named.add(name)
        if node.kind == "record":
            return {"type": "record", "name": name, "fields": [self._field(f, named) for f in node.fields]}
        if node.kind == "fixed":
            return {"type": "fixed", "name": name, "size": node.size, **_logical(node)}
        fallback = {"default": node.fallback} if node.fallback else {}
        return {"type": "enum", "name": name, "symbols": node.symbols, **fallback}

    def _field(self, field: Field, named: set[str]) -> dict[str, Any]:
        declared = self._declared(field.type, named)
        if isinstance(declared, list) and declared[0] == "null":
            return {"name": field.name, "type": declared, "default": None}
        keeps = field.default is not NO_DEFAULT and field.type.kind in _PLAIN
        return {"name": field.name, "type": declared, **({"default": field.default} if keeps else {})}


def _logical(node: Type) -> dict[str, Any]:
    digits = {"precision": node.precision, "scale": node.scale} if node.logical == "decimal" else {}
    return {"logicalType": node.logical, **digits} if node.logical else {}


def _text(node: Type, value: Any) -> str:
    """What is hashed. Joins depend on it, so it must never change."""
    if node.logical == "decimal":
        return decimal_text(value, node.scale)
    if isinstance(value, bytes):
        return value.hex()
    return str(value).lower() if node.logical == "uuid" or isinstance(value, bool) else str(value)
