"""Compatibility of Protobuf schemas as Confluent's registry judges it, and what else would be misread."""

from collections.abc import Iterator, Mapping
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor, FileDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto

from headrace.schemas.model.resolution import Incompatibility
from headrace.schemas.model.types import child_path
from headrace.schemas.protobuf.parsing import is_map

Found = Iterator[Incompatibility]

#: A field may change its type within one of these groups.
_GROUPS = (
    ("int32", "int64", "uint32", "uint64", "bool", "enum"),
    ("sint32", "sint64"),
    ("fixed32", "sfixed32"),
    ("fixed64", "sfixed64"),
    ("string", "bytes"),
    ("message", "group"),
)
#: The other types of its group that hold every value of a type.
_WIDER = {
    "bool": ("int32", "int64", "uint32", "uint64"),
    "enum": ("int32", "int64"),
    "int32": ("int64", "enum"),
    "uint32": ("int64", "uint64"),
    "sint32": ("sint64",),
    "string": ("bytes",),
}
_RETYPE = "keep the field as it was, and add one with a new number beside it"
_UNREQUIRE = "leave `required` off the new field"


def incompatibilities(reader: Descriptor, writer: Descriptor) -> list[Incompatibility]:
    """Of the two messages, by field path, and then of the rest of their files, by message name."""
    comparison = _MessageComparison()
    return [*comparison.messages(reader, writer, ""), *comparison.files(reader.file, writer.file)]


def file_incompatibilities(reader: FileDescriptor, writer: FileDescriptor) -> list[Incompatibility]:
    return list(_MessageComparison().files(reader, writer))


class _MessageComparison:
    """Compares each pair of messages once, which also ends a recursion."""

    def __init__(self) -> None:
        self._seen: set[tuple[str, str]] = set()

    def files(self, reader: FileDescriptor, writer: FileDescriptor) -> Found:
        if reader.package != writer.package:
            names = (
                f"the package {one.package}" if one.package else "no package" for one in (writer, reader)
            )
            yield _refused("", next(names), next(names), "keep the package")
        yield from self._declared(reader.message_types_by_name, writer.message_types_by_name)

    def messages(self, reader: Descriptor, writer: Descriptor, path: str) -> Found:
        if (pair := (reader.full_name, writer.full_name)) in self._seen:
            return
        self._seen.add(pair)
        for number in sorted({*reader.fields_by_number, *writer.fields_by_number}):
            read, written = reader.fields_by_number.get(number), writer.fields_by_number.get(number)
            at = child_path(path, (read or writer.fields_by_number[number]).name)
            if read and written:
                yield from self._fields(read, written, at)
            elif read and read.is_required:
                yield _refused(at, f"no field {number}", _shown(read), _UNREQUIRE, "keep the field")
            elif written and written.is_required:
                yield _refused(at, _shown(written), f"no field {number}", "keep the field", _UNREQUIRE)
        for read in reader.fields:
            if (written := writer.fields_by_name.get(read.name)) and written.number != read.number:
                numbers = f"field {written.number}", f"field {read.number}"
                yield _misread(child_path(path, read.name), *numbers, "keep its number")
        yield from _oneof_changes(reader, writer, path)
        yield from self._declared(reader.nested_types_by_name, writer.nested_types_by_name)

    def _declared(self, reader: Mapping[str, Descriptor], writer: Mapping[str, Descriptor]) -> Found:
        for name, written in writer.items():
            if written.GetOptions().map_entry:
                continue
            if name in reader:
                yield from self.messages(reader[name], written, _local_name(written))
            else:
                fixes = "keep the message", "declare the new message in a file of its own, and import it"
                yield _refused("", f"the message {_local_name(written)}", "none of that name", *fixes)

    def _fields(self, reader: FieldDescriptor, writer: FieldDescriptor, path: str) -> Found:
        shown, read, written = (_shown(writer), _shown(reader)), _kind(reader), _kind(writer)
        if reader.name != writer.name:
            yield Incompatibility("name", path, writer.name, reader.name, tolerated=True)
        labels = {_label(reader), _label(writer)}
        is_number = not (reader.message_type or read in ("string", "bytes"))
        if _group(reader) != _group(writer) or (is_number and len(labels - {""}) > 1):
            is_misread = _group(reader)[0] != _group(writer)[0] or reader.is_repeated != writer.is_repeated
            yield _refused(path, *shown, fix=_RETYPE)._replace(
                cause="logical" if is_misread else "declaration"
            )
            return
        if reader.is_repeated != writer.is_repeated or read not in (written, *_WIDER.get(written, ())):
            yield _misread(path, *shown, _RETYPE)
        inner = f"{path}[]" if reader.is_repeated else path
        if reader.message_type and writer.message_type and read == "map":
            for parts in zip(reader.message_type.fields, writer.message_type.fields, strict=True):
                yield from self._fields(*parts, path if parts[0].name == "key" else f"{path}{{}}")
        elif reader.message_type and writer.message_type:
            yield from self.messages(reader.message_type, writer.message_type, inner)
        elif reader.enum_type and writer.enum_type:
            for now in reader.enum_type.values:
                if (was := writer.enum_type.values_by_name.get(now.name)) and was.number != now.number:
                    values = (f"an enum with {one.name} = {one.number}" for one in (was, now))
                    yield _misread(inner, next(values), next(values), "keep the numbers of its values")


