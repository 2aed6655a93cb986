"""An event with other values in its row, each spelt as the event spells that column."""

import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import date, datetime, timedelta
from decimal import Context, Decimal
from typing import Any

import msgspec

from headrace.schemas.debezium.connect_limits import NO_PLACE, NOT_NULL, check_value, members_of
from headrace.schemas.debezium.logical import Annotation, Annotations, column_path
from headrace.schemas.debezium.rows import EventWriter, json_key, row_type
from headrace.schemas.model.json_data import parse_object
from headrace.schemas.model.types import FieldError, Type, bounded, decimal_text

_encode = msgspec.json.Encoder(decimal_format="number").encode
_EXACT = Context(prec=200)


def rewritten(
    writer: EventWriter, row: Type, value: bytes, columns: Mapping[str, Any], declared: Any
) -> bytes:
    """`columns` has decoded values of the `row`'s fields, and `declared` any schema. Raises FieldError."""
    is_json = writer.schema.format.is_json
    whole = event = parse_object(value[writer.start :]) if is_json else writer.codec.read(value)
    if is_json and set(whole) == {"schema", "payload"}:
        event, declared = whole["payload"], whole["schema"]
    old = event.get("after") if writer.form == "envelope" else event if writer.form == "flat" else None
    if not isinstance(old, dict):
        raise FieldError("", "has no row to change")
    wire = None if is_json else row_type(writer.schema.root, writer.form)
    new = _fields(row, wire, columns, old, writer.annotations)
    of_row = members_of(declared).get("after") if writer.form == "envelope" else declared
    check_value(of_row, "", {name: one for name, one in new.items() if one != old.get(name)})
    old |= new
    return value[: writer.start] + (_encode(whole) if is_json else writer.codec.write(whole))


def _fields(
    own: Type, wire: Type | None, new: Mapping[str, Any], old: Any, notes: Annotations
) -> dict[str, Any]:
    made = {}
    for one in (one for one in own.fields if one.name in new):
        key, written = one.name if wire else json_key(one), wire and wire.at(one.name)
        if wire and not written:
            raise FieldError(one.type.path, NO_PLACE)
        made[key] = _spelt(one.type.present, written, new[one.name], (old or {}).get(key), notes)
    return made


def _spelt(own: Type, wire: Type | None, new: Any, old: Any, notes: Annotations) -> Any:
    """With no `wire` the event is JSON, in which the `old` value shows how to spell the new one."""
    if new is None:
        if wire and not wire.nullable:
            raise FieldError(own.path, NOT_NULL)
        return None
    wire, note = wire and wire.present, notes.get(column_path(own.path), Annotation())
    if own.kind == "record":
        kept = old if isinstance(old, dict) else {}
        return kept | _fields(own, wire, new, kept, notes)
    if own.kind in ("array", "map"):
        inner, sample = (
            (own.inner.present, wire and wire.inner),
            old[0] if isinstance(old, list) and old else None,
        )
        if own.kind == "map":
            return {key: _spelt(*inner, one, None, notes) for key, one in new.items()}
        return [_spelt(*inner, one, sample, notes) for one in new]
    wire = wire and replace(wire, path=own.path)  # An error names the column as the row does.
    if own.logical == "decimal" or (
        own.kind == "double" and (note.logical == "decimal" or not wire or wire.kind == "string")
    ):
        return _number(
            own, wire, Decimal(decimal_text(new, own.scale) if own.logical else repr(new)), old, note
        )
    if own.logical not in ("", "uuid"):
        is_text = wire.kind == "string" if wire else isinstance(old, str) or bool(note.spelling)
        new = (
            _time_text(own, new)
            if is_text
            else new * Type("long", "", logical=note.logical).ticks // own.ticks
        )
    if wire and wire.kind in ("int", "long"):
        return bounded(wire, new)
    try:
        return msgspec.json.decode(new, type=msgspec.Raw) if own.is_text else new
    except (ValueError, RecursionError):
        raise FieldError(own.path, "has no declared type, so its value must be JSON text") from None


def _number(own: Type, wire: Type | None, number: Decimal, old: Any, note: Annotation) -> Any:
    is_digits = note.spelling == "string" or (
        not note.spelling and isinstance(old, str) and re.fullmatch(r"[-\d.]+", old)
    )
    kind = "string" if is_digits else "bytes" if note.logical == "decimal" else "double"
    kind = "record" if isinstance(old, dict) else "double" if isinstance(old, int | Decimal) else kind
    kind = wire.kind if wire else "record" if kind == "bytes" and note.scale is None else kind
    if kind in ("string", "float", "double") or not number.is_finite():
        return (
            f"{number:f}"
            if kind == "string" or not (wire or number.is_finite())
            else float(number)
            if wire
            else number
        )
    scale = -int(number.normalize(_EXACT).as_tuple().exponent) if kind == "record" else note.scale or 0
    if (unscaled := number.scaleb(scale, _EXACT)) != int(unscaled):
        raise FieldError(own.path, f"has more than the column's {scale} decimal places")
    if wire and (wire.logical or kind in ("int", "long")):
        return bounded(wire, int(unscaled))
    data = int(unscaled).to_bytes(int(unscaled + (unscaled < 0)).bit_length() // 8 + 1, signed=True)
    return (old or {}) | {"scale": scale, "value": data} if kind == "record" else data


def _time_text(own: Type, number: int) -> str:
    if own.logical == "date":
        return f"{date(1970, 1, 1) + timedelta(days=number)}Z"
    moment = datetime(1970, 1, 1) + timedelta(microseconds=number)
    return f"{(moment.time() if own.meaning == 'time' else moment).isoformat()}Z"
