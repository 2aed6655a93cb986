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

A record's digest is XXH3-64 of its form. This module builds the form of a decoded value. A format's kernel
writes the same bytes straight from its records, with `model.form_writer`.
"""

import math
import struct
from bisect import bisect
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache, partial
from itertools import chain, groupby
from typing import Any, NamedTuple

from xxhash import xxh3_64

from headrace.schemas.model.form_writer import NAN_BITS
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


class UnknownForms(NamedTuple):
    """The forms of JSON keys that the schema lacks. Each member but the last is integers, or one for all."""

    rows: Any
    #: How many bytes of the row's value follow the record that holds the keys.
    tails: Any
    #: How deep that record lies: 1 at the top, and one more within each record, array or map.
    levels: Any
    #: How many of that record's field names sort before the keys.
    places: Any
    forms: Sequence[bytes]


def form(node: Type, value: Any, path: str, options: FormOptions) -> bytes:
    return b"".join(_pieces(node, value, path, options))


def digest(record: Type, value: Any, options: FormOptions) -> int:
    """It never holds the whole form, in which a long name or symbol comes again for each item."""
    state = xxh3_64()
    for piece in _pieces(record, value, "", options):
        state.update(piece)
    return state.intdigest()


def _pieces(node: Type, value: Any, path: str, options: FormOptions) -> list[bytes]:
    if value is None:
        return [b"N"]
    match node.kind:
        case "optional":
            return _pieces(node.inner, value, path, options)
        case "recursion":
            return _pieces(node.inner, value, path_in_recursion(path, options), options)
        case "union":
            branch = node.members[value[0]]
            inside, label = child_path(path, branch.step), branch_label(node, branch, options)
            if inside in options.ignore:
                return [label, IGNORED_BRANCH]
            return [label, *_pieces(branch, value[1], inside, options)]
        case "record":
            fields = [(f.name, _field(f, value, child_path(path, f.name), options)) for f in node.fields]
            if options.unknown_keys and UNKNOWN_KEYS in value:
                joined = [(name, b"".join(pieces)) for name, pieces in fields]
                return [_record(joined + _json_fields(from_json(value[UNKNOWN_KEYS])))]
            return [b"{", *chain.from_iterable(pieces for _, pieces in sorted(fields)), b"}"]
        case "enum":
            return [
                _symbol(value if options.added_symbols or value not in node.added_symbols else node.fallback)
            ]
        case "array":
            items = () if (inside := f"{path}[]") in options.ignore else value
            return [
                b"[",
                *chain.from_iterable(_pieces(node.inner, one, inside, options) for one in items),
                b"]",
            ]
        case "map":
            keys = () if (inside := path + "{}") in options.ignore else sorted(value)
            entries = ([_text(key), *_pieces(node.inner, value[key], inside, options)] for key in keys)
            return [b"<", *chain.from_iterable(entries), b">"]
    return [_scalar(node, value)]


def path_in_recursion(path: str, options: FormOptions) -> str:
    return path if any(within(ignored, path) for ignored in options.ignore) else _ANYWHERE


@lru_cache(maxsize=4096)
def field_label(field: Field) -> bytes:
    return f"{field.name}=".encode()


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


def _field(field: Field, record: dict[str, Any], path: str, options: FormOptions) -> list[bytes]:
    if path in options.ignore or field.name not in record:
        return []
    pieces, blank = _pieces(field.type, record[field.name], path, options), blank_form(field, path, options)
    is_blank = sum(map(len, pieces)) == len(blank) and b"".join(pieces) == blank
    return [] if is_blank else [field_label(field), *pieces]


def _json_fields(members: dict[str, Any]) -> list[tuple[str, bytes]]:
    return [(key, _key_label(key) + _json(value)) for key, value in members.items() if value is not None]


def _key_label(key: str) -> bytes:
    """A key that is not an identifier could hold `=`, so it is written with its size."""
    return (key.encode() if key.isidentifier() else b"#" + _text(key)) + b"="


def _json(value: Any) -> bytes:
    """The form that the value would have in a field of its most natural type."""
    if type(value) is str:
        return _text(value)
    match value:
        case None:
            return b"N"
        case int() if -(2**63) <= value < 2**63:
            return _scalar(_UNTYPED, value)
        case dict():
            return _record(_json_fields(value))
        case list():
            return b"[%b]" % b"".join(map(_json, value))
        case Decimal() if Decimal(repr(float(value))) == value:
            return _scalar(_UNTYPED, float(value))
    return _sized(b"J", str(Decimal(value)).encode())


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


_symbol = lru_cache(maxsize=4096)(_text)


def unknown_forms(record: Type, keys: dict[str, Any]) -> list[int | bytes]:
    """For a record's JSON keys that its type lacks: each of `UnknownForms.places`, and the forms there."""
    found: list[int | bytes] = []
    for place, labels in _places(record, tuple(keys)):
        found += place, b"".join([label + _json(keys[key]) for key, label in labels if keys[key] is not None])
    return found


@lru_cache(maxsize=256)
def _places(record: Type, keys: tuple[str, ...]) -> list[tuple[int, list[tuple[str, bytes]]]]:
    groups = groupby(sorted(keys), partial(bisect, sorted(field.name for field in record.fields)))
    return [(place, [(key, _key_label(key)) for key in group]) for place, group in groups]
