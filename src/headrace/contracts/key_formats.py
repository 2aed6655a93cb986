"""How producers make a Kafka key from a record's fields: found from one example, rendered for a batch."""

import json
import re
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import combinations, pairwise
from operator import add
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from headrace.schemas.model.keys import column_at, key_text

LITERAL = "literal"
#: The registry's framing: a zero byte and a schema id.
_FRAME = 5
#: Between binary fields there is at most a union's index, or Protobuf's message index and tag.
_MAX_PADDING = 2
#: Protobuf's message indexes, for a message that is not its file's first: their count, and each as a varint.
_INDEXES = re.compile(rb"\x02[\0-\x7e]|\x04[\0-\x7e]{2}|\x06[\0-\x7e]{3}")
_MAX_FIELDS, _MAX_MATCHES, _MAX_FORMATS = 4, 24, 64
_ESCAPED = ("json", "ascii_json")


class KeyPart(NamedTuple):
    #: A name in `_ENCODINGS`, `literal` or `framing`. The catalog stores these names.
    encoding: str
    #: The field's path, or a literal's bytes in hex.
    source: str


#: A key is its parts, one after another.
KeyFormat = tuple[KeyPart, ...]


#: Stands first in a format for the framing with any schema id. Such a format renders no key.
_ANY_ID = KeyPart("framing", "")


class _FieldMatch(NamedTuple):
    start: int
    end: int
    part: KeyPart


def render(key_format: KeyFormat, frame: pl.DataFrame) -> pl.Series:
    """Each row's key. Null where a field is null, missing from the schema, or of another type."""
    columns = dict(scalars(frame))
    parts = []
    for encoding, source in key_format:
        if encoding == LITERAL:
            parts.append(pl.Series([bytes.fromhex(source)]))
        elif source in columns and _ENCODINGS[encoding].takes(columns[source]):
            parts.append(_ENCODINGS[encoding].encode(frame.select(column_at(source)).to_series()))
        else:
            return pl.repeat(None, len(frame), dtype=pl.Binary, eager=True)
    return reduce(add, parts)


def is_in_format(key_format: KeyFormat, frame: pl.DataFrame, keys: pl.Series) -> pl.Series:
    """Whether each row's key is in that format."""
    if not has_any_id(key_format):
        return (render(key_format, frame) == keys).fill_null(False)
    return (
        keys.bin.starts_with(b"\0") & (render(key_format[1:], frame) == keys.bin.slice(_FRAME))
    ).fill_null(False)


def has_any_id(key_format: KeyFormat) -> bool:
    return key_format[:1] == (_ANY_ID,)


def schema_id_of(key_format: KeyFormat) -> bytes:
    """The framing with which its keys begin, if they have one."""
    start = bytes.fromhex(key_format[0].source) if key_format and key_format[0].encoding == LITERAL else b""
    return start[:_FRAME] if start.startswith(b"\0") and len(start) >= _FRAME else b""


def with_any_id(key_format: KeyFormat) -> KeyFormat:
    """The format of the same keys under every version of their schema."""
    if not schema_id_of(key_format):
        return key_format
    return _ANY_ID, KeyPart(LITERAL, key_format[0].source[2 * _FRAME :]), *key_format[1:]


def fields_of(key_format: KeyFormat) -> list[str]:
    return [part.source for part in key_format if part.encoding not in (LITERAL, _ANY_ID.encoding)]


def has_fields(frame: pl.DataFrame, key_format: KeyFormat) -> bool:
    """False in a major version that has renamed or removed one."""
    return dict(scalars(frame)).keys() >= set(fields_of(key_format))


