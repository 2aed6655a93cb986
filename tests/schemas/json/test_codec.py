import io
import json
import time
from datetime import UTC, date, datetime
from datetime import time as clock
from decimal import Decimal

import fastavro
import pytest
from polars.testing import assert_frame_equal

from headrace.schemas.envelope import frame
from headrace.schemas.format import JsonOptions
from tests.schemas.wire import (
    DATE,
    MICROS,
    MILLIS,
    READER_ID,
    UUID,
    array,
    broken,
    decimal,
    decoder,
    default,
    enum,
    from_avro,
    from_json,
    logical,
    mapping,
    parse,
    record,
    write,
)

NOON = datetime(2024, 3, 1, 12, tzinfo=UTC)
CARD, CASH = record("Card", last4="string"), record("Cash", change=default("int", 0))


def one(avro_type, text, **options):
    return from_json(record(v=avro_type), [f'{{"v": {text}}}'.encode()], **options)


@pytest.mark.parametrize(
    ("avro_type", "text", "expected"),
    [
        ("int", "2.0", 2),
        ("int", "1e3", 1000),
        ("long", "9007199254740993", 9007199254740993),
        ("long", "9007199254740993.0", 9007199254740993),
        ("long", '"-9223372036854775808"', -(2**63)),
        ("double", "1", 1.0),
        ("float", "0.1", 0.10000000149011612),
        ("string", "123456789012345678901234567890", "123456789012345678901234567890"),
        ("string", '"35E876"', "35E876"),
        ("string", r'"\ud83d\ude00"', "😀"),
        ("bytes", '"AP8="', b"\0\xff"),
        (
            decimal(38, 9),
            "12345678901234567890123456789.123456789",
            Decimal("12345678901234567890123456789.123456789"),
        ),
        (decimal(4, 2), '"-1.28"', Decimal("-1.28")),
        (decimal(4, 2), "1.2000", Decimal("1.20")),
        (decimal(4, 2), "0e999999999", Decimal(0)),
        (decimal(4, 2), "99", Decimal(99)),
        (MILLIS, '"2024-03-01T12:00:00Z"', NOON),
        (MILLIS, '"2024-03-01 13:00:00 +01:00"', NOON),
        (MILLIS, '"2024-03-01t12:00z"', NOON),
        (MILLIS, '"2024-03-01T12:00:00.123999"', NOON.replace(microsecond=123000)),
        (MICROS, '"1969-12-31T23:59:59.5Z"', datetime(1969, 12, 31, 23, 59, 59, 500000, UTC)),
        (MILLIS, "1709294400000", NOON),
        (logical("local-timestamp-micros"), '"2024-03-01T12:00:00"', NOON.replace(tzinfo=None)),
        (logical("time-millis"), '"14:30:01.5"', clock(14, 30, 1, 500000)),
        (DATE, '"2024-03-01"', date(2024, 3, 1)),
        (DATE, '"2024-03-01 00:00:00"', date(2024, 3, 1)),
        (["null", "string"], '"a"', "a"),
        (["null", "string"], '{"string": "a"}', "a"),
        (["null", CASH], '{"Cash": {"change": 3}}', {"change": 3}),
        (array(["int", "null"]), "[1, null]", [1, None]),
    ],
)
def test_a_value_that_fits_is_the_same_in_the_frame_and_to_a_stock_reader(avro_type, text, expected):
    decoded = one(avro_type, text)

    assert (decoded.violations, decoded.frame["v"].to_list()) == ({}, [expected])
    assert decoded.encoded[0][:5] == frame(READER_ID, b"")
    assert fastavro.schemaless_reader(io.BytesIO(decoded.encoded[0][5:]), record(v=avro_type)) == {
        "v": expected
    }


