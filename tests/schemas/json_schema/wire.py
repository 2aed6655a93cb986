"""JSON Schemas and records for these tests."""

import json

from headrace.schemas.decoder import Decoder
from headrace.schemas.envelope import frame
from headrace.schemas.format import JsonOptions
from headrace.schemas.json_schema.format import JSON_SCHEMA
from headrace.schemas.reader_types import ReaderType

STRING, INTEGER, NUMBER, NULL = ({"type": name} for name in ("string", "integer", "number", "null"))
MOMENT = {"type": "string", "format": "date-time"}


def record(required=(), /, **properties):
    return {"type": "object", "properties": properties, **({"required": list(required)} if required else {})}


def array(items):
    return {"type": "array", "items": items}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def parse(schema, **references):
    return JSON_SCHEMA.parse(json.dumps(schema), {name: json.dumps(one) for name, one in references.items()})


def text(value):
    return value if isinstance(value, bytes) else json.dumps(value).encode()


def decoder(schema, writer=None, **options):
    reader, writer = parse(schema), parse(writer or schema)
    types = [ReaderType(one.name, one, 1, JsonOptions(**options)) for one in JSON_SCHEMA.records(reader)]
    return Decoder(reader, 1, lambda _: writer, types=types)


def decode(schema, *records, writer=None, **options):
    """Each record is its bytes, or a value to write as JSON."""
    values = [frame(2, text(each)) for each in records]
    return decoder(schema, writer, **options).decode(values, [None] * len(values))


#: Has every kind of column.
EVERYTHING = record(
    ["id"],
    id=STRING,
    count=INTEGER | {"minimum": 0},
    ratio={"type": ["number", "null"]},
    price={"type": "number", "format": "decimal", "precision": 10, "scale": 2},
    wide={"type": "integer", "maximum": 2**64 - 1},
    done={"type": "boolean"},
    state={"enum": ["new", 'a "b"', None]},
    at=MOMENT,
    day={"type": "string", "format": "date"},
    clock={"type": "string", "format": "time"},
    uid={"type": "string", "format": "uuid"},
    items=array(record(["sku"], sku=STRING, any={})),
    prices={"type": "object", "additionalProperties": NUMBER},
    free={"type": "object"},
    either={"anyOf": [STRING, INTEGER, record(x=NUMBER), array(STRING), NULL]},
    **{"user.name": STRING, "": STRING},
)
EVERY_VALUE = {
    "id": 'é"\\\n\x01😀',
    "count": 3,
    "ratio": 0.25,
    "price": 19.99,
    "wide": 2**64 - 1,
    "done": True,
    "state": 'a "b"',
    "at": "2024-03-01T14:30:00.123Z",
    "day": "0001-01-01",
    "clock": "14:30:00Z",
    "uid": "123e4567-e89b-12d3-a456-426614174000",
    "items": [{"sku": "a", "any": {"b": [1, None, "\t"], "a": 1.5}}, {"sku": "b", "any": None}],
    "prices": {"z": 1.5, "a\n": 2},
    "free": {"k": [{}], "n": None},
    "either": {"x": 1e-7},
    "user.name": "ann",
    "": "nameless",
}
TREE = record(["name"], name=STRING, at=MOMENT, any={}, children=array({"$ref": "#"}))
A_TREE = {
    "name": "a",
    "any": 1,
    "children": [{"name": "b", "any": [], "at": "2024-03-01T14:30:00Z", "children": []}],
}
