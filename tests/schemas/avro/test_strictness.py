from datetime import UTC, datetime
from decimal import Decimal

import pytest

from headrace.schemas.avro.columnar import ColumnarReader
from headrace.schemas.avro.walk import MAX_EMPTY_ITEMS
from headrace.schemas.model.columns import is_pooled
from headrace.schemas.model.types import MAX_DEPTH, decimal_text
from tests.schemas.avro.reference import in_place_of_the_kernel
from tests.schemas.wire import (
    DATE,
    MANY,
    MILLIS,
    UUID,
    array,
    broken,
    decimal,
    default,
    enum,
    from_avro,
    from_json,
    logical,
    long,
    mapping,
    parse,
    record,
    sized,
)

ZERO = b"\0"
AN_ID = sized(b"123e4567-e89b-12d3-a456-426614174000")
WIDE = record("Wide", **{f"f{number}": "int" for number in range(500)})
#: A type, sound bytes, and bytes that must be refused.
REFUSED = {
    "a boolean of 7": ("boolean", b"\1", b"\7"),
    "union index -1": (["null", "int"], ZERO, long(-1) + long(1)),
    "union index 7": (["null", "int"], ZERO, long(7) + long(1)),
    "union index 7 in a sized block": (array(["null", "int"]), ZERO, long(-1) + sized(long(7) + ZERO) + ZERO),
    "1234.56 in decimal(4,2)": (decimal(4, 2), sized(b"\x27\x0f"), sized((123456).to_bytes(3))),
    "the least 128-bit decimal": (decimal(38, 0), sized(ZERO), sized(b"\x80" + bytes(15))),
    "a decimal of no bytes": (decimal(4, 2), sized(ZERO), sized(b"")),
    "enum index -1": (enum("A", "B"), ZERO, long(-1)),
    "an enum index past the last": (enum("A", "B"), long(1), long(2)),
    "an int of 2^40": ("int", long(2**31 - 1), long(2**40)),
    "an int of 2^31": ("int", long(-(2**31)), long(2**31)),
    "an int of six bytes": ("int", b"\x80" * 4 + ZERO, b"\x80" * 5 + ZERO),
    "a long of 65 bits": ("long", long(-(2**63)), b"\xff" * 9 + b"\2"),
    "a number that never ends": ("long", ZERO, b"\xff" * 100_000),
    "a huge array of nulls": (array("null"), long(3) + ZERO, long(2**62) + ZERO),
    "many blocks of nulls": (array("null"), ZERO, long(MAX_EMPTY_ITEMS) * 50 + ZERO),
    "a huge array of empty records": (array(record("Empty")), long(2) + ZERO, long(2**31) + ZERO),
    "many nulls of a wide record": (array(["null", WIDE]), long(9) + bytes(10), long(9999) + bytes(10_000)),
    "a huge array": (array("double"), ZERO, long(2**26) + bytes(9)),
    "the least block count": (array("int"), ZERO, long(-(2**63)) + ZERO + ZERO),
    "a block of another size": (
        array("int"),
        long(-1) + sized(ZERO) + ZERO,
        long(-1) + long(2) + ZERO + ZERO,
    ),
    "a huge string": ("string", ZERO, long(2**62)),
    "a negative length": ("bytes", ZERO, long(-1)),
    "invalid UTF-8": ("string", sized("é".encode()), sized(b"\xc3")),
    "a surrogate in UTF-8": ("string", ZERO, sized(b"\xed\xa0\x80")),
    "an overlong character": ("string", sized(b"\xe0\xa0\x80"), sized(b"\xe0\x9f\xbf")),
    "an overlong NUL": ("string", sized(b"\xc2\x80"), sized(b"\xc0\x80")),
    "an overlong emoji": ("string", sized(b"\xf0\x90\x80\x80"), sized(b"\xf0\x8f\xbf\xbf")),
    "a character past U+10FFFF": ("string", sized(b"\xf4\x8f\xbf\xbf"), sized(b"\xf4\x90\x80\x80")),
    "one under the least decimal": (decimal(4, 2), sized(b"\xd8\xf1"), sized(b"\xd8\xf0")),
    "a decimal of 129 bits": (decimal(38, 0), sized(b"\xff" * 17), sized(b"\1" + bytes(16))),
    "one null too many": (array("null"), long(MAX_EMPTY_ITEMS + 3) + ZERO, long(MAX_EMPTY_ITEMS + 4) + ZERO),
    "a map key that is not UTF-8": (mapping("int"), ZERO, long(1) + sized(b"\xff") + ZERO + ZERO),
    "a bad UUID": (UUID, AN_ID, sized(b"not-a-uuid")),
    "a UUID with a G": (UUID, AN_ID, AN_ID[:-1] + b"G"),
    "a UUID that ends in a zero byte": (UUID, AN_ID, AN_ID[:-1] + ZERO),
    "a UUID and a line break": (UUID, AN_ID, sized(AN_ID[1:] + b"\n")),
    "microseconds in timestamp-millis": (MILLIS, long(253402300799999), long(1_700_000_000_000_000)),
    "a timestamp before year 1": (MILLIS, long(-62135596800000), long(-62135596800001)),
    "a date after year 9999": (DATE, long(2932896), long(2932897)),
    "24 o'clock": (logical("time-millis"), long(86_399_999), long(86_400_000)),
    "a cut double": ("double", bytes(8), bytes(7)),
    "no bytes": ("int", ZERO, b""),
}


