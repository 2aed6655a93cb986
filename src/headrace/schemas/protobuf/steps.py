"""Makes the kernels' table of steps from a writer's and a reader's message, whose fields match by number."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.descriptor_pb2 import FeatureSet, FieldDescriptorProto

from headrace.schemas.avro.encoding import encoder
from headrace.schemas.format import RecordSchema
from headrace.schemas.model.types import NO_DEFAULT, Field, FieldError, Type, child_path, unrolled
from headrace.schemas.protobuf import wire as w

_ANY = -(2**63), 2**63 - 1
#: Each type's action and wire type; those of one family; and the raw numbers that mean the same in all those.
_TYPES = {
    "int32": (w.INT32, w.VARINT, "varint", (-(2**31), 2**31 - 1)),
    "enum": (w.ENUM, w.VARINT, "varint", (-(2**31), 2**31 - 1)),
    "int64": (w.INT64, w.VARINT, "varint", _ANY),
    "uint32": (w.UINT32, w.VARINT, "varint", (0, 2**32 - 1)),
    "uint64": (w.UINT64, w.VARINT, "varint", (0, 2**63 - 1)),
    "bool": (w.BOOL, w.VARINT, "varint", (0, 1)),
    "sint32": (w.SINT32, w.VARINT, "zigzag", (0, 2**32 - 1)),
    "sint64": (w.SINT64, w.VARINT, "zigzag", _ANY),
    "fixed32": (w.UINT32, w.FIXED32, "fixed32", (0, 2**31 - 1)),
    "sfixed32": (w.INT32, w.FIXED32, "fixed32", (0, 2**31 - 1)),
    "fixed64": (w.UINT64, w.FIXED64, "fixed64", (0, 2**63 - 1)),
    "sfixed64": (w.INT64, w.FIXED64, "fixed64", (0, 2**63 - 1)),
    "float": (w.REAL, w.FIXED32, "float", _ANY),
    "double": (w.REAL, w.FIXED64, "double", _ANY),
    "string": (w.STRING, w.SIZED, "string", _ANY),
    "bytes": (w.BYTES, w.SIZED, "bytes", _ANY),
    "message": (w.MESSAGE, w.SIZED, "message", _ANY),
    "group": (w.MESSAGE, w.GROUP, "group", _ANY),
}
#: The messages that stand for one value, by its meaning: the action, and the types of fields 1, 2 and so on.
_SCALARS = {
    "timestamp": (w.TIMESTAMP, ["int64", "int32"]),
    "date": (w.DATE, ["int32"] * 3),
    "time": (w.TIME, ["int32"] * 4),
    "decimal": (w.DECIMAL, ["bytes", "uint32", "int32"]),
}


class _Declared(NamedTuple):
    """A field as the `protobuf` library has it, and as the type model does."""

    descriptor: Any
    field: Field

    @property
    def value(self) -> Type:
        """The type of one value on the wire. For an entry that is its map."""
        node = self.field.type
        return node.inner if node.kind in ("optional", "array") else node

    @property
    def type_name(self) -> str:
        return FieldDescriptorProto.Type.Name(self.descriptor.type).removeprefix("TYPE_").lower()

    def __str__(self) -> str:
        message = self.descriptor.message_type
        name = message.full_name if message else self.type_name
        return f"repeated {name}" if self.descriptor.is_repeated else name


#: For each record that encloses a field, of either schema: its stored type, step, and writer's message.
_Enclosing = dict[Type, tuple[Type, int, Any]]


class FieldTable:
    def __init__(self, writer: RecordSchema, reader: RecordSchema) -> None:
        """Raises FieldError if a consumer with the reader's schema would misread the writer's records."""
        if (written := _name(writer)) != (read := _name(reader)):
            raise FieldError("", f"is written as {written}, which cannot be read as {read}")
        self._steps, self._keys, self._symbols = (
            [[0] * w.STEP_SIZE],
            list[tuple[int, int, int]](),
            bytearray(),
        )
        self._enums: dict[Any, int] = {}
        #: Each step's path, and the number of the top-level field that it is in.
        self.paths, self.numbers = [""], [0]
        #: Whether the reader declares extensions, which a stock parser checks and the kernel does not.
        self.has_extensions = False
        #: The type of the rows: the reader's, with the fields that only the writer has.
        self.stored = self._root(writer, reader)
        slots = np.zeros((2 << len(self._keys).bit_length() + 1, 2), np.int64)
        for first, number, step in reversed(self._keys):  # Of symbols with one number, the first is read.
            slots[w.slot_of(slots, first, number)] = first << 32 | number & 0xFFFFFFFF, step
        steps = np.array(self._steps, np.int64)
        self.tables = steps, slots, np.frombuffer(bytes(self._symbols + bytes(w.SPARE_BYTES)), np.uint8)
        #: The most cells that a message takes, or an item.
        self.widest = max(4, int(steps[:, w.CELLS].max()))

    def _root(self, writer: RecordSchema, reader: RecordSchema) -> Type:
        self._steps[0][w.ACTION] = w.MESSAGE
        if not reader.in_union:
            return self._message(0, reader.parsed, reader.root, writer.parsed, writer.root, "", {})
        others = [one.number for one in reader.parsed.containing_type.fields if one != reader.parsed]
        first = self._reserve(0, [reader.parsed.number, *others], "")
        self._steps[0][w.COUNT], self._steps[0][w.CELLS] = 1, 3
        for step in self._steps[first:]:
            step[w.LABEL], step[w.WIRE], step[w.SLOT] = w.EXCLUDED, w.SIZED, 1
        read, written = (_Declared(one.parsed, Field("", one.root)) for one in (reader, writer))
        stored = self._field(first, read, written, "", {})
        self._steps[first][w.LABEL] = w.REQUIRED
        return stored

    def _message(
        self, holder: int, message: Any, node: Type, source: Any, written: Type, path: str, outer: _Enclosing
    ) -> Type:
        """`source` and `written` are the writer's, which are the reader's if the writer lacks the field."""
        if node.target:
            stored, repeated, expected = outer[node.target]
            if source not in (message, expected):
                raise FieldError(path, f"is written as {source.full_name}, where the reader's type recurs")
            for member in w.FIRST, w.COUNT, w.CELLS:
                self._steps[holder][member] = self._steps[repeated][member]
            self._steps[holder][w.FLAGS] |= w.RECURS
            return replace(node, path=path, target=stored)
        self.has_extensions |= message.is_extendable and bool(message.file.pool.FindAllExtensions(message))
        own, theirs = _fields(message, node), _fields(source, written := unrolled(written))
        added = {
            n: one for n, one in theirs.items() if n not in own and node.kind == written.kind == "record"
        }
        first, cells = self._reserve(holder, [*own, *added], path), 1 + 2 * len(own | added)
        self._steps[holder][w.CELLS] = cells + len(message.oneofs)
        stored = replace(node, path=path)
        outer = outer | dict.fromkeys((node, written), (stored, holder, source))
        fields, names = [], {one.field.name for one in own.values()}
        for at, (number, one) in enumerate((own | added).items()):
            step, oneof = self._steps[first + at], one.descriptor.containing_oneof
            name = f"#{number}" if number in added and one.field.name in names else one.field.name
            step[w.SLOT], step[w.FLAGS] = 1 + 2 * at, w.ADDED * (number in added)
            if oneof and number in own and len(oneof.fields) > 1:
                step[w.ONEOF] = cells + oneof.index
            if node.kind == "record":
                inside = child_path(path, name)
            else:
                inside = path + ("" if node.kind != "map" else "{key}" if name == "key" else "{}")
            kind = self._field(first + at, one, theirs.get(number, one), inside, outer)
            fields.append(Field(name, kind, default=one.field.default))
            if node.kind != "record":
                step[w.LABEL] = w.IMPLICIT
                step[w.FLAGS] |= w.KEY * (name == "key")
        stored.fields = tuple(fields) if node.kind == "record" else ()
        stored.members = (fields[1].type,) if node.kind == "map" else ()
        return stored

    def _field(self, here: int, read: _Declared, written: _Declared, path: str, outer: _Enclosing) -> Type:
        if _is_misread(read, written):
            raise FieldError(path, f"is written as {written}, which cannot be read as {read}")
        step, field, node, value = self._steps[here], read.descriptor, read.field.type, read.value
        step[w.ACTION], step[w.WIRE], _, (low, high) = _TYPES[read.type_name]
        least, most = _TYPES[written.type_name][-1]
        same = read.type_name == written.type_name
        step[w.LOW], step[w.HIGH] = _ANY if same else (max(low, least), min(high, most))
        if field.is_repeated or node.nullable:
            step[w.LABEL] = w.REPEATED if field.is_repeated else w.OPTIONAL
        elif field.is_required:
            step[w.LABEL] = w.REQUIRED
        elif field.has_default_value and read.field.default is not NO_DEFAULT:
            step[w.LABEL], step[w.DEFAULT] = w.DEFAULTED, self._constants([0], node, [read.field.default])
        step[w.FLAGS] |= w.PACKED * field.is_packed | w.UNCHECKED * _is_unchecked(field)
        self.paths[here] = inside = path + "[]" * (node.kind == "array")
        if field.message_type:
            written = written if written.descriptor.message_type else read
            source = written.descriptor.message_type
            stored = self._message(here, field.message_type, value, source, written.value, inside, outer)
            if value.kind == "map":
                step[w.ACTION] = w.ENTRY
            elif value.meaning in _SCALARS and not value.limits:
                (step[w.ACTION], parts), step[w.SCALE] = _SCALARS[value.meaning], value.scale
                if [(n, str(one)) for n, one in _fields(field.message_type, value).items()] != [
                    *enumerate(parts, 1)
                ]:
                    raise FieldError(path, f"is a {read} with other fields than the standard one")
        else:
            stored = replace(value, path=inside)
        if field.enum_type:
            if field.enum_type not in self._enums:
                self._enums[field.enum_type] = self._constants(value.numbers, value, value.symbols)
            step[w.FIRST], step[w.COUNT] = self._enums[field.enum_type], len(value.symbols)
            step[w.FLAGS] |= w.CLOSED * (not value.is_open)
        is_special = field.is_repeated or step[w.ONEOF] or step[w.FLAGS] & (w.CLOSED | w.UNCHECKED | w.ADDED)
        step[w.PLAIN] = step[w.WIRE] + 1 if same and not (is_special or field.message_type) else 0
        members = (Type("null", path), stored) if node.kind == "optional" else (stored,)
        return stored if node is value else replace(node, path=path, members=members)

    def _constants(self, numbers: Sequence[int], node: Type, values: Sequence[Any]) -> int:
        """Adds a symbol for each value, and returns the first."""
        first = self._add(list(numbers), "")
        for step, written in zip(self._steps[first:], map(encoder(node), values), strict=True):
            step[w.FIRST], step[w.COUNT] = len(self._symbols), len(written)
            self._symbols += written
        return first

    def _reserve(self, holder: int, numbers: list[int], path: str) -> int:
        first = self._add(numbers, path)
        self._steps[holder][w.FIRST], self._steps[holder][w.COUNT] = first, len(numbers)
        self.numbers[first:] = [self.numbers[holder] or number for number in numbers]
        return first if numbers else self._add([0], path)  # An empty message must not find the next one's.

    def _add(self, numbers: list[int], path: str) -> int:
        first = len(self._steps)
        self._keys += [(first, number, first + at) for at, number in enumerate(numbers)]
        self._steps += [[number if at == w.NUMBER else 0 for at in range(w.STEP_SIZE)] for number in numbers]
        self.paths += [path] * len(numbers)
        self.numbers += numbers
        return first


def _name(schema: RecordSchema) -> str:
    return f"{schema.name} in field {schema.parsed.number} of a oneof" if schema.in_union else schema.name


def _fields(message: Any, node: Type) -> dict[int, _Declared]:
    """By number. The model has no record for a map's entry, a Timestamp or a wrapper."""
    if node.kind == "record":
        pairs = [(message.fields_by_name[one.name], one) for one in node.fields]
    else:
        types = {"key": Type("string", ""), "value": node.inner if node.kind == "map" else node}
        pairs = [(one, Field(one.name, types.get(one.name, Type("long", "")))) for one in message.fields]
    return {descriptor.number: _Declared(descriptor, field) for descriptor, field in pairs}


def _is_misread(read: _Declared, written: _Declared) -> bool:
    """A number that is only narrower is judged record by record."""
    families = {_TYPES[one.type_name][2] for one in (read, written)}
    if written.descriptor.is_repeated and not read.descriptor.is_repeated:
        return True
    if len(families) > 1:
        return families not in ({"bytes", "string"}, {"bytes", "message"})
    names = {one.full_name for one in (read.descriptor.message_type, written.descriptor.message_type) if one}
    return len(names) > 1 and any(name.startswith(("google.", "confluent.")) for name in names)


def _is_unchecked(field: Any) -> bool:
    """Whether it is a string that neither the Python nor the Java parser checks."""
    is_checked = field._GetFeatures().utf8_validation == FeatureSet.VERIFY
    in_java = field.file.GetOptions().java_string_check_utf8 or field.containing_type.GetOptions().map_entry
    return field.type == FieldDescriptor.TYPE_STRING and not (is_checked or in_java)
