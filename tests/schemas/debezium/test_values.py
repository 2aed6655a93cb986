"""Debezium's logical types in each format and spelling: read into columns, and written back."""

import json
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pytest

from headrace.schemas.model.columns import values_of
from headrace.schemas.model.types import FieldError
from tests import change_events as e
from tests.change_events import ChangeTable, account, array, column, decimal, logical
from tests.connect_converters import AVRO, CONVERTERS, JSON, JSON_SCHEMA, PROTOBUF, WRAPPED_JSON
from tests.schemas.debezium.tables import PROPERTIES, TableStream

MOMENT, LAST = datetime(2026, 1, 2, 3, 4, 5, 123000, UTC), datetime.max.replace(tzinfo=UTC)
MONEY, ID = Decimal("-1234.57"), "0000000a-0000-4000-8000-000000000001"


def named(kind, name):
    return logical(kind, name if "." in name else f"io.debezium.time.{name}")


#: By column: its type in Connect, the value sent, its type in the contract, and the value that rules see.
COLUMNS = {
    "money": (decimal(12, 2), MONEY, "number numeric(12,2)", MONEY),
    "wide": (decimal(38, 0), Decimal(-(10**27)), "number numeric(38)", -(10**27)),
    "variable": (e.VARIABLE_DECIMAL, Decimal("3.14159"), "number numeric(20,8)", Decimal("3.14159")),
    "text": ("string", "-1234.57", "number numeric(12,2)", MONEY),
    "real": ("double", -1234.57, "number numeric(12,2)", MONEY),
    "prices": (array(decimal(6, 2)), [Decimal("1.25")], "array numeric(6,2)", [Decimal("1.25")]),
    "day": (e.DATE, MOMENT.date(), "date date", MOMENT.date()),
    "iso_day": (named("string", "IsoDate"), "2026-01-02Z", "date date", MOMENT.date()),
    "millis": (e.TIMESTAMP, MOMENT, "timestamp datetime", MOMENT),
    "micros": (e.MICRO_TIMESTAMP, MOMENT, "timestamp timestamp", MOMENT),
    "nanos": (e.NANO_TIMESTAMP, MOMENT, "timestamp io.debezium.time.NanoTimestamp", MOMENT),
    "connect": (
        named("int64", "org.apache.kafka.connect.data.Timestamp"),
        MOMENT,
        "timestamp timestamp-millis",
        MOMENT,
    ),
    "zoned": (e.ZONED_TIMESTAMP, "2026-01-02T05:04:05.123+02:00", "timestamp timestamptz", MOMENT),
    "clock": (named("int64", "MicroTime"), 11045123000, "time time", time(3, 4, 5, 123000)),
    "zoned_clock": (named("string", "ZonedTime"), "01:04:05Z", "time timetz", time(1, 4, 5)),
    "midnight": (named("int64", "MicroTime"), 86_400 * 10**6, "time time", time.max),
    "never": (e.MICRO_TIMESTAMP, 2**63 - 1, "timestamp timestamp", LAST),
    "never_ms": (e.TIMESTAMP, 9223372036825200000, "timestamp timestamp(3)", LAST),
    "always": (e.ZONED_TIMESTAMP, "-infinity", "timestamp timestamptz", datetime.min.replace(tzinfo=UTC)),
    "no_day": (e.DATE, 2146033979, "date date", date.max),
    "uuid": (e.UUID, ID.upper(), "string uuid", ID),
}


def typed_table(root, converter, columns=COLUMNS, physical=True, **settings):
    properties = {"id": PROPERTIES["id"]}
    for name, (_, _, declared, _) in columns.items():
        kind, _, stored = declared.partition(" ")
        given = {"physicalType": stored} if physical and stored else {}
        own = {"items": {"logicalType": "number", **given}} if kind == "array" else given
        properties[name] = json.dumps({"logicalType": kind, "required": True, **own})
    table = ChangeTable([column("id", "int32"), *(column(name, one[0]) for name, one in columns.items())])
    own = TableStream(root, converter, table, properties, **settings)
    return own, table.insert({"id": 1} | {name: one[1] for name, one in columns.items()})


def row_of(found):
    row = found.decoded.frame.drop("id").row(0, named=True)
    return {name: one.replace(tzinfo=UTC) if isinstance(one, datetime) else one for name, one in row.items()}


@pytest.mark.parametrize("converter", CONVERTERS, ids=repr)
def test_logical_types_are_read_and_written_back(tmp_path, converter):
    own, events = typed_table(tmp_path, converter)
    found = own.judge(events)
    assert not found.errors
    assert row_of(found) == {name: one[3] for name, one in COLUMNS.items()}
    ((key, value, headers),) = own.records(events)
    (row,) = values_of(own.stream.schema.root, found.decoded.parts[0].records)
    ends = ("midnight", "never", "never_ms", "always", "no_day", "zoned", "uuid")
    same = own.decoder.rewritten(value, headers, {name: row[name] for name in row if name not in ends})
    schema = own.table.value_schema
    assert converter.decode(schema, same) == converter.decode(schema, value)
    changed = own.decoder.rewritten(value, headers, {"money": 128, "zoned": 0})
    after = converter.decode(schema, changed)["after"]
    assert (after["money"], after["zoned"]) == ("AIA=", "1970-01-01T00:00:00Z")
    assert row_of(own.judge_records([(key, changed, headers)]))["money"] == Decimal("1.28")


