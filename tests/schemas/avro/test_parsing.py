import json

import polars as pl
import pytest

from headrace.schemas.avro.format import AVRO
from tests.schemas.wire import (
    DATE,
    MICROS,
    UUID,
    array,
    decimal,
    default,
    enum,
    logical,
    mapping,
    parse,
    record,
)


@pytest.mark.parametrize(
    ("avro_type", "dtype"),
    [
        *[(each, pl.String) for each in ("string", {"type": "string"}, enum("A"), UUID, ["null", "Order"])],
        *[(each, pl.Binary) for each in ("bytes", {"type": "fixed", "name": "F", "size": 2})],
        *[("int", pl.Int32), ("long", pl.Int64), ("float", pl.Float32), ("double", pl.Float64)],
        (["boolean", "null"], pl.Boolean),
        ({"type": "long", "logicalType": "date"}, pl.Int64),
        (decimal(8, 2), pl.Decimal(8, 2)),
        (DATE, pl.Date),
        (logical("time-millis"), pl.Time),
        (MICROS, pl.Datetime("us", "UTC")),
        (logical("local-timestamp-millis"), pl.Datetime("ms")),
        (array(record("Item", n="int")), pl.List(pl.Struct({"n": pl.Int32}))),
        (mapping("long"), pl.List(pl.Struct({"key": pl.String, "value": pl.Int64}))),
        (["null", "int", enum("A")], pl.Struct({"int": pl.Int32, "Kind": pl.String})),
    ],
)
def test_each_type_has_its_column(avro_type, dtype):
    assert parse(record(v=avro_type)).columns == pl.Schema({"v": dtype})


def test_paths_reach_through_records_arrays_and_maps():
    schema = parse(
        record(who=["null", record("Who", email="string")], items=array(record("I", tags=mapping("int"))))
    )
    assert schema.paths == {"who", "who.email", "items", "items[]", "items[].tags", "items[].tags{}"}


def test_a_diamond_of_references_gives_text_that_stands_alone():
    money = record("Money", cents=default("long", 0)) | {"namespace": "shared", "doc": "Minor units."}
    sides = [record("shop.Price", net="shared.Money"), record("shared.Tax", due=array("Money"))]
    top = record("shop.Order", price="Price", tax=["null", "shared.Tax"], tip="shared.Money")

    schema = AVRO.parse(
        json.dumps(top), dict(zip("abcd", map(json.dumps, (*sides, money, money)), strict=True))
    )

    assert (schema.name, schema.text.count("Minor units.")) == ("shop.Order", 1)
    assert {"price.net.cents", "tax.due[].cents", "tip.cents"} <= schema.paths
    assert AVRO.parse(schema.text) == schema


def doubling(levels):
    schema = record("L0", n="int")
    for level in range(1, levels):
        schema = record(f"L{level}", a=schema, b=f"L{level - 1}")
    return schema


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ("string", "must be a record"),
        ({"type": "record", "fields": []}, "lacks 'name'"),
        (record(v="Missing"), "unknown type 'Missing'"),
        (record(v=["int", "int"]), "holds a type twice"),
        (record(v=[]), "is empty"),
        (record(v=decimal(2, 3)), "precision"),
        (record(v=default("int", "seven")), "seven"),
        (record(v="int") | {"fields": [{"name": "v", "type": "int"}] * 2}, "not valid Avro"),
        (record(v=7), "not valid Avro"),
        (doubling(40), "over 50,000 types"),
    ],
)
def test_a_bad_schema_is_refused_with_its_cause(schema, expected):
    with pytest.raises(ValueError, match=expected):
        parse(schema)


def test_text_that_is_not_json_is_refused_with_its_line():
    with pytest.raises(ValueError, match=r"not JSON.*line 2"):
        AVRO.parse('{\n"type": record}')
