"""What every format must do. `tests/schemas/formats.py` has the samples."""

import json
import random
from datetime import datetime

import pyarrow as pa
import pytest

from headrace.core.errors import InvalidFiles
from headrace.schemas import supported
from headrace.schemas.decoder import Decoder
from headrace.schemas.envelope import SCHEMA_HEADER
from headrace.schemas.format import JsonOptions
from headrace.schemas.masks import Mask
from headrace.schemas.model.columns import TEXT, build
from headrace.schemas.model.types import FieldError
from headrace.schemas.records import Transcoder, record_writer
from tests.schemas.formats import ORDER, RECORD, RETYPED, WIDER, FormatDriver
from tests.schemas.wire import JSON, MANY, broken

#: Fingerprints are stored, and depend on the values alone. `at` is a number, so its unit counts.
FINGERPRINTS = {"timestamp-millis": 0x43F49DA54B3BBB0C, "timestamp-micros": 0xE51A3BEB4F45C8E8}


@pytest.fixture(params=supported.formats(), ids=lambda each: each.name)
def driver(request):
    return FormatDriver(request.param)


def fingerprint_in(driver):
    return FINGERPRINTS[driver.order.root.at("at").present.logical]


def rows_without_violations(driver, decoded):
    """Invalid JSON has a row too, so that the contract's rules can judge the rest of it."""
    return [at for at in decoded.rows.tolist() if not (driver.format.is_json and at in decoded.violations)]


def test_a_format_is_found_by_its_files_and_by_its_registry_type(driver):
    assert supported.format_of_file(f"schemas/order{driver.format.suffix}") is driver.format
    assert supported.format_in_registry(driver.format.registry_type) is driver.format
    assert driver.format.suffix in supported.SCHEMA_SUFFIXES
    assert driver.format.name in supported.format_names()


def test_a_schema_has_its_paths_and_parses_again_from_its_own_text(driver):
    assert driver.order.paths == {*RECORD, "tags[]", "customer.email", "customer.age"}
    assert driver.format.parse(driver.order.text) == driver.order


