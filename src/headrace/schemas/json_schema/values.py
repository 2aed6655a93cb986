"""Single records and values, between parsed JSON and decoded values."""

import base64
import codecs
import json
import math
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, tzinfo
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any

import msgspec

from headrace.schemas.json.records import ConversionNotes, JsonConverter
from headrace.schemas.json.scalars import scalar_converter, time_number
from headrace.schemas.json_schema.shapes import key_of, takes_null
from headrace.schemas.model.json_data import from_json, parse_object, to_json
from headrace.schemas.model.types import (
    UNKNOWN_KEYS,
    FieldError,
    Type,
    bounded,
    decimal_text,
    deferred,
    unrolled,
)

#: The validator works with exact numbers, at a cost that grows with the square of the exponent.
MOST_EXPONENT = 400
LONG_NUMBER = f"holds a number of 1,000 characters, or with a power of ten beyond {MOST_EXPONENT}"
REPEATED = "has a key twice, and parsers differ on which of them counts"
_EPOCH, _INSTANT = datetime(1970, 1, 1), Type("long", "", logical="timestamp-micros")
_HAS_OFFSET = re.compile(r":\d\d(\.\d+)?[Zz+-]").search
_LEAP_SECOND = re.compile(r"(?<=\d\d:\d\d):60(\.\d+)?")
_MAY_BE_LONG = re.compile(rb"\d(\d{99}|[eE][+-]?\d{3})").search
_SPELLINGS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("int", "long", "float", "double", "decimal"), (int, Decimal)),
    **dict.fromkeys(("record", "map"), (dict,)),
    "null": (type(None),),
    "boolean": (bool,),
    "array": (list,),
}


def spellings(node: Type) -> tuple[type, ...]:
    """The types of parsed JSON that it takes."""
    return _SPELLINGS.get(node.logical or unrolled(node).kind, (str,))


def parse_record(data: bytes) -> dict[str, Any]:
    """As `parse_object`, but also refuses what the kernel does."""
    if data.startswith(codecs.BOM_UTF8):
        raise FieldError("", "starts with a byte order mark, which many JSON parsers refuse")
    record = parse_object(data)
    _strict_parser(bool(_MAY_BE_LONG(data))).decode(data.decode())
    return record


@lru_cache(maxsize=2)
def _strict_parser(checks_numbers: bool) -> json.JSONDecoder:
    def refuse_long(number: str) -> None:
        if len(number) >= 1_000 or abs(int(Decimal(number).as_tuple().exponent)) > MOST_EXPONENT:
            raise FieldError("", LONG_NUMBER)

    def refuse_repeats(pairs: list[Any]) -> None:
        if len(dict(pairs)) < len(pairs):
            raise FieldError("", REPEATED)

    number = refuse_long if checks_numbers else str
    return json.JSONDecoder(object_pairs_hook=refuse_repeats, parse_int=number, parse_float=number)


def decoded(node: Type, value: Any, zone: Callable[[Type], tzinfo]) -> Any:
    """With no coercion. Raises FieldError for a value that its column cannot hold."""
    return _decoder(node, zone)(value)


@lru_cache(maxsize=4096)
def _decoder(node: Type, zone: Callable[[Type], tzinfo]) -> Callable[[Any], Any]:
    if node.present.is_text:
        return lambda value: None if value is None and node.nullable else to_json(value).decode()
    branches: dict[type, tuple[int, Callable[[Any], Any]]] = {}
    for index, branch in enumerate(node.branches):
        for spelling in spellings(branch) if branch.kind != "null" else ():
            branches.setdefault(spelling, (index, _branch_decoder(branch, zone)))
    is_union = node.kind == "union"

    def decode(value: Any) -> Any:
        if found := branches.get(type(value)):
            return (found[0], found[1](value)) if is_union else found[1](value)
        if value is None and node.nullable:
            return None
        raise FieldError(node.path, f"is not {node}")

    return decode


def _branch_decoder(node: Type, zone: Callable[[Type], tzinfo]) -> Callable[[Any], Any]:
    match node.kind:
        case "recursion":
            return deferred(lambda: _decoder(node.inner, zone))
        case "record":
            fields = [(one.name, key_of(one), _decoder(one.type, zone)) for one in node.fields]
            return lambda value: {name: decode(value.get(key)) for name, key, decode in fields}
        case "array":
            item = _decoder(node.inner, zone)
            return lambda value: list(map(item, value))
        case "map":
            item = _decoder(node.inner, zone)
            return lambda value: {key: item(one) for key, one in value.items()}
        case "string" if not node.logical:
            return str
    return scalar_converter(node, zone(node)) if node.ticks == 1 else partial(_time, node, zone(node))


def _time(node: Type, zone: tzinfo, value: Any) -> int:
    text = _LEAP_SECOND.sub(":59.999999", value)
    if node.meaning == "time":
        return time_number(_INSTANT, f"1970-01-01T{text}", UTC) % (node.bounds[1] + 1)
    if node.meaning == "timestamp" and zone is UTC and not _HAS_OFFSET(text):
        raise FieldError(node.path, "has no UTC offset, and the contract gives it no defaultTimezone")
    return bounded(node, time_number(node, text, zone))


def written(node: Type, value: Any) -> Any:
    """A decoded value of any format's type, as data for msgspec to encode."""
    if value is None:
        return None
    match node.kind:
        case "optional" | "recursion":
            return written(node.inner, value)
        case "union":
            return written(node.members[value[0]], value[1])
        case "record":
            given = (one for one in node.fields if value[one.name] is not None or takes_null(one))
            record = {key_of(one): written(one.type, value[one.name]) for one in given}
            return record | from_json(value[UNKNOWN_KEYS]) if UNKNOWN_KEYS in value else record
        case "array":
            return [written(node.inner, item) for item in value]
        case "map":
            return {key: written(node.inner, item) for key, item in value.items()}
    if node.is_text or node.logical == "decimal":
        return msgspec.Raw(decimal_text(value, node.scale) if node.logical else value)
    if node.logical == "date":
        return (_EPOCH + timedelta(value)).date().isoformat()
    if node.ticks > 1:
        seconds, ticks = divmod(value, node.ticks)
        text = (_EPOCH + timedelta(seconds=seconds)).isoformat()[11 * (node.meaning == "time") :]
        return text + str(node.ticks + ticks).replace("1", ".", 1).rstrip("0").rstrip(".") + utc_mark(node)
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value


def utc_mark(node: Type) -> str:
    return "Z" if node.meaning == "timestamp" or getattr(node, "format", "") == "time" else ""


class JsonSchemaConverter(JsonConverter):
    def compile(self, node: Type) -> Callable[[Any, ConversionNotes], Any]:
        if node.present.is_text:
            return lambda value, _: None if value is None else to_json(value).decode()
        convert = super().compile(node)

        def convert_time(value: Any, notes: ConversionNotes) -> Any:
            try:
                return _time(node, UTC, value)
            except (FieldError, TypeError):
                return convert(value, notes)

        return convert_time if node.meaning == "time" else convert
