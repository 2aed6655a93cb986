"""A record's digest: XXH3-64 of its canonical form, which is built here a column at a time."""

from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from headrace.schemas.arrays import BINARY, Array, children_of, items_of, list_of, nulls_of, owners, raw
from headrace.schemas.columns import branch_columns, recurring, with_fallback
from headrace.schemas.forms import IGNORED_BRANCH, NAN_BITS, FormOptions, blank_form, branch_label, form
from headrace.schemas.types import Field, Type, child_path

#: Columns and constants which, joined row by row, give a canonical form. A null piece makes the value null.
#: A column of one width and with no nulls is NumPy's, and any other is Arrow's.
_Pieces = list[Any]


def digests(record: Type, records: Array, options: FormOptions) -> NDArray[np.uint64]:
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
            return _record(node, array, path, options)
        case "union":
            return _union(node, array, path, options)
        case "array" | "map":
            return _collection(node, array, path, options)
    return _scalar(node, array if options.added_symbols else with_fallback(node, array))


def _record(node: Type, array: Array, path: str, options: FormOptions) -> _Pieces:
    pieces = _bare(b"{", array)
    for field, child in sorted(zip(node.fields, array.flatten(), strict=True), key=lambda pair: pair[0].name):
        inside = child_path(path, field.name)
        if inside not in options.ignore:
            pieces += _field(field, child, inside, options)
    return [*pieces, b"}"]


def _field(field: Field, array: Array, path: str, options: FormOptions) -> _Pieces:
    label, blank = f"{field.name}=".encode(), blank_form(field, path, options)
    if blank == b"N":
        pieces = [label, *_pieces(field.type, array, path, options)]
        return [pc.coalesce(_join(pieces), _constant(b""))] if array.null_count else pieces
    forms = _forms(field.type, array, path, options)
    at_default = pc.equal(forms, _constant(blank))
    return [pc.if_else(at_default, _constant(b""), _join([label, forms]))]


def _union(node: Type, array: Array, path: str, options: FormOptions) -> _Pieces:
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


def _collection(node: Type, array: Array, path: str, options: FormOptions) -> _Pieces:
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
        entries = _join([*_sized(b"S", keys), _forms(node.inner, values, inside, options)])
        forms = entries.take(pc.sort_indices(order, [("map", "ascending"), ("key", "ascending")]))
    return [opening, pc.binary_join(list_of(offsets, forms, nulls_of(array)), _constant(b"")), closing]


def _scalar(node: Type, array: Array) -> _Pieces:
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
        return _sized(b"Y", array)
    return _sized(b"S", pc.ascii_lower(array) if node.logical == "uuid" else array)


def _sized(tag: bytes, array: Array) -> _Pieces:
    return [*_fixed_width(tag, raw(pc.binary_length(array), "i8").astype("<u4"), array), array.view(BINARY)]


def _bare(tag: bytes, source: Array) -> _Pieces:
    return _fixed_width(tag, np.empty(len(source), "V0"), source)


def _fixed_width(tag: bytes, contents: NDArray[Any], source: Array) -> _Pieces:
    """The tag before each of the contents; null where `source` is."""
    pieces = [tag, contents]
    return [_side_by_side(pieces, source.is_valid().buffers()[1])] if source.null_count else pieces
