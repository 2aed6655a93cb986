"""JSON as plain data, in a stream of any format: safe parsing, the unknown-fields header, bad CSV rows."""

import codecs
import json
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import msgspec

from headrace.schemas.model.types import MAX_DEPTH, UNKNOWN_KEYS, FieldError, Type, decimal_text

to_json = msgspec.json.Encoder(decimal_format="number", order="sorted").encode
_decode = msgspec.json.Decoder(float_hook=Decimal).decode
_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"
_SHOWN_CHARACTERS = 40
_PERSONAL = re.compile(r"\S@|://|(\d\W{0,2}){5}")
#: Reasons for a bad CSV row, besides `wrong_cell_count`.
STRAY_QUOTE = "text follows a closing quote"
TOTALS = "the last row looks like totals"
_BAD_ROW = "headrace.bad-row.v1"
_BAD_ROW_REASON = re.compile(f"[0-9]{{1,8}} cells?, the header has [0-9]{{1,8}}|{STRAY_QUOTE}|{TOTALS}")


def parse_object(data: bytes) -> dict[str, Any]:
    """Numbers with a fraction become Decimal. Raises FieldError, whose message quotes none of the text."""
    try:
        value = _decode(data.removeprefix(codecs.BOM_UTF8))
    except RecursionError:
        raise FieldError("", _TOO_DEEP) from None
    except UnicodeDecodeError:
        raise FieldError("", "is not UTF-8 text") from None
    except msgspec.DecodeError as error:
        raise FieldError("", f"is not valid JSON: {str(error).removeprefix('JSON is malformed: ')}") from None
    except ArithmeticError:
        raise FieldError("", "holds a number whose exponent is too long") from None
    if not isinstance(value, dict):
        reason = bad_row_reason(value)
        raise FieldError("", f"is a bad CSV row: {reason}" if reason else "is JSON, but not an object")
    if data.count(b"{") + data.count(b"[") > MAX_DEPTH and too_deep(value):
        raise FieldError("", _TOO_DEEP)
    return value


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inside for item in items if isinstance(item, dict | list)]
        if not level:
            return False
    return True


def from_json(text: bytes) -> Any:
    try:
        return _decode(text)
    except msgspec.ValidationError:  # `to_json` writes 1111…e0 as an integer, which may be too long for int.
        return json.loads(text, parse_int=Decimal, parse_float=Decimal)


def _number_as_kept(text: str) -> Any:
    return from_json(to_json(Decimal(text))) if "e" in text or "E" in text else Decimal(text)


#: As `from_json`, but gives what it would after `to_json`, which writes 1e0 as an integer.
as_kept = msgspec.json.Decoder(float_hook=_number_as_kept).decode


def shown(value: Any) -> str:
    """A JSON value, shortened for a message."""
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    text = str(value) if isinstance(value, Decimal) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."


def looks_personal(name: str) -> bool:
    """Whether a key or a header's name holds an address, or a phone, card or other long number."""
    return bool(_PERSONAL.search(name))


def plain(node: Type, value: Any, fallbacks: bool = False) -> Any:
    """A decoded value as plain JSON data."""
    if value is None:
        return None
    match node.kind:
        case "optional" | "recursion":
            return plain(node.inner, value, fallbacks)
        case "union":
            return plain(node.members[value[0]], value[1], fallbacks)
        case "record":
            return {field.name: plain(field.type, value[field.name], fallbacks) for field in node.fields}
        case "array":
            return [plain(node.inner, item, fallbacks) for item in value]
        case "map":
            return {key: plain(node.inner, item, fallbacks) for key, item in value.items()}
        case "enum" if fallbacks and value not in node.symbols:
            return node.fallback
    if node.logical == "uuid":
        return value.lower()
    return decimal_text(value, node.scale) if node.logical == "decimal" else value


def unknown_values(reader: Type, stored: Type, value: Any) -> Any:
    """What the reader has no place for in a value of type `stored`, for the unknown-fields header.

    The result mirrors the record, with only those values in it, and is empty if there are none. An array's
    items are under their indices: `{"coupon": "SPRING", "items": {"0": {"colour": "red"}}}`.
    """
    if value is None:
        return None
    inside: dict[str, Any] = {}
    match reader.kind:
        case "optional" | "recursion":
            return unknown_values(reader.inner, stored.inner, value)
        case "union":
            return unknown_values(reader.members[value[0]], stored.members[value[0]], value[1])
        case "enum":
            return None if value in reader.symbols else value
        case "array" | "map" if _may_hold_more(stored.inner):
            items = enumerate(value) if reader.kind == "array" else value.items()
            inside = {str(key): unknown_values(reader.inner, stored.inner, item) for key, item in items}
        case "record":
            inside = {
                field.name: unknown_values(field.type, wide.type, value[field.name])
                for field, wide in zip(reader.fields, stored.fields, strict=False)
                if _may_hold_more(wide.type)
            }
    found = {key: each for key, each in inside.items() if each}
    if reader.kind == "record":
        added = stored.fields[len(reader.fields) :]
        found |= {field.name: plain(field.type, value[field.name]) for field in added if field.name in value}
        found |= from_json(value.get(UNKNOWN_KEYS, b"{}"))
    return found


def _may_hold_more(node: Type) -> bool:
    return bool(node.members or node.added_symbols) or node.kind in ("record", "recursion")


def cut_times(times: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """Truncated times for the same header, by path. A path that has several, as in an array, has a list."""
    found: dict[str, list[str]] = {}
    for path, text in times:
        found.setdefault(path, []).append(text)
    return {path: texts[0] if len(texts) == 1 else texts for path, texts in found.items()}


def bad_row(reason: str, text: str) -> list[str]:
    """What `publish` sends for a CSV row that it cannot split: a JSON list, which no schema accepts."""
    return [_BAD_ROW, reason, text]


def wrong_cell_count(cells: int, columns: int) -> str:
    return f"{cells} {'cell' if cells == 1 else 'cells'}, the header has {columns}"


def bad_row_reason(value: Any) -> str | None:
    """Any producer can send such a list, so only a known reason is returned, to be quoted in a message."""
    match value:
        case [mark, str(reason), str()] if mark == _BAD_ROW and _BAD_ROW_REASON.fullmatch(reason):
            return reason
    return None
