"""The schemas that Headrace derives from a stream's: for its masked topic, and for a join's matches.

Each is made of edited copies of the stream's files, so that every message keeps its file's syntax.
"""

import hashlib
import re
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    FeatureSet,
    FieldDescriptorProto,
    FileDescriptorProto,
)

from headrace.schemas.format import MaskAction, RecordSchema
from headrace.schemas.model.types import Type
from headrace.schemas.protobuf.compiler import has_file, messages_in
from headrace.schemas.protobuf.imports import MAIN, META_FILE, is_built_in
from headrace.schemas.protobuf.printer import ProtoPrinter


class FileCopies:
    """A schema's files, to edit and then print."""

    def __init__(self, schema: RecordSchema) -> None:
        self._pool = schema.parsed.file.pool
        self.files: dict[str, FileDescriptorProto] = {}
        #: The file of each message and enum, and each message, by `type_name`.
        self.homes: dict[str, str] = {}
        self.messages: dict[str, DescriptorProto] = {}
        #: The texts of the files that have been printed as references, by their new names.
        self.references: dict[str, str] = {}
        self._names: dict[str, str] = {}
        waiting = [schema.parsed.file]
        for file in waiting:  # The list grows.
            if file.name not in self.files:
                self.files[file.name] = FileDescriptorProto.FromString(file.serialized_pb)
                self.index(file.name)
                waiting += file.dependencies

    def index(self, name: str) -> None:
        file = self.files[name]
        messages = dict(messages_in(file))
        scopes: list[tuple[str, Any]] = [(f".{file.package}".rstrip("."), file), *messages.items()]
        enums = [f"{scope}.{enum.name}" for scope, each in scopes for enum in each.enum_type]
        self.messages |= messages
        self.homes |= dict.fromkeys([*messages, *enums], name)

    def text(self, name: str) -> str:
        """With only the imports that its fields need. Of custom options only `field_meta` stays."""
        file = self.files[name]
        messages = [each for _, each in messages_in(file)]
        needed = {self.homes[one.type_name] for each in messages for one in each.field if one.type_name}
        needed |= {*filter(is_built_in, file.dependency), *[META_FILE] * has_file(self._pool, META_FILE)}
        for part in ("dependency", "public_dependency", "service", "extension"):
            file.ClearField(part)
        for message in messages:
            message.ClearField("extension")
        file.dependency.extend(map(self.reference, sorted(needed - {name})))
        return ProtoPrinter(file, self._pool, "confluent.field_meta".__eq__).text()

    def reference(self, name: str) -> str:
        """A copy is named for its content, since its name is its subject, which other schemas may share."""
        if name not in self._names and not is_built_in(name):
            text = self.text(name)
            digest = hashlib.sha256(text.encode()).hexdigest()[:16]
            self._names[name] = f"headrace/{digest}/{PurePosixPath(name).name}"
            self.references[self._names[name]] = text
        return self._names.get(name, name)


class MaskedFiles(FileCopies):
    """A message is edited where it is declared, or copied if another place needs it in another form."""

    def __init__(self, schema: RecordSchema, action: Callable[[Type], MaskAction]) -> None:
        super().__init__(schema)
        self._action, self._originals = action, FileCopies(schema)
        self._taken = {f".{node.name}" for node in schema.root.walk() if action(node) == "keep"}
        self._mask(schema.root, f".{schema.name}")

    def _mask(self, record: Type, name: str) -> None:
        self._taken.add(name)
        for field, declared in zip(record.fields, self.messages[name].field, strict=True):
            node, action = field.type.present, self._action(field.type)
            if action == "descend" and node.kind == "map":
                declared = self.messages[declared.type_name].field[1]
            if is_item := action == "descend" and node.kind != "record":
                node, action = node.inner, self._action(node.inner)
            if action == "descend":
                self._mask(node, self._editable(declared, node, self.homes[name]))
            elif action != "keep":
                _make_text(declared, "" if is_item else self.files[self.homes[name]].syntax or "proto2")

    def _editable(self, field: FieldDescriptorProto, record: Type, user: str) -> str:
        """The name of a message that only this field has. `user` is the field's file."""
        home = self.homes[field.type_name]
        if field.type != field.TYPE_GROUP and (field.type_name in self._taken or is_built_in(home)):
            file = self.files[home := user if is_built_in(home) else home]
            name = re.sub(r"\W+", "_", f"{record.name.rpartition('.')[2]}.{record.path}").rstrip("_")
            while (full_name := f".{file.package}".rstrip(".") + f".{name}") in self.homes:
                name += "_"
            file.message_type.append(self._copy(field.type_name, full_name))
            self.index(home)
            field.type_name = full_name
        return field.type_name

    def _copy(self, original: str, name: str) -> DescriptorProto:
        """Of the types inside it, the copy has only its maps' entries and its groups."""
        copy = DescriptorProto()
        copy.CopyFrom(self._originals.messages[original])
        copy.name = name.rpartition(".")[2]
        del copy.nested_type[:], copy.enum_type[:]
        for field in copy.field:
            inner = self._originals.messages.get(field.type_name)
            if inner and (inner.options.map_entry or field.type == field.TYPE_GROUP):
                copy.nested_type.append(self._copy(field.type_name, f"{name}.{inner.name}"))
                field.type_name = f"{name}.{inner.name}"
        return copy


def _make_text(field: FieldDescriptorProto, syntax: str) -> None:
    """A string that may be absent, in a file of that syntax; with none, the string of an item."""
    for part in ("type_name", "default_value", "options"):
        field.ClearField(part)
    field.type = field.TYPE_STRING
    if syntax and not field.HasField("oneof_index"):
        field.label, field.proto3_optional = field.LABEL_OPTIONAL, syntax == "proto3"
        if syntax == "editions":
            field.options.features.field_presence = FeatureSet.EXPLICIT


def pair_files(join: str, left: RecordSchema, right: RecordSchema) -> tuple[str, dict[str, str]]:
    """The text and its references. Each side gets packages of its own, since both may use one name."""
    package = "headrace." + re.sub(r"\W|^(?=\d)", "_", join)
    references: dict[str, str] = {}
    imports = fields = ""
    for number, (side, schema) in enumerate((("left", left), ("right", right)), 1):
        copies, stem = FileCopies(schema), f"{package}.{side}"
        own: list[Any] = [file for name, file in copies.files.items() if not is_built_in(name)]
        for file in own:
            file.package = f"{stem}.{file.package}".rstrip(".")
            for option, _ in file.options.ListFields():  # Such as `java_package`, which both sides may have.
                if option.name != "features" and not option.is_extension:
                    file.options.ClearField(option.name)
            for field in (one for _, each in messages_in(file) for one in each.field if one.type_name):
                if not is_built_in(copies.homes[field.type_name]):
                    field.type_name = f".{stem}{field.type_name}"
        for file in own:
            copies.index(file.name)
        message = schema.parsed.containing_type if schema.in_union else schema.parsed
        imports += f'import "{copies.reference(MAIN)}";\n'
        fields += f"  .{stem}.{message.full_name} {side} = {number};\n"
        references |= copies.references
    distance = "  // Great-circle distance in metres.\n  double distance_m = 3;\n"
    return (
        f'syntax = "proto3";\n\npackage {package};\n\n{imports}\nmessage Match {{\n{fields}{distance}}}\n',
        references,
    )
