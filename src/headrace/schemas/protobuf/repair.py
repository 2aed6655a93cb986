"""Keeps in a repaired message what columns do not hold: unknown fields, nanoseconds and partial dates."""

from collections.abc import Sequence
from copy import copy
from typing import Any

from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from headrace.schemas.format import RecordSchema
from headrace.schemas.protobuf.messages import descriptor_of
from headrace.schemas.protobuf.parsing import is_map


def repaired(schema: RecordSchema, original: bytes, written: bytes, paths: Sequence[str]) -> bytes | None:
    """The original with the fields at `paths` as in `written`. None if that is not a message."""
    parse = GetMessageClass(descriptor_of(schema)).FromString
    try:
        result, new = parse(original), parse(written)
    except DecodeError:
        return None
    for path in paths:
        *outer, name = [schema.parsed.name] * schema.in_union + path.split(".")
        holder, source = result, new
        for step in outer:
            holder, source = getattr(holder, step), getattr(source, step)
        source = _only(source, name)
        _carry_inside(holder, source)
        holder.ClearField(name)
        holder.MergeFrom(source)
    return bytes(result.SerializePartialToString())


def _only(message: Any, name: str | None) -> Any:
    """A copy with no declared field but that one."""
    kept = copy(message)
    for field, _ in message.ListFields():
        if field.name != name and not field.is_extension:
            kept.ClearField(field.name)
    return kept


def _carry(old: Any, new: Any) -> None:
    """Gives a message the unknown fields of the one that it replaces, at any depth."""
    _carry_inside(old, new)
    new.MergeFrom(_only(old, None))
    for field, value in old.ListFields():  # A column has no date that lacks a part.
        if field.message_type and field.message_type.full_name == "google.type.Date":
            if field.is_repeated:
                getattr(new, field.name).extend(filter(_is_partial, value))
            elif _is_partial(value) and not _is_set(new, field):
                getattr(new, field.name).CopyFrom(value)
    if (
        new.DESCRIPTOR.full_name == "google.protobuf.Timestamp"
        and old.ToMicroseconds() == new.ToMicroseconds()
    ):
        new.nanos = old.nanos


def _is_partial(date: Any) -> bool:
    return not (date.year and date.day)


def _is_set(message: Any, field: Any) -> bool:
    return bool(message.HasField((field.containing_oneof or field).name))


def _carry_inside(old: Any, new: Any) -> None:
    for field, value in new.ListFields():
        before = getattr(old, field.name)
        if is_map(field):
            holds_messages = field.message_type.fields_by_name["value"].message_type
            pairs = [(before[key], value[key]) for key in value if holds_messages and key in before]
        elif field.message_type:
            pairs = _paired(before, value) if field.is_repeated else [(before, value)]
        else:
            continue
        for pair in pairs:
            _carry(*pair)


def _paired(old: Sequence[Any], new: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Each new item with an equal old one. If as many of each are left, those pair in order."""
    unused: dict[bytes, list[int]] = {}
    for at in reversed(range(len(old))):
        unused.setdefault(_known(old[at]), []).append(at)
    places = [equal.pop() if (equal := unused.get(_known(item))) else None for item in new]
    if len(left := sorted(at for each in unused.values() for at in each)) == places.count(None):
        edited = iter(left)
        places = [next(edited) if at is None else at for at in places]
    return [(old[at], item) for at, item in zip(places, new, strict=True) if at is not None]


def _known(message: Any) -> bytes:
    (known := copy(message)).DiscardUnknownFields()
    return bytes(known.SerializePartialToString(deterministic=True))
