"""Reads CSV: finds the separator and the header, matches columns to fields, and gives rows as JSON."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from headrace.ops.publish.fields import FieldPath, SchemaFields, encode, listed, normalized_name
from headrace.ops.publish.source import LONGEST, PASS_1, PASS_2, TOO_LONG, FileRow, ProgressSpan, TextFile
from headrace.schemas.model.json_data import STRAY_QUOTE, TOTALS, bad_row, wrong_cell_count

_HEADER_SEARCH_LINES = 100
_SEPARATORS = ",;\t|"
_TOTAL = re.compile(r"\s*(grand |sub)?(totals?|sum):?\s*", re.IGNORECASE)
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)


@dataclass(frozen=True)
class CsvHeader:
    line: int
    last_line: int
    cells: list[str]
    separator: str
    #: Whether a space follows each separator, and so is no part of the cell.
    spaced: bool
    #: The line and cells of each row above it.
    above: list[tuple[int, list[str]]]

    @property
    def names(self) -> list[str]:
        """The column names, up to the last one that is not empty."""
        width = max(index for index, cell in enumerate(self.cells, 1) if cell.strip())
        return [cell.strip() for cell in self.cells[:width]]


def find_header(source: TextFile, fields: SchemaFields) -> CsvHeader:
    """The first row that names over half as many fields as the best row does. Raises ConfigError."""
    lines = source.head(_HEADER_SEARCH_LINES)
    separators = fields.options.delimiter or _SEPARATORS
    if lines and (declared := _SEP_LINE.fullmatch(lines[0])):
        separators, lines[0] = fields.options.delimiter or declared[1], "\n"
    scored = [
        (sum(bool(fields.candidates(cell)) for cell in set(row.cells)), row)
        for separator in separators
        for row in _header_candidates(lines, separator)
    ]
    if not (best := max((score for score, _ in scored), default=0)):
        line, text = next(((n, text) for n, text in enumerate(lines, 1) if text.strip()), (1, ""))
        raise source.error(
            line,
            f"found no header: the file starts with {text.strip()[:80]!r}. Add a first line that names the "
            f"columns ({listed(fields.names)}), or pass the right --separator, --encoding or --format.",
        )
    return min((row.line, -score, n, row) for n, (score, row) in enumerate(scored) if score * 2 > best)[-1]


def _header_candidates(lines: list[str], separator: str) -> Iterator[CsvHeader]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    above: list[tuple[int, list[str]]] = []
    for cells in reader:
        if any(map(str.strip, cells)):
            spaced = f"{separator} " in lines[line - 1]
            yield CsvHeader(line, reader.line_num, cells, separator, spaced, above)
            above = [*above, (line, cells)]
        line = reader.line_num + 1


def _match_columns(source: TextFile, fields: SchemaFields, header: CsvHeader) -> list[FieldPath]:
    """A field for each column. One that the schema lacks keeps its name, or gets its number."""
    taken: dict[FieldPath, str] = {}
    for number, name in enumerate(header.names, 1):
        paths = fields.candidates(name) if name else []
        if len(paths) > 1:
            choices = listed(".".join(path) for path in paths)
            message = f"column {name!r} could be any of {choices}. Give it one such name."
            raise source.error(header.line, message)
        path = paths[0] if paths else (name if name and (name,) not in taken else f"{name}#{number}",)
        for other in taken:
            if other[: len(path)] == path[: len(other)]:
                field = ".".join(min(path, other))
                message = f"columns {taken[other]!r} and {name!r} are both for the field {field!r}."
                raise source.error(header.line, f"{message} Remove or rename one.")
        taken[path] = name
    if missing := [name for name in fields.required if all(path[0] != name for path in taken)]:
        raise source.error(
            header.line,
            f"no column for {listed(missing)}, which the schema requires. The header has "
            f"{listed(header.names)}. Add or rename a column, or pass the right --separator.",
        )
    return list(taken)


class _CsvRecord(NamedTuple):
    line: int
    text: str
    #: None if stray quotes make the cells ambiguous.
    cells: list[str] | None


class CsvTable:
    def __init__(self, source: TextFile, fields: SchemaFields) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), 2 * LONGEST))
        self._source, self._fields = source, fields
        self._header = find_header(source, fields)
        self._paths = _match_columns(source, fields, self._header)
        self._columns = list(map(fields.column, self._header.names, self._paths))
        self._names = list(map(normalized_name, self._header.names))
        self._width = len(self._columns)
        self._suspect_padding = False
        self._totals_line = 0

    def rows(self) -> Iterator[FileRow]:
        """A row whose cells are ambiguous is sent as a `bad_row`, which the gate quarantines."""
        self._inspect()
        for line, text, cells in self._body(PASS_2):
            fault = self._fault(line, cells)
            value = bad_row(fault, text.rstrip("\r\n")) if fault else self._object(cells or [])
            yield FileRow(line, encode(value))

    def _inspect(self) -> None:
        """Reads the whole table, to resolve each column's convention. Raises ConfigError."""
        self._check_titles()
        shapes: Counter[tuple[int, bool]] = Counter()
        for line, _, cells in self._body(PASS_1):
            if cells and self._fills_columns(cells):
                shapes[len(cells), not cells[self._width - 1].strip()] += 1
                self._totals_line = line if _is_totals(cells) else 0
                for column, cell in zip(self._columns, cells, strict=False):
                    column.inspect(line, cell)
        # Where rows may end in an empty cell, a rare spare one may come from an unquoted separator.
        plain = {shape: count for shape, count in shapes.items() if shape[0] <= len(self._header.cells)}
        self._suspect_padding = any(empty for _, empty in plain) and 2 * sum(plain.values()) >= shapes.total()
        for column in self._columns:
            column.resolve(self._source, self._fields.notice)
        unknown = [path[0] for path in self._paths if path not in self._fields.dtypes]
        self._fields.compare({path[0] for path in self._paths}, unknown)

    def _fault(self, line: int, cells: list[str] | None) -> str | None:
        if cells is None:
            return STRAY_QUOTE
        if not self._fills_columns(cells) or (self._suspect_padding and len(cells) > len(self._header.cells)):
            return wrong_cell_count(len(cells), self._width)
        return TOTALS if line == self._totals_line else None

    def _fills_columns(self, cells: list[str]) -> bool:
        return len(cells) >= self._width and not any(map(str.strip, cells[self._width :]))

    def _object(self, cells: list[str]) -> dict[str, Any]:
        record: dict[str, Any] = {}
        for path, column, cell in zip(self._paths, self._columns, cells, strict=False):
            if not column.name and not cell.strip():
                continue
            parent = record
            for name in path[:-1]:
                parent = parent.setdefault(name, {})
            parent[path[-1]] = column.value(cell)
        return _pruned(record, self._fields.required)

    def _check_titles(self) -> None:
        for line, cells in self._header.above:
            typed = [c.fits(cell) for c, cell in zip(self._columns, cells, strict=False) if not c.is_text]
            if self._fills_columns(cells) and 2 * sum(typed) > len(typed) and not cells[0].endswith(":"):
                message = f"this looks like data, above the header on line {self._header.line}."
                raise self._source.error(line, f"{message} Move the header up, or remove this line.")
        if titles := [" ".join(cells).strip() for _, cells in self._header.above]:
            self._fields.notice(f"Skipped above the header on line {self._header.line}: {listed(titles)}.")

    def _body(self, span: ProgressSpan) -> Iterator[_CsvRecord]:
        for record in _records(self._source, self._header, span):
            if record.cells is None or (any(map(str.strip, record.cells)) and not self._is_header(record)):
                yield record

    def _is_header(self, record: _CsvRecord) -> bool:
        cells = record.cells or [""]
        if self._width == 1 or normalized_name(cells[0][:200]) not in self._names:
            return False
        names = [normalized_name(cell[:200]) for cell in cells]
        if names[: self._width] == self._names and self._fills_columns(cells):
            return True
        if 2 * len(set(names) & set(self._names) - {""}) > self._width:
            first = self._header.line
            message = f"a second header names other columns than line {first}, or in another order."
            raise self._source.error(record.line, f"{message} Publish each table as its own file.")
        return False


