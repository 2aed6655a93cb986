"""Single records and values, between parsed JSON and decoded values."""

import base64
import codecs
import json
import math
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, tzinfo
from decimal import Decimal
from typing import Any

import msgspec

from headrace.schemas.json.records import ConversionNotes, JsonConverter
from headrace.schemas.json.scalars import scalar_converter, time_number
from headrace.schemas.json_schema.shapes import key_of, takes_null
from headrace.schemas.model.json_data import from_json, parse_object, to_json
from headrace.schemas.model.types import UNKNOWN_KEYS, FieldError, Type, bounded, decimal_text, unrolled

#: The validator works with exact numbers, at a cost that grows with the square of the exponent.
MOST_EXPONENT = 400
LONG_NUMBER = f"holds a number of 1,000 characters, or with a power of ten beyond {MOST_EXPONENT}"
REPEATED = "has a key twice, and parsers differ on which of them counts"
_EPOCH, _INSTANT = datetime(1970, 1, 1), Type("long", "", logical="timestamp-micros")
_HAS_OFFSET = re.compile(r":\d\d(\.\d+)?[Zz+-]").search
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

    def refuse_long(number: str) -> None:
        if len(number) >= 1_000 or abs(int(Decimal(number).as_tuple().exponent)) > MOST_EXPONENT:
            raise FieldError("", LONG_NUMBER)

    def refuse_repeats(pairs: list[Any]) -> None:
        if len(dict(pairs)) < len(pairs):
            raise FieldError("", REPEATED)

    if data.startswith(codecs.BOM_UTF8):
        raise FieldError("", "starts with a byte order mark, which many JSON parsers refuse")
    record = parse_object(data)
    number = refuse_long if _MAY_BE_LONG(data) else str
    json.loads(data, object_pairs_hook=refuse_repeats, parse_int=number, parse_float=number)
    return record


def decoded(node: Type, value: Any, zone: Callable[[Type], tzinfo]) -> Any:
    """With no coercion. Raises FieldError for a value that its column cannot hold."""
    if value is None and node.nullable:
        return None
    if node.present.is_text:
        return to_json(value).decode()
    if type(value) is str and node.present.kind == "string" and not node.present.logical:
        return value
    index = next((at for at, one in enumerate(node.branches) if type(value) in spellings(one)), None)
    if index is None:
        raise FieldError(node.path, f"is not {node}")
    match (branch := unrolled(node.branches[index])).kind:
        case "record":
            held: Any = {one.name: decoded(one.type, value.get(key_of(one)), zone) for one in branch.fields}
        case "array":
            held = [decoded(branch.inner, item, zone) for item in value]
        case "map":
            held = {key: decoded(branch.inner, item, zone) for key, item in value.items()}
        case _:
            held = _scalar(branch, value, zone(branch))
    return (index, held) if node.kind == "union" else held


def _scalar(node: Type, value: Any, zone: tzinfo) -> Any:
    if node.ticks == 1:
        return scalar_converter(node, zone)(value)
    text = re.sub(r"(?<=\d\d:\d\d):60(\.\d+)?", ":59.999999", value)  # A leap second.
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
                return _scalar(node, value, UTC)
            except (FieldError, TypeError):
                return convert(value, notes)

        return convert_time if node.meaning == "time" else convert
