"""Turns a pair of schemas into the table of steps by which `avro.walk` reads."""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from headrace.schemas.avro import primitives as p
from headrace.schemas.avro import walk as w
from headrace.schemas.avro.column_tree import Column, ColumnTree
from headrace.schemas.avro.column_writer import POOL
from headrace.schemas.avro.parsing import MAX_TYPES
from headrace.schemas.forms import (
    IGNORED_BRANCH,
    FormOptions,
    blank_form,
    branch_label,
    field_label,
    form,
    path_in_recursion,
)
from headrace.schemas.model.columns import BINARY, build, pool_name, repeated_records, stored_type
from headrace.schemas.model.form_writer import ENTRY_SIZE
from headrace.schemas.model.resolution import best_branch, sources
from headrace.schemas.model.types import (
    COLUMN_DIGITS,
    MAX_DEPTH,
    NO_DEFAULT,
    Field,
    Type,
    child_path,
    unrolled,
)

COLUMNS_AN_ITEM = 64
#: The first two steps of every table.
_RETURN, _REJECT = 0, 1
_NUMBERS = {"int": p.INT32, "long": p.INT64, "float": p.FLOAT32, "double": p.FLOAT64}
_MEMBERS = {"tag": 0, "mark": 0, "mode": 0, "size": 0, "low": 0, "high": 0, "times": 1, "per": 1}
_INT64_DIGITS = 18