def formats_of(key: bytes, row: pl.DataFrame) -> list[KeyFormat]:
    """The formats that make this key from this one row. Those that take most from fields come first."""
    matches = [
        _FieldMatch(found.start(), found.start() + len(encoded), KeyPart(name, path))
        for path, dtype in scalars(row)
        for name, encoding in _ENCODINGS.items()
        if encoding.takes(dtype) and (encoded := encoding.encode(row.select(column_at(path)).to_series())[0])
        for found in re.finditer(b"(?=%s)" % re.escape(encoded), key)
    ]
    spans = {(one.start, one.end) for one in matches}
    plain = {one[:2] for one in matches if one.part.encoding == "text"}
    matches = [one for one in matches if not (one.part.encoding in _ESCAPED and one[:2] in plain)]
    significant = [one for one in matches if not _is_chance(key, one, spans)]
    longest = sorted(sorted(significant, key=lambda one: one.start - one.end)[:_MAX_MATCHES])
    choices = [
        chosen
        for size in range(1, _MAX_FIELDS + 1)
        for chosen in combinations(longest, size)
        if all(left.end <= right.start for left, right in pairwise(chosen)) and _is_plausible(key, chosen)
    ]
    choices.sort(key=lambda chosen: sum(one.start - one.end for one in chosen))
    return [tuple(_parts(key, chosen)) for chosen in choices[:_MAX_FORMATS]]


def _is_chance(key: bytes, match: _FieldMatch, spans: set[tuple[int, int]]) -> bool:
    """Whether it is a zero in the framing, or lies in a longer match. Every batch would have to check it."""
    if match.end <= _FRAME < len(key) and not any(key[: match.end]):
        return True
    return any(start <= match.start and match.end <= end for start, end in spans - {match[:2]})


