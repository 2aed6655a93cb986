"""Kafka Connect's converters, with their default settings.

Confluent's three are not on Maven Central, so these follow their source. Each takes a schema and a payload in
the form that JsonConverter writes, so a real connector's output can be converted too.
"""

import io
import json
import re
from base64 import b64decode, b64encode
from datetime import date, timedelta
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import fastavro

from tests.format_streams import as_dict, message_classes

DECIMAL = "org.apache.kafka.connect.data.Decimal"
_DATE, _TIME, _TIMESTAMP = (f"org.apache.kafka.connect.data.{name}" for name in ("Date", "Time", "Timestamp"))


class ConnectData(NamedTuple):
    schema: dict
    payload: dict | None


class Converter:
    name: str
    #: The registry's `schemaType`, and the ending of a schema file. Both are None for JsonConverter.
    schema_type = suffix = None
    #: Whether a null that has a schema is written as JSON's `null`, and not as a tombstone.
    writes_null = False

    def __repr__(self):
        return self.name

    def schema(self, schema):
        """The text that the converter registers for a Connect schema."""
        return _schema_text(self, json.dumps(schema))

    def record(self, event, register=None):
        """Key, value and headers. `register("key" or "value", text)` returns the id of a schema."""

        def encoded(part, data):
            if data is None or (data.payload is None and not self.writes_null):
                return None
            return self.encode(data, self.schema_type and register(part, self.schema(data.schema)))

        return encoded("key", event.key), encoded("value", event.value), list(event.headers)

    def encode(self, data, schema_id):
        return b"\0" + schema_id.to_bytes(4) + self._write(data)

    def decode(self, schema, encoded):
        """The payload."""
        return self._read(schema, encoded[5:])


@cache
def _schema_text(converter, schema):
    return converter._schema(json.loads(schema))


def _compact(document):
    return json.dumps(document, separators=(",", ":"), ensure_ascii=False).encode()


def _each_value(schema, value, change):
    """`value`, with `change(schema, value)` for each scalar that is not null."""
    if value is None:
        return None
    match schema["type"]:
        case "struct":
            return {one["field"]: _each_value(one, value[one["field"]], change) for one in schema["fields"]}
        case "array":
            return [_each_value(schema["items"], item, change) for item in value]
    return change(schema, value)


def _from_json(schema, value):
    if schema["type"] == "bytes":
        return b64decode(value)
    return float(value) if schema["type"] in ("float", "double") else value


def _to_json(schema, value):
    return b64encode(value).decode() if isinstance(value, bytes) else value


class JsonConverter(Converter):
    writes_null = True

    def __init__(self, wrapped):
        self.wrapped, self.name = wrapped, "wrapped_json" if wrapped else "json"

    def encode(self, data, schema_id=None):
        return _compact(data._asdict() if self.wrapped else data.payload)

    def decode(self, schema, encoded):
        return json.loads(encoded)["payload"] if self.wrapped else json.loads(encoded)


class AvroConverter(Converter):
    name, schema_type, suffix = "avro", "AVRO", ".avsc"

    def _schema(self, schema):
        return json.dumps(_avro_type(schema, set()))

    def _write(self, data):
        written = io.BytesIO()
        fastavro.schemaless_writer(written, _parsed(self.schema(data.schema)), _each_value(*data, _from_json))
        return written.getvalue()

    def _read(self, schema, encoded):
        read = fastavro.schemaless_reader(io.BytesIO(encoded), _parsed(self.schema(schema)))
        return _each_value(schema, read, _to_json)


@cache
def _parsed(text):
    """Without logical types, so that values stay as Connect has them."""
    return fastavro.parse_schema(json.loads(text.replace('"logicalType"', '"ignored"')))


_AVRO_TYPES = {"int8": "int", "int16": "int", "int32": "int", "int64": "long", "struct": "record"}
_AVRO_LOGICAL = {DECIMAL: "decimal", _DATE: "date", _TIME: "time-millis", _TIMESTAMP: "timestamp-millis"}


