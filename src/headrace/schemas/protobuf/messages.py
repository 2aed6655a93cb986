"""Messages of the `protobuf` library as plain dicts, for applications. It loads no kernel."""

from collections.abc import Callable
from datetime import UTC, date, time
from decimal import Decimal
from functools import lru_cache
from operator import attrgetter
from typing import Any

from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from xxhash import xxh3_128_intdigest

from headrace.schemas.format import RecordSchema
from headrace.schemas.model.types import Type
from headrace.schemas.protobuf.parsing import MessageTypes

#: The messages that stand for one value, besides wrappers.
_MESSAGES: dict[str, Callable[[Any], Any]] = {
    "Timestamp": lambda one: one.ToDatetime(UTC),
    "Date": lambda one: _date(year=one.year, month=one.month, day=one.day),
    "TimeOfDay": lambda one: time(one.hours, one.minutes, one.seconds, one.nanos // 1000),
    "Decimal": lambda one: Decimal(f"{int.from_bytes(one.value, signed=True)}e{-one.scale}"),
}


def descriptor_of(schema: RecordSchema) -> Any:
    """That of the message on the wire, which for a member of a union is its wrapper."""
    return schema.parsed.containing_type if schema.in_union else schema.parsed


def parsed(descriptor: Any, data: bytes) -> Any:
    """The message, or None if the library refuses it."""
    try:
        message = GetMessageClass(descriptor).FromString(data)
    except DecodeError:
        return None
    return message if message.IsInitialized() else None


def record_reader(schema: RecordSchema) -> Callable[[bytes], dict[str, Any]]:
    """A function from an unframed record that is known to be valid."""
    parse = GetMessageClass(descriptor_of(schema)).FromString
    if schema.in_union:
        return lambda data: to_dict(getattr(parse(data), schema.parsed.name))
    return lambda data: to_dict(parse(data))


def to_dict(message: Any) -> dict[str, Any]:
    """Every field, with None for an absent one that has presence. Enums and the keys of maps are text."""
    return {
        name: None if nullable and not message.HasField(name) else convert(getattr(message, name))
        for name, nullable, convert in _fields(message.DESCRIPTOR)
    }


@lru_cache(1024)
def layout_of(descriptor: Any) -> int:
    """A digest of all that decides how the message, and those inside it, are read."""
    messages, parts = [descriptor], []
    for message in messages:  # The list grows.
        for one in message.fields:
            symbols = [(each.name, each.number) for each in one.enum_type.values] if one.enum_type else []
            oneof, inner = one.containing_oneof, one.message_type
            kind = one.type, one.is_repeated, one.has_presence, oneof and oneof.name, one.default_value
            parts.append((message.name, one.name, one.number, kind, symbols, inner and inner.name))
            messages += [inner] if inner and inner not in messages else []
    return xxh3_128_intdigest(repr(parts).encode())


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


@lru_cache(1024)
def _fields(message: Any) -> list[tuple[str, bool, Callable[[Any], Any]]]:
    fields = MessageTypes().record(message).fields
    return [
        (one.name, one.type.nullable, _converter(one.type.present, message.fields_by_name[one.name]))
        for one in fields
    ]


def _converter(node: Type, field: Any) -> Callable[[Any], Any]:
    match node.kind:
        case "record" | "recursion":
            return to_dict
        case "array":
            item = _converter(node.inner, field)
            return lambda items: list(map(item, items))
        case "map":
            item = _converter(node.inner, field.message_type.fields_by_name["value"])
            return lambda entries: {_key(key): item(entries[key]) for key in entries}
        case "enum":
            names = dict(zip(node.numbers[::-1], node.symbols[::-1], strict=True))
            return lambda number: names.get(number) or str(number)
    if field.message_type:
        return _MESSAGES.get(field.message_type.name, attrgetter("value"))
    return _text if node.kind == "string" else lambda value: value


def _date(**parts: int) -> date | dict[str, int]:
    return date(**parts) if all(parts.values()) else parts


def _key(key: Any) -> str:
    return str(key).lower() if isinstance(key, int) else _text(key)


def _text(text: str | bytes) -> str:
    """The library gives bytes for an unchecked string that is not UTF-8."""
    return text if isinstance(text, str) else text.decode(errors="replace")
