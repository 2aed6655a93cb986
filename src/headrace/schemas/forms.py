"""The canonical form of a decoded value, and its digest. Digests are stored: a change needs a new version.

Every value is a tag and then its content; numbers are little-endian, and no value is a prefix of another.

    N                    null
    B byte               boolean
    I int64              int, long, and a date or time as its number
    F float64            float, double; one NaN, one zero
    D int128 scale       decimal; the scale is one byte
    S uint32 UTF-8       string, enum, UUID (in lower case), decimal of over 38 digits (as plain text)
    Y uint32 bytes       bytes, fixed
    J uint32 text        under an unknown JSON key, a number that neither I nor F holds
    [ value... ]         array
    < (S-key value)... > map, in the order of the keys' bytes
    { (name = value)... }  record, in the order of the names; without fields that are at their default,
                         or that are null and have none
    U name = value       in a union of several types, under its label: a named type, or a date or time beside
                         another integer type. Other branches are bare

A JSON key that the schema lacks is a field of its record, and an object there is a record.

A record's digest is XXH3-64 of its form. `form` builds the form of one value; `digests` builds the same bytes
for a whole column at once.
"""

import math
import struct
from bisect import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from headrace.schemas.model import serializer as s
from headrace.schemas.model.columns import (
    BINARY,
    Array,
    branch_columns,
    is_pooled,
    items_of,
    list_of,
    owners,
    pool_name,
    values_of,
    with_fallback,
)
from headrace.schemas.model.json_data import from_json
from headrace.schemas.model.types import (
    COLUMN_DIGITS,
    UNKNOWN_KEYS,
    Field,
    Type,
    child_path,
    decimal_text,
    within,
)

#: Stands for the value of a union's branch that is left out as a whole.
IGNORED_BRANCH = b"{}"
_UNTYPED = Type("", "")
#: The path inside a recursion, beneath which nothing is ignored. No field has this name.
_ANYWHERE = "\0"
_TAGS = {
    **dict.fromkeys(("int", "long"), (b"I", s.INT64)),
    **dict.fromkeys(("float", "double"), (b"F", s.FLOAT64)),
    "boolean": (b"B", s.AS_STORED),
}


class FormOptions(NamedTuple):
    #: The paths that are left out.
    ignore: frozenset[str] = frozenset()
    #: By path, the forms that stand for these fields' defaults in place of their own.
    defaults: frozenset[tuple[str, bytes]] = frozenset()
    #: Whether a writer's symbol counts, or the reader's default for it as in version 1.
    added_symbols: bool = True
    #: Version 1 labelled a union's branch by its short name alone.
    exact_branches: bool = True
    #: Whether JSON keys that the schema lacks count.
    unknown_keys: bool = True


def form(node: Type, value: Any, path: str, options: FormOptions) -> bytes:
    if value is None:
        return b"N"
    match node.kind:
        case "optional" | "recursion":
            return form(node.inner, value, path, options)
        case "union":
            branch = node.members[value[0]]
            inside = child_path(path, branch.step)
            content = IGNORED_BRANCH if inside in options.ignore else form(branch, value[1], inside, options)
            return branch_label(node, branch, options) + content
        case "record":
            fields = [(f.name, _field(f, value, child_path(path, f.name), options)) for f in node.fields]
            if options.unknown_keys and UNKNOWN_KEYS in value:
                fields += _json_fields(from_json(value[UNKNOWN_KEYS]))
            return _record(fields)
        case "enum" if not options.added_symbols and value in node.added_symbols:
            value = node.fallback
        case "array":
            items = () if f"{path}[]" in options.ignore else value
            return b"[%b]" % b"".join([form(node.inner, item, f"{path}[]", options) for item in items])
        case "map":
            keys = () if path + "{}" in options.ignore else sorted(value)
            entries = [_text(key) + form(node.inner, value[key], path + "{}", options) for key in keys]
            return b"<%b>" % b"".join(entries)
    return _scalar(node, value)


@lru_cache(maxsize=4096)
def branch_label(union: Type, branch: Type, options: FormOptions) -> bytes:
    if not options.exact_branches:
        return f"U{branch.name.rpartition('.')[2]}=".encode() if branch.name else b""
    integers = [each for each in union.members if each.kind in ("int", "long")]
    labelled = branch.name or (branch.logical and branch in integers and len(integers) > 1)
    return f"U{branch.step}=".encode() if labelled else b""


@lru_cache(maxsize=4096)
def blank_form(field: Field, path: str, options: FormOptions) -> bytes:
    """The form of the field's default. A field that has this form is left out."""
    return dict(options.defaults).get(field.type.path) or form(field.type, field.blank, path, options)


def _record(fields: list[tuple[str, bytes]]) -> bytes:
    return b"{%b}" % b"".join([content for _, content in sorted(fields)])


def _field(field: Field, record: dict[str, Any], path: str, options: FormOptions) -> bytes:
    if path in options.ignore or field.name not in record:
        return b""
    content = form(field.type, record[field.name], path, options)
    return b"" if content == blank_form(field, path, options) else f"{field.name}=".encode() + content


def _json_fields(members: dict[str, Any]) -> list[tuple[str, bytes]]:
    """A key that is not an identifier could hold `=`, so it is written with its size."""
    return [
        (key, (key.encode() if key.isidentifier() else b"#" + _text(key)) + b"=" + _json(value))
        for key, value in members.items()
        if value is not None
    ]


