"""A message's descriptor as a type of the model, with limits on its size."""

from functools import lru_cache
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from headrace.schemas.model.types import COLUMN_DIGITS, MAX_DEPTH, NO_DEFAULT, Field, Type, child_path
from headrace.schemas.protobuf.compiler import with_extensions
from headrace.schemas.protobuf.imports import META_FILE

_MAX_TYPES, _MAX_TEXT = 50_000, 16_000_000
_UINT32: dict[str, Any] = {"kind": "long", "limits": (0, 2**32 - 1)}
_UINT64: dict[str, Any] = {"kind": "bytes", "logical": "decimal", "precision": 20, "limits": (0, 2**64 - 1)}
_SCALARS: dict[int, dict[str, Any]] = {
    FieldDescriptor.CPPTYPE_BOOL: {"kind": "boolean"},
    FieldDescriptor.CPPTYPE_INT32: {"kind": "int"},
    FieldDescriptor.CPPTYPE_INT64: {"kind": "long"},
    FieldDescriptor.CPPTYPE_UINT32: _UINT32,
    FieldDescriptor.CPPTYPE_UINT64: _UINT64,
    FieldDescriptor.CPPTYPE_FLOAT: {"kind": "float"},
    FieldDescriptor.CPPTYPE_DOUBLE: {"kind": "double"},
}
#: The messages that stand for one value, besides wrappers and decimals. Nanoseconds in a long would
#: not reach the years 1 to 9999.
SCALAR_MESSAGES: dict[str, dict[str, Any]] = {
    "google.protobuf.Timestamp": {"kind": "long", "logical": "timestamp-micros"},
    "google.type.Date": {"kind": "int", "logical": "date"},
    "google.type.TimeOfDay": {"kind": "long", "logical": "time-micros"},
}
DECIMAL = "confluent.type.Decimal"


def is_map(field: FieldDescriptor) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def attributes_of(declared: Any) -> dict[str, Any]:
    """A field's, message's or enum's custom options by their last names, and Confluent's params and tags.

    `debug_redact` counts as the tag `PII`.
    """
    options = with_extensions(declared.GetOptions(), declared.file.pool)
    attributes: dict[str, Any] = {}
    tags = ["PII"] if getattr(options, "debug_redact", False) else []
    for option, value in options.ListFields():
        if option.file.name == META_FILE:
            attributes |= dict(value.params)
            tags += value.tags
        elif option.is_extension and not option.message_type:
            names = {each.number: each.name for each in option.enum_type.values} if option.enum_type else {}
            attributes[option.name] = (
                [names.get(one, one) for one in value] if option.is_repeated else names.get(value, value)
            )
    return attributes | ({"confluent:tags": tags} if tags else {})


def file_of(message: str) -> str:
    """The bundled file that declares one of `SCALAR_MESSAGES`, or `DECIMAL`."""
    return f"{message.replace('.', '/').lower()}.proto"


class MessageTypes:
    """Builds one message's type. A message counts towards the limits each time that it is used."""

    def __init__(self) -> None:
        self._enclosing: dict[str, Type] = {}
        self.count = self.text = 0

    def record(self, message: Descriptor, path: str = "", depth: int = 0) -> Type:
        """Raises ValueError."""
        name = message.full_name
        if name in self._enclosing:
            return Type("recursion", path, name, target=self._enclosing[name])
        record = self._enclosing[name] = Type("record", path, name)
        record.fields = tuple(
            self._field(each, child_path(path, each.name), depth + 1) for each in message.fields
        )
        del self._enclosing[name]
        return record

    def _field(self, field: Any, path: str, depth: int) -> Field:
        taken = field.json_name in field.containing_type.fields_by_name
        aliases = () if taken else (field.json_name,)
        self.text += len(field.json_name)
        if is_map(field):
            values = self._value(field.message_type.fields_by_name["value"], f"{path}{{}}", depth + 1)
            return Field(field.name, Type("map", path, members=(values,)), aliases, {})
        if field.is_repeated:
            items = self._value(field, f"{path}[]", depth + 1)
            return Field(field.name, Type("array", path, members=(items,)), aliases, [])
        value = self._value(field, path, depth)
        if field.is_required:
            return Field(field.name, value, aliases, NO_DEFAULT)
        # A consumer reads a declared default in place of a missing field, so the rules do too.
        if field.has_presence and (field.containing_oneof or not field.has_default_value):
            return Field(
                field.name, Type("optional", path, members=(Type("null", path), value)), aliases, None
            )
        default = field.default_value
        if field.enum_type:
            default = value.symbols[value.numbers.index(default)]
        elif value.kind == "string" and isinstance(default, bytes):  # It is not UTF-8.
            default = default.decode(errors="replace")
        self.text += len(str(default))
        return Field(field.name, value, aliases, default)

    def _value(self, field: Any, path: str, depth: int) -> Type:
        self.count, self.text = self.count + 1, self.text + len(path)
        if self.count > _MAX_TYPES or self.text > _MAX_TEXT or depth > MAX_DEPTH:
            raise ValueError(
                f"with its messages written out it has over {_MAX_TYPES:,} fields, {_MAX_TEXT:,} characters "
                f"or {MAX_DEPTH} levels"
            )
        if enum := field.enum_type:
            symbols, numbers, size = _symbols(enum)
            self.text += size
            return Type(
                "enum", path, enum.full_name, symbols=symbols, numbers=numbers, is_open=not enum.is_closed
            )
        if not (message := field.message_type):
            text = {"kind": "string" if field.type == field.TYPE_STRING else "bytes"}
            return Type(path=path, **_SCALARS.get(field.cpp_type, text))
        self.text += len(message.full_name)
        # A schema may declare a message of its own under one of these names.
        if message.file.name == file_of(message.full_name):
            if message.full_name in SCALAR_MESSAGES:
                return Type(path=path, **SCALAR_MESSAGES[message.full_name])
            if message.full_name == DECIMAL and (decimal := _decimal(field, path)):
                return decimal
        if message.file.name == "google/protobuf/wrappers.proto":
            return self._value(message.fields[0], path, depth)
        return self.record(message, path, depth)


@lru_cache(1024)
def _symbols(enum: Any) -> tuple[tuple[str, ...], tuple[int, ...], int]:
    """Its names, their numbers, and its size as text. All the fields of one enum share them."""
    symbols, numbers = zip(*((each.name, each.number) for each in enum.values), strict=True)
    return symbols, numbers, len(enum.full_name) + sum(map(len, symbols)) + len(symbols)


def _decimal(field: FieldDescriptor, path: str) -> Type | None:
    """Each value has a scale of its own, so it is one column only if the field declares a scale."""
    params = attributes_of(field)
    digits = params.get("precision", str(COLUMN_DIGITS)), params.get("scale", "")
    if not all(str(each).isdecimal() and len(str(each)) <= 3 for each in digits):
        return None
    precision, scale = map(int, digits)
    return (
        Type("bytes", path, logical="decimal", precision=precision, scale=scale)
        if precision >= max(scale, 1)
        else None
    )
