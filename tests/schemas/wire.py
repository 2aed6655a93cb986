"""Schemas and records for these tests, written by fastavro or byte by byte."""

import io
import json

import fastavro

from headrace.schemas.avro.format import AVRO
from headrace.schemas.decoder import Decoder
from headrace.schemas.envelope import frame
from headrace.schemas.model.violations import UnknownSchema

READER_ID, WRITER_ID = 1, 2
JSON = [("content-type", b"application/json")]
MANY = 80
UUID = {"type": "string", "logicalType": "uuid"}
DATE = {"type": "int", "logicalType": "date"}


def logical(name):
    return {"type": "int" if name == "time-millis" else "long", "logicalType": name}


MILLIS, MICROS = logical("timestamp-millis"), logical("timestamp-micros")


def decimal(precision, scale):
    return {"type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale}


def enum(*symbols, **more):
    return {"type": "enum", "name": "Kind", "symbols": list(symbols), **more}


def array(items):
    return {"type": "array", "items": items}


def mapping(values):
    return {"type": "map", "values": values}


def record(name="Order", /, **fields):
    """A field is a type, or a pair of a type and further attributes."""
    pairs = {key: value if isinstance(value, tuple) else (value, {}) for key, value in fields.items()}
    return {
        "type": "record",
        "name": name,
        "fields": [{"name": k, "type": t, **a} for k, (t, a) in pairs.items()],
    }


def default(avro_type, value):
    return avro_type, {"default": value}


def parse(schema):
    return AVRO.parse(json.dumps(schema))


def write(schema, value):
    out = io.BytesIO()
    fastavro.schemaless_writer(out, schema, value)
    return out.getvalue()


def long(number):
    return write("long", number)


def sized(data):
    return long(len(data)) + data


def decoder(reader, writer=None, **options):
    known = {READER_ID: parse(reader), WRITER_ID: parse(writer or reader)}

    def lookup(ref):
        if ref not in known:
            raise UnknownSchema(f"schema {ref} is not in the registry")
        return known[ref]

    return Decoder(known[READER_ID], READER_ID, lookup, **options)


def from_avro(reader, records, writer=None):
    """Each record is its bytes, or a value for fastavro to write."""
    payloads = [each if isinstance(each, bytes) else write(writer or reader, each) for each in records]
    return decoder(reader, writer).decode(
        [frame(WRITER_ID, each) for each in payloads], [None] * len(records)
    )


def from_json(reader, documents, **options):
    """Each document is its bytes, or a value to write as JSON."""
    values = [each if isinstance(each, bytes) else json.dumps(each).encode() for each in documents]
    return decoder(reader, **options).decode(values, [JSON] * len(values))


def broken(decoded):
    return {at: [(each.rule, each.field) for each in found] for at, found in decoded.violations.items()}
