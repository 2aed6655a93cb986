"""A schema with its personal values hashed or redacted, and the conversion of records to it."""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from headrace.schemas.format import MaskAction, RecordSchema
from headrace.schemas.model import columns
from headrace.schemas.model.columns import BINARY, TEXT, Array
from headrace.schemas.model.types import Type, holds_personal

#: Takes a column of bytes, and gives one of text, with the same nulls.
Hash = Callable[[Array], Array]

_CONTAINERS = ("record", "array", "map", "optional")


class Mask:
    """`hashed` are the personal paths that are hashed. All other personal paths are redacted to null."""

    def __init__(self, schema: RecordSchema, personal: Collection[str], hashed: Collection[str]) -> None:
        self._source, self.root, self._personal, self._hashed = schema, schema.root, personal, hashed
        #: The paths that can be hashed: single values, in no union, recursion or map with personal keys.
        self.hashable = set(self._hashed_paths(schema.root))
        self.actions = {node: self._action(node) for node in schema.root.walk()}

    @cached_property
    def schema(self) -> RecordSchema:
        """Only for one record type."""
        return self.plain_schema()

    def plain_schema(self) -> RecordSchema:
        """As the format writes it, from the types alone."""
        return self._source.format.masked_schema(self._source, self._action)

    def masked(self, column: Array, digest: Hash, node: Type | None = None) -> Array:
        """A stored column of the schema's records, or of a type in them, as one of the masked schema's."""
        action, node = self.actions[node or self.root], (node or self.root).present
        if action in ("keep", "redact"):
            return column if action == "keep" else pa.nulls(len(column), TEXT)
        if action == "hash":
            return digest(hashed_texts(node, column).view(BINARY))
        if node.kind == "record":
            fields = zip(node.fields, column.flatten(), strict=True)
            children = {field.name: self.masked(child, digest, field.type) for field, child in fields}
            return columns.struct_of(children, len(column), columns.nulls_of(column))
        offsets, items = columns.items_of(column)
        inner = self.masked(items if node.kind == "array" else items.field("value"), digest, node.inner)
        if node.kind == "map":
            inner = columns.struct_of({"key": items.field("key"), "value": inner}, len(items))
        return columns.list_of(offsets, inner, columns.nulls_of(column))

    def hashes(self, column: Array, node: Type | None = None) -> Any:
        """At most how many values are hashed in each row, as an array or as one number for all."""
        action, node = self.actions[node or self.root], (node or self.root).present
        if action != "descend":
            return int(action == "hash")
        if node.kind == "record":
            return sum(self.hashes(column.field(index), one.type) for index, one in enumerate(node.fields))
        offsets, items = columns.items_of(column)
        each = self.hashes(items if node.kind == "array" else items.field("value"), node.inner)
        return np.diff(np.append(0, np.broadcast_to(each, len(items)).cumsum())[offsets])

    def _action(self, node: Type) -> MaskAction:
        path, kind = node.path, node.present.kind
        if not holds_personal(path, self._personal) or node.kind == "null":
            return "keep"
        if kind not in _CONTAINERS:
            return "hash" if path in self._hashed and kind not in ("union", "recursion") else "redact"
        whole = path in self._personal and not holds_personal(path, set(self._hashed) - {path})
        return "redact" if whole or f"{path}{{key}}" in self._personal else "descend"

    def _hashed_paths(self, node: Type) -> Iterator[str]:
        if (action := self._action(node)) == "hash":
            yield node.path
        elif action == "descend":
            for child in node.children:
                yield from self._hashed_paths(child)


def hashed_texts(node: Type, column: Array) -> Array:
    """The text that is hashed. Users join on the hashes, so it must never change."""
    if node.kind in ("float", "double"):
        return pa.array([None if one is None else str(one) for one in column.to_pylist()], TEXT)
    if column.type == BINARY:
        return pl.Series(column).bin.encode("hex").to_arrow()
    if node.logical == "decimal":  # Arrow would write a small one with an exponent.
        return pl.Series(column).cast(pl.String).to_arrow()
    return pc.ascii_lower(column) if node.logical == "uuid" else column.cast(TEXT)