def test_a_broken_schema_is_refused_and_its_file_is_named(driver):
    text = driver.samples.ORDER[: len(driver.samples.ORDER) // 2]
    with pytest.raises(ValueError, match="schema"):
        driver.format.parse(text)
    with pytest.raises(InvalidFiles) as raised:
        driver.format.parse_file("order", text)
    [finding] = raised.value.findings
    assert finding.file == "order" and finding.line > 1


def test_a_field_is_found_in_its_file_with_its_tags(driver):
    line = driver.format.line_of(driver.samples.ORDER, "customer.email")
    assert "email" in driver.samples.ORDER.splitlines()[line - 1]
    tagged = driver.format.annotated_paths(driver.order, lambda given: "confluent:tags" in given)
    assert tagged == {"customer.email"}


def test_an_optional_field_is_compatible_both_ways_and_another_type_is_not(driver):
    order, wider, retyped = driver.schemas.values()
    compare = driver.format.incompatibilities
    assert compare(order, wider) == compare(wider, order) == []
    cause = getattr(driver.samples, "RETYPED_CAUSE", "type")
    assert [(each.cause, each.path) for each in compare(order, retyped)] == [(cause, "quantity")]


@pytest.mark.parametrize("count", [0, 1, MANY])
def test_a_batch_of_any_size_decodes_to_the_schemas_columns(driver, count):
    decoded = driver.decode([driver.value(quantity=number) for number in range(count)])
    assert decoded.frame.schema == driver.order.columns
    assert decoded.frame.to_dicts() == [RECORD | {"quantity": number} for number in range(count)]
    assert not decoded.violations and not decoded.encoded


def test_a_header_can_name_the_schema_in_place_of_a_prefix(driver):
    prefix = driver.order.prefix(ORDER)
    decoded = driver.decode([driver.value()[len(prefix) :]], headers=[(SCHEMA_HEADER, prefix)])
    assert decoded.frame.to_dicts() == [RECORD]


@pytest.mark.parametrize("count", [1, MANY])
def test_a_field_that_only_the_writer_has_is_reported_as_unknown(driver, count):
    decoded = driver.decode([driver.value(WIDER, coupon="SPRING")] * count)
    assert decoded.frame.to_dicts() == [RECORD] * count
    assert decoded.unknown == dict.fromkeys(range(count), ("coupon",))


def test_a_writer_that_cannot_be_resolved_fails_only_its_own_records(driver):
    decoded = driver.decode([driver.value(RETYPED, quantity="two"), driver.value()])
    rule = getattr(driver.samples, "RETYPED_RULE", "wrong_schema")
    assert (broken(decoded), rows_without_violations(driver, decoded)) == ({0: [(rule, "quantity")]}, [1])


def test_damaged_bytes_get_the_same_verdict_alone_and_in_a_batch_and_a_stock_reader_takes_the_rest(driver):
    value, choose = driver.value(), random.Random(1)
    places = range(len(driver.order.prefix(ORDER)), len(value))
    values = [value[:at] for at in places]
    values += [value[:at] + choose.randbytes(1) + value[at + 1 :] for at in places for _ in range(4)]

    decoded = driver.decode(values)

    alone, codec = Decoder(driver.order, ORDER, driver.lookup), driver.order.codec(places.start)
    assert decoded.violations and len(decoded.rows)
    assert sorted([*decoded.violations, *rows_without_violations(driver, decoded)]) == list(
        range(len(values))
    )
    for at, each in enumerate(values):
        assert alone.decode([each], [None]).violations.get(0) == decoded.violations.get(at)
        if at in decoded.violations:
            with pytest.raises(FieldError):
                codec.read(each)
        else:
            driver.deserialize(driver.order, each)


def test_a_fingerprint_depends_on_the_values_and_not_on_the_format_or_the_writer(driver):
    values = [driver.value(), driver.value(WIDER), driver.value(quantity=1), driver.value(WIDER, coupon="x")]
    decoded = driver.decode(values)
    same, wider, *others = decoded.fingerprints().tolist()
    assert same == wider == fingerprint_in(driver)
    assert len({same, *others}) == 3
    assert len(set(decoded.fingerprints(["quantity", "coupon"]))) == 1


@pytest.mark.parametrize("unit", FINGERPRINTS)
def test_each_known_fingerprint_is_the_one_that_avro_gives(unit):
    avro = FormatDriver(supported.format_in_registry("AVRO"))
    avro.schemas[ORDER] = avro.format.parse(avro.order.text.replace("timestamp-millis", unit))
    assert avro.decode([avro.value()]).fingerprints().tolist() == [FINGERPRINTS[unit]]


@pytest.mark.parametrize("extra", [{}, {"coupon": None}], ids=["known keys", "an unknown key"])
def test_json_input_means_the_same_as_a_record_of_the_format(driver, extra):
    decoded = driver.decode(
        [json.dumps(RECORD | extra, default=datetime.isoformat).encode()] * 2, headers=JSON
    )
    assert decoded.frame.to_dicts() == [RECORD] * 2
    assert decoded.fingerprints().tolist() == [fingerprint_in(driver)] * 2
    leaving = RECORD | extra if driver.format.is_json else RECORD
    assert [driver.deserialize(driver.order, decoded.encoded[at]) for at in (0, 1)] == [leaving] * 2


def test_a_repaired_record_has_the_new_value_and_all_the_others(driver):
    convert = driver.format.json_converter(driver.order.root.at("customer.age"), JsonOptions())
    record = driver.read(driver.value())
    record["customer"]["age"], fits = convert(41)

    repaired = driver.deserialize(driver.order, record_writer(driver.order, ORDER)(record))

    assert repaired == RECORD | {"customer": RECORD["customer"] | {"age": 41}}
    assert fits and not convert("old")[1]


def test_a_record_of_another_writer_is_transcoded_and_one_of_the_same_is_untouched(driver):
    transcoder, values = Transcoder(driver.order, ORDER, driver.lookup), [driver.value(), driver.value(WIDER)]
    own, other = transcoder.transcode(values, [None] * 2)
    assert own is values[0] and other.startswith(driver.order.prefix(ORDER))
    assert driver.deserialize(driver.order, other) == RECORD
    assert transcoder.to_python(values, [None] * 2) == [driver.in_python(RECORD)] * 2


def test_a_masked_record_is_readable_and_has_no_personal_value(driver):
    mask = Mask(driver.order, {"customer.email", "customer.age"}, {"customer.email"})
    column = build(driver.order.root, [driver.read(driver.value())])
    masked = mask.masked(column, lambda texts: pa.array([f"#{len(texts[0].as_py())}"], TEXT))
    (value,) = mask.schema.codec().write_columns(mask.schema.prefix(9), masked)
    assert driver.deserialize(mask.schema, value) == RECORD | {"customer": {"email": "#15", "age": None}}


def test_a_pair_holds_both_records_and_their_distance(driver):
    schema = driver.format.pair_schema("near-by", driver.order, driver.order)
    left, right = (driver.value(id=name)[len(driver.order.prefix(ORDER)) :] for name in "ab")
    [value] = driver.format.write_pairs(schema.prefix(9), [(left, right, 1.5)])
    expected = {"left": RECORD | {"id": "a"}, "right": RECORD | {"id": "b"}, "distance_m": 1.5}
    assert driver.deserialize(schema, value) == expected
