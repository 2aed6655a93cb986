"""What a record holds that the reader's schema has no place for, as the JSON of a header.

The JSON is an object that mirrors the record, with only those values in it. An array's items are under their
indices: `{"coupon": "SPRING", "items": {"0": {"colour": "red"}}}`.
"""

import json
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import msgspec

from headrace.schemas.columns import plain
from headrace.schemas.types import UNKNOWN_KEYS, Type

to_json = msgspec.json.Encoder(decimal_format="number", order="sorted").encode
_decode = msgspec.json.Decoder(float_hook=Decimal).decode
_DATA = re.compile(r"\S@|://|(\d\W{0,2}){5}")


def from_json(text: bytes) -> Any:
    try:
        return _decode(text)
    except msgspec.ValidationError:  # `to_json` writes 1111…e0 as an integer, which may be too long for int.
        return json.loads(text, parse_int=Decimal, parse_float=Decimal)


def is_data(name: str) -> bool:
    """Whether a key or a header's name holds an address, or a phone, card or other long number."""
    return bool(_DATA.search(name))


def unknown_values(reader: Type, stored: Type, value: Any) -> Any:
    """`stored` is the value's type: the reader's, perhaps widened. Empty if the reader holds all of it."""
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


def cut_times(times: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """The texts under their paths. A path that has several, as in an array, has a list."""
    found: dict[str, list[str]] = {}
    for path, text in times:
        found.setdefault(path, []).append(text)
    return {path: texts[0] if len(texts) == 1 else texts for path, texts in found.items()}


def _may_hold_more(node: Type) -> bool:
    return bool(node.members or node.added_symbols) or node.kind in ("record", "recursion")
