"""A schema for a CSV file, from every one of its cells."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from headrace.client.files import FileOptions, Row, dates, read_rows
from headrace.client.files.cells import BOOLEANS, MISSING
from headrace.client.files.header import find_header
from headrace.client.files.numbers import read_number
from headrace.client.files.source import Source
from headrace.client.files.target import FieldPath, Target
from headrace.errors import ConfigError
from headrace.ops.draft.names import avro_field, field_names, is_identifier, type_name
from headrace.ops.draft.origin import Origin, json_batches
from headrace.ops.draft.personal import is_personal_value
from headrace.schemas.avro import AvroSchema

_WHOLE = re.compile(r"[-\u2212]?(0|[1-9]\d{0,17})", re.ASCII)
#: A leading zero or plus, the shape of 35E876, or more digits than a double holds.
_NO_QUANTITY = re.compile(r"[-\u2212]?0\d.*|\+\d{7,}|\d+[eE]\d+|\D*\d{16,}\D*")
_ZONED = re.compile(r"(Z|[+-]\d\d:\d\d)$")
_CODE = re.compile(r"(?i)(zip|postal_?code|postcode|phone|mobile)(_?(code|number))?$")


def _moments(text: str) -> list[str]:
    return list(dates.read_moment(text).values())


def _logical(kind: str, name: str) -> dict[str, str]:
    return {"type": kind, "logicalType": name}


#: The narrowest first, each with its test of a cell.
_KINDS: list[tuple[Any, Callable[[str], object]]] = [
    ("boolean", lambda text: len(text) > 1 and text.lower() in BOOLEANS),
    ("long", _WHOLE.fullmatch),
    ("double", lambda text: not _NO_QUANTITY.fullmatch(text) and read_number(text)),
    (_logical("int", "date"), lambda text: ":" not in text and any(map(dates.whole_day, _moments(text)))),
    (
        _logical("long", "local-timestamp-micros"),
        lambda text: any(not _ZONED.search(one) for one in _moments(text)),
    ),
    (_logical("long", "timestamp-micros"), _moments),
    (
        _logical("long", "time-micros"),
        lambda text: any(not _ZONED.search(one) for one in dates.read_time(text).values()),
    ),
]


class _AnyNames(Target):
    """Before there is a schema, any cell that is not plainly data may name a column."""

    def candidates(self, name: str) -> list[FieldPath]:
        return [(name,)] if name.strip() and not _is_data(name.strip()) else []


@dataclass
class _Column:
    kinds: list[tuple[Any, Callable[[str], object]]] = field(default_factory=lambda: list(_KINDS))
    filled: bool = False
    empty: bool = False
    #: Whether a cell is one that a typed column takes for missing, such as `NA`.
    marked: bool = False
    #: The line that left it no type but text.
    spoilt: int = 0
    #: For each of its first cells, whether it is a number or a date.
    typed: list[bool] = field(default_factory=list)

    def see(self, line: int, cell: str | None) -> None:
        if cell is None:
            self.empty = True
        elif (text := cell.strip()).lower() in MISSING:
            self.marked = True
        else:
            self.filled, self.kinds = True, [kind for kind in self.kinds if kind[1](text)]
            self.spoilt = self.spoilt or (0 if self.kinds else line)
            if len(self.typed) < 100:
                self.typed.append(
                    not _NO_QUANTITY.fullmatch(text) and bool(read_number(text) or _moments(text))
                )

    def avro(self, written: str, name: str) -> dict[str, Any]:
        if not (self.kinds and self.filled) or is_identifier(name) or _CODE.search(name):
            return avro_field(written, name, ["string"], self.empty)
        return avro_field(written, name, [self.kinds[0][0]], self.empty or self.marked)


def from_table(source: Source, stream: str, options: FileOptions) -> Origin:
    names = field_names(_header(source, options))
    aliases, columns = dict(names), {name: _Column() for name in names.values()}

    def rows(dtypes: pl.Schema) -> Iterator[Row]:
        return read_rows(source.path, dtypes, options, lambda _: None, aliases=aliases)

    records = 0
    for line, value in rows(pl.Schema(dict.fromkeys(columns, pl.String))):
        if isinstance(row := json.loads(value), dict):
            records += 1
            for name, column in columns.items():
                column.see(line, row.get(name))
    if not records:
        raise ConfigError(f"{source.path} has no rows under its header, so no types can be told; add some")
    fields = [columns[name].avro(written, name) for written, name in names.items()]
    schema = AvroSchema.parse(json.dumps({"type": "record", "name": type_name(stream), "fields": fields}))
    notes = [
        f"{name} is text because of line {column.spoilt}, though most of it is numbers or dates"
        for name, column in columns.items()
        if column.spoilt and 2 * sum(column.typed) > len(column.typed) and not is_identifier(name)
    ]
    return Origin(schema, json_batches(schema, (row.value for row in rows(schema.columns))), notes=notes)


def _header(source: Source, options: FileOptions) -> list[str]:
    """A row of data taken for the header would put its values into the files."""
    header = find_header(source, _AnyNames(pl.Schema(), (), options, lambda _: None))
    names = [name for name in header.names if name]
    years = all(re.fullmatch(r"(19|20)\d\d", name) for name in names if _is_data(name))
    if not years or any(
        len(cells) >= len(names) and any(map(_is_data, cells[: len(names)])) and all(cells)
        for _, cells in header.above
    ):
        raise source.error(header.line, "this looks like data. Add a first line that names the columns.")
    return names


def _is_data(text: str) -> bool:
    return bool(is_personal_value(text) or read_number(text) or _moments(text))
