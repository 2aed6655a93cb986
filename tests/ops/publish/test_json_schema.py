"""A gate converts nothing under a JSON Schema, so the rows must already be what the schema wants."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from headrace.contracts.validation import Validator
from headrace.contracts.workspace import Workspace
from headrace.ops.publish import publisher
from tests.client.rides import SEVERAL
from tests.format_streams import write_files

PROPERTIES = {
    "user.id": {"type": "string"},
    "at": {"type": "string", "format": "date-time"},
    "day": {"type": "string", "format": "date"},
    "price": {"type": "number"},
    "paid": {"type": "boolean"},
    "remark": {"type": ["string", "null"]},
    "tags": {"type": "array", "items": {"type": "integer"}},
    "shop": {"type": "object", "properties": {"zip": {"type": "string"}, "floor": {"type": "integer"}}},
}
ZONE = {"name": "at", "logicalType": "timestamp", "logicalTypeOptions": {"defaultTimezone": "Europe/Berlin"}}


@pytest.fixture
def published(tmp_path, monkeypatch):
    """The values that `publish` sends for a file."""

    def values(stream, name, text):
        sent = []
        sender = SimpleNamespace(send_all=lambda topic, records: sent.extend(one[2] for one in records))
        topic, assign = SimpleNamespace(name="raw"), lambda values: [(None, 0)] * len(values)
        partitioner = SimpleNamespace(topic=topic, limit=2**20, headers=[], assign=assign)
        monkeypatch.setattr(publisher, "HomePartitioner", lambda *_: partitioner)
        monkeypatch.setattr(publisher, "Sender", lambda *_: nullcontext(sender))
        write_files(tmp_path, {name: text})
        publisher.publish(stream, SimpleNamespace(cluster=SimpleNamespace(env=None)), tmp_path / name)
        return sent

    return values


def test_cells_are_typed_by_the_schema_and_json_goes_as_it_is(tmp_path, published):
    head = {"apiVersion": "v3.2.0", "kind": "DataContract", "id": "s", "version": "1", "status": "active"}
    files = {
        "schemas/s.json": {"type": "object", "properties": PROPERTIES, "required": ["user.id"]},
        "contracts/s.odcs.yaml": head | {"schema": [{"name": "s", "properties": [ZONE]}]},
        "pipelines/s.yaml": "contract: contracts/s.odcs.yaml\nschema: schemas/s.json",
    }
    write_files(tmp_path, files)
    stream = Workspace(tmp_path).stream("s")
    rows = published(
        stream,
        "s.csv",
        "User ID;At;Day;Price;Paid;Remark;Tags;Shop Zip;Shop Floor;More\n"
        "007;31.07.2026 14:05;31.07.2026;1.234,500000000000000001;yes;1;[1];01;2;3\n"
        "008;25.10.2026 02:30;;;;;;01;;\n"
        "009;;;;;;;;;\n",
    )
    assert rows == [
        b'{"user.id":"007","at":"2026-07-31T14:05:00+02:00","day":"2026-07-31","price":1234.500000000000000001,'
        b'"paid":true,"remark":"1","tags":[1],"shop":{"zip":"01","floor":2},"More":"3"}',
        b'{"user.id":"008","at":"2026-10-25T02:30:00","remark":null,"shop":{"zip":"01"}}',
        b'{"user.id":"009","remark":null}',
    ]
    [(row, [violation])] = Validator(stream).validate(rows).errors.items()
    assert row == 1 and "the clock repeats" in violation.message
    for line in '{ "user.id": "1", "Price": 1.0, "day": "31.07.2026" }', '{"user.id": "1"}':
        assert published(stream, "s.jsonl", line) == [line.encode()]


@pytest.mark.parametrize("layout", SEVERAL[:3], ids=str)
def test_one_table_may_hold_the_columns_of_several_types(tmp_path, published, layout):
    stream = layout.write(tmp_path)
    rows = published(stream, "s.csv", "id,time,lat,lon,bay,reason\n1,,,,,late\n2,2026-03-01 12:00,1,2,7,\n")
    assert [list(json.loads(row)) for row in rows] == [["id", "reason"], ["id", "time", "lat", "lon", "bay"]]
    decoded, errors, *_ = Validator(stream).validate(rows)
    assert (errors, decoded.row_types.tolist()) == ({}, [2, 1])
