"""Writes a record of Python values as JSON for the gate, and finds the values that JSON would distort."""

import math
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np

from headrace.schemas.model.types import MAX_DEPTH, Type, unrolled
from headrace.schemas.model.violations import Violation


def _builtin(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"a value of the class {type(value).__name__} cannot be written")


_ENCODER = msgspec.json.Encoder(decimal_format="number", enc_hook=_builtin)


def as_json(root: Type, record: object) -> tuple[bytes, list[Violation]]:
    """The JSON, empty if it cannot be written, and the violations that the gate could not see in it."""
    try:
        return _ENCODER.encode(record), list(dict.fromkeys(_misreadings([root], record, 0)))
    except (UnicodeEncodeError, RecursionError):
        return b"", [Violation("type", "", "the record holds itself, or text that is not Unicode")]
    except TypeError as error:
        return b"", [Violation("type", "", str(error))]


def _misreadings(nodes: list[Type], value: Any, depth: int) -> Iterator[Violation]:
    """JSON has null for NaN, and text for bytes. `nodes` are the types that the value may be meant for."""
    if not nodes or depth > MAX_DEPTH:
        return
    types = [unrolled(branch) for node in nodes for branch in node.branches]
    if isinstance(value, Mapping):
        for key, item in value.items():
            fields = [f.type for one in types for f in one.fields if key == f.name or key in f.aliases]
            yield from _misreadings(fields + _inside(types, "map"), item, depth + 1)
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from _misreadings(_inside(types, "array"), item, depth + 1)
    elif message := _misreading(types, value):
        yield Violation("type", nodes[0].path, message)


def _inside(types: list[Type], kind: str) -> list[Type]:
    return [one.inner for one in types if one.kind == kind]


def _misreading(types: list[Type], value: object) -> str | None:
    if isinstance(value, float | np.floating | Decimal) and not math.isfinite(value):
        return "the value is not a finite number; send None for one that is missing"
    if not isinstance(value, bytes | bytearray | str):
        return None
    binary = [one.kind in ("bytes", "fixed") and not one.logical for one in types if one.kind != "null"]
    if isinstance(value, str):
        return "the value is text, and the field takes bytes" if binary and all(binary) else None
    if any(one.kind == "string" and not one.logical for one in types) or not any(binary):
        return "the value is bytes, which would be read as text; decode it"
    return None
