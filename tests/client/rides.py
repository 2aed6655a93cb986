"""A stream of rides in every format and framing, with one record type or three."""

import json
from datetime import UTC, datetime
from typing import NamedTuple

from headrace.contracts.workspace import Workspace
from tests.format_streams import write_files

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)
_PLACE = {"id": "string", "time": "timestamp", "lat": "number", "lon": "number"}
#: Each field's logical type. Those in `_OPTIONAL` may be missing.
TYPES = {
    "Ride": _PLACE | {"fare": "integer", "note": "string", "speed": "number"},
    "Stop": _PLACE | {"bay": "string"},
    "Cancel": {"id": "string", "reason": "string"},
}
_OPTIONAL = ("note", "speed")
_AVRO = {
    "timestamp": {"type": "long", "logicalType": "timestamp-micros"},
    "number": "double",
    "integer": "long",
}
_PROTO = {"timestamp": "google.protobuf.Timestamp", "number": "double", "integer": "int64"}


def ride(id, **fields):
    return {"id": str(id), "time": NOON, "lat": 52.5, "lon": 13.4, "fare": 2**53 + 1} | fields


def stop(id):
    return {"id": str(id), "time": NOON, "lat": 52.5, "lon": 13.4, "bay": "B"}


def cancel(id):
    return {"id": str(id), "reason": "late"}


def avro_schema(name, fields):
    def field(one, kind):
        return {"name": one} | (
            {"type": ["null", kind], "default": None} if one in _OPTIONAL else {"type": kind}
        )

    declared = [field(one, _AVRO.get(kind, kind)) for one, kind in fields.items()]
    return {"type": "record", "name": f"taxi.{name}", "fields": declared}


def json_schema(name, fields):
    """It takes no null, and has a keyword of which the contract knows nothing."""
    time = {"type": "string", "format": "date-time"}
    properties = {one: time if kind == "timestamp" else {"type": kind} for one, kind in fields.items()}
    properties["id"] |= {"maxLength": 40}
    required = [one for one in fields if one not in _OPTIONAL]
    return {"title": name, "type": "object", "properties": properties, "required": required}


def proto_schema(types):
    """proto2, whose required fields tell the types apart."""
    lines = ['syntax = "proto2"; package taxi; import "google/protobuf/timestamp.proto";', "message First {}"]
    for name, fields in types.items():
        own = (
            f"{'optional' if one in _OPTIONAL else 'required'} {_PROTO.get(kind, kind)} {one} = {number};"
            for number, (one, kind) in enumerate(fields.items(), 1)
        )
        lines.append(f"message {name} {{ {' '.join(own)} }}")
    return "\n".join(lines)


class RideLayout(NamedTuple):
    #: Of its schema files. Empty for a contract alone.
    suffix: str
    input: str = "framed"
    #: `one` type, a `list` of three, or a `union` of them.
    types: str = "one"

    def __str__(self):
        return "-".join([self.suffix or "contract", self.input, self.types])

    @property
    def is_json(self):
        return self.suffix in ("json", "")

    def write(self, root, name=None, pipeline="", types=None):
        name = name or str(self)
        types = types or ({"Ride": TYPES["Ride"]} if self.types == "one" else TYPES)
        files = {f"schemas/{name}/{file}.{self.suffix}": text for file, text in self._schemas(types).items()}
        schema = [
            {"name": one, "properties": list(map(_property, own.items()))} for one, own in types.items()
        ]
        head = {"apiVersion": "v3.2.0", "kind": "DataContract", "id": name, "status": "active"}
        keys = f"contract: contracts/{name}.odcs.yaml\ninput: {self.input}\npartitions: 1\n{pipeline}\n"
        keys += "geohash: {lat: lat, lon: lon}\neventTime: time\nhome: id\n"
        keys += f"schema: {json.dumps([*files])}\n" if files else ""
        contract = head | {"version": "1.0.0", "schema": schema}
        write_files(root, {**files, f"contracts/{name}.odcs.yaml": contract, f"pipelines/{name}.yaml": keys})
        return Workspace(root).stream(name)

    def _schemas(self, types):
        if self.suffix in ("proto", ""):
            return {"taxi": proto_schema(types)} if self.suffix else {}
        each = {
            name: (json_schema if self.is_json else avro_schema)(name, own) for name, own in types.items()
        }
        if self.types != "union":
            return each
        choice = {"oneOf": [{"$ref": f"#/$defs/{name}"} for name in each], "$defs": each}
        return {"taxi": choice if self.is_json else list(each.values())}


def _property(field):
    name, kind = field
    more = {"id": {"primaryKey": True}, "fare": {"logicalTypeOptions": {"minimum": 0}}}.get(name, {})
    return {"name": name, "logicalType": kind, "required": name not in _OPTIONAL, **more}


AVRO, JSON, PROTO = FRAMED = tuple(map(RideLayout, ("avsc", "json", "proto")))
PLAIN, ALONE = RideLayout("json", "json"), RideLayout("", "json")
UNFRAMED = RideLayout("avsc", "unframed"), RideLayout("proto", "unframed")
SEVERAL = (
    *(one._replace(types="list") for one in (*FRAMED, PLAIN, UNFRAMED[1])),
    *(one._replace(types="union") for one in (AVRO, JSON)),
)
