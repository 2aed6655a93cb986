"""A table's change events in consumers, agents, `nearby`, joins, the monitor and the fixture's gate."""

import asyncio
from datetime import UTC, datetime
from decimal import Decimal
from types import SimpleNamespace

import pytest
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext

from headrace.client import Consumer, Producer
from headrace.client.agents import faust_app, validated_topic
from headrace.client.nearby import nearby
from headrace.connectors.config.files import target_stream
from headrace.contracts.workspace import Workspace
from headrace.core.errors import ConfigError, InvalidFiles
from headrace.ops.monitor.id_reuse import can_reuse_ids
from headrace.ops.monitor.watch import StreamMonitor
from headrace.ops.publish.publisher import publish
from headrace.pipelines.gate.offline import InMemoryGate
from headrace.schemas.registry import Registry
from tests.change_events import ACCOUNTS, UNAVAILABLE, ChangeTable, account, column, flattened
from tests.connect_converters import AVRO, JSON, JSON_SCHEMA, WRAPPED_JSON
from tests.format_streams import write_files
from tests.pipelines.join.test_formats import JOIN, stock_read
from tests.schemas.debezium.tables import PROPERTIES, TableStream

FALL = {"fall": "before.balance - balance <= 1000"}
NULLS = "quality: [{id: noted, metric: nullValues, mustBeLessThan: 50, unit: rows}]"
PLACED = PROPERTIES | dict.fromkeys(("lat", "lon"), "{logicalType: number}")
PLACED |= {"notes": f"{{logicalType: string, {NULLS}}}"}
PIPELINE = (
    "debezium\npartitions: 1\ngeohash: {lat: lat, lon: lon}\neventTime: opened\nmasked: {hash: [email]}"
)


@pytest.mark.parametrize(
    "converter", [pytest.param(AVRO, marks=pytest.mark.slow), JSON, JSON_SCHEMA], ids=repr
)
def test_the_fixture_s_gate_judges_rows_and_events(tmp_path, converter):
    own = TableStream(tmp_path, converter, ChangeTable(full=True), checks=FALL)
    gate = InMemoryGate(own.stream)
    assert gate.judge(account(1, 1500)) and gate.judge(account(1, Decimal("500.01")))
    assert gate.judge(account(1, -600)).rules == {"fall"}
    assert gate.judge(account(2, owner="")).rules == {"minLength"}
    assert gate.judge(account(3, notes=float("nan"))).rules == {"type"}
    assert gate.judge({"id": 1}, op="delete") and gate.judge(None) and gate.judge({}, op="truncate")
    [create], [update] = own.table.insert(account(4)), own.table.update(4, balance=Decimal(-1000))
    assert gate.judge(create.value.payload)
    assert gate.judge(create.value._asdict()).outcome == "duplicate"
    assert gate.judge(update.value._asdict()).rules == {"fall"}
    assert gate.judge(flattened(own.table.delete(4), deletes="rewrite")[0].value.payload)


def test_a_table_takes_no_second_version_and_no_connector(tmp_path):
    stream = TableStream(tmp_path, JSON, cdc="debezium\ntombstones: quarantine").stream
    assert not can_reuse_ids(stream)
    with pytest.raises(ConfigError, match="write to its table"):
        target_stream("api", SimpleNamespace(version=None, type=None), stream)
    (tmp_path / "old.odcs.yaml").write_text((tmp_path / "t.odcs.yaml").read_text().replace("1.0.0", "0.1.0"))
    with pytest.raises(InvalidFiles, match="none is converted"):
        TableStream(tmp_path, JSON, cdc="debezium\nprevious: {contract: old.odcs.yaml, retires: 2999-01-01}")


