"""Recognises Debezium's events, and finds the row that they change and its primary key."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from headrace.contracts.odcs.declared_types import optional
from headrace.ops.draft.heuristics import is_identifier, type_name, words
from headrace.ops.draft.json_inference import infer_record
from headrace.ops.draft.sources import DraftType
from headrace.schemas.debezium.decoder import ChangeDecoder
from headrace.schemas.debezium.logical import Annotation, column_path, inline_annotations
from headrace.schemas.debezium.records import ChangeBatch, SourceTable
from headrace.schemas.debezium.rows import (
    RowSchema,
    declared_row_schema,
    form_of,
    row_annotations,
    row_schema,
    row_type,
)
from headrace.schemas.envelope import Headers
from headrace.schemas.format import JsonOptions, RecordSchema, SchemaLookup
from headrace.schemas.model.json_data import parse_object
from headrace.schemas.model.types import Field, FieldError, Type, child_path, respelt
from headrace.schemas.reader_types import ReaderType

_SCALARS = {"int8": "long", "int16": "long", "int32": "long", "int64": "long", "boolean": "boolean"}
_SCALARS |= dict.fromkeys(("float", "double", "float32", "float64"), "double")
#: The years 1990 to 2099, in seconds.
_EARLIEST, _LATEST = 631_152_000, 4_102_444_800
#: Debezium writes an infinite timestamp as a number beyond this.
_INFINITE = 9 * 10**18
_UNTYPED = (
    "these events do not say what their numbers mean, so times are guessed from their size. Check each "
    "physicalType, and give a decimal that came as base64 one such as numeric(12,2)"
)


class ChangeSample:
    """A topic's values, none of them null."""

    def __init__(self, values: Sequence[bytes], headers: Sequence[Headers], lookup: SchemaLookup) -> None:
        self._values, self._headers, self._lookup = values, headers, lookup
        self._has_headers = any(name.startswith("__debezium.") for own in headers for name, _ in own or ())
        #: Remarks for the user.
        self.notes: list[str] = []

    def framed(self, writers: Sequence[RecordSchema]) -> DraftType | None:
        """By the first of those schemas that is Debezium's. None if none is."""
        for event in writers:
            source, names = event.root.at("source"), [one.name for one in event.root.fields]
            if self._is_change(
                names, [one.name for one in source.present.fields] if source else (), event.name
            ):
                with suppress(ValueError):
                    row = row_schema(event)
                    written = row_type(event.root, row.form or "flat") or row.root
                    return self._drafted(row, written, is_described=_has_names(event))
        return None

    def plain(self, stream: str) -> DraftType | None:
        """None unless most of the JSON objects are Debezium's."""
        documents = [_unwrapped(value) for value in self._values]
        records = [(schema, one) for schema, one in documents if one and form_of(one) in ("envelope", "flat")]
        changes = [
            (schema, one)
            for schema, one in records
            for source in [one.get("source")]
            if self._is_change(one, source if isinstance(source, dict) else (), str(schema.get("name")))
        ]
        if 2 * len(changes) <= len(records):
            return None
        schema, last = changes[-1]
        form, name = form_of(last), type_name(stream)
        if written := row_type(_connect_type(schema, ""), form) if schema else None:
            annotations = row_annotations(inline_annotations(schema), form)
            return self._drafted(declared_row_schema(replace(written, name=name), annotations), written, True)
        events = [one for _, one in changes if form_of(one) == form]
        sides = ([one.get(side) for one in events] for side in ("after", "before"))
        rows = events if form == "flat" else next(filter(any, sides), [])
        written = infer_record([one for one in rows if isinstance(one, dict)], name)
        return self._drafted(declared_row_schema(written, {}), written, is_described=False)

    def _is_change(self, fields: Any, source: Any, name: str) -> bool:
        """A flat row is known by the connector's headers, the transform's fields, or its schema's name."""
        if (form := form_of(fields)) == "envelope":
            return "connector" in source
        is_marked = self._has_headers or bool({"__op", "__deleted"} & set(fields)) or name.endswith(".Value")
        return form == "flat" and is_marked

    def _drafted(self, row: RowSchema, written: Type, is_described: bool) -> DraftType:
        """`written` is the row's type as the events have it."""
        keys: dict[str, dict[str, Any]] = dict(_physical_types(row)) if row.form is None else {}
        decoded = self._decoded(row)
        if not is_described and decoded:
            keys |= _guessed_times(decoded)
            self.notes.append(_UNTYPED)
        for one in (one for one in written.fields if not one.type.nullable and one.type.kind != "union"):
            keys.setdefault(respelt(one.name), {})["required"] = True
        return DraftType(row, [decoded] if decoded else [], properties=keys)

    def _decoded(self, row: RowSchema) -> ChangeBatch | None:
        own, is_json = ReaderType(row.name, row, 0, JsonOptions()), row.form is None
        table = SourceTable(row, (), "__debezium_unavailable_value", "")
        decoder = ChangeDecoder(table, own, self._lookup, always_json=is_json, unframed=is_json)
        return decoder.decode(self._values, self._headers) if self._values else None


