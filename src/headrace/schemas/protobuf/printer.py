"""A file's descriptor as `.proto` text. Messages keep their order, and so their indexes."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from google.protobuf import text_encoding, text_format
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import Edition, FieldDescriptorProto, FileDescriptorProto

from headrace.schemas.protobuf.compiler import allow_any_style, messages_in, with_extensions
from headrace.schemas.protobuf.imports import is_built_in

Lines = Iterator[str]


def proto_text(file: FileDescriptor) -> str:
    return ProtoPrinter(FileDescriptorProto.FromString(file.serialized_pb), file.pool).text()


def block(head: str, *parts: Iterable[str]) -> list[str]:
    return [f"{head} {{", *(f"  {line}" if line else "" for part in parts for line in part), "}"]


def quoted(text: Any) -> str:
    return f'"{text_encoding.CEscape(text, as_utf8=isinstance(text, str))}"'


class ProtoPrinter:
    """`pool` declares the custom options, and `shows` picks those to print by their names."""

    def __init__(self, file: FileDescriptorProto, pool: Any, shows: Callable[[str], bool] = bool) -> None:
        self._file, self._pool, self._shows = allow_any_style(file), pool, shows
        self._package = f".{file.package}".rstrip(".")
        self._messages = dict(messages_in(file))
        scopes: list[tuple[str, Any]] = [(self._package, file), *self._messages.items()]
        self._declared = {
            *self._messages,
            *(f"{at}.{one.name}" for at, each in scopes for one in each.enum_type),
        }
        self._imports_others = not all(map(is_built_in, file.dependency))

    def text(self) -> str:
        file, scope = self._file, self._package
        edition = Edition.Name(file.edition).removeprefix("EDITION_")
        public = set(file.public_dependency)
        parts = [
            [
                f'edition = "{edition}";'
                if file.syntax == "editions"
                else f'syntax = "{file.syntax or "proto2"}";'
            ],
            [f"package {file.package};"] * bool(file.package),
            [
                f"import {'public ' * (at in public)}{quoted(name)};"
                for at, name in enumerate(file.dependency)
            ],
            self._statements(file),
            *self._members(file, scope, (), file.message_type),
            *(self._enum(each) for each in file.enum_type),
            *(self._service(each) for each in file.service),
        ]
        return "\n\n".join("\n".join(part) for part in parts if part) + "\n"

    def _body(self, name: str) -> Lines:
        message = self._messages[name]
        yield from self._statements(message)
        for part in self._members(message, name, message.field, message.nested_type):
            yield from part
        for enum in message.enum_type:
            yield from self._enum(enum)
        yield from (f"extensions {_range(each.start, each.end - 1)};" for each in message.extension_range)
        yield from self._reserved(message, 1)

    def _members(self, owner: Any, scope: str, fields: Iterable[Any], messages: Any) -> Iterator[list[str]]:
        """A map or a group declares a message where it stands, so the earlier messages come before it."""
        runs: dict[object, list[Any]] = {}
        for field in fields:
            in_oneof = field.HasField("oneof_index") and not field.proto3_optional
            runs.setdefault(field.oneof_index if in_oneof else field.name, []).append(field)
        runs |= {(each.name,): [each] for each in owner.extension}
        places = {f"{scope}.{each.name}": at for at, each in enumerate(messages)}
        implied = {one.type_name for run in runs.values() for one in run if one.type == one.TYPE_GROUP}
        waiting = [name for name in reversed(places) if name not in implied and not self._is_entry(name)]
        for key, run in runs.items():
            own = [
                places.get(one.type_name, 0)
                for one in run
                if one.type == one.TYPE_GROUP or self._is_entry(one.type_name)
            ]
            while own and waiting and places[waiting[-1]] < own[0]:
                yield self._message(waiting.pop())
            lines = [line for field in run for line in self._field(field, scope)]
            if isinstance(key, int):
                yield block(
                    f"oneof {owner.oneof_decl[key].name}", self._statements(owner.oneof_decl[key]), lines
                )
            else:
                yield block(f"extend {run[0].extendee}", lines) if run[0].extendee else lines
        yield from map(self._message, reversed(waiting))

    def _message(self, name: str) -> list[str]:
        return block(f"message {self._messages[name].name}", self._body(name))

    def _is_entry(self, name: str) -> bool:
        return name in self._messages and self._messages[name].options.map_entry

    def _field(self, field: FieldDescriptorProto, scope: str) -> list[str]:
        options = []
        if field.HasField("default_value"):
            spelled = {
                field.TYPE_STRING: quoted(field.default_value),
                field.TYPE_BYTES: f'"{field.default_value}"',
            }
            options.append(f"default = {spelled.get(field.type, field.default_value)}")
        usual = re.sub(r"_+(.?)", lambda found: found[1].upper(), field.name)
        if field.json_name not in ("", usual) and not field.extendee:
            options.append(f"json_name = {quoted(field.json_name)}")
        tail = f"= {field.number}{self._list(field, *options)}"
        if self._is_entry(field.type_name):
            types = ", ".join(self._type(each, scope) for each in self._messages[field.type_name].field)
            return [f"map<{types}> {field.name} {tail};"]
        labelled = self._file.syntax in ("", "proto2") and not field.HasField("oneof_index")
        label = FieldDescriptorProto.Label.Name(field.label).removeprefix("LABEL_").lower()
        head = f"{label} " if labelled or field.proto3_optional or label == "repeated" else ""
        if field.type == field.TYPE_GROUP and field.type_name.rpartition(".")[0] == scope:
            return block(
                f"{head}group {self._messages[field.type_name].name} {tail}", self._body(field.type_name)
            )
        return [f"{head}{self._type(field, scope)} {field.name} {tail};"]

    def _type(self, field: FieldDescriptorProto, scope: str) -> str:
        """Without the scopes that it shares with the field, where the compiler then finds the same type."""
        if not (name := field.type_name):
            return FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
        passed = []
        while not name.startswith(f"{scope}."):
            passed.append(scope)
            scope = scope.rpartition(".")[0]
        short = name[len(scope) + 1 :]
        first = short.partition(".")[0]
        hidden = any(f"{each}.{first}" in self._declared for each in passed)
        outside = len(scope) < len(self._package) and (
            self._imports_others or f".{first}." in f"{self._package}."
        )
        return name if hidden or outside or short.islower() else short

    def _enum(self, enum: Any) -> list[str]:
        values = (f"{each.name} = {each.number}{self._list(each)};" for each in enum.value)
        return block(f"enum {enum.name}", self._statements(enum), values, self._reserved(enum, 0))

    def _service(self, service: Any) -> list[str]:
        methods = (
            f"rpc {one.name}({'stream ' * one.client_streaming}{one.input_type}) "
            f"returns ({'stream ' * one.server_streaming}{one.output_type});"
            for one in service.method
        )
        return block(f"service {service.name}", methods)

    def _reserved(self, owner: Any, past_end: int) -> Lines:
        yield from (f"reserved {_range(each.start, each.end - past_end)};" for each in owner.reserved_range)
        for name in owner.reserved_name:
            yield f"reserved {name if self._file.syntax == 'editions' else quoted(name)};"

    def _statements(self, owner: Any) -> list[str]:
        return [f"option {each};" for each in self._options(owner)]

    def _list(self, owner: Any, *first: str) -> str:
        options = [*first, *self._options(owner)]
        return f" [{', '.join(options)}]" if options else ""

    def _options(self, owner: Any) -> Lines:
        for option, value in with_extensions(owner.options, self._pool).ListFields():
            if not option.is_extension or self._shows(option.full_name):
                name = f"({option.full_name})" if option.is_extension else option.name
                for each in value if option.is_repeated else [value]:
                    written = text_format.TextWriter(True)
                    text_format.PrintFieldValue(option, each, written, as_utf8=True, as_one_line=True)
                    yield f"{name} = {written.getvalue()}"


def _range(first: int, last: int) -> str:
    return str(first) if first == last else f"{first} to {last}"
