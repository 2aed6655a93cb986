"""JSON's fast path against the converters alone, on generated schemas and on edge values."""

import json

import pytest
from polars.testing import assert_frame_equal

from headrace.schemas.fingerprints import Fingerprinter
from headrace.schemas.json.codec import ColumnarJson
from tests.schemas.avro.reference import ReferenceReader
from tests.schemas.generated import Generator
from tests.schemas.wire import MILLIS, default, enum, from_json, parse, record

NUMBERS = "0 -0 -0.0 1 -64 64 1.0 1.5 1e3 0.1 2147483648 9007199254740993 9223372036854775807 1e999 1e-400"
EDGES = [
    *NUMBERS.split(),
    *(str(number) for number in (-(2**63), 2**63, 2**64 + 2049, 10**400)),
    *["null", "true", "[]", "{}", '{"string": "x"}', '{"long": 1}', '"7"', '"A"', '""', r'"\u00e9\ud83d"'],
    *(json.dumps(text) for text in ("é" * 70, "2024-03-01T14:30:00Z")),
]


def stored_fingerprints(decoded):
    found = Fingerprinter(decoded, ()).own()
    return {pair for part, _, prints in found for pair in zip(part.positions, prints, strict=True)}


def agreed(schema, documents, **options):
    """How many records the fast path took, having compared everything with and without it."""
    taken, read = [], ColumnarJson.read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ColumnarJson, "read", lambda *given: taken.append(read(*given)) or taken[-1])
        got = from_json(schema, documents, **options)
        patch.setattr(ColumnarJson, "read", lambda *given: None)
        expected = from_json(schema, documents, **options)
    assert (got.violations, got.unknown, got.encoded) == (
        expected.violations,
        expected.unknown,
        expected.encoded,
    )
    assert (got.kept, got.cut, stored_fingerprints(got)) == (
        expected.kept,
        expected.cut,
        stored_fingerprints(expected),
    )
    assert got.rows.tolist() == expected.rows.tolist()
    assert_frame_equal(got.frame, expected.frame, check_exact=True)
    assert got.fingerprints().tolist() == expected.fingerprints().tolist()
    return sum(len(one.positions) for one in taken if one)


@pytest.mark.parametrize(
    "kind", ["string", "boolean", "int", "long", "float", "double", enum("A"), MILLIS], ids=str
)
def test_edge_values_give_the_same_result_on_both_paths(kind):
    documents = [b'{"v": %b}' % text.encode() for text in EDGES]
    documents += [b"{}", b'{"v": [], "v": 1}', b'{"v": 1, "v": "A"}', b'{"old": 1}', b'{"v": 1, "w": 2}']
    for declared in kind, ["null", kind], [kind, "null"], [kind], (["null", kind], {"aliases": ["old"]}):
        assert agreed(record(v=declared), documents)


def test_absent_fields_take_their_defaults_on_both_paths():
    schema = record(
        a=default("string", "x"), b=default(MILLIS, 5), c=default(["double", "null"], 2), d="long"
    )
    assert agreed(schema, [{"d": 1}, {"d": 2, "a": "y", "b": 6, "c": None}, {"a": "z"}]) == 2


@pytest.mark.parametrize("options", [{}, {"drops_unknown": True}, {"personal": ["b", "m"]}], ids=str)
def test_unknown_keys_at_the_top_level_give_the_same_result_on_both_paths(options):
    schema = record(m=default(MILLIS, 0), b=("int", {"aliases": ["old"]}))
    names = [json.dumps(name).encode() for name in ("a", "c", "z", "é", "a=b", "x@example.com", "k" * 200)]
    values = [text.encode() for text in (*EDGES[:-3], "-0e0", "1e0", '{"z": [1.50, null], "a": null}')]
    sound = [b'{%b: %b, "b": 1}' % (name, value) for name in names for value in values]
    sound += [b'{"z": 1, "d": 2, "b": 1, "c": 3, "z": 4, "m": "2024-03-01T14:30:00.0001Z"}', b'{"b": 1}']
    others = [b'{"b": 1, "old": 2, "x": 3}', b'{"b": 1, "x": "\xff"}', b'{"b": 1, "x": 1, "m": true}']
    others += [b'{"b": 1, "x": %b}' % text for text in (b"[" * 200 + b"]" * 200, b"1e" + b"9" * 30)]
    assert agreed(schema, others + sound, **options) == len(sound)


def test_generated_records_give_the_same_result_on_both_paths():
    taken = 0
    for seed in range(120):
        make = Generator(seed)
        make.exotic = seed % 2 == 0
        reference = ReferenceReader(parse(schema := make.record()).root)
        values = [reference.read(make.bytes_of(schema), 0) for _ in range(20)]
        documents = [json.dumps(value, default=lambda _: "YWJj").encode() for value in values]
        taken += agreed(schema, documents + [make.damaged(each) for each in documents])
    assert taken > 1_000
