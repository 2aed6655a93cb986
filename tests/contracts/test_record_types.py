"""Loading a stream of several record types."""

import json

import polars as pl
import pytest
from msgspec.structs import replace

from headrace.catalog.manifest import MajorVersionOutput, Manifest, StreamKeys, digest_of
from headrace.contracts.workspace import Workspace
from headrace.core.errors import ConfigError, InvalidFiles
from headrace.pipelines.gate.offline import unapplied_manifest
from headrace.schemas.avro.format import AVRO as AVRO_FORMAT
from tests.format_streams import write_files
from tests.schemas.wire import JSON, record
from tests.typed_streams import AVRO, JSON_SCHEMA, LISTED, PROTOBUF, rule, write_stream, write_version

PARTITIONED = {"properties": [{"name": "status", "partitioned": True}]}


def over_types(**moves):
    return {"quality": [rule("life", transitions={"field": "headrace.type", "moves": moves})]}


def lone_types(root, pipeline="", **records):
    """A type for each record, with no rules."""
    objects = json.dumps([{"name": name} for name in records])
    files = {f"{name}.avsc": record(name, **fields) for name, fields in records.items()}
    head = "apiVersion: v3.2.0\nkind: DataContract\nid: c\nversion: 1.0.0\nstatus: active"
    keys = f"contract: c.yaml\nschema: {[*files]}\n{pipeline}"
    write_files(root, files | {"c.yaml": f"{head}\nschema: {objects}", "pipelines/s.yaml": keys})
    return Workspace(root).stream("s")


@pytest.mark.parametrize(
    ("pipeline", "objects", "message"),
    [
        ({"home": "payment_id"}, {}, "placed has no field payment_id, and all types need one home"),
        ({"home": "primaryKey"}, {}, "the types have different primary keys"),
        ({"eventTime": "at"}, {}, "no type has the field at"),
        ({"masked": {"hash": ["text"]}}, {}, "text is not personal in noted"),
        ({"schema": []}, {}, "schema must be a file, or a list of files"),
        ({}, {"Shipped": PARTITIONED}, "paid has no field status"),
        ({}, {"Paid": {"name": "payment"}}, "no schema object is named for schemas/v1/paid.avsc"),
        ({}, {"Paid": {"name": "Placed", "physicalName": "shop.Paid"}}, "two schema objects are named"),
        ({}, {"Paid": over_types(placed=["piad"])}, "piad is not the name of a type.*did you mean paid"),
        ({}, dict.fromkeys(["Paid", "Noted"], over_types(placed=["paid"])), "merge the two rules"),
    ],
)
def test_a_fault_says_what_to_change(tmp_path, pipeline, objects, message):
    with pytest.raises(InvalidFiles, match=message):
        write_stream(tmp_path, AVRO, LISTED, pipeline, objects=objects)


def test_the_files_must_be_of_one_format_and_have_each_record_once(tmp_path):
    write_version(tmp_path, JSON_SCHEMA), write_version(tmp_path, AVRO, union=True)
    for other, message in ("paid.json", "paid.json is JSON Schema; a stream's"), ("events.avsc", "both have"):
        with pytest.raises(InvalidFiles, match=message):
            write_stream(
                tmp_path, AVRO, LISTED, {"schema": ["schemas/v1/placed.avsc", f"schemas/v1/{other}"]}
            )


def test_the_contract_chooses_among_the_messages_of_a_file(tmp_path):
    stream = write_stream(tmp_path, PROTOBUF, ["Noted", "Paid"], union=True)
    assert [one.schema.name for one in stream.types] == ["shop.Noted", "shop.Paid"]
    assert len({digest_of(one.schema) for one in (stream, *stream.types)}) == 3
    lone = write_stream(tmp_path, PROTOBUF, ["Paid"], union=True)
    assert (lone.types, lone.schema.name) == ((lone,), "shop.Paid")
    with pytest.raises(InvalidFiles, match=r"physicalName of shop\.Placed or shop\.Paid"):
        write_stream(tmp_path, PROTOBUF, ["Paid"], union=True, objects={"Paid": {"name": "orders"}})
    with pytest.raises(InvalidFiles, match="the Protobuf schema has no field x"):
        write_stream(tmp_path, PROTOBUF, ["Paid"], objects={"Paid": {"properties": [{"name": "x"}]}})


