"""Change events in each format, from bytes to verdicts."""

import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from headrace.core.errors import InvalidFiles
from headrace.schemas.envelope import frame
from tests.change_events import UNAVAILABLE, ChangeTable, account, array, column, decimal, flattened, repeated
from tests.connect_converters import AVRO, CONVERTERS, JSON, PROTOBUF, WRAPPED_JSON
from tests.schemas.debezium.tables import PROPERTIES, TableStream

every_format = pytest.mark.parametrize("converter", CONVERTERS, ids=repr)
FALL = {"fall": "before.balance - after.balance <= 1000"}


@every_format
def test_each_kind_of_event_has_its_row_and_position(tmp_path, converter):
    own = TableStream(tmp_path, converter)
    table = own.table
    events = [*table.snapshot(account(1)), *table.insert(account(2, -5)), *table.update(1, owner="")]
    events += [*table.delete(2), *table.heartbeat(), *table.snapshot(account(3), incremental=True)]
    found = own.judge([*events, *table.truncate()])
    assert found.errors == {2: [("minLength", "owner")]}
    assert found.decoded.changes.select("kind", "position").rows() == [
        ("read", 1100), ("create", 1200), ("update", 1300), ("delete", 1400), ("tombstone", None),
        ("heartbeat", None), ("read", None), ("truncate", 1600),
    ]  # fmt: skip
    assert found.decoded.changes["time"][0] == events[0].value.payload["source"]["ts_ms"]
    rows = found.decoded.frame
    assert rows["id"].to_list() == [1, 2, 1, 2, 2, None, 3, None]
    assert rows["balance"].to_list() == [100, -5, 100, None, None, None, 100, None]
    assert rows["opened"][0].replace(tzinfo=UTC) == datetime(2026, 1, 2, tzinfo=UTC)
    assert not found.decoded.encoded
    assert not found.decoded.unknown


@every_format
def test_mysql_positions_rise_by_file_offset_and_row(tmp_path, converter):
    own = TableStream(tmp_path, converter, table := ChangeTable(connector="mysql"))
    events = table.insert(account(1), account(2)) + table.update(
        1, source={"file": "binlog.000002", "pos": 4}
    )
    assert own.judge(events).decoded.changes.drop("kind", "time").rows() == [
        ("binlog", 2**40 + 1100, 0), ("binlog", 2**40 + 1100, 1), ("binlog", 2 * 2**40 + 4, 0),
    ]  # fmt: skip


@every_format
def test_a_repeat_has_the_same_fingerprint_and_a_change_back_has_another(tmp_path, converter):
    own = TableStream(tmp_path, converter)
    table = own.table
    events = table.insert(account(1)) + table.update(1, balance=5) + table.update(1, balance=100)
    events += table.update(1, balance=5)
    prints = own.judge(events + list(map(repeated, events))).decoded.fingerprints().tolist()
    assert prints[:4] == prints[4:]
    assert len(set(prints)) == 4


@every_format
def test_a_placeholder_breaks_no_rule(tmp_path, converter):
    big = [
        column("t", "string"),
        column("b", "bytes"),
        column("ta", array("string")),
        column("ia", array("int32")),
    ]
    short = "{logicalType: string, required: true, logicalTypeOptions: {maxLength: 8}}"
    properties = {"id": PROPERTIES["id"], "t": short, "b": "{logicalType: string, required: true}"}
    properties |= {"ta": f"{{logicalType: array, required: true, items: {short}}}"}
    properties |= {
        "ia": "{logicalType: array, items: {logicalType: integer, logicalTypeOptions: {maximum: 9}}}"
    }
    table = ChangeTable([column("id", "int32"), *big])
    own = TableStream(tmp_path, converter, table, properties, {"given": "t IS NOT NULL AND length(t) < 9"})
    events = table.insert({"id": 1, "t": "a", "b": b"b", "ta": ["c"], "ia": [1]})
    events += table.update(1, t=UNAVAILABLE, b=UNAVAILABLE, ta=UNAVAILABLE, ia=UNAVAILABLE)
    found = own.judge(events + table.update(1, t=UNAVAILABLE, ia=[10]))
    assert found.errors == {2: [("maximum", "ia[]")]}
    assert found.decoded.placeholders(["t", "b", "ta", "ia"]).row(1) == (True,) * 4
    assert found.decoded.frame["t"].to_list() == ["a", None, None]


