"""JSON scalars as decoded values. Numbers arrive as int or Decimal, so no digit is lost on the way."""

import base64
import math
import re
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Decimal, InvalidOperation
from functools import partial
from typing import Any

from headrace.schemas.model.types import FieldError, Type, bounded, out_of_range, single, uuid_text

_NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_LONG_DIGITS = 19
# Narrower than `fromisoformat`, which takes any character after the date, and reads 12.5 as 12:00:00.5.
_CLOCK = r"\d\d(?::?\d\d(?::?\d\d(?:[.,](?P<fraction>\d+))?)?)?"
_TIME = re.compile(rf"(?=\d\d:){_CLOCK}", re.ASCII)
_MOMENT = re.compile(rf"\d{{4}}-?\d\d-?\d\d(?:[Tt ]{_CLOCK}(?:[Zz]| ?[+-]\d\d(?::?[0-5]\d)?)?)?", re.ASCII)
_EPOCH = datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=UTC)
_SECOND = timedelta(seconds=1)


def scalar_converter(node: Type, zone: tzinfo) -> Callable[[Any], Any]:
    """The function takes a JSON value other than null, and raises FieldError."""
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
        raise FieldError(node.path, "is not a number")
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
        raise FieldError(node.path, too_fine)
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
        raise FieldError(node.path, f"is neither ISO 8601 text nor a number of {node}")
    return _integer(node, value)


def _string(node: Type, value: Any) -> str:
    if type(value) is str:
        return value
    if type(value) is int:
        return str(value)
    raise FieldError(node.path, "is not text")


def _boolean(node: Type, value: Any) -> bool:
    if type(value) is bool:
        return value
    raise FieldError(node.path, "is not true or false")


def _enum(node: Type, value: Any) -> str:
    if type(value) is str and value in node.symbols:
        return value
    listed = ", ".join(node.symbols[:10]) + (", ..." if len(node.symbols) > 10 else "")
    raise FieldError(node.path, f"is not one of {listed}")


def _binary(node: Type, value: Any) -> bytes:
    try:
        data = base64.b64decode(value, validate=True)
    except (TypeError, ValueError):
        raise FieldError(node.path, "is not base64 text") from None
    if node.kind == "fixed" and len(data) != node.size:
        raise FieldError(node.path, f"is not {node.size} bytes in base64")
    return data


def _null(node: Type, value: Any) -> None:
    raise FieldError(node.path, "is not null")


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


def time_number(node: Type, text: str, zone: tzinfo) -> int:
    """The decoded value of ISO 8601 text, cut to the field's unit. With no offset, it is in `zone`."""
    moment, fraction = _parse(node, text)
    if node.logical == "date":
        if moment.time() != time():
            raise FieldError(node.path, "has a time of day, which a date cannot hold")
        return moment.toordinal() - _EPOCH.toordinal()
    if node.meaning == "timestamp":
        since = moment - _UTC_EPOCH if moment.tzinfo else moment - _EPOCH - _offset(node, moment, zone)
    elif moment.tzinfo:
        raise FieldError(node.path, f"has a UTC offset, which {node} cannot hold")
    else:
        since = moment - _EPOCH
    ticks = node.ticks
    return since // _SECOND * ticks + (int(fraction[:9].ljust(9, "0")) * ticks // 10**9 if fraction else 0)


def too_fine(node: Type) -> re.Pattern[str]:
    """Finds a fraction of which `time_number` cuts off a digit other than 0."""
    return re.compile(rf"[.,]\d{{{len(str(node.ticks)) - 1}}}0*[1-9]")


def _parse(node: Type, text: str) -> tuple[datetime, str | None]:
    of_day = node.meaning == "time"
    shape = (_TIME if of_day else _MOMENT).fullmatch(text)
    try:
        if shape and of_day:
            return datetime.combine(date(1970, 1, 1), time.fromisoformat(text)), shape["fraction"]
        if shape:
            return datetime.fromisoformat(text.upper()), shape["fraction"]
    except ValueError:
        raise FieldError(node.path, "is not on the calendar or the clock") from None
    example = "14:30:00" if of_day else "2024-03-01" if node.logical == "date" else "2024-03-01T14:30:00"
    raise FieldError(node.path, f"is not ISO 8601 text such as {example}")


def _offset(node: Type, local: datetime, zone: tzinfo) -> timedelta:
    if zone is UTC:
        return timedelta()
    before, after = (zone.utcoffset(local.replace(fold=fold)) or timedelta() for fold in (0, 1))
    if before != after:
        change = "skips" if before < after else "repeats"
        raise FieldError(node.path, f"is a time that the clock {change} in {zone}; give its UTC offset")
    return before
