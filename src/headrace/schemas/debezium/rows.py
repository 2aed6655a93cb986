"""The schema of a table's row: from the schema of its change events, or from the contract alone."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from headrace.schemas.debezium.logical import Annotation, Annotations, annotations_of, column_path
from headrace.schemas.format import Codec, RecordSchema
from headrace.schemas.model.types import COLUMN_DIGITS, Field, Type, child_path, respelt
from headrace.schemas.supported import format_of_file

Form = Literal["envelope", "flat", "heartbeat", "other", "tombstone"]
#: The fields of `source` that place an event in its log.
_POSITION_FIELDS = ("lsn", "file", "pos", "row", "snapshot", "ts_ms")
#: With the other usual ones, since JSON is read sooner by a schema that lists its keys.
_SOURCE_FIELDS = (
    *_POSITION_FIELDS,
    *("version", "connector", "name", "db", "sequence", "ts_us", "ts_ns", "schema", "table"),
    *("txId", "xmin", "origin", "origin_lsn", "server_id", "gtid", "thread", "query"),
)
#: The scale of a column whose values each have their own. Only a column this fine may round a value.
FINEST_SCALE = 18
_TIMES = {"ts_ms", "ts_us", "ts_ns"}
_MARKERS = ({"status", "id", "event_count", "data_collections"}, {"source", "databaseName", "ddl"})


@dataclass(frozen=True)
class RowSchema(RecordSchema):
    """Its types are the row's, and what is registered is the event's. Only `event` has a codec."""

    event: RecordSchema = field(kw_only=True, repr=False)
    #: None for plain JSON, in which each record may have either.
    form: Form | None = field(kw_only=True)
    #: What the contract says of columns, for events that do not say it themselves.
    declared: Annotations = field(kw_only=True, repr=False, compare=False)

    def codec(self, start: int = 0) -> Codec:
        raise TypeError("rows are read from their events; use the stream's wire_schema")

    def event_paths(self, path: str) -> tuple[str, ...]:
        """Where an event has a path of the row."""
        sides = {"envelope": ("before", "after"), "flat": ("",)}.get(self.form or "", ("before", "after", ""))
        return tuple(child_path(side, path) for side in sides)

    def row_path(self, path: str) -> str | None:
        """The row's path for one of `event`, if it lies in the row."""
        side, _, rest = path.partition(".")
        return path if self.form != "envelope" else rest if side in ("before", "after") else None

    @cached_property
    def json_schemas(self) -> dict[Form, RecordSchema]:
        """What JSON events are read by. Values that have several spellings are taken as JSON text."""
        row, anything = _spelling(self.root), dict[str, Any]
        added = [f"__{one}" for name in _POSITION_FIELDS for one in (name, f"source_{name}")]
        source = {"type": "object", "properties": dict.fromkeys(_SOURCE_FIELDS, anything())}
        rest = {"source": source, "op": {"type": "string"}} | dict.fromkeys(
            [*sorted(_TIMES), "transaction"], anything()
        )
        properties: dict[Form, Any] = {
            "envelope": {"before": row, "after": row, **rest},
            "flat": dict.fromkeys(("__op", "__deleted", *added), anything()) | row["properties"],
            "heartbeat": {"ts_ms": {}},
            "other": {"ts_ms": {}},
        }
        parse = format_of_file(".json").parse
        return {
            one: parse(json.dumps({"type": "object", "properties": properties[one]})) for one in properties
        }


class EventWriter(NamedTuple):
    """How some events are read: by `codec`, as records of `schema` from `start` on."""

    form: Form
    schema: RecordSchema
    start: int
    codec: Codec
    #: By path in the row.
    annotations: Annotations
    #: The columns that it has and the row lacks. JSON tells them record by record.
    unknown: tuple[str, ...] = ()


def json_key(column: Field) -> str:
    return column.aliases[0] if column.aliases else column.name


def form_of(names: Collection[str]) -> Form:
    """What a record with these top-level fields is. A table may well have the columns `op` and `source`."""
    has = set(names)
    if {"op", "source"} <= has and has - _TIMES <= {"op", "source", "transaction", "message"}:
        return "other" if "message" in has else "envelope"
    if {"op", "source"} <= has and has & {"before", "after"}:
        return "envelope"
    if "ts_ms" in has and has <= _TIMES:
        return "heartbeat"
    return "other" if any(marker <= has for marker in _MARKERS) else "flat"


