"""A field's default, from Avro's JSON spelling to a decoded value."""

import uuid
from contextlib import suppress
from typing import Any

from headrace.schemas.scalars import bounded, single, uuid_text
from headrace.schemas.types import NO_DEFAULT, Misfit, Type


def default_value(node: Type, default: Any) -> Any:
    """Raises Misfit if the type cannot hold it, or if it recurs: such a default may contain itself."""
    match node.kind, default:
        case ("null", None) | ("boolean", bool()):
            return default
        case "int" | "long", int():
            return bounded(node, int(default))
        case "float" | "double", int() | float() | "NaN" | "Infinity" | "-Infinity":
            return single(float(default)) if node.kind == "float" else float(default)
        case "string", str():
            return uuid_text(node, default) if node.logical else default
        case "enum", str() if default in node.symbols:
            return default
        case "bytes" | "fixed", str() if max(default, default="") <= "\xff":
            return _binary(node, default.encode("latin-1"))
        case "array", list():
            return [default_value(node.inner, item) for item in default]
        case "map", dict():
            return {key: default_value(node.inner, item) for key, item in default.items()}
        case "record", dict() if all(f.name in default or f.default is not NO_DEFAULT for f in node.fields):
            given = {f.name: default_value(f.type, default[f.name]) for f in node.fields if f.name in default}
            return {field.name: field.default for field in node.fields} | given
        case "optional" | "union", _:
            return _branch(node, default)
    raise Misfit(node.path, f"is not {node}")


def _branch(node: Type, default: Any) -> Any:
    for index, branch in enumerate(node.members):
        with suppress(Misfit):
            value = default_value(branch, default)
            return (index, value) if node.kind == "union" and value is not None else value
    raise Misfit(node.path, f"is not {node}")


def _binary(node: Type, data: bytes) -> Any:
    if node.kind == "fixed" and len(data) != node.size:
        raise Misfit(node.path, f"is not {node.size} bytes long")
    if node.logical == "decimal":
        return bounded(node, int.from_bytes(data, signed=True))
    return str(uuid.UUID(bytes=data)) if node.logical else data
