"""Records under a JSON Schema: verdicts, columns and repeats."""

import json
import random
from datetime import UTC, datetime, time

import numpy as np
import pytest

from headrace.schemas.format import JsonOptions
from headrace.schemas.json_schema.format import JSON_SCHEMA
from headrace.schemas.model.types import FieldError
from tests.schemas import wire as avro
from tests.schemas.json_schema.wire import (
    A_TREE,
    EVERY_VALUE,
    EVERYTHING,
    INTEGER,
    MOMENT,
    NULL,
    NUMBER,
    STRING,
    TREE,
    array,
    decode,
    decoder,
    parse,
    record,
    ref,
    text,
)
from tests.schemas.wire import JSON, broken


def with_id(members):
    return b'{"id":"a",%b}' % members.encode(errors="surrogatepass")


def test_what_parsers_disagree_on_is_refused_wherever_it_stands():
    many = ",".join(f'"k{at}":1' for at in range(40))
    cases = {
        '"id":"a"': "",
        '"\\u0069d":"a"': "",
        '"x":1,"\\u0078":null': "",
        f'{many},"k7":1': "",
        '"x":[{"y":{"é":1,"\\u00e9":1}}]': "",
        '"items":[{"sku":"a","sku":"a"}]': "items[]",
        '"items":[{"sku":"a","any":[{"a":1,"a":1}]}]': "items[].any",
        '"prices":{"a":1,"b":1,"a":1}': "prices",
        '"count":{"a":1,"a":1}': "count",
        **dict.fromkeys(('"x":NaN', '"x":"\\ud800"', '"x":"\ud800"', '"x":1}{"y":2', '"x":1e401'), ""),
        '"x":' + "[" * 100 + "]" * 100: "",
        '"x":' + "1" * 1_000: "",
    }
    values = [*map(with_id, cases), b"", b"[]", b"\xef\xbb\xbf" + with_id('"x":1')]
    assert broken(decode(EVERYTHING, *values)) == {
        at: [("json", path)] for at, path in enumerate([*cases.values(), "", "", ""])
    }
    codec = parse(EVERYTHING).codec()
    for value in values:
        with pytest.raises(FieldError):
            codec.read(value)


def test_a_violation_names_the_keyword_and_a_stable_path_and_the_rest_has_its_row():
    cases = [
        ({"count": "1"}, "type", "count"),
        ({"count": -1}, "minimum", "count"),
        ({"count": 1.5}, "type", "count"),
        ({"id": 1}, "type", "id"),
        ({"done": None}, "type", "done"),
        ({"state": "old"}, "enum", "state"),
        ({"at": "2024-03-01T14:30:00"}, "format", "at"),
        ({"at": "2023-02-29T14:30:00Z"}, "format", "at"),
        ({"at": "0000-01-01T00:00:00Z"}, "format", "at"),
        ({"uid": "1"}, "format", "uid"),
        ({"items": [{"sku": "a"}, {}]}, "required", "items[].sku"),
        ({"prices": {"ann@example.com": "secret"}}, "type", "prices{}"),
        ({"prices": {"12": "secret"}}, "type", "prices{}"),
        ({"either": {"x": "secret"}}, "type", "either.record.x"),
        ({"either": True}, "anyOf", "either"),
        ({"user.name": 1}, "type", "user_name"),
    ]
    decoded = decode(EVERYTHING, *({"id": "a", "ratio": 2} | changes for changes, *_ in cases), read=[""])
    assert broken(decoded) == {at: [(rule, path)] for at, (_, rule, path) in enumerate(cases)}
    assert decoded.frame["ratio"].to_list() == [2.0] * len(cases)
    assert "secret" not in str(decoded.violations) and "ann@" not in str(decoded.violations)


def test_a_failed_choice_is_reported_by_the_branch_that_was_meant():
    card, bank = (record([key], kind={"const": key}, **{key: STRING}) for key in ("card", "iban"))
    schema = record(name={"anyOf": [STRING | {"minLength": 2}, NULL]}, pay={"oneOf": [card, bank]})
    decoded = decode(schema, {"name": "a"}, {"name": 1}, {"pay": {"kind": "iban"}})
    assert broken(decoded) == {
        0: [("minLength", "name")],
        1: [("type", "name")],
        2: [("required", "pay.iban")],
    }


def test_no_key_that_may_be_personal_is_named():
    closed = record(a=STRING) | {"additionalProperties": False}
    value = {"own": {"Ann": 1}, "other": {"colour": 1, "ann@example.com": 1}}
    decoded = decode(record(own=closed, other=closed), value, personal={"own"})
    assert set(decoded.unknown[0]) == {"own.*", "other.colour", "other.*"}
    assert "other.colour" in str(decoded.violations) and "nn" not in str(decoded.violations)