@pytest.mark.parametrize(
    ("avro_type", "text"),
    [
        *[
            ("int", text)
            for text in ("2.5", "true", "2147483648", '""', '"1_0"', '"٣"', "[]", "1e-999999999")
        ],
        *[("long", text) for text in ("9223372036854775808", "1e999999999", '"1e99999999999999999999"')],
        *[("double", text) for text in ("true", '"NaN"', "1e999")],
        ("float", "1e39"),
        ("boolean", "1"),
        *[("string", text) for text in ("1.5", "true", "{}")],
        *[("bytes", text) for text in ('"é"', '"a"', "1")],
        ({"type": "fixed", "name": "Two", "size": 2}, '"AA=="'),
        *[(decimal(4, 2), text) for text in ("1.234", "100", "0.001", '"Infinity"', "true")],
        *[(UUID, text) for text in ('"nope"', "1")],
        *[(MILLIS, text) for text in ("1709294400000000", "1.5", '"03/01/2024"', '"2024-02-30"', "true")],
        *[(MILLIS, text) for text in ('"2024-03-01T12.5"', '"1700010100000"', '"0001-01-01T00:00+01:00"')],
        (logical("local-timestamp-millis"), '"2024-03-01T12:00:00Z"'),
        (DATE, '"2024-03-01T12:00:00"'),
        (array("int"), "{}"),
        (mapping("int"), "[]"),
        (CARD, '"1234"'),
        (["int", "string"], "true"),
    ],
)
def test_a_value_that_does_not_fit_is_a_violation_and_null_in_the_frame(avro_type, text):
    decoded = one(avro_type, text)
    assert broken(decoded) == {0: [("type", "v")]}
    assert (decoded.frame["v"].to_list(), decoded.encoded) == ([None], {})


@pytest.mark.parametrize(
    "text",
    [
        b"",
        b"[]",
        b"1",
        b"null",
        b"{",
        b"{}{}",
        b'{"v": NaN}',
        b'{"v": -Infinity}',
        rb'{"v": "\ud800"}',
        rb'{"\udc00": 1}',
        b'{"v": "\xff"}',
        b'{"v": 1e99999999999999999999}',
        b'{"v": %b}' % (b"9" * 100_000),
        b"[" * 100_000,
        b'{"other": %b}' % (b"[" * 200 + b"]" * 200),
    ],
    ids=lambda text: repr(text[:30]),
)
def test_what_is_not_a_json_object_has_no_row(text):
    decoded = from_json(record(v="string"), [text, {"v": "fine"}])
    assert (broken(decoded), decoded.rows.tolist()) == ({0: [("json", "")]}, [1])


def test_a_byte_order_mark_is_not_data():
    assert from_json(record(v="int"), [b'\xef\xbb\xbf{"v": 1}']).frame.item() == 1


def test_every_invalid_field_is_listed_once_and_the_rest_is_in_the_frame():
    schema = record(
        id="int", n="int", kind=enum("A"), gone="int", nil="int", items=array(record("Item", q="int"))
    )
    decoded = from_json(schema, [{"id": 1, "n": "x", "kind": "B", "nil": None, "items": [{"q": 0.5}] * 9}])

    rules = [
        ("type", "n"),
        ("enum", "kind"),
        ("required", "gone"),
        ("required", "nil"),
        ("type", "items[].q"),
    ]
    assert broken(decoded) == {0: rules}
    assert decoded.frame.row(0) == (1, None, None, None, None, [{"q": None}] * 9)


def test_an_invalid_value_is_shown_short():
    [violation] = one("int", json.dumps("many" * 1000)).violations[0]
    assert violation.message.startswith('"manymany')
    assert len(violation.message) < 80


@pytest.mark.parametrize(
    ("document", "personal"),
    [
        ({"who": {"phone": "secret"}}, "who.phone"),
        ({"who": {"phone": "secret"}}, "who"),
        ({"who": "secret"}, "who.phone"),
        ({"who": [{"phone": "secret"}]}, "who.phone"),
        ({"who": {"phone": 1, "kin": {"phone": "secret"}}}, "who.kin"),
    ],
)
def test_a_personal_value_is_never_shown(document, personal):
    schema = record(who=record("Person", phone="long", kin=["null", "Person"]))
    [violation] = from_json(schema, [document], personal={personal}).violations[0]
    assert "secret" not in str(violation)


