"""Targets for Protobuf records, their message indexes, and JSON that is converted to Protobuf."""

from functools import cache
from random import Random

from fuzz.examples import as_json
from fuzz.mutations import of_json
from fuzz.target import Target
from headrace.schemas.decoder import Decoder
from headrace.schemas.envelope import frame
from tests.schemas.protobuf import test_from_json
from tests.schemas.protobuf.reference import check_agreement, parsed, random_record, random_schema

_SCHEMAS = 12


@cache
def _reading(index):
    schema = random_schema(Random(index))
    return schema, schema.codec(), Decoder(schema, 1, lambda ref: schema)


def _record(data):
    """The first byte picks the schema. The rest is a record, and is also tried as what follows the id."""
    schema, codec, decoder = _reading(sum(data[:1]) % _SCHEMAS)
    valid = check_agreement(schema, codec, [data[1:]])
    decoded = decoder.decode([schema.prefix(1) + data[1:], frame(1, data[1:])], [None] * 2)
    assert (0 not in decoded.violations) == valid, "its verdict does not depend on the batch"
    assert len(decoded.frame) == len(decoded.fingerprints()) == 2 - len(decoded.violations)
    return bool(valid)


def _record_seeds():
    random = Random(0)
    records = ((index, random_record(random, _reading(index)[0].parsed)) for index in [*range(_SCHEMAS)] * 8)
    return [bytes([index]) + record for index, record in records if len(record) < 2000]


@cache
def _converter():
    return Decoder(test_from_json.SCHEMA, 1, lambda ref: test_from_json.SCHEMA)


def _json(data):
    """What is accepted leaves as a message that we and the library can read, and that means the same."""
    decoded = _converter().decode([data], [[("content-type", b"application/json")]])
    assert bool(decoded.encoded) != bool(decoded.violations), "it is converted or rejected"
    for value in decoded.encoded.values():
        again = _converter().decode([value], [None])
        assert not again.violations and again.fingerprints() == decoded.fingerprints()
        assert parsed(test_from_json.SCHEMA, value[6:]) is not None
    return bool(decoded.encoded)


RECORDS = Target(_record, _record_seeds)
JSON = Target(_json, lambda: as_json(*test_from_json.MAPPED), of_json)
