"""Reads a file twice: once to settle what it means, and once for its rows."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

import polars as pl

from headrace.core.errors import ConfigError
from headrace.ops.publish.csv_file import CsvTable
from headrace.ops.publish.fields import SchemaFields
from headrace.ops.publish.json_file import ROOT, JsonRecords, locate_items, members, read_items
from headrace.ops.publish.source import (
    SENDING,
    SURVEY,
    FileOptions,
    FileRow,
    ProgressSpan,
    TextFile,
    open_text_file,
)

_JSON_START = re.compile(r'\{\s*["}]|\[\s*[{\]]')
_DOCUMENT_START = re.compile(r"\{[ \t]*[\r\n]|\[\s*\{")


def read_rows(
    path: Path,
    columns: pl.Schema,
    options: FileOptions,
    progress: Callable[[int], None],
    *,
    required: Collection[str] = (),
    aliases: Mapping[str, str] = {},
    notice: Callable[[str], None] = lambda message: None,
) -> Iterator[FileRow]:
    """Every record of the file, misfits too, in constant memory.

    Raises ConfigError for a file that is ambiguous or unreadable, and calls `notice`, before the first row.
    `aliases` gives the top-level field for each further name.
    `progress` hears the work done so far, out of twice the file's size in bytes.
    """
    target = SchemaFields(columns, required, options, notice, aliases)
    with open_text_file(path, options.codec, progress) as source:
        start, form = _start(source), format_of(source, options)
        if form == "csv":
            table = CsvTable(source, target)
            table.survey()
            yield from table.rows()
        elif options.items or not (form == "jsonl" or _is_lines(start, target)):
            yield from _document(source, target, start)
        else:
            records = JsonRecords(source, target)
            records.survey(_lines(source, SURVEY))
            yield from records.rows(_lines(source, SENDING))


def format_of(source: TextFile, options: FileOptions) -> str:
    return options.format or _format(source.path.suffix.lower(), _start(source))


def _start(source: TextFile) -> str:
    start = ""
    for piece in source.pieces(None):
        if len(start := (start + piece).lstrip("\ufeff \t\r\n")) > 1 << 16:
            break
    if not start:
        raise ConfigError(f"{source.path} is empty. Check the export that wrote it.")
    if "\0" in start[:4]:
        raise source.error(
            1, "the file starts with zero bytes. Name its encoding, such as --encoding utf-16-le."
        )
    return start


def _format(suffix: str, start: str) -> str:
    if suffix in (".jsonl", ".ndjson"):
        return "json" if _DOCUMENT_START.match(start) else "jsonl"
    return "json" if suffix in (".json", ".geojson") or _JSON_START.match(start) else "csv"


def _is_lines(start: str, target: SchemaFields) -> bool:
    """Whether the first of several lines is a record by itself."""
    first, *rest = re.split(r"[\r\n]", start.rstrip(), maxsplit=1)
    return bool(rest) and any(map(target.field, members(first) or ()))


def _lines(source: TextFile, span: ProgressSpan) -> Iterator[tuple[int, str]]:
    return ((number, text) for number, line in enumerate(source.lines(span), 1) if (text := line.strip()))


def _document(source: TextFile, target: SchemaFields, start: str) -> Iterator[FileRow]:
    items, survey = target.options.items or ROOT, SURVEY
    if not target.options.items and start.startswith("{"):
        items, survey = locate_items(source, target, (0, 0.5)), (0.5, 1)
        if items != ROOT:
            target.notice(f"Took the records at {items!r}; the rest of the document is not sent.")
    records = JsonRecords(source, target)
    records.survey(read_items(source, items, survey))
    yield from records.rows(read_items(source, items, SENDING))
