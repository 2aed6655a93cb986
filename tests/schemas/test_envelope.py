import uuid

import pytest

from headrace.core.errors import Unreachable
from headrace.schemas.decoder import Decoder
from headrace.schemas.envelope import SCHEMA_HEADER, frame
from tests.schemas.wire import JSON, MANY, READER_ID, WRITER_ID, broken, decoder, default, long, parse, record

SCHEMA = record(n="int")
GUID = uuid.UUID(int=7)


def test_a_schema_is_named_by_id_or_guid_in_the_prefix_or_the_header():
    by_id, by_guid = frame(300, b""), b"\1" + GUID.bytes
    values = [by_id + long(1), by_guid + long(2), long(3), long(4), by_id + long(5)]
    headers = [
        None,
        [],
        [(SCHEMA_HEADER, by_id)],
        [("a", None), (SCHEMA_HEADER, by_guid)],
        [(SCHEMA_HEADER, None)],
    ]
    lookup = {300: parse(SCHEMA), GUID: parse(SCHEMA)}.__getitem__

    decoded = Decoder(parse(SCHEMA), READER_ID, lookup).decode(values * MANY, headers * MANY)

    assert decoded.frame["n"].to_list() == [1, 2, 3, 4, 5] * MANY
    assert decoded.writers == {300, GUID}


def test_the_last_schema_header_counts():
    headers = [(SCHEMA_HEADER, frame(99, b"")), (SCHEMA_HEADER, frame(WRITER_ID, b""))]
    assert decoder(SCHEMA).decode([long(1)], [headers]).frame.item() == 1


@pytest.mark.parametrize("value", [b"", b"\0", b"\0\0\0\0", b"\1" + bytes(15), b"\2\0\0\0\1\2", b'{"n": 1}'])
def test_a_value_with_no_schema_id_is_a_framing_violation(value):
    decoded = decoder(SCHEMA).decode([value, frame(WRITER_ID, long(1))], [None, None])
    assert (broken(decoded), decoded.rows.tolist()) == ({0: [("framing", "")]}, [1])


@pytest.mark.parametrize("header", [b"", b"junk!", b"\1short"])
def test_a_schema_header_with_no_id_is_a_framing_violation(header):
    decoded = decoder(SCHEMA).decode([frame(WRITER_ID, long(1))], [[(SCHEMA_HEADER, header)]])
    assert broken(decoded) == {0: [("framing", "")]}


@pytest.mark.parametrize(
    ("name", "value", "is_json"),
    [
        ("Content-Type", b"Application/JSON", True),
        ("CONTENT-TYPE", b" application/json ; charset=utf-8", True),
        ("content-type", b"application/json-seq", False),
        ("content-type", None, False),
        ("accept", b"application/json", False),
    ],
)
def test_the_json_header_is_known_in_any_case_and_with_parameters(name, value, is_json):
    assert bool(decoder(SCHEMA).decode([b'{"n": 1}'], [[(name, value)]]).encoded) is is_json


def test_a_mixed_batch_keeps_its_order():
    reader = record(n="int", note=default("string", ""))
    values = [
        frame(WRITER_ID, long(0)),
        b'{"n": 1}',
        frame(99, b""),
        frame(READER_ID, long(3) + long(0)),
        b"",
    ]

    decoded = decoder(reader, SCHEMA).decode(values * MANY, [None, JSON, None, None, None] * MANY)

    assert decoded.frame["n"].to_list() == (decoded.rows % 5).tolist() == [0, 1, 3] * MANY
    assert (broken(decoded)[2], decoded.writers) == ([("unknown_schema", "")], {READER_ID, WRITER_ID})
    assert decoded.fingerprints().tolist() == decoded.fingerprints()[:3].tolist() * MANY


def test_an_empty_batch_has_the_readers_columns():
    decoded = decoder(SCHEMA).decode([], [])
    assert (decoded.frame.schema, decoded.frame.height, len(decoded.fingerprints())) == (
        parse(SCHEMA).columns,
        0,
        0,
    )


def test_an_outage_is_no_verdict_and_is_not_remembered():
    answers = [parse(SCHEMA), Unreachable("down")]

    def lookup(ref):
        if isinstance(answer := answers.pop(), Exception):
            raise answer
        return answer

    reading = Decoder(parse(SCHEMA), READER_ID, lookup)
    with pytest.raises(Unreachable):
        reading.decode([frame(5, long(1))], [None])
    assert reading.decode([frame(5, long(1))], [None]).frame.item() == 1
