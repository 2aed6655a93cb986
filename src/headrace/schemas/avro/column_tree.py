"""The columns that one pass of `avro.walk` fills: their place in its output, and their Arrow arrays."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.core.kernels import Bytes, Int64s, Table
from headrace.core.words import BLOCK_BYTES
from headrace.schemas.avro.column_writer import NO_COLUMN, OFFSETS, POOL, ROOM, USED
from headrace.schemas.model.columns import BINARY, TEXT, Array, branch_columns, stored_type
from headrace.schemas.model.types import Field, Type

#: The column that counts the batch's rows.
_BATCH = 2
_ALIGNMENT = 16


@dataclass(eq=False)
class Column:
    index: int
    #: The index of the column whose `USED` is this one's number of rows.
    rows: int
    node: Type
    children: dict[str, "Column"] = field(default_factory=dict)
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


class ColumnTree:
    """All columns must be added before it is first measured or laid out."""

    def __init__(self, stored: Type, names: Collection[str]) -> None:
        """`names` are the top-level fields that get columns."""
        self._columns: list[Column] = []
        _, self.pool, _ = (self.add(Type("record", ""), rows) for rows in (NO_COLUMN, POOL, _BATCH))
        fields = {each.name: self.add(each.type, _BATCH) for each in stored.fields if each.name in names}
        self.root = Column(NO_COLUMN, _BATCH, stored, fields)

    def add(self, node: Type, rows: int) -> Column:
        column = Column(len(self._columns), rows, node := node.present)
        self._columns.append(column)
        if column.is_list:
            entry = Type("record", "", fields=(Field("key", Type("string", "")), Field("value", node.inner)))
            column.children["item"] = self.add(node.inner if node.kind == "array" else entry, column.index)
        elif node.kind == "union":
            column.children = {name: self.add(b, rows) for name, (_, b) in branch_columns(node).items()}
        else:
            column.children = {each.name: self.add(each.type, rows) for each in node.fields}
        return column

    def buffer_sizes(self, room: Int64s) -> Int64s:
        """The bytes of each column's three buffers, given its room."""
        parents, widths, has_text, _ = self._shapes
        rows = room[parents] + 1
        return np.array([rows // 8 + 1, rows * widths, room * has_text]).T.ravel()

    def lay_out(self, room: Int64s | int, records: int) -> tuple[Table, Bytes]:
        """The table of columns, and one zeroed buffer for them all."""
        columns, (parents, _, _, has_offsets) = np.zeros((len(self._columns), 6), np.int64), self._shapes
        columns[:, ROOM] = room
        columns[NO_COLUMN, ROOM], columns[_BATCH, ROOM], columns[_BATCH, USED] = 1, records, records
        sizes = self.buffer_sizes(columns[:, ROOM]) + BLOCK_BYTES + _ALIGNMENT - 1 & -_ALIGNMENT
        ends = sizes.cumsum()
        columns[:, :USED] = (ends - sizes).reshape(-1, 3)
        columns[:, OFFSETS] = (columns[parents, ROOM] + 1) * has_offsets
        return columns, np.zeros(ends[-1], np.uint8)

    def arrays(self, columns: Table, output: Bytes) -> dict[str, Array]:
        """The top-level fields, once they have been filled."""
        builder = _ArrayBuilder(self.pool, columns.tolist(), output)
        return {name: builder.array(column) for name, column in self.root.children.items()}

    @cached_property
    def _shapes(self) -> list[Int64s]:
        return list(
            np.array([(c.rows, c.width, c.has_text, c.has_text or c.is_list) for c in self._columns]).T
        )


class _ArrayBuilder:
    """Makes Arrow arrays of the filled columns, without copying."""

    def __init__(self, pool: Column, layout: list[list[int]], output: Bytes) -> None:
        self._layout, self._slice = layout, pa.py_buffer(output).slice
        self._pool: Array | None = None
        if pool.children:
            self._pool = self.array(pool)

    def array(self, column: Column, parent_validity: Any = None) -> Array:
        validity, values, text, used, *_ = self._layout[column.index]
        rows = self._layout[column.rows][USED]
        if column.default is not None:  # Under a null parent it takes no room.
            firsts = [parent_validity, pa.py_buffer(bytes(rows))]
            return column.default.take(pa.Array.from_buffers(pa.int8(), rows, firsts))
        if column.node.kind == "null":
            return pa.nulls(rows)
        buffers = [self._slice(validity, values - validity), self._slice(values, text - values)]
        if column.scalar is None:
            children = [self.array(child, buffers[0]) for child in column.children.values()]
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
