"""Finds a table's separator and header, and the field for each column."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass

from headrace.client.files.source import Source
from headrace.client.files.target import FieldPath, Target, listed

_SEARCHED = 100
_SEPARATORS = ",;\t|"
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    line: int
    last_line: int
    cells: list[str]
    separator: str
    spaced: bool
    """A space follows each separator, and is no part of the cell."""
    above: list[tuple[int, list[str]]]

    @property
    def names(self) -> list[str]:
        """Up to the last column that has one."""
        width = max(index for index, cell in enumerate(self.cells, 1) if cell.strip())
        return [cell.strip() for cell in self.cells[:width]]


def find_header(source: Source, target: Target) -> Header:
    """The first row that names fields about as well as any does."""
    lines = source.head(_SEARCHED)
    separators = target.options.delimiter or _SEPARATORS
    if lines and (declared := _SEP_LINE.fullmatch(lines[0])):
        separators, lines[0] = target.options.delimiter or declared[1], "\n"
    scored = [
        (sum(bool(target.candidates(cell)) for cell in set(row.cells)), row)
        for separator in separators
        for row in _rows(lines, separator)
    ]
    if not (best := max((score for score, _ in scored), default=0)):
        line, text = next(((n, text) for n, text in enumerate(lines, 1) if text.strip()), (1, ""))
        raise source.error(
            line,
            f"found no header: the file starts with {text.strip()[:80]!r}. Add a first line that names the "
            f"columns ({listed(target.names)}), or pass the right --separator, --encoding or --format.",
        )
    return min((row.line, -score, n, row) for n, (score, row) in enumerate(scored) if score * 2 > best)[-1]


def _rows(lines: list[str], separator: str) -> Iterator[Header]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    above: list[tuple[int, list[str]]] = []
    for cells in reader:
        if any(map(str.strip, cells)):
            spaced = f"{separator} " in lines[line - 1]
            yield Header(line, reader.line_num, cells, separator, spaced, above)
            above = [*above, (line, cells)]
        line = reader.line_num + 1


def match_columns(source: Source, target: Target, header: Header) -> list[FieldPath]:
    """A field for each column. One that the schema lacks keeps its name, or gets its number."""
    taken: dict[FieldPath, str] = {}
    for number, name in enumerate(header.names, 1):
        paths = target.candidates(name) if name else []
        if len(paths) > 1:
            fields = listed(".".join(path) for path in paths)
            raise source.error(
                header.line, f"column {name!r} could be any of {fields}. Give it one such name."
            )
        path = paths[0] if paths else (name if name and (name,) not in taken else f"{name}#{number}",)
        for other in taken:
            if other[: len(path)] == path[: len(other)]:
                raise source.error(
                    header.line,
                    f"columns {taken[other]!r} and {name!r} are both for the field "
                    f"{'.'.join(min(path, other))!r}. Remove or rename one.",
                )
        taken[path] = name
    if missing := [name for name in target.required if all(path[0] != name for path in taken)]:
        raise source.error(
            header.line,
            f"no column for {listed(missing)}, which the schema requires. The header has "
            f"{listed(header.names)}. Add or rename a column, or pass the right --separator.",
        )
    return list(taken)
