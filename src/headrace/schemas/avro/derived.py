"""The Avro schemas that Headrace writes: from the type model, for a masked topic, and for a join."""

import json
import re
from collections.abc import Callable
from typing import Any

from headrace.schemas.avro.parsing import NAMED, PRIMITIVES, qualified
from headrace.schemas.format import MaskAction
from headrace.schemas.model.types import NO_DEFAULT, Field, Type

#: The type of every masked field: null if it is redacted, else its hash.
_MASKED = ["null", "string"]
#: The types whose decoded default is also its JSON spelling.
_PLAIN = ("boolean", "int", "long", "float", "double", "string", "enum")


class SchemaWriter:
    """Writes the JSON of one schema from the type model."""

    def __init__(self) -> None:
        self._defined: set[str] = set()

    def declaration(self, node: Type) -> Any:
        match node.kind:
            case "optional" | "union":
                return [self.declaration(branch) for branch in node.members]
            case "array" | "map":
                key = "items" if node.kind == "array" else "values"
                return {"type": node.kind, key: self.declaration(node.inner)}
            case "record" | "enum" | "fixed" | "recursion":
                return self._definition(node)
        return {"type": node.kind, **_logical(node)} if node.logical else node.kind

    def _name(self, node: Type) -> str:
        return node.name

    def _definition(self, node: Type) -> Any:
        if (name := self._name(node)) in self._defined:
            return name
        self._defined.add(name)
        if node.kind == "record":
            notes = {} if node.path else _notes(node)
            return {"type": "record", "name": name, **notes, "fields": list(map(self._field, node.fields))}
        if node.kind == "fixed":
            return {"type": "fixed", "name": name, "size": node.size, **_logical(node)}
        fallback = {"default": node.fallback} if node.fallback else {}
        return {"type": "enum", "name": name, "symbols": node.symbols, **fallback}

    def _field(self, field: Field) -> dict[str, Any]:
        declared = self.declaration(field.type)
        entry = {"name": field.name, **_notes(field.type), "type": declared}
        if isinstance(declared, list) and declared[0] == "null":
            return entry | {"default": None}
        keeps = field.default is not NO_DEFAULT and field.type.kind in _PLAIN
        return entry | ({"default": field.default} if keeps else {})


class MaskedSchemaWriter(SchemaWriter):
    def __init__(self, root: Type, action: Callable[[Type], MaskAction]) -> None:
        super().__init__()
        self._root, self._action = root, action

    def declaration(self, node: Type) -> Any:
        return _MASKED if self._action(node) in ("hash", "redact") else super().declaration(node)

    def _name(self, node: Type) -> str:
        """One type may be masked in one place and not in another, so a masked one is named for its place."""
        if node.path and self._action(node) == "descend":
            place = re.sub(r"[\[\]{}]", "", node.path)
            return f"masked.{self._root.name}.{place}.{node.name.rpartition('.')[2]}"
        return f"masked.{node.name}"


def _notes(node: Type) -> dict[str, Any]:
    return {key: value for key, value in (("doc", node.doc), ("confluent:tags", node.tags)) if value}


def _logical(node: Type) -> dict[str, Any]:
    digits = {"precision": node.precision, "scale": node.scale} if node.logical == "decimal" else {}
    return {"logicalType": node.logical, **digits} if node.logical else {}


def pair_declaration(join: str, left: str, right: str) -> dict[str, Any]:
    """Each side's named types go under a namespace of its own, since both sides may use one name."""
    namespace = "headrace." + re.sub(r"\W|^(?=\d)", "_", join)
    fields = [
        {"name": side, "type": _renamed(json.loads(text), f"{namespace}.{side}.", "")}
        for side, text in (("left", left), ("right", right))
    ]
    fields.append({"name": "distance_m", "type": "double", "doc": "Great-circle distance in metres."})
    return {"type": "record", "name": f"{namespace}.Match", "fields": fields}


def _renamed(schema: Any, stem: str, namespace: str) -> Any:
    """The schema with `stem` before each full name."""
    if isinstance(schema, list):
        return [_renamed(branch, stem, namespace) for branch in schema]
    if isinstance(schema, str):
        return schema if schema in PRIMITIVES else stem + qualified(schema, namespace)
    new = dict(schema)
    if schema["type"] in NAMED:
        name = qualified(schema["name"], new.pop("namespace", namespace))
        namespace = name.rpartition(".")[0]
        new["name"] = stem + name
    if "aliases" in schema:
        new["aliases"] = [stem + qualified(alias, namespace) for alias in schema["aliases"]]
    if "fields" in schema:
        new["fields"] = [{**one, "type": _renamed(one["type"], stem, namespace)} for one in schema["fields"]]
    return new | {key: _renamed(schema[key], stem, namespace) for key in ("items", "values") if key in schema}