def test_a_framed_record_must_be_valid_under_its_writers_schema_and_the_readers():
    reader, writer = record(x=INTEGER | {"minimum": 0}), record(x=INTEGER | {"maximum": 9})
    decoded = decode(reader, {"x": -1}, {"x": 10}, {"x": 1}, writer=writer)
    assert broken(decoded) == {0: [("minimum", "x")], 1: [("maximum", "x")]} and not decoded.encoded


def test_json_for_a_framed_stream_gets_only_the_prefix():
    value = b' {"x" : 1.0, "y": "\\u0041"}\n'
    decoded = decoder(record(x=INTEGER)).decode([value, b'{"x":"1"}'], [JSON] * 2)
    assert decoded.encoded == {0: b"\0\0\0\0\1" + value} and decoded.frame["x"].to_list() == [1, None]


def test_times_are_read_as_their_instant_and_one_with_no_offset_only_in_the_contracts_zone():
    schema = record(at=MOMENT, other=MOMENT, clock={"type": "string", "format": "time"})
    texts = [
        "2024-03-01T15:30:00+01:00",
        "2024-03-01 15:30:00",
        "1998-12-31T23:59:60Z",
        "9999-12-31T23:59:59Z",
    ]
    values = [{"at": one, "clock": "00:30:00+01:00"} for one in texts]
    decoded = decode(schema, *values, {"other": texts[1]}, timezones={"at": "Europe/Berlin"})
    assert broken(decoded) == {4: [("format", "other")]}
    assert decoded.frame["at"].to_list()[:4] == [
        *[datetime(2024, 3, 1, 14, 30, tzinfo=UTC)] * 2,
        datetime(1998, 12, 31, 23, 59, 59, 999_999, UTC),
        datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC),
    ]
    assert decoded.frame["clock"][0] == time(23, 30)


def test_a_valid_value_that_its_column_cannot_hold_passes_unless_the_column_is_read():
    schema = record(n=INTEGER, x=NUMBER, loose={"properties": {"a": STRING}})
    values = {"n": 2**63}, b'{"x":1e400}', {"loose": 1}, {"n": -(2**63)}
    assert not decode(schema, *values, read=["other"]).violations
    decoded = decode(schema, *values, read=["n", "x", "loose.a"])
    assert broken(decoded) == {0: [("column", "n")], 1: [("column", "x")], 2: [("column", "loose")]}


EQUAL = [
    ['"count":1', '"count" : 1.0', '"c\\u006funt":10e-1', '"count":1,"ratio":null,"x":null'],
    ['"x":{"a":"é/\\"","b":[1]}', '"x":{"b":[ 1 ],"\\u0061":"\\u00e9\\/\\u0022"}'],
    ['"free":{"k":{"a":"\\n","b":2}}', '"free":{"k":{"b":2,"a":"\\u000A"}}'],
    ['"x":1,"y":2', '"y":2,"x":1'],
    ['"prices":{"a":1,"b":2}', '"prices":{"b":2.0,"a":1}'],
    ['"at":"2024-03-01T14:30:00Z"', '"at":"2024-03-01T15:30:00.000+01:00"'],
]
OTHERS = [
    *('"x":2,"y":1', '"x":1', '"x":"1"', '"x":[1,2]', '"x":[2,1]', '"x":{}', '"x":{"a":null}'),
    *('"items":[{"sku":"a","x":1},{"sku":"a"}]', '"items":[{"sku":"a"},{"sku":"a","x":1}]'),
    *('"ratio":0.1', '"ratio":0.10000000000000001', '"ratio":0.1000000000000000000001'),
    *('"ratio":9007199254740992', '"ratio":9007199254740993', '"ratio":1e-400', '"ratio":2e-400'),
    *(f'"count":{2**64}', f'"count":{2**64 + 1}', '"either":1', '"either":"1"'),
    *('"at":"2024-03-01T14:30:00.000000001Z"', '"at":"2024-03-01T14:30:00.000000002Z"'),
]


def test_only_a_true_repeat_has_the_same_fingerprint():
    groups = EQUAL + [[one] for one in OTHERS]
    decoded = decode(EVERYTHING, *(with_id(one) for group in groups for one in group))
    found = iter(decoded.fingerprints().tolist())
    by_group = [{next(found) for _ in group} for group in groups]
    assert not decoded.violations
    assert {len(one) for one in by_group} == {1} and len(set().union(*by_group)) == len(groups)


def test_what_no_column_holds_is_ignored_with_its_path_and_its_digest_never_changes():
    values = (
        {"id": "a", "at": f"2024-03-01T14:30:00.00000000{n}Z", "items": [{"sku": "", "x": n}]} for n in (1, 2)
    )
    decoded = decode(EVERYTHING, *values)
    assert [len(set(decoded.fingerprints(paths))) for paths in (["at"], ["items"], ["at", "items"])] == [
        2,
        2,
        1,
    ]
    assert decoded.fingerprints()[0] == 0x1BDB21FDE327A5F4