def key_fields(keys: Sequence[Any]) -> tuple[str, ...]:
    """The fields that most keys have. A key is bytes, or the JSON value of one that was framed."""

    def names(key: Any) -> tuple[str, ...]:
        if not isinstance(key, bytes):
            return tuple(key) if isinstance(key, dict) else ()
        if key.startswith(b"Struct{"):  # Connect's StringConverter.
            return tuple(re.findall(r"(?:^Struct\{|,)(\w+)=", key.decode(errors="replace")))
        return tuple(_unwrapped(key)[1])

    counts = Counter(found for key in keys if key is not None and (found := names(key)) != ("serverName",))
    return tuple(map(respelt, counts.most_common(1)[0][0])) if counts else ()


def _unwrapped(value: bytes) -> tuple[dict[str, Any], dict[str, Any]]:
    """The wrapper's schema and the record, each empty if there is none."""
    try:
        document = parse_object(value)
    except FieldError:
        return {}, {}
    is_wrapped = document.keys() == {"schema", "payload"}
    schema, record = (document["schema"], document["payload"]) if is_wrapped else ({}, document)
    return schema if isinstance(schema, dict) else {}, record if isinstance(record, dict) else {}


def _connect_type(schema: Any, path: str) -> Type:
    match schema:
        case {"type": "struct", "fields": list(fields)}:
            named = {str(one.get("field")): one for one in fields if isinstance(one, dict)}
            columns = (Field(name, _connect_type(one, child_path(path, name))) for name, one in named.items())
            node = Type("record", path, type_name(path), fields=tuple(columns))
        case {"type": "array", "items": items}:
            node = Type("array", path, members=(_connect_type(items, path + "[]"),))
        case {"type": "map", "keys": {"type": "string"}, "values": values}:
            node = Type("map", path, members=(_connect_type(values, path + "{}"),))
        case {"type": str(kind)} if kind != "map":
            node = Type(_SCALARS.get(kind, "string"), path)
        case _:
            return optional(Type("string", path, is_text=True))
    return optional(node) if schema.get("optional") and path else node


def _has_names(event: RecordSchema) -> bool:
    """Whether the converter keeps the names of Connect's types. Each of Debezium's schemas has a name."""
    named = event.format.annotated_paths(event, lambda one: "connect.name" in one or "connect.index" in one)
    return bool(named)


def _physical_types(row: RowSchema) -> Iterator[tuple[str, dict[str, Any]]]:
    """What a contract must say of the row's columns, where there is no schema file."""
    for node in (one for one in row.root.walk() if one.logical not in ("", "date")):
        note = row.declared.get(column_path(node.path), Annotation(spelling="string"))
        if node.logical == "decimal":
            yield node.path, {"physicalType": f"decimal({node.precision},{node.scale})"}
        elif note.spelling != "string":
            yield node.path, {"physicalType": note.logical}


def _guessed_times(decoded: ChangeBatch) -> Iterator[tuple[str, dict[str, Any]]]:
    """The integer columns that hold timestamps or dates, by Debezium's default units."""
    for column in decoded.frame:
        if not column.dtype.is_integer() or is_identifier(column.name):
            continue
        if (values := column.filter((column != 0) & column.is_between(-_INFINITE, _INFINITE))).is_empty():
            continue
        for unit, ticks in ("millis", 10**3), ("micros", 10**6):
            if values.is_between(_EARLIEST * ticks, _LATEST * ticks).all():
                yield column.name, {"logicalType": "timestamp", "physicalType": f"local-timestamp-{unit}"}
        if {"date", "dob", "birthday"} & set(words(column.name)) and values.is_between(-36_500, 47_500).all():
            yield column.name, {"logicalType": "date"}
