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
from decimal import Decimal
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from headrace.schemas.model.columns import (
    BINARY,
    Array,
    branch_columns,
    children_of,
    items_of,
    list_of,
    nulls_of,
    owners,
    raw,
    recurring,
    with_fallback,
)
from headrace.schemas.model.json_data import from_json
from headrace.schemas.model.types import COLUMN_DIGITS, UNKNOWN_KEYS, Field, Type, child_path, decimal_text

NAN_BITS = 0x7FF8 << 48
#: Stands for the value of a union's branch that is left out as a whole.
IGNORED_BRANCH = b"{}"
_UNTYPED = Type("", "")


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
                struct.pack("<Q", NAN_BITS) if math.isnan(value) else struct.pack("<d", value + 0.0)
            )
        case str():
            return _text(value.lower() if node.logical == "uuid" else value)
    return _sized(b"Y", value)


def _text(text: str) -> bytes:
    return _sized(b"S", text.encode())


def _sized(tag: bytes, data: bytes) -> bytes:
    return tag + struct.pack("<I", len(data)) + data


#: Columns and constants which, joined row by row, give a canonical form. A null piece makes the value null.
#: A column of one width and with no nulls is NumPy's, and any other is Arrow's.
_Pieces = list[Any]


def digests(record: Type, records: Array, options: FormOptions) -> NDArray[np.uint64]:
    """The digest of each record in a stored column."""
    forms = _join(_pieces(record, records, "", options)).to_numpy(zero_copy_only=False)
    return np.fromiter(map(xxh3_64_intdigest, forms), np.uint64, len(forms))


@lru_cache(maxsize=4096)
def _constant(data: bytes) -> Any:
    return pa.scalar(data, BINARY)


def _join(pieces: _Pieces) -> Array:
    """Arrow pays for each piece of each row, so neighbours of fixed width are made one first."""
    parts: list[Array] = []
    for fixed, run in groupby(pieces, lambda piece: isinstance(piece, bytes | np.ndarray)):
        neighbours = list(run)
        parts += [_side_by_side(neighbours)] if fixed else neighbours
    return parts[0] if len(parts) == 1 else pc.binary_join_element_wise(*parts, _constant(b""))


def _side_by_side(pieces: _Pieces, valid: Any = None) -> Array:
    if all(isinstance(piece, bytes) for piece in pieces):
        return _constant(b"".join(pieces))
    size = next(len(piece) for piece in pieces if not isinstance(piece, bytes))
    columns = [np.void(piece) if isinstance(piece, bytes) else piece for piece in pieces]
    rows = np.empty(size, [(str(place), column.dtype) for place, column in enumerate(columns)])
    for place, column in enumerate(columns):
        rows[str(place)] = column
    offsets = np.arange(0, rows.nbytes + 1, rows.itemsize, dtype=np.int64)
    return pa.Array.from_buffers(BINARY, size, [valid, pa.py_buffer(offsets), pa.py_buffer(rows.view("u1"))])


def _forms(node: Type, array: Array, path: str, options: FormOptions) -> Array:
    """The form of each value, nulls included."""
    return pc.coalesce(_join(_pieces(node, array, path, options)), _constant(b"N"))


def _pieces(node: Type, array: Array, path: str, options: FormOptions) -> _Pieces:
    if array.null_count == len(array):
        return [pa.nulls(len(array), BINARY)]
    if node.kind == "optional":
        node = node.inner
    if node.kind == "recursion":
        # Such a value is kept whole, but no other column holds unknown keys.
        values, options = recurring(array), options._replace(unknown_keys=False)
        return [pa.array([None if v is None else form(node, v, path, options) for v in values], BINARY)]
    match node.kind:
        case "record":
            return _record_pieces(node, array, path, options)
        case "union":
            return _union_pieces(node, array, path, options)
        case "array" | "map":
            return _collection_pieces(node, array, path, options)
    return _scalar_pieces(node, array if options.added_symbols else with_fallback(node, array))