def _literals(key: bytes, chosen: tuple[_FieldMatch, ...]) -> list[bytes]:
    """What stands before each match, and after the last."""
    edges = [0, *(edge for one in chosen for edge in (one.start, one.end)), len(key)]
    return [key[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


def _parts(key: bytes, chosen: tuple[_FieldMatch, ...]) -> Iterator[KeyPart]:
    for index, literal in enumerate(_literals(key, chosen)):
        if literal:
            yield KeyPart(LITERAL, literal.hex())
        if index < len(chosen):
            yield chosen[index].part


def _is_plausible(key: bytes, chosen: tuple[_FieldMatch, ...]) -> bool:
    """A short value turns up in a random key by chance, so the rest of the key must look like separators."""
    literals = _literals(key, chosen)
    if key[0] == 0 and len(literals[0]) >= _FRAME:
        literals[0] = literals[0][_FRAME:]
        if _INDEXES.match(literals[0]) and all(one.part.encoding == "protobuf" for one in chosen):
            literals[0] = literals[0][1 + literals[0][0] // 2 :]
    if any(one.part.encoding not in ("text", "iso", *_ESCAPED) for one in chosen):
        return max(map(len, literals)) <= _MAX_PADDING
    text = b"".join(literals)
    edges = [one[-1:] for one in literals[:-1]] + [one[:1] for one in literals[1:]]
    inside_a_word = any(map(bytes.isalnum, edges)) and re.search(rb"\d", text)
    return not (inside_a_word or re.search(rb"[^ -~\t\r\n]", text))


def scalars(frame: pl.DataFrame) -> Iterator[tuple[str, pl.DataType]]:
    """The path and type of each field that is a single value, also in nested records."""
    pending = list(frame.schema.items())
    for path, dtype in pending:
        if isinstance(dtype, pl.Struct):
            pending += [(f"{path}.{name}", inner) for name, inner in pl.Schema(dtype.to_schema()).items()]
        elif not dtype.is_nested():
            yield path, dtype


def _binary(matrix: NDArray[np.uint8], used: NDArray[np.bool_], column: pl.Series) -> pl.Series:
    """The used bytes of each row of the matrix; null where the column is."""
    offsets = np.concatenate([[0], np.cumsum(used.sum(axis=1))])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(matrix[used])]
    values = pl.Series(pa.Array.from_buffers(pa.large_binary(), len(column), buffers))
    return pl.select(pl.when(column.is_not_null()).then(values)).to_series()


def _numbers(column: pl.Series) -> NDArray[np.int64]:
    return column.to_physical().cast(pl.Int64).fill_null(0).to_numpy()


def _fixed(layout: str) -> Callable[[pl.Series], pl.Series]:
    def encode(column: pl.Series) -> pl.Series:
        matrix = _numbers(column).astype(layout).reshape(-1, 1).view(np.uint8)
        return _binary(matrix, np.ones(matrix.shape, dtype=bool), column)

    return encode


def _varint(column: pl.Series, *, zigzag: bool) -> pl.Series:
    numbers = _numbers(column)
    unsigned = ((numbers << 1) ^ (numbers >> 63) if zigzag else numbers).view(np.uint64)
    width = max(1, -(-int(unsigned.max(initial=0)).bit_length() // 7))
    rests = unsigned[:, None] >> np.arange(0, 7 * width, 7, dtype=np.uint64)
    used = rests > 0
    used[:, 0] = True
    return _binary(np.where(rests > 127, rests | 128, rests).astype(np.uint8), used, column)


def _serialized(*, zigzag: bool) -> Callable[[pl.Series], pl.Series]:
    """A number as a varint; text and bytes after their length."""

    def encode(column: pl.Series) -> pl.Series:
        if _is_whole(column.dtype):
            return _varint(column, zigzag=zigzag)
        data = column.cast(pl.Binary)
        return _varint(data.bin.size(), zigzag=zigzag) + data

    return encode


def _escaped(*, ensure_ascii: bool) -> Callable[[pl.Series], pl.Series]:
    """Text as it stands between JSON's quotes."""

    def encode(column: pl.Series) -> pl.Series:
        special = column.filter(column.str.contains(r'[^ -~]|["\\]')).unique()
        escaped = [json.dumps(one, ensure_ascii=ensure_ascii)[1:-1] for one in special]
        return column.replace(special, pl.Series(escaped, dtype=pl.String)).cast(pl.Binary)

    return encode


def _uuid(column: pl.Series) -> pl.Series:
    return column.str.replace_all("-", "", literal=True).str.decode("hex", strict=False)


def _is_whole(dtype: pl.DataType) -> bool:
    return dtype.is_integer() or dtype in (pl.Date, pl.Datetime)


def _is_plain(dtype: pl.DataType) -> bool:
    return _is_whole(dtype) or dtype in (pl.String, pl.Binary)


class _KeyEncoding(NamedTuple):
    takes: Callable[[pl.DataType], bool]
    encode: Callable[[pl.Series], pl.Series]


_ENCODINGS = {
    "text": _KeyEncoding(lambda dtype: dtype != pl.Null, lambda column: key_text(column).cast(pl.Binary)),
    "iso": _KeyEncoding(
        lambda dtype: dtype == pl.Date, lambda column: column.cast(pl.String).cast(pl.Binary)
    ),
    "json": _KeyEncoding(lambda dtype: dtype == pl.String, _escaped(ensure_ascii=False)),
    "ascii_json": _KeyEncoding(lambda dtype: dtype == pl.String, _escaped(ensure_ascii=True)),
    "bytes": _KeyEncoding(lambda dtype: dtype == pl.Binary, lambda column: column),
    "uuid": _KeyEncoding(lambda dtype: dtype == pl.String, _uuid),
    "int64": _KeyEncoding(_is_whole, _fixed(">i8")),
    "int32": _KeyEncoding(_is_whole, _fixed(">i4")),
    "int64le": _KeyEncoding(_is_whole, _fixed("<i8")),
    "int32le": _KeyEncoding(_is_whole, _fixed("<i4")),
    "avro": _KeyEncoding(_is_plain, _serialized(zigzag=True)),
    "protobuf": _KeyEncoding(_is_plain, _serialized(zigzag=False)),
}
