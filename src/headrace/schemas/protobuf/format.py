"""Protobuf as a `Format`.

`RecordSchema.parsed` is the message's `Descriptor`. For a member of a union, which is a message that holds
only a `oneof` of messages, it is that member's `FieldDescriptor`.
"""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import PurePosixPath
from typing import Any

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message

from headrace.core.errors import Finding, InvalidFiles
from headrace.schemas.envelope import Framing, PackedValues, Positions
from headrace.schemas.format import (
    Codec,
    Format,
    GroupDecoder,
    JsonOptions,
    MaskAction,
    NotARecord,
    RecordSchema,
    SchemaReference,
    WriterGroup,
)
from headrace.schemas.model.resolution import Incompatibility
from headrace.schemas.model.types import UNKNOWN_KEYS, Type
from headrace.schemas.protobuf import source
from headrace.schemas.protobuf.compatibility import incompatibilities
from headrace.schemas.protobuf.compiler import compiled
from headrace.schemas.protobuf.declaration import ProtoDeclaration
from headrace.schemas.protobuf.derived import MaskedFiles, pair_files
from headrace.schemas.protobuf.imports import MAIN, ImportedFiles, SchemaError, descriptor_in
from headrace.schemas.protobuf.messages import layout_of, to_dict, varint
from headrace.schemas.protobuf.parsing import MessageTypes, attributes_of, is_map
from headrace.schemas.protobuf.printer import proto_text
from headrace.schemas.protobuf.repair import repaired

#: The most fields and characters in all the messages of a file, written out. Later messages are left out.
_MAX_FIELDS, _MAX_TEXT = 250_000, 64_000_000


class ProtobufFormat(Format):
    name, registry_type, suffix = "Protobuf", "PROTOBUF", ".proto"

    def parse(self, text: str, references: Mapping[str, str] = {}) -> RecordSchema:
        try:
            return self._parse(text, lambda name, _: references.get(name))
        except SchemaError as error:
            where = f"line {error.line}" + ("" if error.file == MAIN else f" of {error.file}")
            raise ValueError(f"the schema is not valid Protobuf at {where}: {error}") from None

    def parse_file(self, file: str, text: str, files: Mapping[str, str] = {}) -> RecordSchema:
        paths = {MAIN: file}

        def find(name: str, importer: str) -> str | None:
            """In the importing file's folder, else in the nearest above it."""
            for folder in PurePosixPath(paths.get(importer, file)).parents:
                path = posixpath.normpath(folder / name)
                if path != paths.get(importer) and (found := files.get(path)) is not None:
                    if files[paths.setdefault(name, path)] != found:
                        raise SchemaError(f"{name} is the name of both {paths[name]} and {path}", importer)
                    return found
            return files[paths[name]] if name in paths else None

        try:
            schema = self._parse(text, find)
        except SchemaError as error:
            raise InvalidFiles([Finding(paths.get(error.file, file), error.line, str(error))]) from None
        except ValueError as error:
            raise InvalidFiles([Finding(file, 1, str(error))]) from error
        imports = tuple(sorted(set(paths.values()) - {file}))
        unenforced = (
            Finding(path, line, f"not enforced: the option {option}; write it as a rule in the contract")
            for path, written in ((file, text), *((each, files[each]) for each in imports))
            for line, option in source.validation_options(written)
        )
        return replace(schema, imports=imports, unenforced=tuple(unenforced))

    def _parse(self, text: str, find: Callable[[str, str], str | None]) -> RecordSchema:
        imported = ImportedFiles(find)
        imported.add(MAIN, text)
        file = compiled(tuple(imported.texts.items()))
        main = _as_text(imported.files, file.pool)[MAIN]
        for indexes, first in _indexed(file.message_types_by_name.values(), ()):
            root, selector = MessageTypes().record(first), _selector(indexes)
            return RecordSchema(self, main.text, root.name, root, first, main.references, selector=selector)
        raise NotARecord("the schema declares no message")

    def records(self, schema: RecordSchema) -> tuple[RecordSchema, ...]:
        """Every message in the file's order, each before those inside it; then the members of unions."""
        found = _records(schema.parsed.file)
        return tuple(schema if each["parsed"] is schema.parsed else replace(schema, **each) for each in found)

    def as_record(self, message: object) -> tuple[str, dict[str, Any]] | None:
        """Fields that its class does not know are under `#unknown`, so that they are not lost unnoticed."""
        if not isinstance(message, Message):
            return None
        (known := deepcopy(message)).DiscardUnknownFields()
        unknown = {UNKNOWN_KEYS: True} if known.ByteSize() < message.ByteSize() else {}
        return message.DESCRIPTOR.full_name, to_dict(message) | unknown

    def own_bytes(self, schema: RecordSchema, message: Any) -> bytes | None:
        own = schema.parsed.message_type if schema.in_union else schema.parsed
        if layout_of(own) != layout_of(message.DESCRIPTOR):
            return None
        data: bytes = message.SerializePartialToString()
        return varint(schema.parsed.number << 3 | 2) + varint(len(data)) + data if schema.in_union else data

    def repaired(
        self, schema: RecordSchema, original: bytes, written: bytes, paths: Sequence[str]
    ) -> bytes | None:
        return repaired(schema, original, written, paths)

    def line_of(self, text: str, path: str) -> int:
        return source.line_of(text, path)

    def locate(self, schema: RecordSchema, path: str, texts: Mapping[str, str]) -> tuple[str, int]:
        """A path may also start with the name of another of the file's messages."""
        message, place = (
            schema.parsed.message_type if schema.in_union else schema.parsed,
            (next(iter(texts)), 1),
        )
        for name in [*re.findall(r"\w+", path)] or [""]:
            field, own = message.fields_by_name.get(name), message.file.name
            if not field:
                others = {**message.file.message_types_by_name, **message.nested_types_by_name}
                message = others.get(name, message)
            if file := next((one for one in texts if own == MAIN or f"/{one}".endswith(f"/{own}")), None):
                local = message.full_name.removeprefix(f"{message.file.package}.")
                place = file, source.line_in(texts[file], local, field)
            if field and not (
                message := (field.message_type.fields[1] if is_map(field) else field).message_type
            ):
                break
        return place

    def annotated_paths(self, schema: RecordSchema, matches: Callable[[Mapping[str, Any]], bool]) -> set[str]:
        pool, paths = schema.parsed.file.pool, set()
        is_marked = cache(lambda declared: matches(attributes_of(declared)))
        for node in (each for each in schema.root.walk() if each.name):
            declared = (pool.FindEnumTypeByName if node.kind == "enum" else pool.FindMessageTypeByName)(
                node.name
            )
            paths |= {node.path} if is_marked(declared) else set()
            paths |= {one.type.path for one in node.fields if is_marked(declared.fields_by_name[one.name])}
        return paths

    def incompatibilities(self, reader: RecordSchema, writer: RecordSchema) -> list[Incompatibility]:
        return incompatibilities(
            *(one.parsed.message_type if one.in_union else one.parsed for one in (reader, writer))
        )

    def declare(self, *roots: Type, earlier: RecordSchema | None = None) -> RecordSchema:
        return self.parse(ProtoDeclaration(roots, earlier).text())

    def masked_schema(self, schema: RecordSchema, action: Callable[[Type], MaskAction]) -> RecordSchema:
        files = MaskedFiles(schema, action)
        masked = self.records(self.parse(files.text(MAIN), files.references))
        return next(each for each in masked if each.parsed.full_name == schema.parsed.full_name)

    def pair_schema(self, join: str, left: RecordSchema, right: RecordSchema) -> RecordSchema:
        return self.parse(*pair_files(join, left, right))

    # The modules that these import load Numba.

    def by_record(
        self,
        writer: RecordSchema,
        framing: Framing,
        batch: PackedValues,
        positions: Positions,
        readers: Sequence[RecordSchema],
    ) -> Iterator[WriterGroup]:
        from headrace.schemas.protobuf.indexes import by_record

        return by_record(writer, framing, batch, positions, readers)

    def write_pairs(self, prefix: bytes, pairs: Iterable[tuple[bytes, bytes, float]]) -> list[bytes]:
        from headrace.schemas.protobuf.codec import write_pairs

        return write_pairs(prefix, pairs)

    def codec(
        self, writer: RecordSchema, reader: RecordSchema, start: int = 0, rewrite_prefix: bytes | None = None
    ) -> Codec:
        from headrace.schemas.protobuf.codec import ProtobufCodec

        return ProtobufCodec(writer, reader, start)

    def json_decoder(self, reader: RecordSchema, prefix: bytes, options: JsonOptions) -> GroupDecoder:
        from headrace.schemas.protobuf.from_json import JsonToProtobuf

        return JsonToProtobuf(reader, prefix, options)

    def json_converter(self, node: Type, options: JsonOptions) -> Callable[[Any], tuple[Any, bool]]:
        from headrace.schemas.protobuf.from_json import ProtobufJsonConverter

        return ProtobufJsonConverter(node, options).checked


