"""Reads many records of one writer straight into the reader's stored columns, with the kernel in `avro.walk`.

A pair of schemas becomes a table of steps and a tree of columns, so nothing is compiled for a schema. The
kernel says only whether it took a record. The reference decoder says what is wrong with one that it did not.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.core.kernels import views
from headrace.schemas.avro import walk as w
from headrace.schemas.avro.parsing import MAX_TYPES
from headrace.schemas.avro.reference import COLUMNS_AN_ITEM, empty_fields, item_weight
from headrace.schemas.envelope import Positions
from headrace.schemas.model.columns import BINARY, TEXT, Array, branch_columns, build, pool_name, stored_type
from headrace.schemas.model.resolution import best_branch, sources
from headrace.schemas.model.types import COLUMN_DIGITS, NO_DEFAULT, Field, Type, unrolled

#: The first two steps of every table, and the first two columns: those that only count rows.
_RETURN, _REJECT = 0, 1
_POOL, _BATCH = w.POOL, 1
_NUMBERS = {"int": w.INT32, "long": w.INT64, "float": w.FLOAT32, "double": w.FLOAT64}
_ALIGNMENT = 16
_NO_OUTPUT = views(np.empty(0, np.uint8))


class _LeftToReference(Exception):
    """The value cannot be resolved, or needs more than a column can hold."""


@dataclass(eq=False)
class _Column:
    index: int
    #: The index of the column whose `USED` is this one's number of rows.
    rows: int
    node: Type
    children: dict[str, "_Column"] = field(default_factory=dict)
    #: One row, if the writer lacks the field.
    default: Array | None = None
    #: A struct's or list's Arrow type, once it has been built.
    nested: Any = None

    @cached_property
    def scalar(self) -> Any:
        """Its Arrow type; None for a struct or a list."""
        if self.node.kind == "recursion":
            return pa.int64()
        return None if self.node.kind in ("record", "union", "array", "map") else stored_type(self.node)

    @cached_property
    def is_list(self) -> bool:
        return self.node.kind in ("array", "map")

    @cached_property
    def has_text(self) -> bool:
        return self.scalar in (TEXT, BINARY)

    @property
    def width(self) -> int:
        """The bytes that a row takes in its second buffer, at most."""
        if self.is_list or self.has_text:
            return 8
        return 0 if self.scalar in (None, pa.null()) else -(-self.scalar.bit_width // 8)


class ColumnarReader:
    def __init__(self, writer: Type, stored: Type, start: int, left_out: Collection[Type] = ()) -> None:
        """`start` is where in each value the record begins. It takes none that holds a `left_out` type."""
        self._start, self._table = start, _StepTable(writer, stored, left_out)
        self._steps, self._choices = np.array(self._table.steps), np.array(self._table.choices, np.int64)
        self._symbols = np.frombuffer(bytes(self._table.symbols), np.uint8)
        self._has_maps = any(node.kind == "map" for node in writer.walk())
        self._rows, self._widths, self._has_text, self._has_offsets = np.array(
            [(c.rows, c.width, c.has_text, c.has_text or c.is_list) for c in self._table.columns]
        ).T

    def read(self, values: Sequence[bytes]) -> tuple[Positions, Array | None]:
        """The positions of the records that it took, and their stored column, if there are any."""
        data, sizes = np.frombuffer(b"".join(values), np.uint8), np.fromiter(map(len, values), np.int64)
        jobs, columns = np.empty((len(values), 3), np.int64), np.zeros((len(self._rows), 5), np.int64)
        jobs[:, w.END] = ends = sizes.cumsum()
        jobs[:, w.BEGIN], jobs[:, w.ENTRY] = ends - sizes + self._start, self._table.entry
        keys = np.empty(len(data) if self._has_maps else 0, np.int64)
        tables = self._start, self._steps, self._choices, self._symbols, columns
        scratch = np.empty(w.STACK_SHAPE, np.int64), keys
        if count := w.walk(data, jobs, len(jobs), *tables, *scratch, _NO_OUTPUT, False):
            keys = keys[:count]
            keys.sort()
            jobs[keys[1:][keys[1:] == keys[:-1]] & 0xFFFFFFFF, w.ENTRY] = -1
        taken = np.flatnonzero(jobs[:, w.ENTRY] >= 0)
        if not len(taken):
            return taken, None
        if len(taken) < len(jobs):  # Measures again, since a bad record may have claimed any amount of room.
            jobs, columns[:] = jobs[taken], 0
            w.walk(data, jobs, len(jobs), *tables, *scratch, _NO_OUTPUT, False)
        jobs = np.concatenate([jobs, np.empty((columns[_POOL, w.USED], 3), np.int64)])
        output = self._lay_out(columns, len(taken))
        w.walk(data, jobs, len(taken), *tables, *scratch, views(output), True)
        return taken, _ArrayBuilder(self._table.pool, columns.tolist(), output).array(self._table.root)

    def _lay_out(self, columns: Any, records: int) -> Any:
        """One zeroed buffer, with room for all that the first walk measured."""
        columns[_BATCH, w.USED] = records
        rows = columns[self._rows, w.USED] + 1
        sizes = np.array([rows // 8 + 1, rows * self._widths, columns[:, w.USED] * self._has_text]).T.ravel()
        sizes = sizes + _ALIGNMENT - 1 & -_ALIGNMENT
        ends = sizes.cumsum()
        columns[:, : w.USED] = (ends - sizes).reshape(-1, 3)
        columns[:, w.USED], columns[:, w.OFFSETS] = 0, rows * self._has_offsets
        columns[_BATCH, w.USED] = records
        return np.zeros(ends[-1], np.uint8)


class _ArrayBuilder:
    """Makes Arrow arrays of the filled columns, without copying."""

    def __init__(self, pool: _Column, layout: list[list[int]], output: Any) -> None:
        self._layout, self._slice = layout, pa.py_buffer(output).slice
        self._pool: Array | None = None
        if pool.children:
            self._pool = self.array(pool)

    def array(self, column: _Column) -> Array:
        validity, values, text, used, _ = self._layout[column.index]
        rows = self._layout[column.rows][w.USED]
        if column.default is not None:
            return column.default.take(np.zeros(rows, np.int32))
        if column.node.kind == "null":
            return pa.nulls(rows)
        buffers = [self._slice(validity, values - validity), self._slice(values, text - values)]
        if column.scalar is None:
            children = [self.array(child) for child in column.children.values()]
            if column.nested is None:
                types = {name: child.type for name, child in zip(column.children, children, strict=True)}
                column.nested = pa.large_list(types["item"]) if column.is_list else pa.struct(types)
            return pa.Array.from_buffers(
                column.nested, rows, buffers[: 1 + column.is_list], children=children
            )
        if column.has_text:
            buffers.append(self._slice(text, used))
        array = pa.Array.from_buffers(column.scalar, rows, buffers)
        if column.node.kind == "recursion" and self._pool is not None:
            return pa.DictionaryArray.from_arrays(array, self._pool, safe=False)
        return array


class _StepTable:
    """Each method adds the steps for one value, which go on to step `then`, and returns the first of them."""

    def __init__(self, writer: Type, stored: Type, left_out: Collection[Type]) -> None:
        self.steps: list[list[int]] = []
        self.choices, self.symbols = [0, 0], bytearray()
        self.columns: list[_Column] = []
        self._left_out = left_out
        #: For each record of the stored type, the writer's that is read into it.
        self._writers: dict[Type, Type] = {}
        #: Each CALL step, with the writer's and the stored record that it repeats.
        self._calls: list[tuple[int, Type, Type]] = []
        self._add(w.RETURN, _RETURN), self._add(w.REJECT, _REJECT)
        self.pool, _ = (self._column(Type("record", ""), rows) for rows in (_POOL, _BATCH))
        self.root = self._column(stored, _BATCH)
        self.entry = self._or_reject(writer, stored, self.root, 0, _RETURN)
        self._link_calls()

    def _link_calls(self) -> None:
        """A recursion's records go to the pool, which has a struct for each type that recurs."""
        entries: dict[Type, int] = {}
        outside = len(self.columns)
        for _, writer, stored in self._calls:  # The list grows.
            if stored not in entries:
                column = self.pool.children[pool_name(stored)] = self._column(stored, _POOL)
                mark = self._add(w.RECORD, _RETURN, self.pool)
                entries[stored] = self._or_reject(writer, stored, column, 0, mark)
            if len(self._calls) * (len(self.columns) - outside) > MAX_TYPES:
                entries.clear()  # Whatever reads a recursion's column walks the whole pool.
                break
        for step, _, stored in self._calls:
            self.steps[step][w.TARGET] = entries.get(stored, _REJECT)
            self.steps[step][w.SIZE] = (len(self.columns) - outside) // COLUMNS_AN_ITEM

    def _column(self, node: Type, rows: int) -> _Column:
        column = _Column(len(self.columns), rows, node := node.present)
        self.columns.append(column)
        if column.is_list:
            entry = Type("record", "", fields=(Field("key", Type("string", "")), Field("value", node.inner)))
            column.children["item"] = self._column(
                node.inner if node.kind == "array" else entry, column.index
            )
        elif node.kind == "union":
            column.children = {name: self._column(b, rows) for name, (_, b) in branch_columns(node).items()}
        else:
            column.children = {each.name: self._column(each.type, rows) for each in node.fields}
        return column

    def _add(self, action: int, then: int, column: _Column | None = None, **members: int) -> int:
        given = {"mode": 0, "size": 0, "low": 0, "high": 0, "times": 0, "per": 1} | members
        self.steps.append([action, then, column.index if column else _BATCH, *given.values()])
        return len(self.steps) - 1

    def _listed(self, choices: list[int]) -> int:
        self.choices += choices
        return len(self.choices) - len(choices)

    def _or_reject(self, writer: Type, stored: Type, column: _Column, level: int, then: int) -> int:
        try:
            return self._value(writer, stored, column, level, then)
        except _LeftToReference:
            return _REJECT

    def _value(self, writer: Type, stored: Type, column: _Column, level: int, then: int) -> int:
        """As in `resolution.resolver`, what cannot be resolved fails the nearest branch of a union."""
        if writer.kind in ("optional", "union"):
            branches = [self._or_reject(branch, stored, column, level, then) for branch in writer.members]
            if set(branches) == {_REJECT}:
                raise _LeftToReference
            return self._add(w.BRANCH, then, size=len(branches), high=self._listed(branches))
        if (index := best_branch(writer, stored)) is None or writer in self._left_out:
            raise _LeftToReference
        if writer.kind == "null":
            return then
        if stored.kind != "union":
            return self._matched(writer, stored.branches[index], column, level, then)
        branch = stored.members[index]
        first = self._matched(writer, branch, column.children[branch.step], level, then)
        return self._add(w.RECORD, first, column)

    def _matched(self, writer: Type, stored: Type, column: _Column, level: int, then: int) -> int:
        if "recursion" in (writer.kind, stored.kind):
            repeated = stored.target, self._writers.get(unrolled(stored))
            if writer.kind != stored.kind or writer.target not in repeated:
                raise _LeftToReference
            self._calls.append((self._add(w.CALL, then, column, low=level), writer.inner, stored.inner))
            return self._calls[-1][0]
        if stored.kind == "record":
            return self._record(writer, stored, column, level + 1, then)
        if column.is_list:
            return self._list(writer, stored, column, level + 1, then)
        if stored.kind == "enum":
            return self._enum(writer, stored, column, then)
        if stored.kind in _NUMBERS:
            return self._number(writer, stored, column, then)
        if stored.kind == "boolean":
            return self._add(w.BOOLEAN, then, column)
        size = writer.size if writer.kind == "fixed" else -1
        if stored.logical != "decimal":
            return self._add(w.SIZED, then, column, size=size, mode=_content(writer, stored))
        zeros = stored.scale - writer.scale
        if zeros < 0 or stored.precision > COLUMN_DIGITS:
            raise _LeftToReference
        high, low = divmod(min(writer.bounds[1], stored.bounds[1] // 10**zeros), 2**64)
        low -= 2**64 * (low >> 63)
        return self._add(w.DECIMAL, then, column, size=size, low=low, high=high, times=zeros)

    def _record(self, writer: Type, stored: Type, column: _Column, level: int, then: int) -> int:
        if self._writers.setdefault(stored, writer) is not writer:
            raise _LeftToReference
        targets = {}
        for each, source in zip(stored.fields, sources(writer, stored), strict=True):
            if source:
                targets[source] = each
            elif each.default is NO_DEFAULT:
                raise _LeftToReference
            else:
                column.children[each.name].default = build(each.type, [each.default])
        if len(targets) < len(writer.fields):
            raise _LeftToReference
        for source in reversed(writer.fields):
            target = targets[source]
            then = self._value(source.type, target.type, column.children[target.name], level, then)
        return self._add(w.RECORD, then, column, size=empty_fields(writer), low=level)

    def _list(self, writer: Type, stored: Type, column: _Column, level: int, then: int) -> int:
        step, items = self._add(w.ITEM, then, column, size=item_weight(writer)), column.children["item"]
        if stored.kind == "array":
            first = self._value(writer.inner, stored.inner, items, level, step)
        else:
            value = self._value(writer.inner, stored.inner, items.children["value"], level, step)
            key = self._add(w.SIZED, value, items.children["key"], size=-1, mode=w.MAP_KEY)
            first = self._add(w.RECORD, key, items)
        self.steps[step][w.TARGET] = first
        return self._add(w.LIST, step, column, low=level)

    def _enum(self, writer: Type, stored: Type, column: _Column, then: int) -> int:
        known, spans = {*stored.symbols, *stored.added_symbols}, []
        for symbol in writer.symbols:
            begin, text = len(self.symbols), symbol if symbol in known else stored.fallback
            self.symbols += (text or "").encode()
            spans += [-1 if text is None else begin, len(self.symbols)]
        return self._add(w.ENUM, then, column, size=len(writer.symbols), high=self._listed(spans or [-1, -1]))

    def _number(self, writer: Type, stored: Type, column: _Column, then: int) -> int:
        mode = _NUMBERS[stored.kind]
        if writer.kind in ("float", "double"):
            return self._add(w.FLOAT, then, column, mode=mode, size=4 if writer.kind == "float" else 8)
        (low, high), times, per = writer.bounds, 1, 1
        if stored.logical:
            if writer.logical:
                times, per = stored.ticks // writer.ticks or 1, writer.ticks // stored.ticks or 1
            low = max(low, -(-stored.bounds[0] * per // times))
            high = min(high, stored.bounds[1] * per // times)
        size, scaling = 5 if writer.kind == "int" else 10, {"times": times, "per": per}
        return self._add(w.INTEGER, then, column, mode=mode, size=size, low=low, high=high, **scaling)


def _content(writer: Type, stored: Type) -> int:
    if stored.kind == "fixed":
        return w.BINARY_UUID if stored.logical else w.ANY
    if "uuid" in (writer.logical, stored.logical):
        return w.UUID
    return w.UTF8 if "string" in (writer.kind, stored.kind) else w.ANY
