"""`check` on a stream of change events: changes are rated by the row, and fixtures are rows."""

import pytest

from headrace.contracts.workspace import Workspace
from headrace.ops.check import check
from tests import change_events as c
from tests.connect_converters import AVRO, JSON, JSON_SCHEMA, PROTOBUF
from tests.events import write_stream
from tests.schemas.debezium.tables import PROPERTIES, TableStream

FIXTURES = """\
defaults: {id: 1, owner: Ada, balance: 1500.10, status: open, opened: 2026-01-02T03:04:05}
cases:
  - {name: a new row, expect: accepted, rules: []}
  - {name: a bad row, record: {owner: ""}, expect: quarantined, rules: [minLength]}
  - {name: a small fall, after: [{}], record: {balance: 500.10}, expect: accepted, rules: []}
  - {name: a big fall, after: [{}], record: {balance: 500.09}, expect: quarantined, rules: [fall]}
  - {name: a delete, after: [{}], record: {headrace.op: delete, owner: ""}, expect: accepted}
  - {name: its tombstone, after: [{}, {headrace.op: delete}], record: null, expect: accepted}
  - {name: a truncate, after: [{}], record: {headrace.op: truncate}, expect: accepted}
  - {name: a change back, after: [{}, {status: shut}], expect: accepted}
  - {name: again, after: [{}, {headrace.op: delete}, null], record: {headrace.position: 1}, expect: duplicate}
"""


def written(root, converter, columns=c.ACCOUNTS, version="1.0.0", connector="postgresql", **more):
    TableStream(root, converter, c.ChangeTable(columns, connector=connector), **more)
    contract = root / "t.odcs.yaml"
    contract.write_text(contract.read_text().replace("1.0.0", version) + "team: {name: shop}\n")
    return Workspace(root)


def changed(name, kind):
    return [c.column(name, kind) if one["field"] == name else one for one in c.ACCOUNTS]


def rated(tmp_path, converter, **new):
    base = written(tmp_path / "old", converter)
    report = check(written(tmp_path / "new", converter, version="1.1.0", **new), base.root)
    return {(one.severity, one.kind, one.field) for one in report.findings if one.kind != "version"}


@pytest.mark.parametrize(
    ("converter", "new", "findings"),
    [
        *(
            (
                one,
                {"columns": [*c.ACCOUNTS, c.column("tier", "int32", optional=True)]},
                {("note", "added", "tier")},
            )
            for one in (AVRO, PROTOBUF)
        ),
        (AVRO, {"connector": "mysql"}, set()),
        (AVRO, {"columns": changed("id", "int64")}, {("warning", "type", "id")}),
        (AVRO, {"columns": changed("balance", c.decimal(12, 4))}, {("error", "meaning", "balance")}),
        *(
            (one, {"columns": changed("opened", c.TIMESTAMP)}, {("error", "meaning", "opened")})
            for one in (AVRO, JSON_SCHEMA)
        ),
        (
            JSON,
            {"properties": PROPERTIES | {"opened": "{logicalType: timestamp, physicalType: timestamp(3)}"}},
            {("warning", "meaning", "opened")},
        ),
        (JSON, {"cdc": "{format: debezium, decimals: string}"}, {("warning", "pipeline", "")}),
    ],
    ids=lambda one: getattr(one, "name", ""),
)
def test_a_change_is_rated_once_by_its_column(tmp_path, converter, new, findings):
    assert rated(tmp_path, converter, **new) == findings


def test_cdc_cannot_be_added_to_a_stream_with_state_nor_drop_a_tag(tmp_path):
    write_stream(tmp_path / "old", note="tags: [pii]")
    write_stream(tmp_path / "new", pipeline="cdc: debezium")
    findings = check(Workspace(tmp_path / "new"), tmp_path / "old").findings
    assert {one.kind for one in findings if one.severity == "error"} == {"identity", "privacy", "version"}


def test_a_fault_in_the_pipeline_does_not_blame_the_contract(tmp_path):
    workspace = written(tmp_path, AVRO)
    with (tmp_path / "pipelines/t.yaml").open("a") as pipeline:
        pipeline.write("eventTime: opened\nmode: enforced\n")
    assert [(one.file, one.line) for one in check(workspace).findings] == [("pipelines/t.yaml", 5)]


@pytest.mark.slow
@pytest.mark.parametrize("converter", [AVRO, JSON], ids=repr)
def test_fixtures_are_rows_that_stand_for_events(tmp_path, converter):
    workspace = written(tmp_path, converter, checks={"fall": "before.balance - balance <= 1000"})
    (tmp_path / "contracts").mkdir()
    (tmp_path / "t.odcs.yaml").rename(tmp_path / "contracts/t.odcs.yaml")
    pipeline = tmp_path / "pipelines/t.yaml"
    pipeline.write_text(pipeline.read_text().replace("t.odcs", "contracts/t.odcs"))
    (tmp_path / "contracts/t.fixtures.yaml").write_text(FIXTURES)
    report = check(workspace)
    assert ([one.message for one in report.findings], report.fixtures) == ([], 9)
    (tmp_path / "contracts/t.fixtures.yaml").write_text(FIXTURES.replace("truncate}", "drop}"))
    assert [one.line for one in check(workspace).findings] == [9]