@pytest.mark.parametrize(("avro_type", "sound", "bad"), REFUSED.values(), ids=REFUSED)
def test_what_a_strict_reader_refuses_is_rejected_wherever_it_stands(avro_type, sound, bad, capfd):
    schema = record(value=avro_type)

    alone = from_avro(schema, [bad])
    with in_place_of_the_kernel():
        assert alone.violations == from_avro(schema, [bad]).violations
    among = from_avro(schema, [bad, *[sound] * MANY, bad, sound, bad])

    [violation] = alone.violations[0]
    assert (violation.rule, violation.field.rstrip("[]{}")) == ("decode", "value")
    assert among.violations == {at: [violation] for at in (0, MANY + 1, MANY + 3)}
    assert among.frame.height == MANY + 1
    assert capfd.readouterr().err == ""


def test_one_extra_byte_after_the_last_record_is_rejected():
    decoded = from_avro(record(n="int"), [ZERO] * MANY + [ZERO + ZERO])
    assert broken(decoded) == {MANY: [("decode", "")]}


def test_a_short_and_a_long_neighbour_do_not_make_two_records():
    decoded = from_avro(record(a="int", b="int"), [ZERO, ZERO * 3] * MANY)
    assert len(decoded.violations) == 2 * MANY


def test_halves_of_a_character_in_neighbours_are_not_text():
    decoded = from_avro(record(text="string"), [sized(b"\xc3"), sized(b"\xa9")] * MANY)
    assert len(decoded.violations) == 2 * MANY


def test_no_bad_record_has_others_read_one_by_one(monkeypatch):
    monkeypatch.delattr(ColumnarReader, "value")
    sound = sized(b"ok") + long(2) + sized(b"a") + sized(b"b") + ZERO + long(5)
    bad = [sound[:-1], sound + ZERO, sound.replace(b"a", b"\xff"), sound[:-1] + long(2**60)]

    decoded = from_avro(record(id="string", tags=array("string"), at=MILLIS), ([sound] * 96 + bad) * 10)

    assert (decoded.frame.height, len(decoded.violations)) == (960, 40)


@pytest.mark.parametrize(
    ("written", "read", "value"),
    [
        (["null", "int", "string"], ["string", "long", "null"], "a"),
        (record("Node", next=["null", "Node"]), None, {"next": {"next": {"next": None}}}),
        (
            record("Tree", kids=array("Tree"), name="string"),
            None,
            {"kids": [{"kids": [], "name": "b"}], "name": "a"},
        ),
        (mapping(mapping("int")), None, {"a": {"a": 1, "b": 2}, "b": {"a": 3}}),
        (record("Item", a="int", b="int"), record("Item", c=default("int", 1), a="double"), {"a": 1, "b": 2}),
        (logical("timestamp-micros"), MILLIS, 5_000),
        (decimal(4, 1), decimal(9, 3), Decimal("-1.5")),
        (decimal(9, 3), decimal(4, 1), Decimal("-1.500")),
        (decimal(76, 38), None, Decimal("-0.05")),
        (record("Empty", nothing="null"), None, {"nothing": None}),
    ],
)
def test_one_sound_record_of_any_shape_is_read_into_columns(written, read, value, monkeypatch):
    monkeypatch.delattr(ColumnarReader, "value")
    assert from_avro(record(v=read or written), [{"v": value}], record(v=written)).frame.height == 1