def _oneof_changes(reader: Descriptor, writer: Descriptor, path: str) -> Found:
    """A oneof may not lose a field unless it goes whole, nor join fields that could be set together."""
    for oneof in reader.oneofs:
        written = [one for field in oneof.fields if (one := writer.fields_by_number.get(field.number))]
        if len({one.containing_oneof or one for one in written}) > 1:
            apart = f"{' and '.join(one.name for one in written)} in no common oneof"
            fixes = "move at most one existing field into a new oneof", "keep the fields in the oneof"
            yield _refused(
                child_path(path, oneof.fields[0].name), apart, f"them in oneof {oneof.name}", *fixes
            )
    for oneof in (one for one in writer.oneofs if not _label(one.fields[0])):
        gone = [one for one in oneof.fields if one.number not in reader.fields_by_number]
        for field in gone if oneof.name in reader.oneofs_by_name or len(gone) < len(oneof.fields) else ():
            member, fixes = f"{_shown(field)} in oneof {oneof.name}", ("keep it", "add it outside the oneof")
            yield _refused(child_path(path, field.name), member, f"no field {field.number}", *fixes)


def _refused(path: str, written: str, read: str, fix: str, forward_fix: str = "") -> Incompatibility:
    return Incompatibility("declaration", path, written, read, (fix, forward_fix or fix))


def _misread(path: str, written: str, read: str, fix: str) -> Incompatibility:
    return Incompatibility("logical", path, written, read, (fix, fix), tolerated=True)


def _kind(field: FieldDescriptor) -> str:
    if is_map(field):
        return "map"
    return FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()  # type: ignore[arg-type]


def _group(field: FieldDescriptor) -> tuple[str, str]:
    """Equal for the types between which the registry lets a field change."""
    kind = _kind(field)
    name = _local_name(field.message_type) if field.message_type and kind != "map" else ""
    return next((group[0] for group in _GROUPS if kind in group), kind), name


def _label(field: Any) -> str:
    """As the file writes it, which is what the registry goes by."""
    if field.is_repeated or field.is_required:
        return "" if _kind(field) == "map" else "repeated" if field.is_repeated else "required"
    if field.containing_oneof and field.containing_type:
        field.containing_type.CopyToProto(message := DescriptorProto())
        return "optional" if message.field[field.index].proto3_optional else ""
    return (
        "optional"
        if FileDescriptorProto.FromString(field.file.serialized_pb).syntax in ("", "proto2")
        else ""
    )


def _type_name(field: FieldDescriptor) -> str:
    if field.message_type and _kind(field) == "map":
        return f"map<{', '.join(map(_type_name, field.message_type.fields))}>"
    named = field.message_type or field.enum_type
    return named.name if named else _kind(field)


def _shown(field: FieldDescriptor) -> str:
    declaration = f"{_label(field)} {_type_name(field)} {field.name} = {field.number}"
    return f"`{declaration.strip()}`"


def _local_name(message: Descriptor) -> str:
    return message.full_name.removeprefix(f"{message.file.package}.")