def _avro_type(schema, defined):
    kind, name = schema["type"], schema.get("name")
    avro = {"type": _AVRO_TYPES.get(kind, kind)}
    if kind == "struct" and name in defined:
        avro = name
    else:
        if kind == "struct":
            defined.add(name)
            avro["namespace"], _, avro["name"] = name.rpartition(".")
            avro["fields"] = [_avro_field(one, defined) for one in schema["fields"]]
        elif kind == "array":
            avro["items"] = _avro_type(schema["items"], defined)
        elif name == DECIMAL:
            avro["scale"] = int(schema["parameters"]["scale"])
            avro["precision"] = int(schema["parameters"].get("connect.decimal.precision", 64))
        kept = [key for key in ("doc", "version", "parameters", "name") if key in schema]
        avro |= {f"connect.{key}": schema[key] for key in kept}
        avro |= {"connect.default": _avro_default(schema)} if "default" in schema else {}
        avro |= {"connect.type": kind} if kind in ("int8", "int16") else {}
        avro |= {"logicalType": _AVRO_LOGICAL[name]} if name in _AVRO_LOGICAL else {}
        avro = avro if len(avro) > 1 else avro["type"]
    if not schema["optional"]:
        return avro
    return [avro, "null"] if "default" in schema else ["null", avro]


def _avro_field(schema, defined):
    field = {"name": schema["field"], "type": _avro_type(schema, defined)}
    return field | ({"default": _avro_default(schema)} if schema["optional"] or "default" in schema else {})


def _avro_default(schema):
    default = schema.get("default")
    return b64decode(default).decode("latin-1") if default and schema["type"] == "bytes" else default


class JsonSchemaConverter(Converter):
    name, schema_type, suffix = "json_schema", "JSON", ".json"
    writes_null = True

    def _schema(self, schema):
        return json.dumps(_json_type(schema), sort_keys=True)

    def _write(self, data):
        return _compact(data.payload)

    def _read(self, schema, encoded):
        return json.loads(encoded)


_JSON_TYPES = {
    **{kind: {"type": "integer", "connect.type": kind} for kind in ("int8", "int16", "int32", "int64")},
    "float": {"type": "number", "connect.type": "float32"},
    "double": {"type": "number", "connect.type": "float64"},
    "bytes": {"type": "string", "connect.type": "bytes"},
    "struct": {"type": "object"},
}
_JSON_KEYWORDS = {
    "name": "title",
    "doc": "description",
    "default": "default",
    "version": "connect.version",
    "parameters": "connect.parameters",
}


def _json_type(schema):
    kind = _JSON_TYPES.get(schema["type"], {"type": schema["type"]})
    kind = kind | {keyword: schema[key] for key, keyword in _JSON_KEYWORDS.items() if key in schema}
    if "fields" in schema:
        numbered = enumerate(schema["fields"])
        kind["properties"] = {one["field"]: _json_type(one) | {"connect.index": n} for n, one in numbered}
    if "items" in schema:
        kind["items"] = _json_type(schema["items"])
    return {"oneOf": [{"type": "null"}, kind]} if schema["optional"] else kind


class ProtobufConverter(Converter):
    """It keeps none of Debezium's logical types.

    A null scalar is read as 0 or "", unless `nullables` is `optional` or `wrapper`, which stand for the
    settings `optional.for.nullables` and `wrapper.for.nullables`.
    """

    schema_type, suffix = "PROTOBUF", ".proto"

    def __init__(self, nullables=None):
        self.nullables, self.name = nullables, f"protobuf_{nullables}" if nullables else "protobuf"

    def _schema(self, schema):
        package, _, name = schema["name"].rpartition(".")
        body = "\n".join(self._message(name, schema))
        imports = "".join(f'import "{file}";\n' for file, mark in _IMPORTS.items() if re.search(mark, body))
        return f'syntax = "proto3";\npackage {package};\n\n{imports}\n{body}\n'

    def _message(self, name, schema):
        lines, nested = [], {}
        for number, field in enumerate(schema["fields"], 1):
            item = field.get("items", field)
            kind, label = self._type(item), "repeated " if "items" in field else ""
            if item["type"] == "struct":
                kind += "Message" if kind == field["field"] else ""
                nested.setdefault(kind, self._message(kind, item))
            if self.nullables == "optional" and field["optional"]:
                label = label or "optional "
            lines.append(f"{label}{kind} {field['field']} = {number}{_field_meta(item)};")
        lines += [line for message in nested.values() for line in message]
        return [f"message {name} {{", *(f"  {line}" for line in lines), "}"]

    def _type(self, schema):
        if schema["type"] == "struct":
            return schema["name"].rpartition(".")[2]
        scalar = {"int8": "int32", "int16": "int32", "boolean": "bool"}.get(schema["type"], schema["type"])
        if self.nullables == "wrapper" and schema["optional"]:
            scalar = f"google.protobuf.{scalar.title()}Value"
        return _MESSAGES.get(schema.get("name"), scalar)

    def _write(self, data):
        from google.protobuf.json_format import ParseDict

        message = ParseDict(_each_value(*data, _to_protobuf), self._class(data.schema)())
        return b"\0" + message.SerializeToString()

    def _read(self, schema, encoded):
        return _each_value(schema, as_dict(self._class(schema).FromString(encoded[1:])), _from_protobuf)

    def _class(self, schema):
        return message_classes(event=self.schema(schema), **_known_imports())[schema["name"]]