def item_weight(collection: Type) -> int:
    """How many items each of its own counts as: even a null item takes room in all of its columns."""
    columns = sum(not each.members and each.kind != "null" for each in collection.inner.walk())
    return max(1, columns // COLUMNS_AN_ITEM)


def is_empty(node: Type) -> bool:
    """Whether it takes no bytes."""
    return node.kind in ("null", "fixed", "record") and not node.size and all(map(is_empty, node.children))


class _Unresolved(Exception):
    """The value cannot be resolved, or needs more than a column can hold."""


class _Place(NamedTuple):
    """Where a value goes."""

    column: Column | None
    #: Its path, as forms have it; None if it is to have no form.
    path: str | None
    level: int = 0

    def tag(self, tag: str) -> int:
        return 0 if self.path is None else ord(tag)


class StepTable:
    """Each method adds the steps for one value, which go on to step `then`, and returns the first of them.

    Which records a table takes depends neither on its columns nor, but for their size, on its forms.
    """

    def __init__(
        self,
        writer: Type,
        stored: Type | None = None,
        names: Collection[str] = (),
        options: FormOptions | None = None,
        left_out: Collection[Type] = (),
    ) -> None:
        """`names` are the top-level fields that get columns. It takes no record with a `left_out` type.

        Without `stored` it only checks, and takes every record that is one of the writer's.
        """
        self._steps: list[list[int]] = []
        #: For each step, the writer's type that it reads.
        self.nodes: list[Type] = []
        self._choices, self._constants, self._places = [0], bytearray(), dict[bytes, int]()
        self._checks_only, stored = stored is None, stored or writer
        self._options, self._left_out = options or FormOptions(), left_out
        self._recurs = any(node.target for node in writer.walk())
        #: For each record of the stored type, the writer's that is read into it.
        self._writers: dict[Type, Type] = {}
        #: Each CALL step, with the writer's and the stored record that it repeats.
        self._calls: list[tuple[int, Type, Type, _Place]] = []
        self._add(w.RETURN, writer, _RETURN), self._add(w.REJECT, writer, _REJECT)
        self.columns = ColumnTree(stored, names)
        root = _Place(self.columns.root, None if options is None else "")
        self.entry = self._or_reject(writer, stored, root, _RETURN)
        self._link_calls(0 if self._checks_only else _call_weight(stored))
        constants = np.frombuffer(bytes(self._constants + bytes(w.SPARE_BYTES)), np.uint8)
        self.arrays = np.array(self._steps), np.array(self._choices, np.int64), constants
        del self._steps, self._choices, self._constants, self._places  # A reader keeps several tables.

    def _link_calls(self, weight: int | None) -> None:
        """A recursion's records go to the pool, which has a struct for each type that recurs."""
        entries: dict[tuple[Type, bool, str | None], int] = {}
        for step, writer, stored, place in self._calls:  # The list grows.
            path = None if place.path is None else path_in_recursion(place.path, self._options)
            if (key := (stored, not place.column, path)) not in entries and weight is not None:
                column, last = None, _RETURN
                if place.column:
                    name, pooled = pool_name(stored), self.columns.pool.children
                    column = pooled[name] = pooled.get(name) or self.columns.add(stored, POOL)
                    last = self._label(b"", writer, self.columns.pool, _RETURN)
                entries[key] = self._or_reject(writer, stored, _Place(column, path), last)
            self._steps[step][w.TARGET], self._steps[step][w.SIZE] = entries.get(key, _REJECT), weight or 0

    def _add(self, action: int, node: Type, then: int, column: Column | None = None, **members: int) -> int:
        self._steps.append([action, then, column.index if column else 0, *(_MEMBERS | members).values()])
        self.nodes.append(node)
        return len(self._steps) - 1

    def _listed(self, choices: list[int]) -> int:
        self._choices += choices
        return len(self._choices) - len(choices)

    def _constant(self, data: bytes) -> tuple[int, int]:
        if data not in self._places:
            self._places[data] = len(self._constants)
            self._constants += data
        return self._places[data], len(data)

    def _label(self, text: bytes, node: Type, column: Column | None, then: int) -> int:
        """It adds the text to the form, and marks the column's row as present."""
        low, size = self._constant(text)
        return self._add(w.LABEL, node, then, column, low=low, size=size) if text or column else then

    def _marked(self, step: int) -> int:
        if self._steps[step][w.MARK]:
            step = self._add(w.LABEL, self.nodes[step], step)
        self._steps[step][w.MARK] = 1
        return step

    def _inside(self, place: _Place, name: str, path: str | None) -> _Place:
        column = place.column and place.column.children.get(name)
        return _Place(column, None if path in self._options.ignore else path, place.level)

    def _or_reject(self, writer: Type, stored: Type, place: _Place, then: int) -> int:
        with suppress(_Unresolved):
            return self._value(writer, stored, place, then)
        return _REJECT

    def _value(self, writer: Type, stored: Type, place: _Place, then: int) -> int:
        """As in `resolution.resolver`, what cannot be resolved fails the nearest branch of a union."""
        if writer.kind in ("optional", "union"):
            branches = [self._or_reject(branch, stored, place, then) for branch in writer.members]
            if set(branches) == {_REJECT}:
                raise _Unresolved
            return self._add(w.BRANCH, writer, then, size=len(branches), high=self._listed(branches))
        if (index := best_branch(writer, stored)) is None or writer in self._left_out:
            raise _Unresolved
        if writer.kind == "null":
            return self._label(b"" if place.path is None else b"N", writer, None, then)
        branch = stored.branches[index]
        if stored.kind != "union":
            return self._matched(writer, branch, place, then)
        inside, label = self._inside(place, branch.step, _child(place.path, branch.step)), b""
        if place.path is not None:
            label = branch_label(stored, branch, self._options) + IGNORED_BRANCH * (inside.path is None)
        return self._label(label, writer, place.column, self._matched(writer, branch, inside, then))

    def _matched(self, writer: Type, stored: Type, place: _Place, then: int) -> int:
        if "recursion" in (writer.kind, stored.kind):
            repeated = stored.target, self._writers.get(unrolled(stored))
            if writer.kind != stored.kind or writer.target not in repeated:
                raise _Unresolved
            step = self._add(w.CALL, writer, then, place.column, low=place.level)
            self._calls.append((step, writer.inner, stored.inner, place))
            return step
        if stored.kind in ("record", "array", "map"):
            nested = self._record if stored.kind == "record" else self._list
            return nested(writer, stored, place._replace(level=place.level + 1), then)
        if stored.kind == "enum" and not writer.numbers:
            action, tag, members = w.ENUM, "S", self._enum(writer, stored)
        elif stored.kind == "boolean":
            action, tag, members = w.BOOLEAN, "B", {}
        elif stored.kind in _NUMBERS:
            action, members = _number(writer, stored)
            tag = "I" if stored.kind in ("int", "long") else "F"
        else:
            action, tag = w.SIZED, "Y" if stored_type(stored) == BINARY else "S"
            members = {
                "size": writer.size if writer.kind == "fixed" else -1,
                "mode": _content(writer, stored),
            }
            if stored.logical == "decimal":
                members |= self._decimal(writer, stored)
                as_text = stored.precision > COLUMN_DIGITS and not self._checks_only
                action, tag = (w.DECIMAL_TEXT, "S") if as_text else (w.DECIMAL, "D")
        return self._add(action, writer, then, place.column, tag=place.tag(tag), **members)

    def _record(self, writer: Type, stored: Type, place: _Place, then: int) -> int:
        if self._writers.setdefault(stored, writer) is not writer:
            raise _Unresolved
        pairs = list(zip(stored.fields, sources(writer, stored), strict=True))
        targets = {source: each for each, source in pairs if source}
        absent = [each for each, source in pairs if not source]
        if len(targets) < len(writer.fields) or any(each.default is NO_DEFAULT for each in absent):
            raise _Unresolved
        places = {
            each: self._inside(place, each.name, _child(place.path, each.name)) for each in stored.fields
        }
        for each in absent:
            if column := places[each].column:
                column.default = build(each.type, [each.default])
        if place.path is not None:
            marked = [targets[source] for source in writer.fields if places[targets[source]].path is not None]
            entries = self._entries(places, {each: index for index, each in enumerate(marked)})
            members = {
                "size": len(marked),
                "high": self._listed(entries),
                "times": len(entries) // ENTRY_SIZE,
            }
            then = self._add(w.CLOSE, writer, then, None, low=place.level, **members)
        for source in reversed(writer.fields):
            inside = places[targets[source]]
            then = self._value(source.type, targets[source].type, inside, then)
            then = then if inside.path is None else self._marked(then)
        empty = sum(map(is_empty, writer.children))
        if empty or self._recurs or place.level > MAX_DEPTH or (place.column and place.column.index):
            return self._add(w.RECORD, writer, then, place.column, size=empty, low=place.level)
        return then

    def _entries(self, places: dict[Field, _Place], marked: dict[Field, int]) -> list[int]:
        """A record's form, as `form_writer.close_record` takes it."""
        entries: list[int] = []
        for at, each in enumerate(sorted(places, key=lambda each: each.name)):
            if (path := places[each].path) is not None:
                label, blank = field_label(each), blank_form(each, path, self._options)
                if each in marked:
                    entries += [marked[each], *self._constant(label), *self._constant(blank), at]
                elif (default := form(each.type, each.default, path, self._options)) != blank:
                    entries += [len(marked), *self._constant(label + default), 0, -1, at]
        return [*entries, len(marked), *self._constant(b"}"), 0, -1, len(places)]

    def _list(self, writer: Type, stored: Type, place: _Place, then: int) -> int:
        (opening, closing), suffix = ("[]", "[]") if stored.kind == "array" else ("<>", "{}")
        items = self._inside(place, "item", None if place.path is None else place.path + suffix)
        sorts = stored.kind == "map" and not self._checks_only
        mode = (w.KEYS if items.path is None else w.SORTED) if sorts else w.UNSORTED
        members = {"tag": place.tag(closing), "mode": mode, "size": item_weight(writer)}
        step = self._add(w.ITEM, writer, then, place.column, **members)
        if stored.kind == "array":
            first = self._value(writer.inner, stored.inner, items, step)
        else:
            first = self._value(writer.inner, stored.inner, self._inside(items, "value", items.path), step)
            members = {"tag": ord("S") * sorts, "mark": sorts, "mode": p.UTF8, "size": -1}
            first = self._add(w.SIZED, writer, first, self._inside(items, "key", None).column, **members)
            first = self._label(b"", writer, items.column, first)
        self._steps[step][w.TARGET] = first
        return self._add(w.LIST, writer, step, place.column, tag=place.tag(opening), low=place.level)

    def _enum(self, writer: Type, stored: Type) -> dict[str, int]:
        own, added, spans = set(stored.symbols), set(stored.added_symbols), list[int]()
        fallback = (-1, 0) if stored.fallback is None else self._constant(stored.fallback.encode())
        for symbol in writer.symbols:
            kept = self._constant(symbol.encode()) if symbol in own or symbol in added else fallback
            spans += [*kept, *(kept if self._options.added_symbols or symbol in own else fallback)]
        return {"size": len(writer.symbols), "high": self._listed(spans)}

    def _decimal(self, writer: Type, stored: Type) -> dict[str, int]:
        times, per = max(stored.scale - writer.scale, 0), 10 ** max(writer.scale - stored.scale, 0)
        if per > (1 if stored.precision > COLUMN_DIGITS else 10**_INT64_DIGITS):
            raise _Unresolved
        most = min(writer.bounds[1], stored.bounds[1] * per // 10**times)
        most = min(most, 2**63 - 1) if per > 1 else most
        size = most.bit_length() // 8 + 1
        low, _ = self._constant(most.to_bytes(size) + (-most).to_bytes(size, signed=True))
        return {"mode": stored.scale, "low": low, "high": size, "times": times, "per": per}


def _child(path: str | None, name: str) -> str | None:
    return None if path is None else child_path(path, name)


def _call_weight(stored: Type) -> int | None:
    """How many items a record of the pool counts as. None if the pool would take too many columns."""
    places = [node for node in stored.walk() if node.target]
    calls, columns = len(places), 0
    for record in repeated_records(*places):
        nodes = [node for node in record.walk() if node.kind not in ("optional", "null")]
        calls, columns = calls + sum(bool(node.target) for node in nodes), columns + len(nodes)
        if calls * columns > MAX_TYPES:  # Whatever reads a recursion's column walks the whole pool.
            return None
    return columns // COLUMNS_AN_ITEM


def _number(writer: Type, stored: Type) -> tuple[int, dict[str, int]]:
    mode = _NUMBERS[stored.kind]
    if writer.kind in ("float", "double"):
        return w.FLOAT, {"mode": mode, "size": 4 if writer.kind == "float" else 8}
    (low, high), times, per = writer.bounds, 1, 1
    if stored.logical:
        if writer.logical:
            times, per = stored.ticks // writer.ticks or 1, writer.ticks // stored.ticks or 1
        low = max(low, -(-stored.bounds[0] * per // times))
        high = min(high, stored.bounds[1] * per // times)
    bits = 32 if writer.kind == "int" else 64
    return w.INTEGER, {"mode": mode, "size": bits, "low": low, "high": high, "times": times, "per": per}


def _content(writer: Type, stored: Type) -> int:
    if stored.kind == "fixed":
        return p.BINARY_UUID if stored.logical == "uuid" else p.ANY
    if "uuid" in (writer.logical, stored.logical):
        return p.UUID if stored.logical else p.UUID_AS_TEXT
    return p.UTF8 if "string" in (writer.kind, stored.kind) else p.ANY