PROTOBUF = ProtobufFormat()


def _as_text(files: Mapping[str, SchemaReference], pool: Any) -> dict[str, SchemaReference]:
    """With `.proto` text in place of base64, so that a registry's schema can be saved as files."""
    texts: dict[str, SchemaReference] = {}
    for name, text, references in files.values():
        written = proto_text(pool.FindFileByName(name)) if descriptor_in(text) else text
        texts[name] = SchemaReference(name, written, tuple(texts[each.name] for each in references))
    return texts


@lru_cache(maxsize=256)
def _records(file: Any) -> list[dict[str, Any]]:
    """What tells each `RecordSchema` of the file from the others."""
    messages = list(_indexed(file.message_types_by_name.values(), ()))
    members = [(at, each) for at, message in messages if _is_union(message) for each in message.fields]
    records, fields, text = [], 0, 0
    for indexes, parsed in (*messages, *members):
        if fields > _MAX_FIELDS or text > _MAX_TEXT:
            break
        types, in_union = MessageTypes(), not isinstance(parsed, Descriptor)
        with suppress(ValueError):  # One message that is too large does not stop the use of the others.
            root = types.record(parsed.message_type if in_union else parsed)
            own = {"name": root.name, "root": root, "parsed": parsed}
            records.append({**own, "selector": _selector(indexes), "in_union": in_union})
        fields, text = fields + types.count + 1, text + types.text
    return records


def _indexed(messages: Iterable[Any], outer: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Any]]:
    """A map's entry has an index too, but is no record."""
    for index, message in enumerate(messages):
        if not message.GetOptions().map_entry:
            yield (*outer, index), message
            yield from _indexed(message.nested_types, (*outer, index))


def _is_union(message: Any) -> bool:
    """Members are told apart by their types, so each must have one of its own."""
    types = {each.message_type for each in message.fields if each.containing_oneof} - {None, message}
    return len(message.oneofs) == 1 and len(types) == len(message.fields) and message.oneofs[0].name[0] != "_"


def _selector(indexes: tuple[int, ...]) -> bytes:
    """Their count and each of them, as zigzag varints; for the first message, a zero alone."""
    return b"\0" if indexes == (0,) else b"".join(varint(each * 2) for each in (len(indexes), *indexes))
