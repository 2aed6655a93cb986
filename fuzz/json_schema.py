"""Targets for JSON Schema: a record's bytes, and a schema that a producer registers."""

import json
from functools import cache

import msgspec

from fuzz.examples import as_json
from fuzz.mutations import of_json
from fuzz.target import Target
from headrace.schemas.decoder import Decoder
from headrace.schemas.envelope import frame
from headrace.schemas.json_schema.format import JSON_SCHEMA
from headrace.schemas.model.json_data import to_json
from headrace.schemas.model.types import FieldError
from tests.schemas.json_schema.wire import A_TREE, EVERY_VALUE, EVERYTHING, TREE, decoder, parse, record, ref

_NUMBERS_AS_WRITTEN = msgspec.json.Decoder(float_hook=msgspec.Raw).decode


@cache
def _readers():
    decoders = [decoder(one, read=[""]) for one in (EVERYTHING, TREE)]
    return [(one, one.decode([], []).reader.codec()) for one in decoders]


def _record(data):
    return True in {_agrees(*each, data) for each in _readers()}


def _agrees(batches, codec, data):
    decoded = batches.decode([frame(1, data)], [None])
    try:
        value = codec.read(data)
    except FieldError:
        assert decoded.violations, "the kernel refuses what Python does"
        return False
    assert not decoded.violations, "and takes what Python does"
    [written] = codec.write_columns(b"", decoded.parts[0].records)
    assert codec.read(written) == codec.read(codec.write(value)), "and holds the same values"
    assert isinstance(json.loads(data.decode()), dict), "a stock reader takes it"
    respelt = msgspec.json.format(to_json(_NUMBERS_AS_WRITTEN(data)))
    again = batches.decode([frame(1, respelt)], [None])
    assert again.fingerprints() == decoded.fingerprints(), "order, spaces and escapes do not count"
    return True


def _schema(data):
    try:
        parsed = JSON_SCHEMA.parse(data.decode())
    except ValueError:
        return False
    assert JSON_SCHEMA.parse(parsed.text).outline == parsed.outline
    values = [frame(1, one) for one in as_json({}, EVERY_VALUE, A_TREE)]
    for reader in (parsed, parse(TREE)):
        decoded = Decoder(reader, 1, lambda _: parsed).decode(values, [None] * len(values))
        assert len(decoded.fingerprints()) == len(decoded.frame)
        for part in decoded.parts:
            for written in reader.codec().write_columns(b"", part.records):
                json.loads(written)
    JSON_SCHEMA.declare(parsed.root)
    masked = JSON_SCHEMA.masked_schema(parsed, lambda _: "keep")
    assert masked.empty_frame.schema == parsed.empty_frame.schema, "a masked copy is written column by column"
    return True


def _schema_seeds():
    members = {"A": record(["id"], id={"const": "a"}), "B": {"allOf": [record(name={"pattern": "^a"})]}}
    return as_json(EVERYTHING, TREE, {"oneOf": list(map(ref, members)), "$defs": members})


RECORD = Target(_record, lambda: as_json(EVERY_VALUE, A_TREE), of_json)
SCHEMA = Target(_schema, _schema_seeds, of_json)
