"""JSON Schemas as people write and change them, through a whole gate."""

import json

import pytest
import yaml

from headrace.contracts.workspace import Workspace
from headrace.kafka import headers as h
from tests import typed_streams
from tests.format_streams import EMAIL, write_files
from tests.schemas.json_schema.wire import INTEGER, MOMENT, NUMBER, STRING, array, record, ref, text

PERSONAL = STRING | {"confluent:tags": ["PII"]}


def write_version(root, schema, major):
    head = {"apiVersion": "v3.2.0", "kind": "DataContract", "id": "orders", "status": "active"}
    objects = [{"name": "order", "properties": [{"name": "id", "primaryKey": True}]}]
    keys = {"contract": f"contracts/v{major}.odcs.yaml", "schema": f"schemas/v{major}.json"}
    contract = head | {"version": f"{major}.0.0", "schema": objects}
    write_files(root, {keys["contract"]: contract, keys["schema"]: schema})
    return keys


def write_stream(root, _, schema, previous=None, **pipeline):
    keys = write_version(root, schema, 2 if previous else 1) | {"input": "json"} | pipeline
    keys |= {"previous": write_version(root, previous, 1) | {"retires": "2999-01-01"}} if previous else {}
    write_files(root, {"pipelines/orders.yaml": yaml.safe_dump(keys)})
    return Workspace(root).stream("orders")


@pytest.fixture
def gate_for(tmp_path, monkeypatch):
    monkeypatch.setattr(typed_streams, "write_stream", write_stream)
    return lambda schema, **keys: typed_streams.TypedGateDriver(
        tmp_path, typed_streams.JSON_SCHEMA, schema, **keys
    )


def sent(gate, *records, **options):
    return gate.send(*map(text, records), key=b"key", **options).drain()


def masked(gate):
    return [json.loads(one.value) for one in gate.outputs["masked"]]


def test_a_masked_record_has_each_value_under_its_own_key_whichever_part_declares_it(gate_for):
    tree = {"allOf": [record(z=STRING), record(a=INTEGER, next=ref("tree"))]}
    choice = {"oneOf": [record(["y"], y=STRING), record(["b"], b=array(INTEGER))]}
    parts = [record(id=STRING, zip=STRING, tree=ref("tree")), record(email=PERSONAL, city=STRING, pay=choice)]
    given = {
        "id": "1",
        "zip": "N1",
        "city": "London",
        "pay": {"b": [1]},
        "tree": {"z": "z", "a": 1, "next": {"z": "y", "a": 2}},
    }
    gate = gate_for({"allOf": parts, "$defs": {"tree": tree}}, masked=True)
    assert masked(sent(gate, given | {"email": EMAIL})) == [given | {"email": None}]


def test_a_tag_counts_also_in_a_subschema_that_gives_no_type(gate_for):
    schema = record(
        id=STRING,
        by_email={"type": "object", "propertyNames": PERSONAL, "additionalProperties": INTEGER},
        notes=array(STRING) | {"contains": PERSONAL},
        user=record(work_email=STRING, city=STRING) | {"patternProperties": {"email$": PERSONAL}},
    )
    given = {
        "id": "1",
        "by_email": {EMAIL: 1},
        "notes": [EMAIL],
        "user": {"work_email": EMAIL, "city": "Rome"},
    }
    assert masked(sent(gate_for(schema, masked=True), given)) == [
        {"id": "1", "by_email": None, "notes": [None], "user": {"work_email": None, "city": "Rome"}}
    ]


@pytest.mark.parametrize("condition", ["if", "not"])
def test_a_tag_counts_also_in_a_condition(gate_for, condition):
    inner = {"properties": {"user": {"properties": {"email": ref("email")}}}, "required": ["absent"]}
    schema = record(id=STRING, user=record(email=STRING, city=STRING))
    schema |= {condition: inner, "$defs": {"email": PERSONAL}}
    given = {"id": "1", "user": {"email": EMAIL, "city": "Rome"}}
    assert masked(sent(gate_for(schema, masked=True), given)) == [
        {"id": "1", "user": {"email": None, "city": "Rome"}}
    ]


@pytest.mark.parametrize("more", [{}, {"parent": {"$ref": "#"}}], ids=["flat", "recursive"])
def test_a_repeat_is_a_duplicate_after_a_new_title_and_after_its_properties_are_declared(gate_for, more):
    given = {"id": "1", "at": "2024-03-01T14:30:00Z", "items": [{"sku": "a", "price": 2}], "user": {"age": 3}}
    given |= {"parent": dict(given)} if more else {}
    first = record(id=STRING, items=array(record(sku=STRING)), **more) | {"title": "Order"}
    items = array(record(sku=STRING, price=NUMBER))
    wider = record(id=STRING, at=MOMENT, items=items, user=record(age=INTEGER), **more)
    gate = sent(gate_for(first), given)
    for schema in (first | {"title": "Purchase"}, wider):
        sent(gate.apply(schema), given)
    assert gate.outcome_counts == (3, 1, 0, 2)
    changes = {"at": "2024-03-01T14:30:01Z", "items": [{"sku": "a", "price": 3}], "user": {"age": 4}}
    sent(gate, *(given | {key: value} for key, value in changes.items()))
    assert gate.outcome_counts == (6, 1, 3, 2)


@pytest.mark.parametrize("source", ["json", "framed"])
def test_a_conversion_says_that_it_lost_an_undeclared_property(gate_for, source):
    gate = gate_for(record(id=STRING), previous=record(id=STRING), input=source)
    sent(gate, {"id": "1"}, {"id": "2", "more": 1}, headers=[(h.CONTENT_TYPE, b"application/json")])
    assert gate.headers(h.LOSSY) == [None, "*"]


def test_a_duration_is_taken_as_pydantic_and_java_write_it(gate_for):
    good, bad = ["P1DT1.5S", "-PT3S", "P1Y35D", "PT1H5S", "PT-1M-5S", "P2W"], ["P", "P1DT", "PT1D", "1:30"]
    gate = gate_for(record(id=STRING | {"format": "duration"}))
    sent(gate, *({"id": one} for one in good + bad))
    assert [json.loads(one.value)["id"] for one in gate.validated] == good