def _record_pieces(node: Type, array: Array, path: str, options: FormOptions) -> _Pieces:
    pieces = _bare(b"{", array)
    for field, child in sorted(zip(node.fields, array.flatten(), strict=True), key=lambda pair: pair[0].name):
        inside = child_path(path, field.name)
        if inside not in options.ignore:
            pieces += _field_pieces(field, child, inside, options)
    return [*pieces, b"}"]


def _field_pieces(field: Field, array: Array, path: str, options: FormOptions) -> _Pieces:
    label, blank = f"{field.name}=".encode(), blank_form(field, path, options)
    if blank == b"N":
        pieces = [label, *_pieces(field.type, array, path, options)]
        return [pc.coalesce(_join(pieces), _constant(b""))] if array.null_count else pieces
    forms = _forms(field.type, array, path, options)
    at_default = pc.equal(forms, _constant(blank))
    return [pc.if_else(at_default, _constant(b""), _join([label, forms]))]


def _union_pieces(node: Type, array: Array, path: str, options: FormOptions) -> _Pieces:
    children, forms = children_of(array), []
    for label, (_, branch) in branch_columns(node).items():
        inside, child = child_path(path, label), children[label]
        pieces = (
            _bare(IGNORED_BRANCH, child)
            if inside in options.ignore
            else _pieces(branch, child, inside, options)
        )
        forms.append(_join([branch_label(node, branch, options), *pieces]))
    return [pc.coalesce(*forms)]


def _collection_pieces(node: Type, array: Array, path: str, options: FormOptions) -> _Pieces:
    offsets, items = items_of(array)
    opening, closing, inside = (
        (b"[", b"]", f"{path}[]") if node.kind == "array" else (b"<", b">", path + "{}")
    )
    if inside in options.ignore or not len(items):
        return _bare(opening + closing, array)
    if node.kind == "array":
        forms = _forms(node.inner, items, inside, options)
    else:
        keys, values = items.flatten()
        order = pa.table({"map": owners(offsets), "key": keys})
        entries = _join([*_sized_pieces(b"S", keys), _forms(node.inner, values, inside, options)])
        forms = entries.take(pc.sort_indices(order, [("map", "ascending"), ("key", "ascending")]))
    return [opening, pc.binary_join(list_of(offsets, forms, nulls_of(array)), _constant(b"")), closing]


def _scalar_pieces(node: Type, array: Array) -> _Pieces:
    if pa.types.is_decimal(array.type):
        return [*_fixed_width(b"D", raw(array, "V16"), array), bytes([node.scale])]
    if node.kind == "boolean":
        return _fixed_width(b"B", raw(array.cast(pa.uint8()), "u1"), array)
    if node.kind in ("int", "long"):
        return _fixed_width(b"I", raw(array, "i4" if node.kind == "int" else "i8").astype("<i8"), array)
    if node.kind in ("float", "double"):
        with np.errstate(invalid="ignore"):
            numbers = raw(array, "f4" if node.kind == "float" else "f8").astype("<f8") + 0.0
        numbers.view("<u8")[np.isnan(numbers)] = NAN_BITS
        return _fixed_width(b"F", numbers, array)
    if array.type == BINARY:
        return _sized_pieces(b"Y", array)
    return _sized_pieces(b"S", pc.ascii_lower(array) if node.logical == "uuid" else array)


def _sized_pieces(tag: bytes, array: Array) -> _Pieces:
    return [*_fixed_width(tag, raw(pc.binary_length(array), "i8").astype("<u4"), array), array.view(BINARY)]


def _bare(tag: bytes, source: Array) -> _Pieces:
    return _fixed_width(tag, np.empty(len(source), "V0"), source)


def _fixed_width(tag: bytes, contents: NDArray[Any], source: Array) -> _Pieces:
    """The tag before each of the contents; null where `source` is."""
    pieces = [tag, contents]
    return [_side_by_side(pieces, source.is_valid().buffers()[1])] if source.null_count else pieces
