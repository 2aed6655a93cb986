"""Dates, times and timestamps from ISO 8601 text."""

import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo

from headrace.schemas.types import Misfit, Type

# Narrower than `fromisoformat`, which takes any character after the date, and reads 12.5 as 12:00:00.5.
_CLOCK = r"\d\d(?::?\d\d(?::?\d\d(?:[.,](?P<fraction>\d+))?)?)?"
_TIME = re.compile(rf"(?=\d\d:){_CLOCK}", re.ASCII)
_MOMENT = re.compile(rf"\d{{4}}-?\d\d-?\d\d(?:[Tt ]{_CLOCK}(?:[Zz]| ?[+-]\d\d(?::?[0-5]\d)?)?)?", re.ASCII)
_EPOCH = datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=UTC)
_SECOND = timedelta(seconds=1)


def time_number(node: Type, text: str, zone: tzinfo) -> int:
    """The Avro number for `text`, cut to the field's unit. A timestamp with no offset is in `zone`."""
    moment, fraction = _parse(node, text)
    if node.logical == "date":
        if moment.time() != time():
            raise Misfit(node.path, "has a time of day, which a date cannot hold")
        return moment.toordinal() - _EPOCH.toordinal()
    if node.meaning == "timestamp":
        since = moment - _UTC_EPOCH if moment.tzinfo else moment - _EPOCH - _offset(node, moment, zone)
    elif moment.tzinfo:
        raise Misfit(node.path, f"has a UTC offset, which {node} cannot hold")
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
        raise Misfit(node.path, "is not on the calendar or the clock") from None
    example = "14:30:00" if of_day else "2024-03-01" if node.logical == "date" else "2024-03-01T14:30:00"
    raise Misfit(node.path, f"is not ISO 8601 text such as {example}")


def _offset(node: Type, local: datetime, zone: tzinfo) -> timedelta:
    if zone is UTC:
        return timedelta()
    before, after = (zone.utcoffset(local.replace(fold=fold)) or timedelta() for fold in (0, 1))
    if before != after:
        change = "skips" if before < after else "repeats"
        raise Misfit(node.path, f"is a time that the clock {change} in {zone}; give its UTC offset")
    return before
