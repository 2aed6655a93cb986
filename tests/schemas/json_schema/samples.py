"""JSON Schema's part of the suite in tests/schemas/test_formats.py. `tests/schemas/formats.py` names each."""

import json
from datetime import datetime
from functools import cache

import jsonschema

_TEXT_OR_NULL = {"type": ["null", "string"]}
_PROPERTIES = {
    "id": {"type": "string"},
    "quantity": {"type": "integer"},
    "price": {"type": "number"},
    "paid": {"type": "boolean"},
    "at": {"type": "string", "format": "date-time"},
    "status": {"enum": ["NEW", "SENT"]},
    "tags": {"type": "array", "items": {"type": "string"}},
    "customer": {
        "type": "object",
        "properties": {"email": {"type": "string", "confluent:tags": ["PII"]}, "age": {"type": "integer"}},
        "required": ["email", "age"],
    },
    "note": _TEXT_OR_NULL,
}


def _order(**changes):
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Order",
        "type": "object",
        "properties": _PROPERTIES | changes,
        # With this, adding `coupon` is compatible both ways.
        "patternProperties": {"^coupon$": _TEXT_OR_NULL},
        "required": [name for name in _PROPERTIES if name != "note"],
    }


ORDER = json.dumps(_order(), indent=2)
WIDER = json.dumps(_order(coupon=_TEXT_OR_NULL))
RETYPED = json.dumps(_order(quantity={"type": "string"}))
RETYPED_RULE = "type"


def serialize(schema, value):
    text = json.dumps(value, default=_as_text)
    _validator(schema).validate(json.loads(text))
    return text.encode()


def deserialize(schema, data):
    _validator(schema).validate(json.loads(data))
    return json.loads(data, object_hook=_with_times)


def in_python(record):
    return json.loads(json.dumps(record, default=_as_text))


def _as_text(moment):
    return moment.isoformat().replace("+00:00", "Z")


@cache
def _validator(schema):
    return jsonschema.validators.validator_for(parsed := json.loads(schema))(parsed)


def _with_times(members):
    return members | {key: datetime.fromisoformat(members[key].upper()) for key in members.keys() & {"at"}}
