"""A JSON Schema in the parts that Confluent's registry compares: types, enums, consts and combinations."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jsonschema_rs
from referencing import Registry, Resource
from referencing.jsonschema import DRAFT7

COMBINATIONS = ("allOf", "anyOf", "oneOf")
#: The keywords that make a part of their type, in a schema that does not name it.
_KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"}
    | {"minItems", "maxItems", "uniqueItems"},
    "object": {"properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "required"}
    | {"minProperties", "maxProperties", "propertyNames", "dependentRequired", "dependentSchemas"},
}


def root_part(text: str, references: Mapping[str, str] = {}) -> SchemaPart:
    """Raises ValueError for an invalid schema."""
    root = json.loads(text)
    resources = {name: Resource.from_contents(json.loads(one), DRAFT7) for name, one in references.items()}
    resolver = (
        Registry().with_resources(resources.items()).resolver_with_root(Resource.from_contents(root, DRAFT7))
    )
    known = jsonschema_rs.Registry(
        [
            (f"json-schema:///{name}" if ":" not in name else name, one.contents)
            for name, one in resources.items()
        ],
        draft=jsonschema_rs.Draft7,
        retriever=_no_such_reference,
    )
    is_stated = isinstance(root, dict) and "$schema" in root
    (jsonschema_rs.validator_for if is_stated else jsonschema_rs.Draft7Validator)(
        root, registry=known, offline=True
    )
    return _Scope(resolver, isinstance(root, dict) and "/draft/20" in root.get("$schema", ""), {}).part(root)


def _no_such_reference(uri: str) -> Any:
    raise ValueError(f"{uri} is not among its references")


@dataclass(eq=False)
class SchemaPart:
    #: A type (`number` for integers), a combination, `enum`, `const`, `not`, `if`, `anything` or `nothing`.
    kind: str
    keywords: Mapping[str, Any]
    scope: _Scope
    #: The members of a combination: parts, or schemas that are yet to be taken apart.
    listed: list[Any] = field(default_factory=list)

    @cached_property
    def members(self) -> tuple[SchemaPart, ...]:
        once = {id(one) if isinstance(one, SchemaPart) else _spelt(one): one for one in self.listed}
        return tuple(one if isinstance(one, SchemaPart) else self.scope.part(one) for one in once.values())

    @cached_property
    def leaves(self) -> list[SchemaPart]:
        """The parts that it combines, at any depth."""
        parts = [self]
        for part in parts:
            parts += [one for one in part.members if one not in parts]
        return [one for one in parts if not one.members]

    @cached_property
    def kinds(self) -> set[str]:
        return {one.kind for one in self.leaves}

    @property
    def values(self) -> set[str]:
        return set(map(_spelt, self.get("enum")))

    def get(self, key: str, default: Any = None) -> Any:
        return self.keywords.get(key, default)

    def has(self, key: str, other: SchemaPart) -> bool:
        """Whether it has the keyword with the same value as the other."""
        return key in self.keywords and _spelt(self.get(key)) == _spelt(other.get(key))

    def child(self, key: str) -> SchemaPart:
        return self.scope.part(self.get(key, True))

    def children(self, key: str) -> dict[str, SchemaPart]:
        listed = self.get(key, {})
        pairs = enumerate(listed) if isinstance(listed, list) else listed.items()
        return {str(name): self.scope.part(one) for name, one in pairs}

    def __str__(self) -> str:
        if self.members:
            return (" and " if self.kind == "allOf" else " or ").join(dict.fromkeys(map(str, self.leaves)))
        return "integer" if self.kind == "number" and self.get("type") == "integer" else self.kind


@dataclass(frozen=True)
class _Scope:
    resolver: Any
    is_modern: bool
    parts: dict[int, tuple[Any, SchemaPart]]

    def part(self, schema: Any) -> SchemaPart:
        """The same object for the same subschema, however it is reached."""
        if id(schema) not in self.parts:
            self.parts[id(schema)] = (
                schema,
                SchemaPart("nothing" if schema is False else "anything", {}, self),
            )
            if isinstance(schema, dict):
                parts = list(self._parts(schema)) or [SchemaPart("anything", schema, self)]
                self.parts[id(schema)] = (
                    schema,
                    SchemaPart("allOf", schema, self, parts) if parts[1:] else parts[0],
                )
        return self.parts[id(schema)][1]

    def _parts(self, schema: dict[str, Any]) -> Iterator[SchemaPart]:
        if "$ref" in schema:
            found = self.resolver.lookup(schema["$ref"])
            yield _Scope(found.resolver, self.is_modern, self.parts).part(found.contents)
            if not self.is_modern:
                return
        keywords = _in_one_dialect(schema, self.is_modern)
        named = keywords.get("type", [])
        types = [
            SchemaPart("number" if one == "integer" else one, keywords | {"type": one}, self)
            for one in ([named] if isinstance(named, str) else named)
        ]
        yield from (
            [SchemaPart("anyOf", keywords, self, types)] if isinstance(named, list) and types else types
        )
        for kind, keys in _KEYWORDS.items():
            if not types and not keys.isdisjoint(keywords):
                yield SchemaPart(kind, keywords, self)
        yield from (
            SchemaPart(key, keywords, self) for key in ("enum", "const", "not", "if") if key in schema
        )
        yield from (SchemaPart(key, keywords, self, schema[key]) for key in COMBINATIONS if schema.get(key))


def _in_one_dialect(schema: dict[str, Any], is_modern: bool) -> dict[str, Any]:
    """A tuple has `prefixItems` and `additionalItems`, and `dependencies` are split by their kind."""
    keywords = dict(schema)
    if isinstance(schema.get("items"), list):
        keywords["prefixItems"] = keywords.pop("items")
    elif "prefixItems" in schema:
        keywords["additionalItems"] = keywords.pop("items", True)
    for name, needed in schema.get("dependencies", {}).items():
        key = "dependentRequired" if isinstance(needed, list) else "dependentSchemas"
        keywords[key] = {**keywords.get(key, {}), name: needed}
    return {"minContains": 1} | keywords if is_modern and "contains" in schema else keywords


def _spelt(value: Any) -> str:
    """Equal for equal JSON values: 1.0 is 1, and true is not."""
    whole = json.loads(
        json.dumps(value), parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n
    )
    return json.dumps(whole, sort_keys=True, ensure_ascii=False)
