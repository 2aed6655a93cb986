"""The fields of a record as a tree, each with the expression that reads it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import polars as pl


@dataclass(frozen=True, eq=False)
class Field:
    """The record itself, one of its fields at any depth, an array's item or a map's entry.

    `column` reads the frame of `scope`: the batch, or else one row for each element of that array or map.
    """

    path: str
    dtype: pl.DataType
    column: pl.Expr
    parent: Field | None = None
    scope: Field | None = None

    @classmethod
    def record(cls, columns: pl.Schema) -> Field:
        return cls("", pl.Struct(columns), pl.lit(True))

    @cached_property
    def children(self) -> dict[str, pl.DataType]:
        return dict(pl.Schema(self.dtype.to_schema())) if isinstance(self.dtype, pl.Struct) else {}

    @property
    def is_map(self) -> bool:
        """True also for an array of key and value records, which has the same columns."""
        inner = self.dtype.inner if isinstance(self.dtype, pl.List) else None
        return isinstance(inner, pl.Struct) and [part.name for part in inner.fields] == ["key", "value"]

    @property
    def is_element(self) -> bool:
        return self.scope is not None and self.scope is self.parent

    @property
    def expected(self) -> pl.Expr:
        """Whether the record that would hold this field is there."""
        if self.parent is None or self.is_element:
            return pl.lit(True)
        return self.parent.column.is_not_null()

    def child(self, name: str) -> Field:
        if self.parent is None:
            return Field(name, self.children[name], pl.col(name), self)
        column = self.column.struct.field(name)
        return Field(f"{self.path}.{name}", self.children[name], column, self, self.scope)

    def item(self) -> Field:
        assert isinstance(self.dtype, pl.List)
        return Field(f"{self.path}[]", pl.Schema({"": self.dtype.inner})[""], pl.col(self.slot), self, self)

    def entry(self, side: str) -> Field:
        """A map's `key` or `value`."""
        part = self.item().child(side)
        return Field(self.path + ("{}" if side == "value" else "{key}"), part.dtype, part.column, self, self)

    @property
    def slot(self) -> str:
        """The column that holds the elements in this field's own scope. No Avro name looks like it."""
        return f"{self.path}[]"

    def blank(self) -> pl.DataFrame:
        """One row of nulls in this field's scope, to try an expression on."""
        record = self
        while record.parent is not None:
            record = record.parent
        element = {self.scope.slot: self.scope.item().dtype} if self.scope else {}
        return pl.DataFrame(schema=record.children | element).clear(1)

    def beneath(self) -> Iterator[Field]:
        """This field and all within it; what may be a map or an array comes in both spellings."""
        yield self
        inner = [self.child(name) for name in self.children]
        if isinstance(self.dtype, pl.List):
            inner.append(self.item())
        if self.is_map:
            inner += [self.entry("key"), self.entry("value")]
        for field in inner:
            yield from field.beneath()
