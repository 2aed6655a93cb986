"""JSON Schema as a `Format`."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from itertools import product
from typing import Any
from urllib.parse import unquote

import jsonschema_rs as rs
import msgspec
import numpy as np

from headrace.core.errors import Finding, InvalidFiles
from headrace.schemas.envelope import Framing, PackedValues, Positions
from headrace.schemas.format import Format, JsonOptions, MaskAction, NotARecord, RecordSchema, WriterGroup
from headrace.schemas.json_schema.codec import JsonSchemaCodec, ParsedSchema
from headrace.schemas.json_schema.compatibility import record_incompatibilities
from headrace.schemas.json_schema.derived import JsonSchemaWriter
from headrace.schemas.json_schema.documents import (
    IN_PLACE,
    REFERENCES,
    WORKSPACE,
    SchemaDocument,
    Subschema,
    encode,
)
from headrace.schemas.json_schema.errors import SchemaValidator, meant
from headrace.schemas.json_schema.shapes import JsonType, is_object, key_of, record_type, shape_of, takes_null
from headrace.schemas.json_schema.values import JsonSchemaConverter
from headrace.schemas.model.resolution import Incompatibility
from headrace.schemas.model.types import Field, Type, within
from headrace.schemas.model.violations import Violation


class JsonSchemaFormat(Format):
    name, registry_type, suffix, is_json = "JSON Schema", "JSON", ".json", True

    def parse(self, text: str, references: Mapping[str, str] = {}) -> RecordSchema:
        return _records(SchemaDocument(text, references))[0]

    def parse_file(self, file: str, text: str, files: Mapping[str, str] = {}) -> RecordSchema:
        try:
            document = SchemaDocument(text, files, file)
            return replace(_records(document)[0], imports=tuple(document.imports))
        except ValueError as error:
            where = re.search(r"valid at #(\S+):", str(error))
            line = getattr(error.__cause__, "lineno", _line(text, where[1].split("/") if where else []))
            raise InvalidFiles([Finding(file, line, str(error))]) from None

    def records(self, schema: RecordSchema) -> tuple[RecordSchema, ...]:
        return _records(schema.parsed.document) if schema.in_union else (schema,)

    def by_record(
        self,
        writer: RecordSchema,
        framing: Framing,
        batch: PackedValues,
        positions: Positions,
        readers: Sequence[RecordSchema],
    ) -> Iterator[WriterGroup]:
        if not writer.in_union:
            yield WriterGroup(writer, framing.start, positions)
            return
        members, validators = self.records(writer), _member_validators(writer.parsed.document)
        out, texts, refused = _syntax(framing.start).parsed(batch, positions)
        yield from (WriterGroup(why, 0, np.array([at])) for at, why in refused.items())
        fits = np.array([one.verdicts(texts) for one in validators])
        counts, chosen, listed = fits.sum(0), fits.argmax(0), {one.name for one in readers}
        chosen[counts != 1] = len(members) + (counts[counts != 1] > 1)
        for row in np.flatnonzero(counts == 0).tolist():
            errors = [one.errors(texts[row]) for one in validators]
            if all(errors) and (nearest := meant(errors, 0)) is not None and members[nearest].name in listed:
                chosen[row] = nearest  # Its codec says what is wrong. Another type might be passed unread.
        whys = [
            Violation("oneOf", "", f"the record fits {one} of the schema's types")
            for one in ("none", "several")
        ]
        for index in np.unique(chosen).tolist():
            yield WriterGroup([*members, *whys][index], framing.start, positions[out.taken][chosen == index])

    def line_of(self, text: str, path: str) -> int:
        return _line(text, re.split(r"[.\[\]{}]", path), r"\s*[{tf]")

    def locate(self, schema: RecordSchema, path: str, texts: Mapping[str, str]) -> tuple[str, int]:
        """Finds the `properties` that hold the field by their value, since references lead anywhere."""
        holders = [one for one in schema.root.walk() if isinstance(one, JsonType) and one.fields]
        for holder in (one for one in reversed(holders) if path and within(path, one.path)):
            key = next((key_of(one) for one in holder.fields if within(path, one.type.path)), "")
            listed = (one.written["properties"] for one in holder.sources if one.under("properties"))
            for properties, (file, text) in product(listed, texts.items()):
                if (not key or key in properties) and (at := _offset(text, "properties", properties, 0)):
                    at = _offset(text, key, properties[key], at) or at if key else at
                    return file, text.count("\n", 0, at) + 1
        return super().locate(schema, path, texts)

    def annotated_paths(self, schema: RecordSchema, matches: Callable[[Mapping[str, Any]], bool]) -> set[str]:
        @cache
        def tagged(sources: tuple[Subschema, ...]) -> bool:
            return any(
                matches({k: v for k, v in one.written.items() if k not in one.children}) for one in sources
            )

        nodes = (node for node in schema.root.walk() if isinstance(node, JsonType))
        return {path for node in nodes for path, sources in _described(node) if tagged(sources)}

    def incompatibilities(self, reader: RecordSchema, writer: RecordSchema) -> list[Incompatibility]:
        return record_incompatibilities(reader, writer)

    def declare(self, *roots: Type, earlier: RecordSchema | None = None) -> RecordSchema:
        schema = self.parse(encode(JsonSchemaWriter(*roots).document()).decode())
        return replace(schema, text=msgspec.json.format(schema.text) + "\n")

    def masked_schema(self, schema: RecordSchema, action: Callable[[Type], MaskAction]) -> RecordSchema:
        return self.parse(encode(JsonSchemaWriter(schema.root, action=action).document()).decode())

    def pair_schema(self, join: str, left: RecordSchema, right: RecordSchema) -> RecordSchema:
        """Each side is a resource of its own, with its own draft and references."""
        sides = {"left": left.parsed.document.with_draft, "right": right.parsed.document.with_draft}
        properties = {side: {"$ref": f"{WORKSPACE}{side}"} for side in sides} | {
            "distance_m": {"type": "number"}
        }
        pair = {
            "title": f"{join}-match",
            "type": "object",
            "properties": properties,
            "required": [*properties],
        }
        texts = {side: encode(contents).decode() for side, contents in sides.items()}
        return self.parse(json.dumps({"$schema": sides["left"]["$schema"], **pair}), texts)

    def write_pairs(self, prefix: bytes, pairs: Iterable[tuple[bytes, bytes, float]]) -> list[bytes]:
        layout = b'%b{"left":%b,"right":%b,"distance_m":%r}'
        return [layout % (prefix, left, right, float(metres)) for left, right, metres in pairs]

    def codec(
        self, writer: RecordSchema, reader: RecordSchema, start: int = 0, rewrite_prefix: bytes | None = None
    ) -> JsonSchemaCodec:
        return JsonSchemaCodec(writer, reader, start, JsonOptions())

    def json_decoder(self, reader: RecordSchema, prefix: bytes, options: JsonOptions) -> JsonSchemaCodec:
        return JsonSchemaCodec(reader, reader, 0, options, prefix)

    def json_keys(self, field: Field) -> tuple[Sequence[str], bool]:
        return [key_of(field)], takes_null(field)

    def json_converter(self, node: Type, options: JsonOptions) -> Callable[[Any], tuple[Any, bool]]:
        return JsonSchemaConverter(node, options).checked


JSON_SCHEMA = JsonSchemaFormat()


@lru_cache(maxsize=256)
def _records(document: SchemaDocument) -> tuple[RecordSchema, ...]:
    root = document.root
    if not is_object(shape := shape_of(root)):
        raise NotARecord("the schema's top level must be an object")
    choices = [root.under(keyword) for keyword in ("oneOf", "anyOf") if keyword in root.children]
    members = [one for branch in (choices[0] if len(choices) == 1 else ()) for one in branch.under("$ref")]
    is_union = len(members) > 1 and len(members) == len(choices[0]) and not root.under("properties")
    if not (is_union and all(is_object(shape_of(one)) for one in members)):
        named = record_type(shape, _name(root, is_root=True) or "Record")
        return (RecordSchema(JSON_SCHEMA, document.text, named.name, named, ParsedSchema(document)),)
    shared = tuple(part for part in shape if isinstance(part, Subschema))
    names = [_name(one) for one in members]
    names = [name if names.count(name) == 1 else f"{name}{at}" for at, name in enumerate(names, 1)]
    return tuple(
        RecordSchema(
            JSON_SCHEMA,
            document.text,
            name,
            record_type(shared + shape_of(one), name),
            ParsedSchema(document, one.uri),
            in_union=True,
        )
        for one, name in zip(members, names, strict=True)
    )


def _name(one: Subschema, is_root: bool = False) -> str:
    """Its title, else that of what it refers to, else the end of its `$id` or of the reference to it."""
    if isinstance(title := one.written.get("title"), str) and title.strip():
        return title.strip()
    own = str(one.written.get("$id", "")).removesuffix("#") if is_root else one.uri
    own = "" if is_root and own.startswith(WORKSPACE) else own  # Bundling gives it that `$id`.
    last = re.sub(r"(\.schema)?\.json$", "", unquote(re.split("[/:#]", own)[-1]))
    return next(map(_name, one.under("$ref")), last)


@lru_cache(maxsize=256)
def _member_validators(document: SchemaDocument) -> list[SchemaValidator]:
    return [SchemaValidator(document, one.parsed.member, zoneless=True) for one in _records(document)]


@lru_cache(maxsize=8)
def _syntax(start: int) -> JsonSchemaCodec:
    anything = JSON_SCHEMA.parse("{}")
    return JSON_SCHEMA.codec(anything, anything, start)


def _described(node: JsonType) -> Iterator[tuple[str, tuple[Subschema, ...]]]:
    """Paths with the subschemas whose annotations count there, also those that give no type."""
    yield node.path, _reachable(node.sources) if node.is_text else node.sources
    yield from _conditioned(node, tuple(each for one in node.sources for each in one.under("if", "not")))
    keyword, mark = ("propertyNames", "{key}") if node.kind == "map" else ("contains", "[]")
    for one in node.sources:
        if node.members:
            yield node.path + mark, _reachable(tuple(one.under(keyword)))
        for pattern, each in one.children.get("patternProperties", {}).items() if node.fields else ():
            fits = rs.Draft7Validator({"pattern": pattern}).is_valid
            yield from ((own.type.path, _reachable((each,))) for own in node.fields if fits(key_of(own)))


def _conditioned(node: Type, sources: tuple[Subschema, ...]) -> Iterator[tuple[str, tuple[Subschema, ...]]]:
    """Follows conditions down a record's fields. Any other value takes all that they say of its parts."""
    if not (sources and (fields := node.present.fields)):
        yield node.path, _reachable(sources)
        return
    yield node.path, (sources := _reachable(sources, (*IN_PLACE, *REFERENCES)))
    for field in fields:
        own = (one.children.get("properties", {}).get(key_of(field)) for one in sources)
        yield from _conditioned(field.type, tuple(filter(None, own)))