@pytest.mark.parametrize(
    ("precision", "scale", "zeros"), [(39, 0, 0), (76, 38, 3), (1000, 1000, 0), (900, 0, 100)]
)
def test_a_decimal_too_wide_for_a_column_is_its_plain_text(precision, scale, zeros):
    numbers = [sign * each for each in (0, 1, 128, 256, 2**64, 10**precision - 1) for sign in (1, -1)]
    payloads = [sized(each.to_bytes(each.bit_length() // 8 + 2, signed=True)) for each in numbers]
    reader = record(v=decimal(precision + zeros, scale + zeros))

    decoded = from_avro(reader, payloads, record(v=decimal(precision, scale)))

    assert decoded.frame["v"].to_list() == [decimal_text(each * 10**zeros, scale + zeros) for each in numbers]


def test_odd_but_legal_spellings_pass():
    schema = record(n="int", total=decimal(4, 2), counts=mapping("int"))
    twice = long(2) + sized(b"k") + long(1) + sized(b"k") + long(2) + ZERO
    decoded = from_avro(schema, [b"\x82\x80\x00" + sized(bytes(30) + b"\x64") + twice] * MANY)
    assert decoded.frame.rows() == [(1, Decimal("1.00"), [{"key": "k", "value": 2}])] * MANY


def test_a_long_array_among_short_ones_passes():
    records = [{"items": ["a"] * (50_000 if at == 3 else 2)} for at in range(MANY)]
    assert from_avro(record(items=array("string")), records).frame.to_dicts() == records


def test_values_larger_than_a_run_of_output_are_written_whole():
    schema = record(text="string", total={**decimal(9, 0), "type": "fixed", "name": "Huge", "size": 200_000})
    payloads = [sized(b"a" * size) + b"\xff" * 200_000 for size in (1, 2**17, 2**21, 1)]
    [part] = from_avro(schema, payloads).parts
    assert parse(schema).codec().write_columns(b"", part.records) == payloads


def test_a_recursion_of_many_small_records_with_wide_types_gets_no_columns():
    schema = record("Tree", kids=array("Tree"), wide=["null", WIDE])
    few, many = (long(count) + ZERO * 2 * count + ZERO + ZERO for count in (10, 10_000))
    parts = from_avro(schema, [few, many]).parts
    assert [is_pooled(part.records.field("kids").values) for part in parts] == [True, False]


def test_seconds_in_timestamp_millis_are_an_instant_in_1970():
    decoded = from_avro(record(at=MILLIS), [long(1_700_000_000)])
    assert decoded.frame.item() == datetime(1970, 1, 20, 16, 13, 20, tzinfo=UTC)


def test_a_union_of_several_types_is_a_struct_of_its_branches():
    decoded = from_avro(record(u=["null", "int", "string"]), [{"u": 1}, {"u": "a"}, {"u": None}] * MANY)
    expected = [{"int": 1, "string": None}, {"int": None, "string": "a"}, None]
    assert decoded.frame["u"].to_list() == expected * MANY


def test_a_recursive_type_is_json_text_where_it_recurs():
    schema = record("Node", n="int", next=["null", "Node"])
    decoded = from_avro(schema, [{"n": 1, "next": {"n": 2, "next": None}}] * MANY)
    assert decoded.frame.rows() == [(1, '{"n":2,"next":null}')] * MANY


@pytest.mark.parametrize("link", [["null", "Node"], ["null", "Node", "int"]])
def test_recursion_passes_up_to_the_limit_and_is_rejected_beyond(link):
    schema, depths = record("Node", next=link), (MAX_DEPTH, MAX_DEPTH + 1, 200_000)

    avro = from_avro(schema, [long(1) * (depth - 1) + ZERO for depth in depths])
    json = from_json(schema, [b'{"next":' * depth + b"null" + b"}" * depth for depth in depths])

    assert broken(avro) == {1: [("decode", "")], 2: [("decode", "")]}
    assert broken(json) == {1: [("json", "")], 2: [("json", "")]}
    assert avro.fingerprints().tolist() == json.fingerprints().tolist()


@pytest.mark.parametrize("depth", [10, 19, 20, 21, 22, 40, MAX_DEPTH])
def test_a_deep_schema_is_decoded(depth):
    schema = "int"
    for level in range(depth):
        schema = record(f"Level{level}", inner=["null", schema])
    decoded = from_avro(schema, [long(1) * depth + long(7)] * MANY)
    assert len(decoded.fingerprints()) == MANY


def test_a_record_that_must_contain_itself_is_rejected():
    assert broken(from_avro(record("Node", next="Node"), [b""])) == {0: [("decode", "")]}


def test_a_consumer_gets_the_deepest_valid_record():
    codec = parse({"type": "record", "name": "N", "fields": [{"name": "n", "type": ["null", "N"]}]}).codec()
    assert codec.to_python(value := b"\2" * 99 + b"\0") == codec.read(value)