@pytest.mark.parametrize("converter", [AVRO, JSON_SCHEMA, WRAPPED_JSON], ids=repr)
def test_a_schema_tells_units_and_scales_for_each_record(tmp_path, converter):
    columns = {name: COLUMNS[name] for name in ("money", "micros")}
    own, events = typed_table(tmp_path, converter, columns, physical=False)
    own.table.columns[1:] = [column("money", decimal(12, 4)), column("micros", e.TIMESTAMP)]
    found = own.judge(events + own.table.update(1))
    assert not found.errors
    assert list(map(float, found.decoded.frame["money"])) == [float(MONEY)] * 2
    assert found.decoded.frame["micros"].dt.epoch("ms").to_list() == [MOMENT.timestamp() * 1000] * 2


@pytest.mark.parametrize("converter", CONVERTERS, ids=repr)
def test_a_null_is_not_a_value_of_the_wrong_type(tmp_path, converter):
    columns = {name: COLUMNS[name] for name in ("money", "variable", "text", "zoned", "uuid")}
    table = ChangeTable(
        [column("id", "int32"), *(column(name, one[0], optional=True) for name, one in columns.items())]
    )
    own, _ = typed_table(tmp_path, converter, columns)
    assert own.judge(table.insert({"id": 1})).errors == {0: [("required", name) for name in columns]}


@pytest.mark.parametrize("converter", [AVRO, PROTOBUF, JSON_SCHEMA, WRAPPED_JSON], ids=repr)
@pytest.mark.parametrize(("places", "seen"), [(2, None), (4, Decimal("-0.001"))])
def test_a_decimal_is_not_rounded_for_the_rules(tmp_path, converter, places, seen):
    declared = f"number numeric(12,{places})"
    columns = {"fixed": (decimal(12, 2), MONEY, declared, 0), "own": (e.VARIABLE_DECIMAL, MONEY, declared, 0)}
    own, _ = typed_table(tmp_path, converter, columns | {"text": ("string", "1", declared, 0)})
    own.table.columns[1] = column("fixed", decimal(12, 4))
    exact = own.table.update(1, text="-1234.5700")
    found = own.judge(
        exact + own.table.update(1, fixed=Decimal("-0.001"), own=Decimal("-0.001"), text="-0.001")
    )
    assert found.decoded.frame.select("fixed", "own", "text").rows() == [(MONEY,) * 3, (seen,) * 3]
    assert [rule for each in found.errors.values() for rule, _ in each] == ["type"] * 3 * (seen is None)


@pytest.mark.parametrize("converter", CONVERTERS, ids=repr)
def test_a_numeric_in_text_may_be_nan_or_infinite(tmp_path, converter):
    texts = {"a": "NAN", "b": "POSITIVE_INFINITY", "c": "NEGATIVE_INFINITY"}
    columns = {name: ("string", text, "number", 0) for name, text in texts.items()}
    own, events = typed_table(tmp_path, converter, columns)
    found = own.judge(events)
    assert (found.errors, list(map(str, row_of(found).values()))) == ({}, ["nan", "inf", "-inf"])


def test_a_wrapper_with_no_logical_type_still_tells_that_text_is_digits(tmp_path):
    own, _ = typed_table(tmp_path, WRAPPED_JSON, {"n": ("string", "1234", "number numeric(9)", 0)})
    assert row_of(own.judge(own.table.update(1))) == {"n": 1234}


def test_bare_json_says_what_it_needs_to_know(tmp_path):
    columns = {name: COLUMNS[name] for name in ("money", "micros", "clock")}
    own, events = typed_table(tmp_path, JSON, columns, physical=False)
    found = own.judge(events)
    assert found.errors == {0: [("type", "money"), ("type", "micros"), ("type", "clock")]}
    assert "numeric(12,2)" in found.messages
    assert "timestamp-millis" in found.messages
    own, events = typed_table(
        tmp_path, JSON, {"at": (e.MICRO_TIMESTAMP, MOMENT, "timestamp timestamp(3)", 0)}
    )
    assert own.judge(events).errors == {0: [("type", "at")]}


@pytest.mark.parametrize(("decimals", "seen"), [("null", None), ("string", 1234), ("precise", -2658824)])
def test_digits_that_could_be_base64_are_not_guessed(tmp_path, decimals, seen):
    cdc = f"{{format: debezium, decimals: {decimals}}}"
    own, events = typed_table(tmp_path, JSON, {"n": ("string", "1234", "number numeric(9)", 0)}, cdc=cdc)
    found = own.judge(events)
    assert row_of(found) == {"n": seen}
    assert ("cdc.decimals" in found.messages) == (seen is None)


def test_a_value_that_the_event_cannot_hold_is_refused(tmp_path):
    own = TableStream(tmp_path, AVRO)
    created, deleted, _ = own.records(own.table.insert(account(1)) + own.table.delete(1))
    for record, columns in [(created, {"owner": None}), (created, {"id": 2**40}), (deleted, {"owner": "x"})]:
        with pytest.raises(FieldError):
            own.decoder.rewritten(record[1], record[2], columns)
