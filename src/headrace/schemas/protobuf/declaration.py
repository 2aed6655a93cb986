"""Record types of any format as a proto3 file, laid out for people."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count

from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto

from headrace.schemas.format import RecordSchema
from headrace.schemas.model.types import Type, unrolled
from headrace.schemas.protobuf.compiler import messages_in
from headrace.schemas.protobuf.imports import META_FILE
from headrace.schemas.protobuf.parsing import DECIMAL, file_of
from headrace.schemas.protobuf.printer import block, quoted

_SCALARS = {"boolean": "bool", "int": "int32", "long": "int64", "enum": "string", "fixed": "bytes"}
_MESSAGES = {
    "timestamp": "google.protobuf.Timestamp",
    "local-timestamp": "google.protobuf.Timestamp",
    "date": "google.type.Date",
    "time": "google.type.TimeOfDay",
    "decimal": DECIMAL,
}
_LAST_NUMBER = 2**29 - 1


class ProtoDeclaration:
    """Each scalar is `optional`, so that a contract's `required` can tell a missing one from a zero."""

    def __init__(self, roots: Sequence[Type], earlier: RecordSchema | None) -> None:
        file = FileDescriptorProto.FromString(earlier.parsed.file.serialized_pb if earlier else b"")
        self._earlier = {message.name: message for _, message in reversed(list(messages_in(file)))}
        #: Where an earlier record has a message, its numbers go by that place, whatever it is named now.
        self._placed: dict[Type, DescriptorProto] = {}
        for root in roots:
            if earlier:
                self._place(root, earlier, len(roots) == 1)
        self._package = roots[0].name.rpartition(".")[0] or file.package
        self._imports: set[str] = set()
        self._names: dict[object, str] = {}
        self._records: list[tuple[str, Type]] = []
        self._roots = roots

    def text(self) -> str:
        for root in self._roots:
            self._name(root)
        messages = [self._message(name, record) for name, record in self._records]  # The list grows.
        imports = [f'import "{name}";' for name in sorted(self._imports)]
        parts = [
            ['syntax = "proto3";'],
            [f"package {self._package};"] * bool(self._package),
            imports,
            *messages,
        ]
        return "\n\n".join("\n".join(part) for part in parts if part) + "\n"

    def _place(self, root: Type, earlier: RecordSchema, is_alone: bool) -> None:
        name = root.name.rpartition(".")[2]
        namesakes = (one for one in earlier.format.records(earlier) if one.name.rpartition(".")[2] == name)
        before = next(namesakes, earlier if is_alone else None)
        names = {node.path: node.name for node in before.root.walk() if node.fields} if before else {}
        for node in root.walk():
            if node.fields and node.path in names:
                message = earlier.parsed.file.pool.FindMessageTypeByName(names[node.path])
                message.CopyToProto(self._placed.setdefault(node, DescriptorProto()))

    def _name(self, record: Type) -> str:
        """Records that have one name and different fields get a message each."""
        inside = list(record.walk())[1:]
        key = (
            record.name,
            *((one.path.removeprefix(record.path), str(one), one.doc, one.tags) for one in inside),
        )
        if key not in self._names:
            stem = re.sub(r"\W", "_", (record.name or record.step).rpartition(".")[2])
            stem = stem if record in self._roots else stem[:1].upper() + stem[1:]
            names = (f"{stem}{number if number > 1 else ''}" for number in count(1))
            self._names[key] = next(name for name in names if name not in self._names.values())
            self._records.append((self._names[key], record))
        return self._names[key]

    def _message(self, name: str, record: Type) -> list[str]:
        earlier = self._placed.get(record) or self._earlier.get(name, DescriptorProto())
        numbers = {each.name: each.number for each in earlier.field}
        reserved = [(each.start, each.end - 1) for each in earlier.reserved_range]
        fresh = count(1 + max([0, *numbers.values(), *(last for _, last in reserved if last < _LAST_NUMBER)]))
        is_union = record.kind == "union"
        fields = {one.step: one for one in record.members if one.kind != "null"} | {
            one.name: one.type for one in record.fields
        }
        lines = [
            line
            for field, node in fields.items()
            for line in self._field(field, node, numbers.pop(field, 0) or next(fresh), is_union)
        ]
        gone = sorted([*reserved, *((number, number) for number in numbers.values())])
        ranges = ", ".join(str(first) if first == last else f"{first} to {last}" for first, last in gone)
        is_root = record in self._roots
        options = [f"option {each};" for each in self._meta("message", record.tags * is_root)]
        body = block("oneof value", lines) if is_union else lines
        return [
            *_comment(record.doc * is_root),
            *block(f"message {name}", options, [f"reserved {ranges};"] * bool(gone), body),
        ]

    def _field(self, name: str, node: Type, number: int, in_oneof: bool) -> Iterator[str]:
        held = node.present
        value = held.inner.present if held.kind in ("array", "map") else held
        if value.kind in ("array", "map", "null") or (in_oneof and value is not held):
            raise ValueError(
                f"Protobuf cannot hold the {held} at {node.path}; put what it holds in an object"
            )
        written, is_message = self._type(value)
        label = "repeated " if held.kind == "array" else "" if is_message or in_oneof else "optional "
        params = {"precision": value.precision, "scale": value.scale} if written == DECIMAL else {}
        if params and held.kind == "map":  # The values of a map take no options.
            written, params = "double", {}
        options = "".join(f" [{each}]" for each in self._meta("field", node.tags + value.tags, params))
        yield from _comment(node.doc)
        written = f"map<string, {written}>" if held.kind == "map" else label + written
        yield f"{written} {name} = {number}{options};"

    def _type(self, node: Type) -> tuple[str, bool]:
        """Its name, and whether it is a message."""
        if node.kind in ("record", "recursion", "union"):
            return self._name(unrolled(node)), True
        if node.limits:
            return "uint32" if node.kind == "long" else "uint64", False
        if message := _MESSAGES.get(node.meaning):
            self._imports.add(file_of(message))
            return message, True
        return "string" if node.logical == "uuid" else _SCALARS.get(node.kind, node.kind), False

    def _meta(self, place: str, tags: Sequence[str], params: Mapping[str, int] = {}) -> list[str]:
        pairs = ", ".join(f'{{ key: "{key}", value: "{value}" }}' for key, value in params.items())
        lists = {"params": pairs, "tags": ", ".join(map(quoted, dict.fromkeys(tags)))}
        if not (parts := [f"{key}: [{items}]" for key, items in lists.items() if items]):
            return []
        self._imports.add(META_FILE)
        return [f"(confluent.{place}_meta) = {{ {', '.join(parts)} }}"]


def _comment(doc: str) -> list[str]:
    printable = (
        "".join(each if each.isprintable() else " " for each in line) for line in doc.strip().splitlines()
    )
    return [f"// {line}".rstrip() for line in printable]
