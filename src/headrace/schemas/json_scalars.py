"""JSON scalars as decoded values. Numbers arrive as int or Decimal, so no digit is lost on the way."""

import base64
import math
import re
from collections.abc import Callable
from datetime import tzinfo
from decimal import Decimal, InvalidOperation
from functools import partial
from typing import Any

from headrace.schemas.json_times import time_number
from headrace.schemas.scalars import bounded, out_of_range, single, uuid_text
from headrace.schemas.types import Misfit, Type

_NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_LONG_DIGITS = 19


def scalar_converter(node: Type, zone: tzinfo) -> Callable[[Any], Any]:
    """The function takes a JSON value other than null, and raises Misfit."""
    if node.logical == "decimal":
        return partial(_decimal, node)
    if node.logical == "uuid":
        return lambda value: uuid_text(node, value if type(value) is str else "")
    if node.logical:
        return partial(_temporal, node, zone)
    return partial(_BY_KIND[node.kind], node)


def _number(node: Type, value: Any) -> Decimal:
    if type(value) is Decimal:
        return value
    if type(value) is not int and not (type(value) is str and _NUMBER.fullmatch(value)):
        raise Misfit(node.path, "is not a number")
    try:
        return Decimal(value)
    except InvalidOperation:
        raise out_of_range(node) from None


def _scaled(node: Type, number: Decimal, digits: int, too_fine: str) -> int:
    """The number times ten to the type's scale. Sizes come first, since 1e999999999 is cheap to send."""
    if not number:
        return 0
    magnitude = number.adjusted() + node.scale
    if magnitude >= digits:
        raise out_of_range(node)
    sign, figures, _ = number.as_tuple()
    if magnitude < 0 or any(figures[magnitude + 1 :]):
        raise Misfit(node.path, too_fine)
    kept = figures[: magnitude + 1]
    return bounded(node, int(Decimal((sign, kept, magnitude + 1 - len(kept)))))


def _integer(node: Type, value: Any) -> int:
    if type(value) is int:
        return bounded(node, value)
    return _scaled(node, _number(node, value), _LONG_DIGITS, "is not a whole number")


def _decimal(node: Type, value: Any) -> int:
    return _scaled(node, _number(node, value), node.precision, f"has more than {node.scale} decimal places")


def _real(node: Type, value: Any) -> float:
    number = float(_number(node, value))
    number = single(number) if node.kind == "float" else number
    if math.isinf(number):
        raise out_of_range(node)
    return number


def _temporal(node: Type, zone: tzinfo, value: Any) -> int:
    if type(value) is str:
        return bounded(node, time_number(node, value, zone))
    if type(value) not in (int, Decimal):
        raise Misfit(node.path, f"is neither ISO 8601 text nor a number of {node}")
    return _integer(node, value)


def _string(node: Type, value: Any) -> str:
    if type(value) is str:
        return value
    if type(value) is int:
        return str(value)
    raise Misfit(node.path, "is not text")


def _boolean(node: Type, value: Any) -> bool:
    if type(value) is bool:
        return value
    raise Misfit(node.path, "is not true or false")


def _enum(node: Type, value: Any) -> str:
    if type(value) is str and value in node.symbols:
        return value
    listed = ", ".join(node.symbols[:10]) + (", ..." if len(node.symbols) > 10 else "")
    raise Misfit(node.path, f"is not one of {listed}")


def _binary(node: Type, value: Any) -> bytes:
    try:
        data = base64.b64decode(value, validate=True)
    except (TypeError, ValueError):
        raise Misfit(node.path, "is not base64 text") from None
    if node.kind == "fixed" and len(data) != node.size:
        raise Misfit(node.path, f"is not {node.size} bytes in base64")
    return data


def _null(node: Type, value: Any) -> None:
    raise Misfit(node.path, "is not null")


_BY_KIND: dict[str, Callable[[Type, Any], Any]] = {
    "null": _null,
    "boolean": _boolean,
    "int": _integer,
    "long": _integer,
    "float": _real,
    "double": _real,
    "string": _string,
    "enum": _enum,
    "bytes": _binary,
    "fixed": _binary,
}
