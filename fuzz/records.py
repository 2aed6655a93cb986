"""Targets for what producers send: framing, Avro, JSON, and the schemas that they register."""

import io
import json
import struct
from functools import cache

import fastavro
from confluent_kafka.schema_registry.serde import SchemaId
from confluent_kafka.serialization import SerializationError

from fuzz.examples import as_json, files, samples, schema
from fuzz.mutations import of_json
from fuzz.target import Target
from headrace.schemas.avro.format import AVRO as AVRO_FORMAT
from headrace.schemas.decoder import Decoder
from headrace.schemas.envelope import SCHEMA_HEADER, frame, group_by_framing
from tests.schemas.avro.reference import in_place_of_the_kernel

_JSON = [("content-type", b"application/json")]
_HEADERS = [None, SCHEMA_HEADER, "Content-Type", "other"]
_ZONES = {"ts": "Europe/Berlin", "event_time": "America/New_York"}


def _decoder_of(reader):
    return Decoder(reader, 1, lambda ref: reader, timezones=_ZONES)


@cache
def _decoder(index):
    return _decoder_of(schema(index))


@cache
def _codec(index):
    return schema(index).codec(5)


@cache
def _sound(index):
    return _decoder(index).decode(as_json(samples()[index][1]), [_JSON]).encoded[0]


def _framing(data):
    """A line is a record: a byte that picks a header, the header's value, a tab, and the record's value."""
    values, headers = [], []
    for line in filter(None, data.split(b"\n")):
        name, (header, _, value) = _HEADERS[line[0] % len(_HEADERS)], line[1:].partition(b"\t")
        values.append(value)
        headers.append(name and [(name, header or None)])
    batch = group_by_framing(values, headers)
    framed = {at: framing for framing, positions in batch.framed for at in positions.tolist()}
    assert sorted([*framed, *batch.json, *batch.unframed]) == list(range(len(values))), "each is in one group"
    for at in (*framed, *batch.unframed):
        named = dict(headers[at] or ()).get(SCHEMA_HEADER)
        assert _stock_id(named or values[at]) == (framed[at].ref if at in framed else None)
    return bool(framed or batch.json)


def _stock_id(data):
    """As Confluent's deserializers read it."""
    found = SchemaId("AVRO")
    try:
        found.from_bytes(io.BytesIO(data))
    except (SerializationError, ValueError, struct.error):
        return None
    return found.guid if found.id is None else found.id


def _framing_seeds():
    value, guid = _sound(0), b"\1" + bytes(range(16, 32))
    lines = [b"\0\t" + value, b"\0\t" + guid + value[5:], b"\1" + guid + b"\t", b"\2application/json\t{}"]
    return [*lines, b"\n".join(lines)]


def _avro(data):
    """The first byte picks the schema. The record is read by the kernel, and by the reference alone."""
    index = sum(data[:1]) % len(samples())
    decoder, value, sound = _decoder(index), frame(1, data[1:]), _sound(index)
    values, headers = [sound, value, sound, value], [None] * 4
    got = decoder.decode(values, headers)
    with in_place_of_the_kernel():
        expected = decoder.decode(values, headers)
    assert got.violations == expected.violations, "the kernel and the reference agree"
    assert got.frame.equals(expected.frame), "they give the same columns"
    assert (got.fingerprints() == expected.fingerprints()).all(), "and the same digests"
    codec = _codec(index)
    for part in got.parts:
        written = [codec.write(codec.read(values[at])) for at in part.positions]
        assert codec.write_columns(b"", part.records, part.type) == written, "and the same bytes"
    if not got.violations:
        _read_by_fastavro(value, schema(index))
    return not got.violations


def _read_by_fastavro(value, writer):
    source = io.BytesIO(value[5:])
    fastavro.schemaless_reader(source, writer.parsed)
    assert not source.read(), "a stock reader ends where we do"


def _json(data):
    return True in {_from_json(_decoder(index), schema(index), data) for index in (0, 2)}


def _from_json(decoder, reader, data):
    """What is accepted leaves as Avro that we and a stock reader can read, and that means the same."""
    decoded = decoder.decode([data], [_JSON])
    assert bool(decoded.encoded) != bool(decoded.violations), "it is converted or rejected"
    for value in decoded.encoded.values():
        again = decoder.decode([value], [None])
        assert not again.violations and again.frame.equals(decoded.frame)
        assert again.fingerprints() == decoded.fingerprints()
        _read_by_fastavro(value, reader)
    return bool(decoded.encoded)


def _schema(data):
    """A schema that is accepted can be read with, and as the writer of a stream's records."""
    try:
        parsed = AVRO_FORMAT.parse(data.decode())
    except ValueError:
        return False
    assert AVRO_FORMAT.parse(parsed.text).outline == parsed.outline
    for reader in (parsed, schema(0)):
        decoder = Decoder(reader, 1, lambda ref: parsed)
        values = [frame(1, bytes(size)) for size in range(40)]
        decoder.decode([*values, b"{}"], [*[None] * len(values), _JSON]).fingerprints()
    return True


def _schema_seeds():
    [*_, (everything, values)] = samples()
    fields = [field for field in everything["fields"] if field["name"] != "u"]
    plain = [{**field, "default": values[field["name"]], "aliases": ["old"]} for field in fields[:6]]
    small = ({**everything, "fields": [field]} for field in (*fields, *plain))
    return as_json(*map(json.loads, files("schemas/*.avsc")), *small)


FRAMING = Target(_framing, _framing_seeds)
AVRO = Target(_avro, lambda: [bytes([index]) + _sound(index)[5:] for index in range(len(samples()))])
JSON = Target(_json, lambda: as_json(samples()[0][1], samples()[2][1]), of_json)
SCHEMA = Target(_schema, _schema_seeds, of_json)
