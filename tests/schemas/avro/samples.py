"""Avro's part of the suite in tests/schemas/test_formats.py, which says what each name must be."""

import io
import json

import fastavro

from tests.schemas.wire import MILLIS, array, default, enum, record, write

_FIELDS = {
    "id": "string",
    "quantity": "long",
    "price": "double",
    "paid": "boolean",
    "at": MILLIS,
    "status": enum("NEW", "SENT"),
    "tags": array("string"),
    "customer": record("Customer", email=("string", {"confluent:tags": ["PII"]}), age="int"),
    "note": default(["null", "string"], None),
}

ORDER = json.dumps(record(**_FIELDS), indent=2)
WIDER = json.dumps(record(**_FIELDS, coupon=default("string", "")))
RETYPED = json.dumps(record(**_FIELDS | {"quantity": "string"}))


def serialize(schema, value):
    return write(json.loads(schema), value)


def deserialize(schema, data):
    return fastavro.schemaless_reader(io.BytesIO(data), json.loads(schema))
