"""JSON to Protobuf: plain JSON, and Protobuf's own mapping as the `protobuf` library writes it."""

import json
from random import Random

import numpy as np
import pytest
from google.protobuf import json_format

from headrace.schemas.format import DecodeFindings, JsonOptions
from headrace.schemas.forms import FormOptions
from headrace.schemas.protobuf.format import PROTOBUF
from tests.schemas.protobuf.reference import decode, parsed, proto, random_record, random_schema

SCHEMA = proto("""
import "google/protobuf/struct.proto"; import "google/protobuf/any.proto";
import "google/protobuf/field_mask.proto";
message Order {
  string order_id = 1; Status status = 2; repeated double prices = 3; map<int32, string> names = 4;
  oneof payment { string card = 5; string iban = 6; }
  uint32 count = 7; bytes token = 8; google.protobuf.Duration wait = 9; google.protobuf.Struct extra = 10;
  google.protobuf.Any detail = 11; google.protobuf.FieldMask mask = 12; google.protobuf.Value any_value = 13;
  google.protobuf.Int64Value boxed = 14; uint64 big = 15; Line line = 16;
}
message Line { string sku = 1; int32 quantity = 2; }
enum Status { option allow_alias = true; NEW = 0; PAID = 1; SETTLED = 1; }
""")
FLAT = proto(
    "message A { string order_id = 1; S status = 2; repeated S all = 3; } enum S { NEW = 0; PAID = 1; }"
)
MAPPED = [
    {"orderId": "a", "status": "SETTLED", "prices": [1.5, "NaN", "-Infinity"], "names": {"-7": "x"}},
    {"order_id": None, "status": None, "prices": None, "names": None, "card": None, "iban": "i"},
    {"status": 1, "token": "-_8", "big": "18446744073709551615", "boxed": "0", "line": {"sku": None}},
    {"status": 42, "wait": "-1.5s", "mask": "a.fooBar,c"},
    {"extra": {"fields": {"a": [1, None, {"b": "c"}]}, "n": 1.5}, "anyValue": "text"},
    {"extra": {}, "anyValue": [True], "detail": {"@type": "type.googleapis.com/Line", "sku": "s"}},
]


def convert(schema, documents, only_python=False):
    """The findings, and by position the digests."""
    decoder = PROTOBUF.json_decoder(schema, b"", JsonOptions(keep_unknown=True))
    decoder._first = [] if only_python else decoder._first
    values = [json.dumps(one).encode() for one in documents]
    parts = decoder.decode(values, np.arange(len(values)), findings := DecodeFindings())
    pairs = (
        zip(one.positions.tolist(), one.stored.digests(FormOptions()).tolist(), strict=True) for one in parts
    )
    return findings, dict(pair for each in pairs for pair in each)


@pytest.mark.parametrize("only_python", [False, True])
def test_protobufs_own_mapping_gives_the_message_that_the_library_parses(only_python):
    findings, digests = convert(SCHEMA, MAPPED, only_python)
    assert not findings.violations and not findings.unknown
    for at, document in enumerate(MAPPED):
        stock = json_format.ParseDict(document, parsed(SCHEMA, b""), descriptor_pool=SCHEMA.parsed.file.pool)
        ours = parsed(SCHEMA, findings.encoded[at])
        assert ours.SerializeToString(deterministic=True) == stock.SerializeToString(deterministic=True)
        assert decode(SCHEMA.codec(), [stock.SerializeToString()])[1][0] == digests[at]


def test_a_record_as_a_consumer_gets_it_converts_to_the_same_record():
    first, _ = convert(
        SCHEMA, [{"extra": {"a": [1, {"b": None}]}, "anyValue": {}, "wait": "2s", "status": 9}]
    )
    record = SCHEMA.codec().to_python(first.encoded[0]) | {"token": ""}
    assert convert(SCHEMA, [record])[0].encoded == first.encoded


@pytest.mark.parametrize("only_python", [False, True])
def test_what_protobuf_cannot_hold_is_a_violation_of_that_field(only_python):
    deep = json.loads('{"a":' * 40 + "1" + "}" * 40)
    cases = [
        ({"card": "1", "iban": "2"}, "iban"),
        ({"count": -1}, "count"),
        ({"big": 2**64}, "big"),
        *(({"names": {key: ""}}, "names{key}") for key in ("x", "01", "", "-0", "2147483648", "9" * 30)),
        *(({"status": value}, "status") for value in ("paid", 2**31, "07", 1.5, True, [])),
        ({"prices": [None]}, "prices[]"),
        ({"wait": "soon"}, "wait"),
        ({"wait": 5}, "wait"),
        ({"extra": 5}, "extra"),
        ({"extra": deep}, "extra"),
        ({"detail": {"@type": "x/Nothing"}}, "detail"),
        ({"detail": {"@type": 5}}, "detail"),
        ({"token": "!"}, "token"),
    ]
    findings, _ = convert(SCHEMA, [document for document, _ in cases], only_python)
    assert not findings.encoded
    assert [findings.violations[at][0].field for at in range(len(cases))] == [path for _, path in cases]


def test_nulls_and_the_numbers_of_enums_need_no_python(monkeypatch):
    decoder = PROTOBUF.json_decoder(FLAT, b"", JsonOptions())
    monkeypatch.setattr(decoder._converter, "convert", None)
    monkeypatch.setattr(decoder._converter, "compile", None)
    value = b'{"orderId": null, "status": 1, "all": ["PAID", 0, "1"]}'
    decoder.decode([value], np.arange(1), findings := DecodeFindings())
    assert findings.encoded == {0: b"\x10\x01\x1a\x03\x01\x00\x01"}


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 25), marks=pytest.mark.slow)])
def test_the_librarys_json_of_a_record_converts_to_the_same_values(seeds):
    compared = 0
    for seed in seeds:
        schema = random_schema(random := Random(seed))
        codec, values = schema.codec(), [random_record(random, schema.parsed) for _ in range(20)]
        documents, records = [], []
        found, valid, _ = decode(codec, values)
        for at in valid:
            if any(path.endswith("#partial") for path in found.unknown.get(at, ())):
                continue  # JSON input takes only whole dates.
            try:
                document = json_format.MessageToDict(parsed(schema, values[at]))
                json_format.ParseDict(json.loads(json.dumps(document)), parsed(schema, values[at]))
            except (json_format.Error, TypeError, ValueError):  # A Duration out of range.
                continue
            if "xff" in json.dumps(document):  # The library prints text that is not UTF-8 as Python does.
                continue
            documents.append(document)
            records.append(codec.write(codec.read(values[at])))
        findings, digests = convert(schema, documents)
        assert not findings.violations and not findings.unknown
        assert findings.encoded == convert(schema, documents, only_python=True)[0].encoded
        converted = [findings.encoded[at] for at in range(len(documents))]
        assert decode(codec, converted)[1] == decode(codec, records)[1] == digests
        compared += len(documents)
    assert compared > len(seeds)
