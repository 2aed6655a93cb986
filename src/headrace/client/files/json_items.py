"""Finds the records in a JSON document: its list, the list that it wraps, or the document itself."""

from collections.abc import Iterator

from headrace.client.files.json_cursor import Cursor
from headrace.client.files.json_records import members
from headrace.client.files.source import Source, Span
from headrace.client.files.target import MOST_NAMES, Target, listed

ROOT = "."
_DEEPEST = 8


def read_items(source: Source, items: str, span: Span) -> Iterator[tuple[int, str]]:
    """The line and text of each record at a path. Documents may follow one another."""
    cursor, found = Cursor(source, span), False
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


def _visit(cursor: Cursor, path: str, wanted: str | None) -> Iterator[str]:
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


def locate_items(source: Source, target: Target, span: Span) -> str:
    """The path to the records of a document that is an object, by the schema's fields that each place has."""
    own, lists = _places(Cursor(source, span), target)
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


def _is_field(path: str, target: Target) -> bool:
    return target.field(path.partition(".")[0]) is not None


def _places(cursor: Cursor, target: Target) -> tuple[set[str], dict[str, set[str]]]:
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


def _fields_in_list(cursor: Cursor, target: Target) -> set[str] | None:
    fields: set[str] = set()
    empty = True
    for _ in cursor.elements():
        fields.update(filter(None, map(target.field, members(cursor.value()) or ())))
        empty = False
    return fields if fields or empty else None