@lru_cache(maxsize=1024)
def _reachable(sources: tuple[Subschema, ...], keywords: tuple[str, ...] = ()) -> tuple[Subschema, ...]:
    """These, and all that lie under them by the keywords, or with none by any."""
    found = list(seen := set(sources))
    for one in found:  # The list grows.
        found += (more := set(one.under(*(keywords or one.children))) - seen)
        seen |= more
    return tuple(found)


def _offset(text: str, key: str, value: Any, start: int) -> int:
    """Of the first place after `start` at which the key has that value; else 0."""
    decoder, wanted = json.JSONDecoder(), json.loads(encode(value))
    for found in re.compile(rf"{re.escape(json.dumps(key, ensure_ascii=False))}\s*:\s*").finditer(
        text, start
    ):
        with suppress(ValueError):
            if decoder.raw_decode(text, found.end())[0] == wanted:
                return found.start()
    return 0


def _line(text: str, keys: list[str], then: str = "") -> int:
    """Of the last of these keys, each after the one before it if it can be. `_` stands for any character."""
    at = 0
    for key in filter(None, keys):
        pattern = re.compile(f'"{re.escape(key).replace("_", ".")}"\\s*:{then}')
        found = pattern.search(text, at) or pattern.search(text)
        at = found.start() + 1 if found else at
    return text.count("\n", 0, at) + 1
