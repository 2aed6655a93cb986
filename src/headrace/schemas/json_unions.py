"""Which branches of a union a plain JSON value may belong to, best first."""

from decimal import Decimal
from typing import Any

from headrace.schemas.columns import branch_columns
from headrace.schemas.matching import unrolled
from headrace.schemas.types import Type

_TIMES = ("date", "time", "timestamp", "local-timestamp")
_PREFERRED: dict[type, tuple[str, ...]] = {
    bool: ("boolean",),
    int: ("int", "long", "decimal", *_TIMES, "double", "float", "string"),
    Decimal: ("decimal", "double", "float", "int", "long", *_TIMES),
    str: ("enum", "uuid", *_TIMES, "string", "decimal", "int", "long", "double", "float", "fixed", "bytes"),
    list: ("array",),
    dict: ("record", "map"),
}


def candidates(union: Type) -> dict[type, list[int]]:
    """Indices of branches, by the Python type of the JSON value."""
    sorts = [branch.meaning or branch.kind for branch in map(unrolled, union.members)]
    return {
        json_type: [index for wanted in preferred for index, sort in enumerate(sorts) if sort == wanted]
        for json_type, preferred in _PREFERRED.items()
    }


def wrappers(union: Type) -> dict[str, int]:
    """The keys by which Avro's own JSON names a branch, but for those that plain JSON could mean as data."""
    branches = [unrolled(branch) for branch in union.members]
    if any(branch.kind == "map" for branch in branches):
        return {}
    fields = {field.name for branch in branches for field in branch.fields}
    keys = {branch.name or branch.kind: index for index, branch in branch_columns(union).values()}
    return {key: index for key, index in keys.items() if key not in fields}


def unwrapped(value: Any, keys: dict[str, int]) -> tuple[int, Any] | None:
    if type(value) is dict and len(value) == 1:
        [(key, inner)] = value.items()
        if key in keys and inner is not None:
            return keys[key], inner
    return None
