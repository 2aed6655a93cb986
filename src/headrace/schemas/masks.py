"""A schema with its personal values hashed or redacted, and the conversion of records to it."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from headrace.schemas.format import MaskAction, RecordSchema
from headrace.schemas.model.resolution import Convert
from headrace.schemas.model.types import Type, decimal_text, holds_personal

Hash = Callable[[bytes], str]

_CONTAINERS = ("record", "array", "map", "optional")


class Mask:
    """`hashed` are the personal paths that are hashed. All other personal paths are redacted to null."""

    def __init__(self, schema: RecordSchema, personal: Collection[str], hashed: Collection[str]) -> None:
        self._root, self._personal, self._hashed = schema.root, personal, hashed
        #: The paths that can be hashed: single values, in no union, recursion or map with personal keys.
        self.hashable = set(self._hashed_paths(schema.root))
        self.schema = schema.format.masked_schema(schema, self._action)

    def converter(self, digest: Hash) -> Convert:
        """A function from a decoded record to a decoded record of the masked schema."""
        return self._converter(self._root, digest)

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

    def _converter(self, node: Type, digest: Hash) -> Convert:
        match self._action(node), node.kind:
            case "keep", _:
                return lambda value: value
            case "redact", _:
                return lambda value: None
            case "hash", _:
                scalar = node.present
                return lambda value: None if value is None else digest(_text(scalar, value).encode())
            case _, "record":
                fields = [(field.name, self._converter(field.type, digest)) for field in node.fields]
                return lambda record: {name: convert(record[name]) for name, convert in fields}
        inner = self._converter(node.inner, digest)
        if node.kind == "array":
            return lambda items: list(map(inner, items))
        if node.kind == "map":
            return lambda items: {key: inner(item) for key, item in items.items()}
        return lambda value: None if value is None else inner(value)


def _text(node: Type, value: Any) -> str:
    """The text that is hashed. Users join on the hashes, so it must never change."""
    if node.logical == "decimal":
        return decimal_text(value, node.scale)
    if isinstance(value, bytes):
        return value.hex()
    return str(value).lower() if node.logical == "uuid" or isinstance(value, bool) else str(value)