@pytest.mark.parametrize("converter", [AVRO, WRAPPED_JSON], ids=repr)
def test_what_reads_a_table_gets_its_rows(deployment, monkeypatch, converter):
    monkeypatch.setenv("HEADRACE_MASK_KEY", "k" * 16)
    root, where = deployment.root, {"workspace": deployment.root, "env": "test"}
    table = ChangeTable([*ACCOUNTS, column("lat", "double"), column("lon", "double")], full=True)
    stream = TableStream(root, converter, table, PLACED, cdc=PIPELINE).stream
    write_files(root, {"pipelines/near.yaml": JOIN.format("t", "t"), "rows.csv": "id\n1\n"})
    deployment.apply()
    client, raw = SchemaRegistryClient({"url": deployment.env.registry.url}), deployment.topic("raw", "t")

    def register(part, text):
        subject = f"{raw}-{part}" if "Heartbeat" not in text and "ServerName" not in text else f"{raw}.{part}"
        return client.register_schema(subject, Schema(text, converter.schema_type))

    def emit(events):
        with deployment.producer() as producer:
            for key, value, headers in (converter.record(one, register) for one in events):
                producer.produce(raw, value, key, 0, headers=headers)
        deployment.drain(only=["gate"])

    rows = [account(id, lat=52.5, lon=13.4, notes="n" if id < 100 else None) for id in range(103)]
    rows = [row | {"lat": float(row["id"] % 50)} if row["id"] > 2 else row for row in rows]
    events = [*table.insert(*rows), *table.heartbeat(), *table.update(0, lat=-5.0, notes=UNAVAILABLE)]
    emit([*events, *table.delete(1)])
    with Consumer("t", group="g", recheck=["minimum"], **where) as consumer:
        first, *_, update, delete, tombstone = records = list(consumer.records(idle=0.5))
    opened = first.value.pop("opened").replace(tzinfo=UTC)
    assert (len(records), first.kind, first.before) == (106, "create", None)
    assert first.value | {"opened": opened} == rows[0] and opened == datetime(2026, 1, 2, tzinfo=UTC)
    assert (update.before["lat"], update.value["lat"], update.unchanged) == (52.5, -5, ("notes",))
    assert "notes" not in update.value and not update.deleted and "planted" not in repr(records)
    assert [(one.kind, one.deleted, one.value, one.primary_key) for one in (delete, tombstone)] == [
        (kind, True, None, {"id": 1}) for kind in ("delete", "tombstone")
    ]
    app = faust_app("agent", deployment.env)
    message = SimpleNamespace(topic="t", partition=0, offset=0, timestamp=1.0, headers=(), value=None)
    message.key = tombstone.key
    decode = validated_topic(app, "t", deployment.env, root).schema.compile(app)
    assert asyncio.run(decode(message)).value.primary_key == {"id": 1}

    masked = deployment.read_topic(deployment.catalog.get("t").masked.topic)
    assert len(masked) == 106 and masked[-1].value() is None and masked[-1].key() == masked[1].key()
    assert not any(b"planted" in (one.value() or b"") for one in masked)
    if converter is AVRO:
        context = SerializationContext(masked[0].topic(), MessageField.KEY)
        assert AvroDeserializer(client)(masked[-1].key(), context) == {"id": 1}
        assert len(client.get_versions(f"{masked[0].topic()}-value")) == 1
        assert client.get_latest_version(f"{masked[0].topic()}-key").schema_id == int.from_bytes(
            masked[0].key()[1:5]
        )

    [noted] = (
        one for one in StreamMonitor(stream, {"t": stream}, deployment.catalog).run_round().health.results
        if "noted" in repr(one)
    )  # fmt: skip
    assert noted.value == 3 and "going by 101" in noted.summary

    deployment.drain(only=["joins"])
    joined = deployment.catalog.get_join("near").topics
    lookup = Registry(deployment.env.registry).schema
    matches = [stock_read(client, lookup, one.value()) for one in deployment.read_topic(joined.matches)]
    near = [one for one in matches if one["left"]["lat"] == 52.5]
    assert sorted(sorted([one["left"]["id"], one["right"]["id"]]) for one in near) == [[0, 1], [0, 2], [1, 2]]
    assert near[0]["left"]["balance"] == 100 and not deployment.read_topic(joined.late)

    def near_now():
        return [one["value"]["id"] for one in nearby(stream, deployment.catalog, 52.5, 13.4, 10)]

    assert near_now() == [2]
    emit([*table.truncate(), *table.insert(rows[1])])
    assert near_now() == [1]
    with pytest.raises(ConfigError, match="write to its table"):
        Producer("t", name="app", **where)
    with pytest.raises(ConfigError, match="write to its table"):
        publish(Workspace(root).stream("t"), deployment.catalog, root / "rows.csv")