def test_the_placeholder_can_be_configured(tmp_path):
    own = TableStream(tmp_path, JSON, cdc="{format: debezium, placeholder: not-sent-this-time}")
    events = own.table.insert(account(1, notes="not-sent-this-time"), account(2, notes=UNAVAILABLE))
    assert own.judge(events).errors == {1: [("maxLength", "notes")]}


@every_format
def test_checks_compare_before_and_after(tmp_path, converter):
    checks = FALL | {"same": "before.email = email"}
    own = TableStream(tmp_path, converter, table := ChangeTable(full=True), checks=checks)
    events = (
        table.insert(account(1, 2000))
        + table.update(1, balance=1000)
        + table.update(1, balance=Decimal("-0.01"))
    )
    found = own.judge(events + table.update(1, email="new@planted.example") + table.delete(1))
    assert found.errors == {2: [("fall", "")], 3: [("same", "")]}
    assert not found.warnings
    assert "before.balance = 1000.00" in found.messages
    assert "planted" not in found.messages
    assert found.decoded.before(["balance"])["balance"].to_list()[:2] == [None, 2000]


@every_format
def test_a_check_is_not_judged_by_a_before_that_is_absent_or_a_deletes(tmp_path, converter):
    own = TableStream(tmp_path, converter, checks=FALL | {"known": "before.owner IS NOT NULL"})
    table = own.table
    found = own.judge(table.insert(account(1)) + table.update(1, balance=-1500) + table.delete(1))
    assert not found.errors
    assert found.warnings == {1: [("fall:unjudged", ""), ("known:unjudged", "")]}
    assert found.decoded.before(["id", "owner"]).row(2) == (1, None)


@every_format
def test_a_before_of_zeros_is_judged(tmp_path, converter):
    table = ChangeTable([column("id", "int32"), column("balance", decimal(12, 2))], full=True)
    properties = {name: PROPERTIES[name] for name in ("id", "balance")}
    own = TableStream(tmp_path, converter, table, properties, FALL)
    found = own.judge(table.insert({"id": 1, "balance": 0}) + table.update(1, balance=-1500))
    assert (found.errors, found.warnings) == ({1: [("fall", "")]}, {})


def test_a_binlog_with_an_odd_name_gives_no_position(tmp_path):
    own = TableStream(tmp_path, JSON, table := ChangeTable(connector="mysql"))
    names = ["binlog.\u0663", "binlog", "", "binlog.000001"]
    events = [table.insert(account(1), source={"file": name})[0] for name in names]
    assert own.judge(events).decoded.changes["position"].is_null().to_list() == [True, True, True, False]


@every_format
def test_a_column_can_be_added_dropped_or_changed_in_the_table(tmp_path, converter):
    own = TableStream(tmp_path, converter)
    table = own.table
    events = table.insert(account(1))
    table.columns = [column("id", "int64"), *table.columns[1:-1], column("tier", "int32")]
    found = own.judge(
        events + table.insert(account(2**40, tier=2)) + table.delete(2**40) + table.delete(1)[1:]
    )
    assert not found.errors
    assert list(found.decoded.unknown) == [1]
    assert found.decoded.unknown[1] in (("tier",), ("*",))
    assert found.decoded.frame["id"].to_list() == [1, 2**40, 2**40, 2**40, 1]


@every_format
@pytest.mark.parametrize(
    ("settings", "kinds"),
    [
        ({"deletes": "rewrite", "fields": ("op", "lsn", "ts_ms")}, ["create", "update", "delete"]),
        (
            {"deletes": "rewrite-with-tombstone", "headers": ("op", "lsn")},
            ["create", "update", "delete", "tombstone"],
        ),
        ({}, None),
    ],
)
def test_flattened_rows(tmp_path, converter, settings, kinds):
    table = ChangeTable()
    changes = table.insert(account(1)) + table.update(1, owner="") + table.delete(1)
    events = flattened(changes, **settings)
    own = TableStream(tmp_path, converter, schema=events[0].value.schema)
    found = own.judge(events)
    assert found.errors == {1: [("minLength", "owner")]}
    assert set(found.decoded.frame["id"]) == {1}
    assert found.decoded.frame["balance"].to_list()[:3] == [100, 100, None]
    gone = "delete" if converter.writes_null else "tombstone"
    assert found.decoded.changes["kind"].to_list() == (kinds or ["update", "update", gone])
    assert found.decoded.changes["position"].to_list()[:3] == ([1100, 1200, 1300] if kinds else [None] * 3)
    assert found.decoded.changes["time"].is_null().all()
    again = own.judge(flattened(map(repeated, changes), **settings)).decoded
    assert (again.fingerprints() == found.decoded.fingerprints()).all()


