"""A JSON Schema in the parts that Confluent's registry compares: types, enums, consts and combinations."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import jsonschema_rs

from headrace.schemas.json_schema.documents import REFERENCES, SchemaDocument, Subschema, encode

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


_ANYTHING = Subschema({}, {})


def root_part(text: str, references: Mapping[str, str] = {}) -> SchemaPart:
    """Raises ValueError for an invalid schema."""
    return SchemaParts(document := SchemaDocument(text, references)).of(document.root)


@dataclass(eq=False)
class SchemaPart:
    #: A type (`number` for integers); a keyword such as `oneOf`, `enum` or `not`; `anything`; or `nothing`.
    kind: str
    keywords: Mapping[str, Any]
    under: Mapping[str, Mapping[Any, Subschema]]
    parts: SchemaParts
    members: tuple[SchemaPart, ...] = field(default=(), repr=False)

    @cached_property
    def leaves(self) -> list[SchemaPart]:
        """The parts that it combines, at any depth."""
        return [leaf for one in self.members for leaf in one.leaves] or [self]

    @cached_property
    def kinds(self) -> set[str]:
        return {one.kind for one in self.leaves}

    @cached_property
    def spelling(self) -> tuple[str, str]:
        return self.kind, _spelt(self.keywords)

    @property
    def values(self) -> set[str]:
        return set(map(_spelt, self.get("enum")))

    def get(self, key: str, default: Any = None) -> Any:
        return self.keywords.get(key, default)

    def has(self, key: str, other: SchemaPart) -> bool:
        """Whether it has the keyword with the same value as the other."""
        return key in self.keywords and _spelt(self.get(key)) == _spelt(other.get(key))

    def child(self, key: str) -> SchemaPart:
        return self.parts.of(self.under.get(key, {}).get(None, _ANYTHING))

    def children(self, key: str) -> dict[str, SchemaPart]:
        return {str(name): self.parts.of(one) for name, one in self.under.get(key, {}).items()}

    def __str__(self) -> str:
        if self.members:
            return (" and " if self.kind == "allOf" else " or ").join(dict.fromkeys(map(str, self.leaves)))
        return "integer" if self.kind == "number" and self.get("type") == "integer" else self.kind


class SchemaParts:
    """Takes the subschemas of one document apart, each once."""

    def __init__(self, document: SchemaDocument) -> None:
        self._is_modern = document.draft > jsonschema_rs.Draft7
        self.of = cache(self._whole)

    def _whole(self, schema: Subschema) -> SchemaPart:
        if schema.keywords.get("type") == []:
            return SchemaPart("nothing", {}, {}, self)
        first, *more = list(self._parts(schema)) or [SchemaPart("anything", schema.keywords, {}, self)]
        return SchemaPart("allOf", schema.keywords, {}, self, (first, *more)) if more else first

    def _parts(self, schema: Subschema) -> Iterator[SchemaPart]:
        yield from map(self.of, schema.under("$ref"))
        keywords, under = _in_one_dialect(schema.keywords), _in_one_dialect(schema.children)
        if self._is_modern and "contains" in keywords:
            keywords.setdefault("minContains", 1)
        named = keywords.get("type", [])
        types = tuple(
            SchemaPart("number" if one == "integer" else one, keywords | {"type": one}, under, self)
            for one in ([named] if isinstance(named, str) else named)
        )
        yield from (
            [SchemaPart("anyOf", keywords, {}, self, types)] if isinstance(named, list) and types else types
        )
        kinds = [kind for kind, keys in _KEYWORDS.items() if not (types or keys.isdisjoint(keywords))]
        for kind in (
            *kinds,
            *(key for key in ("enum", "const", "not", "if", *REFERENCES[1:]) if key in keywords),
        ):
            yield SchemaPart(kind, keywords, under, self)
        for key in (one for one in COMBINATIONS if schema.under(one)):
            distinct = {_spelt(one.written): one for one in schema.under(key)}
            yield SchemaPart(key, keywords, {}, self, tuple(dict.fromkeys(map(self.of, distinct.values()))))


def _in_one_dialect(given: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords, or their subschemas: a tuple has `prefixItems` and `additionalItems`, as in no one draft."""
    keywords, items = dict(given), given.get("items")
    if isinstance(items, list) or (isinstance(items, dict) and 0 in items):
        keywords["prefixItems"] = keywords.pop("items")
    elif "prefixItems" in given and "items" in given:
        keywords["additionalItems"] = keywords.pop("items")
    for name, needed in given.get("dependencies", {}).items():
        key = "dependentRequired" if isinstance(needed, list) else "dependentSchemas"
        keywords[key] = {**keywords.get(key, {}), name: needed}
    return keywords


def _spelt(value: Any) -> str:
    """Equal for equal JSON values: 1.0 is 1, and true is not."""
    whole = json.loads(
        encode(value), parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n
    )
    return json.dumps(whole, sort_keys=True, ensure_ascii=False)