def row_annotations(annotations: Annotations, form: Form) -> dict[str, Annotation]:
    """Those of an event, by their paths in the row."""
    lead = "after." if form == "envelope" else ""
    return {path.removeprefix(lead): one for path, one in annotations.items() if path.startswith(lead)}


def row_type(event: Type, form: Form) -> Type | None:
    node = event.at("after") if form == "envelope" else event
    return node.present if node and node.present.kind == "record" else None


def row_schema(event: RecordSchema, declared: Mapping[str, Annotation] = {}) -> RowSchema:
    """Raises ValueError unless the schema is that of change events or of flattened rows."""
    form = form_of([one.name for one in event.root.fields])
    if form not in ("envelope", "flat") or not (written := row_type(event.root, form)):
        raise ValueError("it has no record `after` with a table's columns")
    notes = {**declared, **row_annotations(annotations_of(event), form)}
    for path, one in declared.items():  # A contract can allow more places than the schema has.
        if one.scale is not None and notes[path].logical == "decimal":
            notes[path] = one._replace(scale=max(one.scale, notes[path].scale or 0))
    return _schema(event, form, _column(written, "", notes, event.format.is_json), declared)


def declared_row_schema(row: Type, declared: Annotations) -> RowSchema:
    """For plain JSON. `row` has the contract's types."""
    event = format_of_file(".json").parse('{"type": "object"}')
    return _schema(replace(event, name=row.name), None, _column(row, "", declared, True), declared)


def is_variable_decimal(node: Type) -> bool:
    return {one.name for one in node.fields} - {"precision"} == {"scale", "value"}


def _schema(event: RecordSchema, form: Form | None, root: Type, declared: Annotations) -> RowSchema:
    kept: dict[str, Any] = {name: getattr(event, name) for name in RecordSchema.__dataclass_fields__} | {
        "root": root
    }
    return RowSchema(**kept, event=event, form=form, declared=declared)


def _column(node: Type, path: str, annotations: Annotations, keyed: bool) -> Type:
    """Each type is its widest, so that the table's column can grow. All that it holds is nullable."""

    def inner(child: Type, at: str) -> Type:
        return Type(
            "optional", at, members=(Type("null", at), _column(child.present, at, annotations, keyed))
        )

    note = annotations.get(column_path(path), Annotation())
    if node.kind in ("array", "map"):
        return Type(node.kind, path, members=(inner(node.inner, path + ("{}", "[]")[node.kind == "array"]),))
    if note.logical == "decimal" or node.logical == "decimal" or (path and is_variable_decimal(node)):
        known = node.scale if note.scale is None and node.logical == "decimal" else note.scale
        scale = FINEST_SCALE if known is None else min(max(known, 0), COLUMN_DIGITS)
        return Type("bytes", path, logical="decimal", precision=COLUMN_DIGITS, scale=scale)
    if node.kind == "record":
        fields = []
        for one in node.fields:
            if not any(each.kind in ("union", "recursion") for each in one.type.walk()):  # Connect has none.
                name, key = respelt(one.name), one.aliases[0] if keyed and one.aliases else one.name
                fields.append(
                    Field(name, inner(one.type, child_path(path, name)), (key,) * (key != name), None)
                )
        return Type("record", path, node.name, fields=tuple(fields))
    meaning = Type("long", path, logical=note.logical or node.logical).meaning
    if meaning in ("date", "uuid"):
        return Type("int" if meaning == "date" else "string", path, logical=meaning)
    if meaning == "double" and node.kind == "string":
        return Type("double", path)
    if meaning not in ("", "double"):
        return Type("long", path, logical=f"{meaning}-micros")
    kind = {"int": "long", "enum": "string", "fixed": "bytes"}.get(node.kind, node.kind)
    return Type(kind, path, is_text=node.is_text)


def _spelling(node: Type) -> dict[str, Any]:
    node = node.present
    if node.is_text or node.logical not in ("", "uuid") or node.kind in ("float", "double"):
        return {}
    match node.kind:
        case "record":
            properties = {json_key(one): _spelling(one.type) for one in node.fields}
            return {"type": ["object", "null"], "properties": properties}
        case "array":
            return {"type": ["array", "null"], "items": _spelling(node.inner)}
        case "map":
            return {"type": ["object", "null"], "additionalProperties": _spelling(node.inner)}
    return {"type": [{"long": "integer", "boolean": "boolean"}.get(node.kind, "string"), "null"]}
