"""Schema resolution for a stored column, as `resolution.resolver` does it for one value."""

from functools import lru_cache
from typing import Any

from headrace.schemas.model.columns import Array, build, values_of
from headrace.schemas.model.resolution import Convert, resolver
from headrace.schemas.model.types import FieldError, Type

#: A stored column, and by row, why a value could not be made. What the column holds there is not to be used.
PartialColumn = tuple[Array, dict[int, FieldError]]


def resolved(writer: Type, reader: Type, column: Array) -> PartialColumn:
    """What `resolver` makes of each value. Python runs for each only if the two types' columns differ."""
    if (convert := _resolver(writer, reader)) is None:
        return column, {}
    values, errors = values_of(writer, column), {}
    for row, value in enumerate(values):
        try:
            values[row] = None if value is None else convert(value)
        except FieldError as error:
            values[row], errors[row] = None, error.with_traceback(None)
    return build(reader, values), errors


@lru_cache(maxsize=4096)
def _resolver(writer: Type, reader: Type) -> Convert | None:
    """A recursion's column is tied to its own type, so it is always made again."""
    recurs = any(node.target for node in reader.walk())
    return resolver(writer, reader) if recurs or _layout(writer) != _layout(reader) else None


def _layout(root: Type) -> list[Any]:
    return [
        (node.kind, str(node), node.size, node.symbols, node.added_symbols, [one.name for one in node.fields])
        for node in root.walk()
    ]