def _json(value: Any) -> bytes:
    """The form that the value would have in a field of its most natural type."""
    match value:
        case None:
            return b"N"
        case dict():
            return _record(_json_fields(value))
        case list():
            return b"[%b]" % b"".join(map(_json, value))
        case Decimal() if Decimal(repr(float(value))) == value:
            return _scalar(_UNTYPED, float(value))
        case Decimal() | int() if isinstance(value, Decimal) or not -(2**63) <= value < 2**63:
            return _sized(b"J", str(Decimal(value)).encode())
    return _scalar(_UNTYPED, value)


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
                struct.pack("<Q", s.NAN_BITS) if math.isnan(value) else struct.pack("<d", value + 0.0)
            )
        case str():
            return _text(value.lower() if node.logical == "uuid" else value)
    return _sized(b"Y", value)


def _text(text: str) -> bytes:
    return _sized(b"S", text.encode())


def _sized(tag: bytes, data: bytes) -> bytes:
    return tag + struct.pack("<I", len(data)) + data


def digests(
    record: Type, records: Array, options: FormOptions, unknown_keys: Sequence[dict[str, Any] | None] = ()
) -> NDArray[np.uint64]:
    """The digest of each record in a stored column. Each may have top-level JSON keys that its type lacks."""
    out = _FormSerializer(options)
    out.record(record, records, "", _between(record, unknown_keys))
    return np.fromiter(map(xxh3_64_intdigest, out.rows(len(records))), np.uint64, len(records))


def _between(record: Type, unknown_keys: Sequence[dict[str, Any] | None]) -> dict[int, Array]:
    """The forms of each row's unknown keys, by how many of the record's fields come before them."""
    names = sorted(field.name for field in record.fields)
    forms: dict[int, list[bytes]] = defaultdict(lambda: [b""] * len(unknown_keys))
    for row, keys in enumerate(unknown_keys):
        for place, fields in groupby(sorted(_json_fields(keys or {})), lambda pair: bisect(names, pair[0])):
            forms[place][row] = b"".join([content for _, content in fields])
    return {place: pa.array(column, BINARY) for place, column in forms.items()}


class _FormSerializer(s.Serializer):
    def __init__(self, options: FormOptions) -> None:
        super().__init__()
        self.options = options

    def describe(self, node: Type, array: Array, path: str, label: bytes = b"", null: bytes = b"N") -> None:
        """The label and the form of each value; or only `null`."""
        if array.null_count == len(array):
            return self.constant(null)
        node = node.present
        with self.unless_null(array, null):
            self.constant(label)
            match node.kind:
                case "record":
                    self.record(node, array, path)
                case "union":
                    self.union(node, array, path)
                case "array" | "map":
                    self.collection(node, array, path)
                case "recursion":
                    self.repeated(node, array, path)
                case _:
                    self.scalar(node, array if self.options.added_symbols else with_fallback(node, array))

    def record(self, node: Type, array: Array, path: str, between: Mapping[int, Array] = {}) -> None:
        self.constant(b"{")
        for place, (index, field) in enumerate(sorted(enumerate(node.fields), key=lambda pair: pair[1].name)):
            if place in between:
                self.value(s.AS_STORED, between[place])
            if (inside := child_path(path, field.name)) in self.options.ignore:
                continue
            label, blank = f"{field.name}=".encode(), blank_form(field, inside, self.options)
            if blank == b"N":
                self.describe(field.type, array.field(index), inside, label, b"")
            else:
                with self.omitting(label + blank):
                    self.describe(field.type, array.field(index), inside, label, label + b"N")
        if len(node.fields) in between:
            self.value(s.AS_STORED, between[len(node.fields)])
        self.constant(b"}")

    def union(self, node: Type, array: Array, path: str) -> None:
        for name, (_, branch) in branch_columns(node).items():
            inside, label = child_path(path, name), branch_label(node, branch, self.options)
            if inside in self.options.ignore:
                with self.unless_null(array.field(name)):
                    self.constant(label + IGNORED_BRANCH)
            else:
                self.describe(branch, array.field(name), inside, label, b"")

    def collection(self, node: Type, array: Array, path: str) -> None:
        opening, closing, inside = (b"[", b"]", "[]") if node.kind == "array" else (b"<", b">", "{}")
        self.constant(opening)
        if path + inside not in self.options.ignore:
            array = array if node.kind == "array" else _by_key(array)
            with self.each_item(array):
                if node.kind == "map":
                    self.constant(b"S")
                    self.value(s.SIZED_BY_UINT32, array.values.field(0))
                items = array.values if node.kind == "array" else array.values.field(1)
                self.describe(node.inner, items, path + inside)
        self.constant(closing)

    def repeated(self, node: Type, array: Array, path: str) -> None:
        if is_pooled(array):
            record, name = node.inner, pool_name(node.inner)
            path = path if any(within(ignored, path) for ignored in self.options.ignore) else _ANYWHERE
            self.recursion(array, (name, path), lambda pool: self.describe(record, pool.field(name), path))
        else:  # Such a value is kept whole, but no other column holds unknown keys.
            whole = self.options._replace(unknown_keys=False)
            forms = [form(node, value, path, whole) for value in values_of(node, array)]
            self.value(s.AS_STORED, pa.array(forms, BINARY))

    def scalar(self, node: Type, array: Array) -> None:
        if pa.types.is_decimal(array.type):
            self.constant(b"D")
            self.value(s.AS_STORED, array)
            self.constant(bytes([node.scale]))
        else:
            tag, how = _TAGS.get(node.kind) or (b"Y" if array.type == BINARY else b"S", s.SIZED_BY_UINT32)
            self.constant(tag)
            self.value(how, pc.ascii_lower(array) if node.logical == "uuid" else array)


def _by_key(maps: Array) -> Array:
    offsets, entries = items_of(maps)
    order = pa.table({"map": owners(offsets), "key": entries.field(0)})
    ascending = [("map", "ascending"), ("key", "ascending")]
    return list_of(offsets, entries.take(pc.sort_indices(order, ascending)), None)
