"""What a small batch can make the kernels' callers allocate."""

import tracemalloc

import pytest

from headrace.schemas.avro import columnar
from headrace.schemas.envelope import frame
from tests.schemas.wire import (
    MICROS,
    MILLIS,
    WRITER_ID,
    array,
    broken,
    decoder,
    default,
    enum,
    from_avro,
    long,
    mapping,
    record,
    sized,
)

READER = record(id="int")
LONG = "n" * 100_000


def rows_and_peak(writer, payloads):
    from_avro(READER, [b"\0"]).fingerprints()  # Loads the kernels.
    tracemalloc.start()
    try:
        decoded = from_avro(READER, payloads, writer)
        decoded.fingerprints(), decoded.columns(["id"])
        return decoded.rows.tolist(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_bad_record_takes_no_room_in_the_columns():
    writer = record(id="int", kinds=array(enum("A" * 10_000)))
    with_a_byte_too_many = b"\0" + long(10_000) + bytes(10_002)

    rows, peak = rows_and_peak(writer, [with_a_byte_too_many, b"\0\0"])

    assert rows == [1] and peak < 2_000_000


def test_the_pool_is_copied_once_however_many_fields_recur():
    writer = record(id="int", text="string", **{f"n{at}": ["null", "Order"] for at in range(40)})
    children = [b"\2\0" + sized(bytes(10_000)) + bytes(40)] * 40

    rows, peak = rows_and_peak(writer, [b"\0\0" + b"".join(children)])

    assert rows == [0] and peak < 5_000_000


@pytest.mark.parametrize("item", [record("Item", **{LONG: "int"}), enum(LONG)], ids=["field", "symbol"])
def test_a_long_name_is_not_held_once_for_each_item(item):
    writer, items = record(id="int", items=array(item)), long(2_000) + bytes(2_001)

    rows, peak = rows_and_peak(writer, [b"\0" + items])

    assert rows == [0] and peak < 60_000_000


@pytest.mark.parametrize(
    ("read", "written", "unit"),
    [
        (record("Item"), lambda name: record("Item", **{name: "int"}), MILLIS),
        (record("Item"), lambda name: record("Item", kind=enum(name)), MILLIS),
        (record("Item"), lambda name: [record(f"{name[5:]}.Item"), record("Item")], MICROS),
        (enum("A", default="A"), enum, MICROS),
    ],
    ids=["unknown field", "unknown field's symbol", "merged type", "added symbol"],
)
def test_a_writer_is_refused_if_its_long_name_would_be_held_for_each_item(read, written, unit):
    reader, value = record(at=MICROS, items=array(read)), frame(WRITER_ID, b"\0\2\0\0")

    for size, expected in (255, {}), (256, {0: [("wrong_schema", "")]}):
        by = decoder(reader, record(at=unit, items=array(written("n" * size))), rewrites=True)
        assert broken(by.decode([value], [None])) == expected


def test_a_form_too_large_to_hold_has_the_same_digest(monkeypatch):
    schema = record(items=array(record("Item", **{LONG: "int"})))
    payloads = [long(count) + bytes(count + 1) for count in (1, 20, 2)]
    held = from_avro(schema, payloads).fingerprints().tolist()

    monkeypatch.setattr(columnar, "_MOST_FORM_BYTES", 0)
    by = decoder(schema)

    for _ in "asked for late", "made in the first pass":
        decoded = by.decode([frame(WRITER_ID, each) for each in payloads], [None] * 3)
        assert decoded.fingerprints().tolist() == held


def test_a_default_takes_no_room_under_a_null_item():
    writer = record(items=array(["null", record("Item", n="int")]))
    reader = record(items=array(["null", record("Item", n="int", note=default("string", LONG))]))

    [part] = from_avro(reader, [long(2_001) + bytes(2_000) + b"\2\0\0"], writer).parts

    assert part.records.nbytes < 2 * len(LONG)
    assert part.records.field("items").values[-1].as_py() == {"n": 0, "note": LONG}


def test_records_that_are_read_one_by_one_are_not_held_as_values():
    writer = record(id="int", tags=mapping("int"), items=array(record("Item", n="int")))
    with_a_key_twice = b"\0" + long(2) + bytes(5) + long(200) + bytes(201)

    rows, peak = rows_and_peak(writer, [with_a_key_twice] * 50)

    assert len(rows) == 50 and peak < 1_500_000
