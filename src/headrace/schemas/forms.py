"""The canonical form of a decoded value. Digests of it are stored, so it must never change.

Every value is a tag and then its content; numbers are little-endian, and no value is a prefix of another.

    N                    null
    B byte               boolean
    I int64              int, long, and a date or time as its Avro number
    F float64            float, double; one NaN, one zero
    D int128 scale       decimal; the scale is one byte
    S uint32 UTF-8       string, enum, UUID (in lower case), decimal of over 38 digits (as plain text)
    Y uint32 bytes       bytes, fixed
    [ value... ]         array
    < (S-key value)... > map, in the order of the keys' bytes
    { (name = value)... }  record, in the order of the names; without fields that are at their default,
                         or that are null and have none
    U name = value       a named type (without namespace) in a union of several; other branches are bare
"""

import math
import struct
from functools import lru_cache
from typing import Any

from headrace.schemas.scalars import decimal_text
from headrace.schemas.types import COLUMN_DIGITS, Field, Type, child_path

NAN_BITS = 0x7FF8 << 48
#: Stands for the value of a union's branch that is left out as a whole.
IGNORED_BRANCH = b"{}"


def form(node: Type, value: Any, path: str, ignore: frozenset[str]) -> bytes:
    """Leaves out what lies at the `ignore` paths."""
    if value is None:
        return b"N"
    match node.kind:
        case "optional" | "recursion":
            return form(node.inner, value, path, ignore)
        case "union":
            branch = node.members[value[0]]
            inside = child_path(path, branch.step)
            content = IGNORED_BRANCH if inside in ignore else form(branch, value[1], inside, ignore)
            return branch_label(branch) + content
        case "record":
            fields = sorted(node.fields, key=lambda field: field.name)
            return b"{%b}" % b"".join([_field(f, value, child_path(path, f.name), ignore) for f in fields])
        case "array":
            items = () if f"{path}[]" in ignore else value
            return b"[%b]" % b"".join([form(node.inner, item, f"{path}[]", ignore) for item in items])
        case "map":
            keys = () if path + "{}" in ignore else sorted(value)
            entries = [_text(key) + form(node.inner, value[key], path + "{}", ignore) for key in keys]
            return b"<%b>" % b"".join(entries)
    return _scalar(node, value)


def branch_label(branch: Type) -> bytes:
    return f"U{branch.name.rpartition('.')[2]}=".encode() if branch.name else b""


@lru_cache(maxsize=4096)
def blank_form(field: Field, path: str, ignore: frozenset[str]) -> bytes:
    """A field with this form is left out."""
    return form(field.type, field.blank, path, ignore)


def _field(field: Field, record: dict[str, Any], path: str, ignore: frozenset[str]) -> bytes:
    if path in ignore or field.name not in record:
        return b""
    content = form(field.type, record[field.name], path, ignore)
    return b"" if content == blank_form(field, path, ignore) else f"{field.name}=".encode() + content


def _scalar(node: Type, value: Any) -> bytes:
    if node.precision > COLUMN_DIGITS:
        return _text(decimal_text(value, node.scale))
    if node.logical == "decimal":
        return b"D%b%c" % (value.to_bytes(16, "little", signed=True), node.scale)
    match value:
        case bool():
            return b"B%c" % value
        case int():
            return b"I" + struct.pack("<q", value)
        case float():
            return b"F" + (
                struct.pack("<Q", NAN_BITS) if math.isnan(value) else struct.pack("<d", value + 0.0)
            )
        case str():
            return _text(value.lower() if node.logical == "uuid" else value)
    return _sized(b"Y", value)


def _text(text: str) -> bytes:
    return _sized(b"S", text.encode())


def _sized(tag: bytes, data: bytes) -> bytes:
    return tag + struct.pack("<I", len(data)) + data
