"""A schema with its personal values hashed or redacted, and the conversion of records to it."""

from collections.abc import Callable, Collection, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from headrace.schemas.format import MaskAction, RecordSchema
from headrace.schemas.model import columns
from headrace.schemas.model.columns import BINARY, TEXT, Array
from headrace.schemas.model.types import Type, decimal_text, holds_personal

Hash = Callable[[bytes], str]

_CONTAINERS = ("record", "array", "map", "optional")


class Mask:
    """`hashed` are the personal paths that are hashed. All other personal paths are redacted to null."""

    def __init__(self, schema: RecordSchema, personal: Collection[str], hashed: Collection[str]) -> None:
        self._root, self._personal, self._hashed = schema.root, personal, hashed
        #: The paths that can be hashed: single values, in no union, recursion or map with personal keys.
        self.hashable = set(self._hashed_paths(schema.root))
        self._actions = {node: self._action(node) for node in schema.root.walk()}
        self.schema = schema.format.masked_schema(schema, self._action)

    def masked(self, column: Array, digest: Hash, node: Type | None = None) -> Array:
        """A stored column of the schema's records, or of a type in them, as one of the masked schema's."""
        action, node = self._actions[node or self._root], (node or self._root).present
        if action in ("keep", "redact"):
            return column if action == "keep" else pa.nulls(len(column), TEXT)
        if action == "hash":
            coded = column.dictionary_encode()
            return pa.array(list(map(digest, _texts(node, coded.dictionary))), TEXT).take(coded.indices)
        if node.kind == "record":
            fields = zip(node.fields, column.flatten(), strict=True)
            children = {field.name: self.masked(child, digest, field.type) for field, child in fields}
            return columns.struct_of(children, len(column), columns.nulls_of(column))
        offsets, items = columns.items_of(column)
        inner = self.masked(items if node.kind == "array" else items.field("value"), digest, node.inner)
        if node.kind == "map":
            inner = columns.struct_of({"key": items.field("key"), "value": inner}, len(items))
        return columns.list_of(offsets, inner, columns.nulls_of(column))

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


def _texts(node: Type, column: Array) -> list[bytes]:
    """What is hashed, for a column with no null. Users join on the hashes, so it must never change."""
    if node.logical == "decimal":
        return [decimal_text(value, node.scale).encode() for value in columns.values_of(node, column)]
    if column.type == BINARY or node.kind in ("float", "double"):
        return [
            text.encode() for text in map(bytes.hex if column.type == BINARY else str, column.to_pylist())
        ]
    texts = pc.ascii_lower(column) if node.logical == "uuid" else column.cast(TEXT)
    return list(texts.view(BINARY).to_numpy(zero_copy_only=False))
