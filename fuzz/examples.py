"""The project's example files, and one schema with every type, from which seeds are made."""

import json
from functools import cache
from pathlib import Path

from headrace.config.documents import read_document
from headrace.schemas.avro.format import AVRO

ROOT = Path(__file__).parents[1]


def files(pattern):
    return [path.read_bytes() for path in sorted(ROOT.glob(pattern))]


def documents(pattern):
    """YAML files as data."""
    return [read_document(ROOT, str(path)).data for path in sorted(ROOT.glob(pattern))]


def as_json(*values):
    return [json.dumps(value).encode() for value in values]


def record(name, /, **types):
    fields = [{"name": field, "type": kind} for field, kind in types.items()]
    return {"type": "record", "name": name, "fields": fields}


def logical(kind, name, /, **more):
    return {"type": kind, "logicalType": name, **more}


#: Each type that the fast path takes, with a value as JSON spells it.
_COLUMNAR = {
    "s": ("string", "é"),
    "n": ("long", 2**40),
    "i": (["null", "int"], -3),
    "f": ("float", 0.5),
    "x": (["double", "null"], 1e30),
    "b": ("boolean", True),
    "raw": ("bytes", "AAE="),
    "id": (logical("string", "uuid"), "123e4567-e89b-12d3-a456-426614174000"),
    "e": ({"type": "enum", "name": "Kind", "symbols": ["A", "B"]}, "B"),
    "d": (logical("bytes", "decimal", precision=9, scale=2), "12.50"),
    "fd": (logical("fixed", "decimal", name="Money", size=4, precision=9, scale=2), -1),
    "day": (logical("int", "date"), "2026-01-31"),
    "clock": (logical("int", "time-millis"), "14:30:00.5"),
    "ts": (logical("long", "timestamp-micros"), "2026-01-31T08:00:00+01:00"),
    "local": (logical("long", "local-timestamp-millis"), "2026-03-29 02:30"),
    "tags": ({"type": "array", "items": "string"}, ["a", "b"]),
    "m": ({"type": "map", "values": ["null", "long"]}, {"k": 1, "l": None}),
    "lines": ({"type": "array", "items": record("Line", qty="int", sku="string")}, [{"qty": 1, "sku": "a"}]),
}
_OTHER = {
    "u": (["null", "long", "string", "Line"], {"qty": 2, "sku": "b"}),
    "nulls": ({"type": "array", "items": "null"}, [None, None]),
    "wide": (logical("bytes", "decimal", precision=60, scale=3), "1e50"),
    "tree": (record("Tree", kids={"type": "array", "items": "Tree"}), {"kids": [{"kids": []}]}),
}


def _sample(fields):
    schema = record("Order", **{name: kind for name, (kind, _) in fields.items()})
    return schema, {name: value for name, (_, value) in fields.items()}


@cache
def samples():
    """Schemas, each with a record that fits it: the example orders, the fast path's types, and all types."""
    [orders], [fixtures] = files("schemas/order.avsc"), documents("contracts/orders.fixtures.yaml")
    return [(json.loads(orders), fixtures["defaults"]), _sample(_COLUMNAR), _sample(_COLUMNAR | _OTHER)]


@cache
def schema(index):
    return AVRO.parse(json.dumps(samples()[index][0]))
