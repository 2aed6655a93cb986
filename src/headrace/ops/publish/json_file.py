"""Steps through a JSON document of any size, and gives each value's own text and line.

JSON records go as they are written, but for the spelling of their top-level keys and dates.

Finds the records in a JSON document: its list, the list that it wraps, or the document itself.
"""

import json
import re
from collections.abc import Iterable, Iterator

import msgspec

from headrace.core.errors import ConfigError
from headrace.ops.publish.fields import MOST_NAMES, SchemaFields, encode, listed
from headrace.ops.publish.source import LONGEST, TOO_LONG, FileRow, ProgressSpan, TextFile

_TOKEN = re.compile(r"[^ \t\r\n\ufeff]")
_AHEAD = 1 << 16
# Only the extent of a value matters here: the gate judges its numbers and its text.
_scan = json.JSONDecoder(parse_int=str, parse_float=str, strict=False).raw_decode


class JsonScanner:
    def __init__(self, source: TextFile, span: ProgressSpan) -> None:
        self.line = 1
        self._source = source
        self._pieces = source.pieces(span)
        self._text = ""
        self._at = 0

    def peek(self) -> str:
        """The first character of what comes next, or nothing at the end."""
        while not (token := _TOKEN.search(self._text, self._at)):
            self._advance(len(self._text.removesuffix("\r")))
            if not self._fill():
                return ""
        self._advance(token.start())
        return token[0]

    def value(self) -> str:
        self.peek()
        while True:
            try:
                _, end = _scan(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if not (cut_short and self._fill()):
                    self._advance(error.pos)
                    raise self._broken(error.msg.removesuffix(" at").lower()) from None
            except RecursionError:
                raise self._broken("nested too deeply") from None
            else:
                # A number at the end of what has been read may go on.
                if len(self._text) - end > 2 or not self._fill():
                    start = self._at
                    self._advance(end)
                    return self._text[start:end]

    def elements(self) -> Iterator[None]:
        """Stops before each element of a list, for the caller to read it."""
        return self._entries("[", "]")

    def members(self) -> Iterator[str]:
        """Stops after each key of an object, for the caller to read its value."""
        for _ in self._entries("{", "}"):
            if self.peek() != '"':
                raise self._broken("expecting a key in double quotes")
            key = _scan(self.value())[0]
            self._take(":")
            yield key

    def _entries(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self._take(",")
        self._take(closing)

    def _take(self, character: str) -> None:
        if self.peek() != character:
            raise self._broken(f"expecting {character!r}")
        self._at += 1

    def _advance(self, end: int) -> None:
        passed = self._text[self._at : end]
        self.line += passed.count("\n") + passed.count("\r") - passed.count("\r\n")
        self._at = end

    def _fill(self) -> bool:
        """Reads as much again as is held, so that a long value is scanned only a few times."""
        held = len(self._text) - self._at
        if held > LONGEST:
            raise self._source.error(self.line, TOO_LONG)
        more, wanted = [], min(max(held, _AHEAD), LONGEST + 1 - held)
        while wanted > 0 and (piece := next(self._pieces, "")):
            more.append(piece)
            wanted -= len(piece)
        if more:
            self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return bool(more)

    def _broken(self, cause: str) -> ConfigError:
        found = self._text[self._at : self._at + 40].strip()
        return self._source.error(
            self.line,
            f"not valid JSON: {cause} at {repr(found) if found else 'the end of the file'}. "
            "Correct it, or pass --format jsonl if each line is a record.",
        )


_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def members(text: str) -> dict[str, msgspec.Raw] | None:
    """None for anything but a sound JSON object."""
    try:
        return _decode_members(text)
    except (ValueError, RecursionError):
        return None


class JsonRecords:
    """Call `survey` before `rows`, each with the line and text of every record."""

    def __init__(self, source: TextFile, target: SchemaFields) -> None:
        self._source = source
        self._target = target
        self._fields = frozenset(target.names)
        temporal = [name for name in target.names if target.dtypes[name,].is_temporal()]
        self._dates = {name: target.column(name, (name,)) for name in temporal}

    def survey(self, records: Iterable[tuple[int, str]]) -> None:
        present: set[str] = set()
        unknown: set[str] = set()
        for line, text in records:
            record = self._renamed(line, members(text) or {})
            present |= record.keys() & self._fields
            if len(unknown) <= MOST_NAMES:
                unknown |= record.keys() - self._fields
            for name, cell in self._date_cells(record):
                self._dates[name].survey(line, cell)
        if unknown and not present:
            raise self._source.error(
                1,
                f"no record has a field of the schema ({listed(self._target.names)}); the keys are "
                f"{listed(sorted(unknown))}. Rename them, or give the path to the records with --items.",
            )
        for column in self._dates.values():
            column.settle(self._source, self._target.notice)
        if present:
            self._target.compare(present, sorted(unknown))

    def rows(self, records: Iterable[tuple[int, str]]) -> Iterator[FileRow]:
        for line, text in records:
            written = members(text) or {}
            record = self._renamed(line, written)
            dates = {
                name: value
                for name, cell in self._date_cells(record)
                if (value := self._dates[name].value(cell)) != cell
            }
            yield FileRow(
                line, encode(record | dates) if dates or record.keys() != written.keys() else text.encode()
            )

    def _renamed(self, line: int, record: dict[str, msgspec.Raw]) -> dict[str, msgspec.Raw]:
        if record.keys() <= self._fields:
            return record
        keys: dict[str, str] = {}
        for key in record:
            field = self._target.field(key)
            name = field if field and field not in record else key
            if keys.setdefault(name, key) != key:
                message = (
                    f"keys {keys[name]!r} and {key!r} are both for the field {name!r}. Remove or rename one."
                )
                raise self._source.error(line, message)
        return {name: record[key] for name, key in keys.items()}

    def _date_cells(self, record: dict[str, msgspec.Raw]) -> Iterator[tuple[str, str]]:
        for name in self._dates.keys() & record.keys():
            try:
                yield name, msgspec.json.decode(record[name], type=str)
            except ValueError:
                continue


ROOT = "."
_DEEPEST = 8


def read_items(source: TextFile, items: str, span: ProgressSpan) -> Iterator[tuple[int, str]]:
    """The line and text of each record at a path. Documents may follow one another."""
    cursor, found = JsonScanner(source, span), False
    while cursor.peek():
        for _ in _visit(cursor, ROOT, items):
            found = True
            for _ in cursor.elements() if cursor.peek() == "[" else [None]:
                cursor.peek()
                yield cursor.line, cursor.value()
    if not found:
        raise source.error(
            1, f"nothing is at --items {items!r}. Give the keys to the list, as in data.orders."
        )


def _visit(cursor: JsonScanner, path: str, wanted: str | None) -> Iterator[str]:
    """Stops at the wanted path, or without one at every list, for the caller to read what is there."""
    start = cursor.peek()
    if path == wanted or (wanted is None and start == "["):
        yield path
    elif start == "{" and path.count(".") < _DEEPEST:
        for key in cursor.members():
            yield from _visit(cursor, key if path == ROOT else f"{path}.{key}", wanted)
    elif start == "[":
        for _ in cursor.elements():
            cursor.value()
    else:
        cursor.value()


def locate_items(source: TextFile, target: SchemaFields, span: ProgressSpan) -> str:
    """The path to the records of a document that is an object, by the schema's fields that each place has."""
    own, lists = _places(JsonScanner(source, span), target)
    needed = set(target.required)
    filled = {path: fields for path, fields in lists.items() if fields}
    complete = {path: fields for path, fields in filled.items() if needed <= fields}
    if own and needed <= own:
        # It may be a record. A list is a rival if it fits as well, or better where it is one of its fields.
        rivals = [p for p, fields in complete.items() if len(fields) >= len(own) + _is_field(p, target)]
        wraps = not needed and all(len(complete[path]) > len(own) for path in rivals)
        places = rivals if rivals and wraps else [ROOT, *rivals]
    else:
        likely = [p for p, fields in filled.items() if len(fields) > len(own) or not _is_field(p, target)]
        empty = [path for path in lists if path not in filled and not _is_field(path, target)]
        places = list(complete) or likely or (empty[:1] if len(own) <= 1 else []) or [ROOT]
    if len(places) > 1:
        hint = " ('.' is the whole object)" if ROOT in places else ""
        raise source.error(
            1, f"the records could be at any of {listed(places)}{hint}. Name one with --items."
        )
    return places[0]


def _is_field(path: str, target: SchemaFields) -> bool:
    return target.field(path.partition(".")[0]) is not None


def _places(cursor: JsonScanner, target: SchemaFields) -> tuple[set[str], dict[str, set[str]]]:
    """The fields among the object's own keys, and those in each list that has some or is empty."""
    own: set[str] = set()
    lists: dict[str, set[str]] = {}
    while cursor.peek() == "{":
        for key in cursor.members():
            own.update(filter(None, [target.field(key)]))
            for path in _visit(cursor, key, None):
                fields = _fields_in_list(cursor, target)
                if fields is not None and (path in lists or len(lists) <= MOST_NAMES * (1 + bool(fields))):
                    lists.setdefault(path, set()).update(fields)
    return own, lists


def _fields_in_list(cursor: JsonScanner, target: SchemaFields) -> set[str] | None:
    fields: set[str] = set()
    empty = True
    for _ in cursor.elements():
        fields.update(filter(None, map(target.field, members(cursor.value()) or ())))
        empty = False
    return fields if fields or empty else None