@pytest.mark.parametrize(
    ("schema", "value"), [(EVERYTHING, EVERY_VALUE), (TREE, A_TREE)], ids=["all", "tree"]
)
def test_the_kernel_and_python_read_and_write_damaged_records_alike(schema, value):
    choose, sound = random.Random(3), text(value)
    places = [choose.randrange(len(sound)) for _ in range(300)]
    values = [
        sound,
        *(sound[:at] + bytes(choose.sample(b'019e-."\\{}[],a', 1)) + sound[at + 1 :] for at in places),
    ]
    decoded = decode(schema, *values, read=[""])
    [part], codec = decoded.parts, decoded.reader.codec()
    rows = dict(zip(part.positions.tolist(), codec.write_columns(b"", part.records), strict=True))
    assert json.loads(rows[0]) == value and 10 < len(decoded.violations) < 290
    for at, each in enumerate(values):
        if at in decoded.violations:
            with pytest.raises(FieldError):
                codec.read(each)
        else:
            assert codec.read(codec.write(codec.read(each))) == codec.read(rows[at])


def test_the_converter_takes_text_and_keeps_undeclared_keys():
    schema = parse(EVERYTHING)
    convert = JSON_SCHEMA.json_converter(schema.root, JsonOptions(keep_unknown=True))
    value, _ = convert(
        {"id": 1, "count": "2", "done": None, "user.name": "a", "clock": "14:30:00Z", "x": [1]}
    )
    expected = {"id": "1", "count": 2, "user.name": "a", "clock": "14:30:00Z", "x": [1]}
    assert json.loads(schema.codec().write(value)) == expected | dict.fromkeys(("ratio", "state", "either"))


def test_a_member_of_a_top_level_union_is_found_by_what_it_fits_and_is_never_guessed():
    members = {
        "Paid": record(["total"], kind={"const": "paid"}, total=INTEGER),
        "Sent": record(["to"], kind={"const": "sent"}, to=STRING),
    }
    schema = {"anyOf": list(map(ref, members)), "$defs": members}
    decoded = decode(schema, {"to": "a"}, {"total": 1}, {"kind": "paid"}, {}, {"to": "a", "total": 1}, b"{")
    assert [(one.name, one.rows.tolist()) for one in decoded.types] == [("Paid", [1, 2]), ("Sent", [0])]
    assert broken(decoded) == {
        2: [("Paid/required", "total")],
        3: [("oneOf", "")],
        4: [("oneOf", "")],
        5: [("json", "")],
    }


@pytest.mark.parametrize(
    "schema",
    [
        parse(record(["k"], k={"const": "a"}, n=INTEGER)),
        avro.parse(avro.record(k=avro.enum("a"), n=avro.default("int", 0))),
    ],
    ids=["JSON Schema", "Avro"],
)
def test_fits_marks_the_records_that_decode_takes(schema):
    values = [b"{", *map(text, ({"k": "a"}, {"k": "b"}, {}, {"k": "a", "n": []}, {"k": "a", "n": 1}))]
    fits = schema.format.json_decoder(schema, b"", JsonOptions()).fits(values, np.arange(len(values)))
    assert np.flatnonzero(fits).tolist() == [1, 5]


def test_a_record_whose_errors_would_be_too_many_to_list_is_refused_without_them():
    branches = [record(a={"$ref": "#"}) | {"minProperties": least} for least in (0, 1)]
    deep, shallow = (b'{"a":' * depth + b"1" + b"}" * depth for depth in (90, 2))
    assert broken(decode({"anyOf": branches}, deep, shallow)) == {0: [("schema", "")], 1: [("anyOf", "")]}
    keys = [f"k{at}" for at in range(300)]
    needy = record(x=array(record(keys, **dict.fromkeys(keys, STRING))))
    assert broken(decode(needy, {"x": [{}] * 1_000}, {"x": [{}] * 7_000})) == {
        0: [("schema", "")],
        1: [("json", "")],
    }
    listing = record(x=array({"enum": list(range(10_000))}))
    assert broken(decode(listing, {"x": [-1] * 10_000}, {"x": [-1]})) == {
        0: [("schema", "")],
        1: [("enum", "x[]")],
    }


def test_a_pattern_that_backtracks_without_end_refuses_the_value():
    schema = record(x={"pattern": r"^(a|a?)+(?=b)\1$"}, y={"pattern": "^(a+)+$"})
    assert broken(decode(schema, {"x": "a" * 60}, {"y": "a" * 60 + "!"})) == {
        0: [("pattern", "x")],
        1: [("pattern", "y")],
    }


@pytest.mark.parametrize("schema", [{"type": "object"}, {"properties": {}, "required": []}, True])
def test_a_schema_with_no_properties_has_rows_and_tells_records_apart(schema):
    decoded = decode(schema, {}, {"a": 1}, {"a": 1})
    assert decoded.rows.tolist() == [0, 1, 2] and len(decoded.frame) == 3
    assert decoded.unknown == {1: ("*",), 2: ("*",)} and len(set(decoded.fingerprints())) == 2
