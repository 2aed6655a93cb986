"""JSON's fast path against the converters alone, on generated schemas and on edge values."""

import json
import tracemalloc
from datetime import datetime, timedelta

import numpy as np
import pytest
from polars.testing import assert_frame_equal

from headrace.schemas.avro.from_json import JsonTranscoder
from headrace.schemas.fingerprints import Fingerprinter
from headrace.schemas.format import DecodeFindings, JsonOptions
from headrace.schemas.json.codec import JsonDecoder
from tests.schemas.avro.reference import ReferenceReader
from tests.schemas.generated import TIMES, Generator
from tests.schemas.json.documents import DocumentGenerator
from tests.schemas.wire import (
    DATE,
    MILLIS,
    UUID,
    array,
    broken,
    default,
    enum,
    from_json,
    logical,
    mapping,
    parse,
    record,
)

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
    """How many valid records the fast path took, having compared everything with and without it."""
    taken, read = [], JsonTranscoder.decode
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JsonTranscoder, "decode", lambda *given: taken.extend(groups := read(*given)) or groups)
        got = from_json(schema, documents, **options)
        patch.setattr(JsonTranscoder, "decode", lambda *given: [])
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
    return sum(at in got.encoded for one in taken for at in one.positions)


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


def test_every_spelling_gives_the_same_result_on_both_paths_and_takes_the_fast_one():
    valid = taken = 0
    for seed in range(24):
        make = DocumentGenerator(seed)
        make.exotic = seed % 2 == 0
        schema = make.record()
        root = parse(schema).root
        paths = [node.path for node in root.walk()][1:]
        options = make.choice(
            [
                {},
                {"drops_unknown": True},
                {"personal": paths[-1:]},
                {"timezones": dict.fromkeys(paths, "Europe/Rome")},
            ]
        )
        documents = [make.document(root).encode() for _ in range(20)]
        valid += len(from_json(schema, documents, **options).encoded)
        taken += agreed(schema, documents, **options)
        make.faults = 0.05
        agreed(
            schema,
            [*map(make.mistyped, documents), *(make.document(root).encode() for _ in documents)],
            **options,
        )
    assert taken > 0.9 * valid > 400


@pytest.mark.parametrize("kind", ["float", "double"])
def test_a_number_is_rounded_exactly(kind):
    make = DocumentGenerator(kind)
    assert agreed(
        record(v=array(kind)), [f'{{"v": [{",".join(make.real(kind) for _ in range(3_000))}]}}'.encode()]
    )


@pytest.mark.parametrize("kind", [MILLIS, DATE, *map(logical, TIMES)], ids=str)
def test_a_mistyped_time_gives_the_same_result_on_both_paths(kind):
    make, node = DocumentGenerator(1), parse(record(v=kind)).root.at("v")
    assert agreed(
        record(v=kind), [b'{"v": "%b"}' % make.mistyped(make.time(node).encode()) for _ in range(500)]
    )


def test_invalid_fields_are_worded_without_converting_the_record(monkeypatch):
    monkeypatch.delattr(JsonDecoder, "_convert")
    schema = record(
        id=UUID, n="int", gone="int", either=["int", "string"], items=array(record("Item", q="int"))
    )
    decoded = from_json(schema, [{"id": "x", "n": None, "either": True, "items": [{"q": 0.5, "x": 1}, 7]}])
    assert [path for _, path in broken(decoded)[0]] == ["id", "n", "gone", "either", "items[].q", "items[]"]


def test_repeated_keys_and_rival_branches_give_the_same_result_on_both_paths():
    one, other = record("One", a="int"), record("Other", a=default("int", 0), b="int")
    schema = record(m=default(mapping("int"), {}), u=["null", one, other], n=("int", {"aliases": ["old"]}))
    sound = ['"u": {"a": 1, "x": 2}', '"u": {"a": 1, "b": 2}', '"u": {"One": {"a": 1, "b": 2}}', '"old": 1']
    odd = ['"m": {"a": 1, "a": 2}', '"m": {"a": "x", "a": 2}', '"u": {"a": 1, "b": 2, "x": 3}', '"n": 2']
    odd += ['"u": {"One": {"a": 1}, "One": {"a": 2}}']
    assert agreed(schema, [f'{{"n": 1, {text}}}'.encode() for text in sound + odd]) == len(sound)


def test_times_around_a_change_of_the_clock_give_the_same_result_on_both_paths():
    days = "2024-03-10", "2024-03-31", "2024-04-06", "2024-09-07", "2024-10-26", "2024-11-02", "1999-12-31"
    times = [datetime.fromisoformat(day) + timedelta(minutes=30 * n) for day in days for n in range(-2, 60)]
    for zone in "America/Santiago", "America/Havana", "Europe/Rome":
        assert agreed(record(v=MILLIS), [{"v": one.isoformat()} for one in times], timezones={"v": zone})


def test_the_kernel_leaves_a_record_that_is_small_for_its_faults():
    """Python would hold a note for each missing field of each item of the whole batch."""
    root = parse(record(items=array(record("Item", **dict.fromkeys("abcdefgh", "int"))))).root
    values = [json.dumps({"items": [{}] * count}).encode() for count in (1, 100)]
    lenient = JsonTranscoder(root, b"id", JsonOptions(), lenient=True)
    assert lenient.decode(values, np.arange(2), DecodeFindings())[0].positions.tolist() == [0]


def test_an_alias_in_one_branch_does_not_rename_the_key_for_the_next():
    inner = record("Inner", q=default("int", 0))
    aliased = record("Aliased", new=(inner, {"aliases": ["old"]}), needed="int")
    for rival in record("Rival", new=(["null", mapping("int")], {})), mapping(record("Entry", q="int")):
        documents = [{"u": {"old": {"q": 1, "x": 2}} | more} for more in ({}, {"needed": 1})]
        assert agreed(record(u=[aliased, rival]), documents[:1]) == 1
        agreed(record(u=[aliased, rival]), documents)


def test_a_number_in_an_escaped_string_ends_with_that_string():
    """To read on through all later ones would take quadratic time, and defer each."""
    document = b'{"v": [%b]}' % b",".join([rb'"\u0031"'] * 200)
    assert agreed(record(v=array("long")), [document]) == 1


@pytest.mark.parametrize("template", [b'{"v": %b}', b'{"v": 1, "x": %b}', b'{"u": %b}'])
def test_a_batch_is_never_held_as_parsed_json(template):
    schema = record(v="int", u=default(["null", "int", array("double")], None))
    documents = [template % (b"[%d%b]" % (n, b",0.1" * 200)) for n in range(100)]
    from_json(schema, documents[:1])
    tracemalloc.start()
    try:
        from_json(schema, documents)
        assert tracemalloc.get_traced_memory()[1] < 28 * sum(map(len, documents))
    finally:
        tracemalloc.stop()


def test_a_short_fraction_is_never_too_near_a_tie_for_the_kernel(monkeypatch):
    monkeypatch.setattr(JsonTranscoder, "_value_converter", lambda *_: pytest.fail("deferred"))
    assert agreed(record(v=array("double")), [{"v": [number / 10**6 for number in range(5_000)]}])