_MESSAGES = {
    DECIMAL: "confluent.type.Decimal",
    _DATE: "google.type.Date",
    _TIME: "google.type.TimeOfDay",
    _TIMESTAMP: "google.protobuf.Timestamp",
}
#: Each file, and a pattern that shows that a schema needs it.
_IMPORTS = {
    "confluent/meta.proto": "confluent.field_meta",
    "confluent/type/decimal.proto": _MESSAGES[DECIMAL],
    "google/type/date.proto": _MESSAGES[_DATE],
    "google/type/timeofday.proto": _MESSAGES[_TIME],
    "google/protobuf/timestamp.proto": _MESSAGES[_TIMESTAMP],
    "google/protobuf/wrappers.proto": r"google\.protobuf\.\w+Value",
}


@cache
def _known_imports():
    confluent = files("headrace.schemas.protobuf")
    return {
        **{
            name: (confluent / f"{name}.proto").read_text()
            for name in ("confluent/meta", "confluent/type/decimal")
        },
        **{
            f"google/type/{name}": (files("google.type") / f"{name}.proto").read_text()
            for name in ("date", "timeofday")
        },
    }


def _field_meta(schema):
    params = {"connect.type": schema["type"]} if schema["type"] in ("int8", "int16") else {}
    if schema.get("name") == DECIMAL:
        params = {name.rpartition(".")[2]: value for name, value in schema["parameters"].items()}
    pairs = ", ".join(f'{{key: "{name}", value: "{value}"}}' for name, value in params.items())
    return f" [(confluent.field_meta) = {{params: [{pairs}]}}]" if params else ""


def _to_protobuf(schema, value):
    """In Protobuf's JSON mapping."""
    name = schema.get("name")
    if name == DECIMAL:
        digits = len(str(abs(int.from_bytes(b64decode(value), signed=True))))
        return {"value": value, "precision": digits, "scale": int(schema["parameters"]["scale"])}
    if name not in _MESSAGES:
        return value
    days, ms = (value, 0) if name == _DATE else divmod(value, 86_400_000)
    day = date(1970, 1, 1) + timedelta(days)
    hours, minutes, seconds = ms // 3_600_000, ms // 60_000 % 60, ms // 1000 % 60
    return {
        _DATE: {"year": day.year, "month": day.month, "day": day.day},
        _TIME: {"hours": hours, "minutes": minutes, "seconds": seconds, "nanos": ms % 1000 * 10**6},
        _TIMESTAMP: f"{day}T{hours:02}:{minutes:02}:{seconds:02}.{ms % 1000:03}Z",
    }[name]


def _from_protobuf(schema, value):
    match value:
        case {"value": inner}:
            return _to_json(schema, inner)
        case {"year": _}:
            return (date(**value) - date(1970, 1, 1)).days
        case {"seconds": seconds, "nanos": nanos}:
            return (
                value.get("hours", 0) * 3600 + value.get("minutes", 0) * 60 + seconds
            ) * 1000 + nanos // 10**6
    return _to_json(schema, value)


CONVERTERS = AVRO, PROTOBUF, JSON_SCHEMA, JSON, WRAPPED_JSON = (
    AvroConverter(),
    ProtobufConverter(),
    JsonSchemaConverter(),
    JsonConverter(wrapped=False),
    JsonConverter(wrapped=True),
)
