"""The JSON that Headrace itself sends to a gate: for a producer, a file, a connector or a test."""

from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

from headrace.config.documents import suggestion
from headrace.contracts.stream import Stream
from headrace.core.errors import ConfigError
from headrace.kafka import headers as h
from headrace.schemas.model.types import NO_DEFAULT, Field


def type_named(stream: Stream, name: str | None) -> Stream:
    """The one of its types with that name, or with a record of it. For None, the whole stream."""
    if name is None:
        return stream
    named = {one.schema.name: one for one in stream.types} | {one.type_name: one for one in stream.types}
    if name not in named:
        hint = suggestion(name, named) or f"; it has {', '.join(one.type_name for one in stream.types)}"
        raise ConfigError(f"{stream.name} has no record type {name}{hint}")
    return named[name]


def require_sendable(stream: Stream) -> None:
    """A row with no place in the database's log would make the validated topic differ from the table."""
    if stream.pipeline.cdc:
        raise ConfigError(
            f"{stream.name} takes only Debezium's change events; write to its table, and the change follows"
        )


def type_headers(own: Stream) -> h.Headers:
    """Empty unless it is one of several types."""
    return [(h.TYPE, own.type_name.encode())] if own.is_member else []


def kept_nulls(stream: Stream) -> frozenset[str] | None:
    """The paths at which a missing value is sent as null. At any other it is left out. None means all.

    A JSON Schema may refuse null where it lets a property be absent, and a record of no named type must not
    have the fields of the others.
    """
    if not (stream.members or stream.schema.format.is_json):
        return None
    takes_null = stream.schema.format.json_keys
    fields = ((keys, one) for keys, one in _keyed_fields(stream) if takes_null(one)[1])
    return frozenset(
        ".".join(keys) for keys, one in fields if one.default is NO_DEFAULT or not stream.members
    )


def json_keys(stream: Stream) -> dict[str, tuple[str, ...]]:
    """By path, the keys that lead to each field of a JSON Schema. A key with `.` or `[` is not its name."""
    return {one.type.path: keys for keys, one in _keyed_fields(stream)}


def _keyed_fields(stream: Stream) -> list[tuple[tuple[str, ...], Field]]:
    """Those of a JSON Schema that lie outside any array or map."""
    keys_of, roots = stream.schema.format.json_keys, [one.schema.root for one in stream.types]
    found: list[tuple[tuple[str, ...], Field]] = [
        ((keys_of(one)[0][0],), one) for root in roots for one in root.fields
    ]
    for outer, field in found:  # The list grows.
        found += [((*outer, keys_of(one)[0][0]), one) for one in field.type.present.fields]
    return found if stream.schema.format.is_json else []


def with_zone(moment: datetime, name: str | None) -> datetime:
    """In that zone, or in UTC. It stays local if the clock skips or repeats it, or the offset has seconds."""
    early, late = (moment.replace(tzinfo=ZoneInfo(name) if name else UTC, fold=fold) for fold in (0, 1))
    return early if early.utcoffset() == late.utcoffset() and len(f"{early:%z}") == 5 else moment


def without_nulls(record: dict[str, Any], kept: Collection[str], stem: str = "") -> dict[str, Any]:
    """Also those of the records in it, but not those at the `kept` paths."""
    return {
        name: without_nulls(value, kept, f"{stem}{name}.") if type(value) is dict else value
        for name, value in record.items()
        if value is not None or stem + name in kept
    }
