from datetime import UTC, datetime
from decimal import Decimal

import pytest

from tests.schemas.wire import (
    DATE,
    MANY,
    MICROS,
    MILLIS,
    UUID,
    array,
    broken,
    decimal,
    default,
    enum,
    from_avro,
    logical,
    long,
    mapping,
    record,
)

NOON = datetime(2024, 3, 1, 12, 0, 0, 5000, tzinfo=UTC)


@pytest.fixture(params=[1, MANY], ids=["alone", "in a batch"])
def read(request):
    """One record's row, or else its rules and fields."""

    def one(writer, reader, value):
        decoded = from_avro(reader, [value] * request.param, writer)
        return broken(decoded).get(0) or decoded.frame.row(0, named=True)

    return one


@pytest.mark.parametrize(
    ("written", "wanted", "value", "expected"),
    [
        ("int", "long", 7, 7),
        ("long", "double", 7, 7.0),
        ("float", "double", 0.5, 0.5),
        ("string", "bytes", "é", "é".encode()),
        ("bytes", "string", "é".encode(), "é"),
        ("string", {"type": "string"}, "a", "a"),
        ("int", ["null", "long"], 7, 7),
        (["null", "int"], "int", 7, 7),
        (["int", "null"], ["null", "int"], None, None),
        (["string", "int"], "long", 7, 7),
        ("int", ["double", "int"], 7, {"double": None, "int": 7}),
        (enum("A", "B"), enum("B", "A"), "B", "B"),
        (array("int"), array("double"), [1], [1.0]),
        (mapping("int"), mapping("long"), {"k": 1}, [{"key": "k", "value": 1}]),
        (MICROS, MILLIS, NOON, NOON),
        (MILLIS, MICROS, NOON, NOON),
        ("long", MILLIS, 1709294400005, NOON),
        (decimal(6, 2), decimal(8, 4), Decimal("1.25"), Decimal("1.25")),
        (decimal(8, 4), decimal(6, 2), Decimal("1.2500"), Decimal("1.25")),
        (decimal(50, 2), decimal(6, 2), Decimal("1.25"), Decimal("1.25")),
    ],
)
def test_a_value_keeps_its_meaning_under_the_readers_type(read, written, wanted, value, expected):
    assert read(record(v=written), record(v=wanted), {"v": value}) == {"v": expected}


@pytest.mark.parametrize(
    ("written", "wanted", "value"),
    [
        ("long", "int", 7),
        ("string", "int", "7"),
        (["null", "int"], "int", None),
        (["string", "int"], "long", "7"),
        ("bytes", "string", b"\xff"),
        ("string", UUID, "not-a-uuid"),
        (enum("A", "B"), enum("A"), "B"),
        (MICROS, MILLIS, NOON.replace(microsecond=1)),
        (MILLIS, logical("timestamp-nanos"), NOON.replace(year=9000)),
        ("long", MILLIS, 2**60),
        (DATE, MILLIS, 19000),
        (logical("local-timestamp-millis"), MILLIS, 5),
        (decimal(8, 4), decimal(6, 2), Decimal("1.2345")),
        (decimal(8, 2), decimal(4, 2), Decimal("1234.56")),
        ("bytes", decimal(6, 2), b"\1"),
    ],
)
def test_a_value_that_would_change_its_meaning_is_wrong_schema(read, written, wanted, value):
    assert read(record(v=written), record(v=wanted), {"v": value}) == [("wrong_schema", "v")]


def test_an_older_writer_gets_the_readers_defaults(read):
    reader = record(
        id="int",
        note=default(["null", "string"], None),
        fee=default(decimal(4, 2), "\u00ff"),
        place=default(record("Place", city="string", zip=default("int", 1)), {"city": "Oslo"}),
    )
    expected = {"id": 1, "note": None, "fee": Decimal("-0.01"), "place": {"city": "Oslo", "zip": 1}}
    assert read(record(id="int"), reader, {"id": 1}) == expected


@pytest.mark.parametrize("note", [["null", "string"], default(UUID, "")])
def test_a_field_with_no_usable_default_must_be_in_the_writer(read, note):
    assert read(record(id="int"), record(id="int", note=note), {"id": 1}) == [("wrong_schema", "note")]


def test_aliases_find_renamed_records_and_fields(read):
    writer = record("Purchase", items=array(record("Line", code="string")))
    line = record("Item", sku=("string", {"aliases": ["code"]})) | {"aliases": ["Line"]}
    reader = record(items=array(line)) | {"aliases": ["Purchase"]}
    assert read(writer, reader, {"items": [{"code": "a"}]}) == {"items": [{"sku": "a"}]}


def test_another_record_type_is_wrong_schema_even_with_the_same_fields(read):
    assert read(record("Refund", id="int"), record(id="int"), {"id": 1}) == [("wrong_schema", "")]


def test_a_newer_writers_fields_are_unknown_and_not_in_the_frame():
    writer = record(new="int", items=array(record("Item", sku="string", colour="string")))
    reader = record(items=array(record("Item", sku="string")))
    decoded = from_avro(reader, [{"new": 1, "items": [{"sku": "a", "colour": "red"}]}], writer)
    assert decoded.frame.to_dicts() == [{"items": [{"sku": "a"}]}]
    assert decoded.unknown == {0: ("new", "items[].colour")}


def test_a_field_that_the_reader_lacks_must_still_be_readable(read):
    assert read(record(id="int", at=MILLIS), record(id="int"), long(1) + long(2**60)) == [("decode", "at")]


def test_resolution_reaches_into_a_recursive_type(read):
    writer = record("Node", n="int", old="int", next=["null", "Node"])
    reader = record("Node", next=["null", "Node"], n="double", new=default("int", 5))
    value = {"n": 1, "old": 0, "next": {"n": 2, "old": 0, "next": None}}
    assert read(writer, reader, value) == {"next": '{"next":null,"n":2.0,"new":5}', "n": 1.0, "new": 5}


@pytest.mark.parametrize("count", [1, MANY])
@pytest.mark.parametrize(
    ("holder", "wrap"),
    [
        (lambda kind: kind, lambda symbol: symbol),
        (lambda kind: ["null", kind], lambda symbol: symbol),
        (lambda kind: {"type": "array", "items": kind}, lambda symbol: ["A", symbol]),
        (lambda kind: {"type": "map", "values": ["int", kind]}, lambda symbol: {"k": symbol}),
        (lambda kind: record("Node", k=kind, next=["null", "Node"]), lambda s: {"k": "A", "next": {"k": s}}),
    ],
)
def test_a_symbol_that_the_reader_lacks_is_seen_as_written_and_as_resolved(holder, wrap, count):
    writer, reader = record(v=holder(enum("A", "B", "Z"))), record(v=holder(enum("A", "Z", default="Z")))
    decoded = from_avro(reader, [{"v": wrap("A")}, {"v": wrap("B")}] * count, writer)

    for frame, symbol in (decoded.frame, "B"), (decoded.resolved, "Z"):
        assert frame.equals(from_avro(writer, [{"v": wrap("A")}, {"v": wrap(symbol)}] * count).frame)
    assert decoded.defaulted == set(range(1, 2 * count, 2))