def test_a_key_names_its_row_in_any_spelling(tmp_path):
    own = TableStream(tmp_path, AVRO)
    (event,) = own.table.insert(account(7))
    keys = [own.records([event], one)[0][0] for one in CONVERTERS]
    bare = own.ids["AVRO", '["null", "long"]'] = len(own.ids) + 1
    keys.append(frame(bare, b"\x02\x0e"))
    named = [("__key_schema_id", keys[0][:5])]
    plain = [b"7", b"Struct{id=7}", b'{"schema":{"type":"int32"},"payload":7}', b' { "id" : 7 }']
    junk = [None, b"", b"\0\0\0\0\x63\x0e", b"seven", b'{"id":"x"}', b"\xff", b"[", keys[0][:5]]
    given = [keys[0][5:], *keys, *plain, *junk]
    found = own.decoder.key_columns(given, [named] + [None] * (len(given) - 1))
    assert found["id"].to_list() == [7] * (len(given) - len(junk)) + [None] * len(junk)
    assert own.judge_records([(b"seven", None, None)]).errors == {0: [("key", "id")]}


def test_keys_can_be_binary_numbers(tmp_path):
    own = TableStream(tmp_path, AVRO, cdc="{format: debezium, keys: integer}")
    keys = [(7).to_bytes(8), (2**24 + 7).to_bytes(8), b"1234", (-2).to_bytes(2, signed=True), b"seven"]
    found = own.judge_records([(key, None, None) for key in keys])
    assert found.decoded.frame["id"].to_list() == [7, 2**24 + 7, 0x31323334, -2, None]
    assert found.errors == {4: [("key", "id")]}


def test_a_delete_with_no_before_takes_its_key_from_kafka(tmp_path):
    own = TableStream(tmp_path, JSON)
    own.table.insert(account(4))
    key, value, _ = own.records(own.table.delete(4))[0]
    found = own.judge_records([(key, json.dumps(json.loads(value) | {"before": None}).encode(), None)])
    assert (found.errors, found.decoded.frame["id"].to_list()) == ({}, [4])


def test_markers_pass_and_junk_is_refused(tmp_path):
    own = TableStream(tmp_path, JSON)
    source = {"lsn": 5}
    markers = [
        {"status": "BEGIN", "id": "754:23", "event_count": None, "data_collections": None, "ts_ms": 1},
        {"op": "m", "ts_ms": 1, "source": source, "message": {"prefix": "p", "content": "AA=="}},
        {"schema": None, "payload": {"op": "t", "source": source}},
    ]
    junk = [
        {"op": "x", "source": source, "after": None},
        {"op": "c", "source": source, "after": None},
        {},
        [],
    ]
    junk += [{"op": "c", "source": source, "after": {"id": "a"}}, {"schema": {"fields": [1]}, "payload": 3}]
    texts = [json.dumps(one).encode() for one in markers + junk] + [b"", b"{", b"\xff"]
    found = own.judge_records([(None, text, None) for text in texts])
    assert found.decoded.changes["kind"].to_list()[:3] == ["other", "other", "truncate"]
    assert sorted(found.errors) == list(range(3, len(texts)))
    assert found.errors[7][0] == ("type", "id")


def test_json_cannot_join_framed_events(tmp_path):
    own = TableStream(tmp_path, PROTOBUF)
    ((key, value, _),) = own.records(own.table.insert(account(1)), WRAPPED_JSON)
    found = own.judge_records([(key, value, [("content-type", b"application/json")])])
    assert found.errors == {0: [("framing", "")]}


def test_a_schema_that_holds_no_row_is_refused(tmp_path):
    with pytest.raises(InvalidFiles, match="no schema of change events"):
        TableStream(tmp_path, AVRO, schema=ChangeTable().heartbeat()[0].value.schema)


def test_with_no_schema_a_key_needs_its_type(tmp_path):
    with pytest.raises(InvalidFiles, match="id needs a logicalType"):
        TableStream(tmp_path, JSON, properties={"id": "{primaryKey: true}"})