def test_the_merged_view_has_the_fields_that_one_column_can_hold(tmp_path):
    times = [{"type": "long", "logicalType": f"timestamp-{unit}"} for unit in ("millis", "micros")]
    a = {"n": "int", "at": times[0], "odd": "long", "by": record("A", x="int")}
    b = {"n": "long", "at": times[1], "odd": "string", "by": ["null", record("B", y="string")], "own": "int"}
    stream = lone_types(tmp_path, a=a, b=b)
    values = [b'{"n":1,"at":1,"odd":"x","own":2}', b'{"n":2,"at":1,"odd":3,"by":{"x":4}}']
    frame = stream.decoder(1, None).decode(values, [JSON] * 2).frame
    assert frame.with_columns(pl.col("at").dt.epoch("us")).to_dicts() == [
        {"n": 1, "at": 1, "by": None, "own": 2},
        {"n": 2, "at": 1000, "by": {"x": 4, "y": None}, "own": None},
    ]
    with pytest.raises(InvalidFiles, match="odd must be of one kind in all the types that have it: a, b"):
        lone_types(tmp_path, "home: odd", a=a, b=b)


def test_service_levels_count_once_and_rules_and_owners_go_by_type(tmp_path):
    nulls = {"quality": [{"metric": "nullValues", "mustBeLessThan": 5, "unit": "percent"}]}
    owner = [{"property": "owner", "value": "billing"}]
    consumers = [{"property": "consumers", "value": [{"name": "ledger", "reads": ["amount", "text"]}]}]
    objects = {"Paid": {"properties": [{"name": "amount", **nulls}], "customProperties": owner}}
    more = {
        "slaProperties": [{"property": "latency", "value": 1, "unit": "h"}],
        "customProperties": consumers,
    }
    contract = write_stream(
        tmp_path, AVRO, objects=objects, contract=more | {"team": {"name": "shop"}}
    ).contract
    assert [one[:2] for one in ((o.name, o.type_name) for o in contract.objectives)] == [
        ("latency", ""),
        ("paid/nullValues", "paid"),
    ]
    names = "paid/decode", "paid/nullValues", "placed/required", "unknown_type"
    assert [contract.responsible(name).owner for name in names] == ["billing", "billing", "shop", "shop"]
    assert (contract.unenforced, [one.name for one in contract.consumers]) == ((), ["ledger"])


@pytest.mark.parametrize(
    ("types", "up", "message"),
    [
        (["Paid", "Noted"], {"paid/cents": "amount * 100"}, None),
        (["Paid", "Noted"], {"cents": "amount", "piad/cents": "1"}, "up.piad/cents names no field of a type"),
        (["Paid", "Noted"], {}, "paid: cents of schemas/v2/paid.avsc has no source"),
        (["Paid"], {"cents": "amount"}, "orders@2.0.0 has no schema object noted"),
    ],
)
def test_a_migration_pairs_the_types_by_name(tmp_path, types, up, message):
    previous = write_version(tmp_path, AVRO, ["Noted", "Paid"]) | {
        "up": up,
        "down": {"amount": "cents / 100"},
    }
    if message:
        with pytest.raises(InvalidFiles, match=message):
            write_stream(tmp_path, AVRO, types, previous=previous)
    else:
        stream = write_stream(tmp_path, AVRO, types, previous=previous)
        assert [one.previous.schema.name for one in stream.types] == ["shop.Paid", "shop.Noted"]


def applied(stream):
    ids = range(1, len(stream.types) + 1)
    output = MajorVersionOutput(0, "orders.validated").with_schemas(stream, ids, [None] * len(ids))
    return Manifest.load(replace(unapplied_manifest(stream), editions={1: output}).at(1).dump(), "it")


def test_a_change_that_would_lose_a_type_its_state_is_refused(tmp_path):
    lone, several = (applied(write_stream(tmp_path, AVRO, types)) for types in (["Placed"], LISTED))
    stream = write_stream(tmp_path, AVRO, LISTED)
    several.require_applied(stream, "")
    assert [several.of(one).schema_id for one in stream.types] == [*several.ids.values()] == [1, 2, 3, 4]
    assert (lone.ids, lone.keys.types, StreamKeys.of(stream).primary) == (1, (), ())
    for manifest, types, paid, message in (
        (lone, ["Paid", "Placed"], {}, "keep its schema object first"),
        (several, LISTED, {"name": "payment", "physicalName": "Paid"}, "schema object for shop.Paid as paid"),
        (several, LISTED, {"properties": [{"name": "amount", "primaryKey": True}]}, "primary key of paid"),
        (several, LISTED[:3], {}, "its schema or keys have changed"),
    ):
        with pytest.raises(ConfigError, match=message):
            manifest.require_applied(write_stream(tmp_path, AVRO, types, objects={"Paid": paid}), "")


def test_the_digest_of_a_plain_avro_schema_is_that_of_its_text():
    from xxhash import xxh3_128_hexdigest

    schema = AVRO_FORMAT.parse(json.dumps(record("A", x="int")))
    assert digest_of(schema) == xxh3_128_hexdigest(schema.text.encode())