def test_missing_fields_take_an_alias_then_their_default_then_null():
    schema = record(a=("int", {"aliases": ["old"]}), b=default("int", 5), c=["null", "int"])
    decoded = from_json(schema, [{"old": 1}])
    assert (decoded.frame.row(0), decoded.unknown) == ((1, 5, None), {})


def test_keys_that_the_schema_lacks_are_unknown():
    decoded = from_json(record(items=array(CARD)), [{"x": 1, "items": [{"last4": "1", "y": 2}] * 2}])
    assert (decoded.violations, decoded.unknown) == ({}, {0: ("x", "items[].y")})


@pytest.mark.parametrize(
    ("text", "branch"),
    [
        ("1", "int"),
        ("3000000000", "long"),
        ("2.0", "double"),
        ('"1"', "string"),
        ('"A"', "Kind"),
        ('{"last4": "1"}', "Card"),
        ('{"change": 1}', "Cash"),
        ('{"long": 1}', "long"),
    ],
)
def test_a_union_takes_the_most_natural_branch_and_encodes_that_one(text, branch):
    union = ["string", "double", "long", "int", enum("A"), CASH, CARD]
    decoded = one(union, text)

    assert [name for name, value in decoded.frame.item().items() if value is not None] == [branch]
    assert_frame_equal(from_avro(record(v=union), [decoded.encoded[0][5:]]).frame, decoded.frame)


def test_nested_unions_of_records_are_not_tried_in_every_combination():
    schema = record("A", v=["A", record("B", v=["A", "B"])])
    assert broken(from_json(schema, [b'{"v":' * 60 + b"1" + b"}" * 60])) == {0: [("type", "v.A")]}


@pytest.fixture
def machine_in_tokyo():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


def test_a_naive_time_is_in_its_paths_zone_or_utc_and_never_the_machines(machine_in_tokyo):
    assert one(MILLIS, '"2024-03-01T12:00:00"').frame.item() == NOON
    assert one(MILLIS, '"2024-03-01T07:00:00"', timezones={"v": "America/New_York"}).frame.item() == NOON
    assert one(MILLIS, '"2024-03-01T12:00:00Z"', timezones={"v": "America/New_York"}).frame.item() == NOON


@pytest.mark.parametrize(
    ("text", "word"), [("2024-03-10T02:30:00", "skips"), ("2024-11-03T01:30:00", "repeats")]
)
def test_a_local_time_that_the_clock_skips_or_repeats_is_a_violation_that_says_so(text, word):
    [violation] = one(MILLIS, f'"{text}"', timezones={"v": "America/New_York"}).violations[0]
    assert f"the clock {word} in America/New_York" in violation.message


def test_nanoseconds_keep_every_digit():
    decoded = one(logical("timestamp-nanos"), '"2024-03-01T12:00:00.123456789Z"')
    assert decoded.frame["v"].to_physical().item() == 1709294400123456789


def test_a_decimal_too_wide_for_a_column_is_exact_text():
    digits = "1" * 45 + ".25"
    assert one(decimal(50, 2), digits).frame.item() == digits


def test_under_always_json_no_header_is_needed_and_avro_is_rejected():
    schema = record(v="int")
    decoded = decoder(schema, always_json=True).decode(
        [b'{"v": 1}', frame(1, write(schema, {"v": 1}))], [None, None]
    )
    assert (decoded.frame.schema, decoded.frame.item()) == (parse(schema).columns, 1)
    assert broken(decoded) == {1: [("json", "")]}


def test_a_field_of_its_own_record_s_type_is_converted_alone():
    schema = parse(record("Node", n="int", next=["null", "Node"]))
    convert = schema.format.json_converter(schema.root.at("next"), JsonOptions())
    assert convert({"n": 1, "next": {"n": 2}}) == ({"n": 1, "next": {"n": 2, "next": None}}, True)
    assert not convert({"n": "x"})[1]