def _records(source: TextFile, header: CsvHeader, span: ProgressSpan) -> Iterator[_CsvRecord]:
    line, size = header.last_line + 1, 0
    pending: list[str] = []

    def lines() -> Iterator[str]:
        nonlocal size
        for text in islice(source.lines(span), header.last_line, None):
            pending.append(text)
            if (size := size + len(text)) > LONGEST:
                raise source.error(line, f"{TOO_LONG} Look for a quote that is never closed.")
            yield text

    reader = csv.reader(lines(), delimiter=header.separator, skipinitialspace=header.spaced, strict=True)
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(pending) > 1 or "end of data" in str(error):
                message = f"a quote is never closed in {pending[0].strip()[:80]!r}."
                remedy = 'Close it, and write "" for a quote inside quotes.'
                raise source.error(line, f"{message} {remedy}") from None
            yield _CsvRecord(line, pending[0], None)
        else:
            yield _CsvRecord(line, "".join(pending), cells)
        line, size = line + len(pending), 0
        pending.clear()


def _is_totals(cells: list[str]) -> bool:
    if not _TOTAL.fullmatch(cells[0]):
        return False
    rest = "".join(cells[1:])
    return any(map(str.isdigit, rest)) and not any(map(str.isalpha, rest))


def _pruned(record: dict[str, Any], kept: Collection[str] = ()) -> dict[str, Any]:
    """A nested record whose cells are all empty is itself missing."""
    for name, value in record.items():
        if isinstance(value, dict) and all(v is None for v in _pruned(value).values()) and name not in kept:
            record[name] = None
    return record
