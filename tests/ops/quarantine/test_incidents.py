"""Replays that are killed, paced, raced by an erasure, or made to repair exact values."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal
from subprocess import PIPE
from types import SimpleNamespace

import pytest

from headrace.catalog.quarantine import quarantine_depth
from headrace.kafka.clients import Sender
from headrace.ops.quarantine import replay as replaying
from headrace.ops.quarantine.erase import erase_records
from headrace.ops.quarantine.export import EditedFile, export_records
from headrace.ops.quarantine.repair import Assignments
from tests.events import SCHEMA, avro, event, unframed
from tests.kafka_workspace import eventually
from tests.ops.quarantine.test_on_kafka import JSON, choose, drain, listing, replay


def test_with_no_primary_key_each_record_is_accepted_once_and_in_order_through_kills(deployment):
    deployment.stream(id="")
    deployment.send([event(n, -1) for n in range(4_000)])
    drain(deployment)
    worker = deployment.spawn("-m", "headrace", "run", "--only", "gate")
    arguments = "quarantine", "replay", "events", "--all", "--set", "amount=1", "--rate", 200
    command = deployment.spawn("-m", "headrace", *arguments)
    eventually(lambda: deployment.status()["replayed"])
    worker.kill()
    command.kill()
    assert command.wait() == -9
    deployment.read("ledger")  # Waits until the worker's last transaction has ended.
    with deployment.running():
        assert replay(deployment, "amount=1")["selected"]
    drain(deployment)
    assert deployment.outcome_counts() == (4_000, 4_000, 4_000, 0)
    accepted = [int(one["id"]) for one in deployment.accepted()]
    for partition in range(4):
        assert [n for n in accepted if n % 4 == partition] == list(range(partition, 4_000, 4))
    assert quarantine_depth(deployment.catalog, "events").open == 0


def test_a_replay_keeps_to_its_rate_and_cannot_bring_back_what_is_erased_meanwhile(deployment, monkeypatch):
    deployment.stream(id="")
    deployment.send([event(n, -1) for n in range(20)], partition=0)
    drain(deployment)
    clock, sent, send_all = SimpleNamespace(now=100.0), [], Sender.send_all

    def sleep(seconds):
        clock.now += seconds

    def timed_send_all(sender, topic, records):
        if len(sent) == 10:
            assert erase_records(choose(deployment, where="id = '15'"), "asked to")["erased"] == 1
        records = list(records)
        sent.extend([clock.now] * len(records))
        send_all(sender, topic, records)

    monkeypatch.setattr(replaying, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep))
    monkeypatch.setattr(Sender, "send_all", timed_send_all)
    selector = choose(deployment)
    with deployment.running():
        eventually(lambda: deployment.cluster.members(selector.quarantine.manifest.group))
        done = replaying.replay_records(selector, Assignments(["amount=1"], selector), rate=5)
    assert sent == pytest.approx([100 + n / 5 for n in range(20)], abs=0.011)
    assert (done["selected"], done["recovered"]) == (20, 19)
    assert [one["id"] for one in deployment.accepted()] == [str(n) for n in range(20) if n != 15]
    assert "15" not in [unframed(one.value())["id"] for one in deployment.read("quarantine")]


def test_repairs_are_exact_for_decimals_times_and_booleans(deployment):
    types = {
        "price": {"type": "bytes", "logicalType": "decimal", "precision": 22, "scale": 2},
        "at": {"type": "long", "logicalType": "timestamp-micros"},
        "day": {"type": "int", "logicalType": "date"},
        "paid": "boolean",
    }
    schema = SCHEMA | {"fields": SCHEMA["fields"] + [{"name": n, "type": t} for n, t in types.items()]}
    deployment.stream(schema=schema)
    at, price = datetime(2026, 3, 1, 23, 30, 0, 123456, UTC), Decimal("12345678901234567890.10")
    exact = {"price": price, "at": at, "day": date(2020, 1, 1), "paid": True}
    spelled = {name: str(value) for name, value in exact.items()} | {"at": at.isoformat(), "paid": True}
    deployment.send([avro(event(1, -1, **exact), deployment.catalog.get("events").schema_id, schema)])
    deployment.send([json.dumps(event(2, -1, **spelled))], headers=JSON)
    drain(deployment)
    assert "does not fit its type" in str(replay(deployment, "price=price / 7", where="id = '1'")["skipped"])
    sets = "amount=1", "price=price + 0.01", "at=at + INTERVAL 1 HOUR", "day=CAST(at AS DATE)"
    assert replay(deployment, *sets, rule="minimum")["selected"] == 2
    deployment.send([json.dumps(event(4, **spelled | {"paid": 1}))], headers=JSON)
    drain(deployment)
    selector, file = choose(deployment, where="id = '4'"), deployment.root / "fix.jsonl"
    assert export_records(selector, file) == 1
    file.write_text(file.read_text().replace('"paid": 1', '"paid": true'))
    replaying.replay_records(selector, EditedFile(file, selector))
    drain(deployment)
    accepted = {(one := unframed(m.value(), schema))["id"]: one for m in deployment.read("validated")}
    repaired = (Decimal("12345678901234567890.11"), at.replace(day=2, hour=0), date(2026, 3, 1))
    assert [(accepted[id]["price"], accepted[id]["at"], accepted[id]["day"]) for id in "12"] == [repaired] * 2
    assert accepted["4"]["paid"] is True


def test_a_warm_list_compiles_no_contract_yet_follows_an_edit_of_it(deployment):
    deployment.stream(note="logicalTypeOptions: {maxLength: 3}")
    deployment.send([event(1, note="secret")])
    drain(deployment)
    cold = listing(deployment)["groups"][0]
    assert cold["owner"] == "owner@example.com"
    warm = deployment.spawn(
        "-Ximporttime", "-m", "headrace", "quarantine", "list", "events", stdout=PIPE, stderr=PIPE
    )
    shown, imported = warm.communicate(timeout=100)
    assert b"1 open" in shown
    assert b"polars" not in imported
    contract = deployment.root / "contracts" / "events.odcs.yaml"
    edited = contract.read_text().replace("1.0.0", "1.1.0").replace("owner@", "heir@")
    contract.write_text(edited.replace("name: note,", "name: note, tags: [pii],"))
    (group,) = listing(deployment)["groups"]
    assert (group["owner"], group["example"]) == ("heir@example.com", "***")


def test_a_list_needs_no_disk_for_its_caches(deployment, monkeypatch):
    def read_only(root):
        raise PermissionError(root)

    deployment.stream()
    deployment.send([event(1, -1)])
    drain(deployment)
    monkeypatch.setattr("headrace.ops.quarantine.listing.data_directory", read_only)
    assert listing(deployment)["open"] == 1
