"""What counts against completeness and the violation rate.

Unknown keys on their way through Kafka: quarantine, repair, the masked topic, status and the clients.
"""

import json
from itertools import islice

import pytest

from headrace.client import Consumer
from headrace.ops.quarantine.export import EditedFile, export_records
from headrace.ops.quarantine.replay import replay_records
from headrace.ops.records import tail
from headrace.schemas.registry import Registry
from tests.events import avro, event
from tests.gate_driver import GateDriver
from tests.ops.quarantine.test_on_kafka import choose, drain, replay
from tests.pipelines.gate.stages.test_dedupe_history import WIDE, kind
from tests.schemas.wire import JSON, array, parse, record


def counts(driver):
    return tuple(driver.totals.counts.get(name, 0) for name in ("received", "incomplete", "waived"))


@pytest.mark.parametrize("value", [b"junk", b"", None, avro(event(1), 99), avro(event(1), 1)[:-2]])
def test_a_record_that_does_not_decode_is_incomplete_once(tmp_path, value):
    driver = GateDriver(tmp_path).send(value, event(2), event(3, -1)).drain()
    assert counts(driver) == (3, 1, 0)
    driver.command(driver.quarantine[0]).drain()
    assert (counts(driver), driver.totals.counts["failed_again"]) == ((3, 1, 0), 1)


@pytest.mark.parametrize(
    ("value", "incomplete"),
    [
        (b"{", 1),
        (b'{"amount": 1}', 1),
        (b'{"id": [], "amount": 1}', 1),
        (b'{"id": "1", "amount": 1, "lat": []}', 0),
    ],
)
def test_json_is_complete_if_its_required_fields_can_be_read(tmp_path, value, incomplete):
    driver = GateDriver(tmp_path, "input: json").send(value).drain()
    assert (counts(driver), len(driver.quarantine)) == ((1, incomplete, 0), 1)


def test_a_tombstone_that_passes_is_complete(tmp_path):
    driver = GateDriver(tmp_path, "tombstones: pass").send(None, b"junk", key=b"1").drain()
    assert counts(driver) == (2, 1, 0)


def test_an_observed_record_counts_once_wherever_it_arrives_and_as_a_duplicate_too(tmp_path):
    driver = GateDriver(tmp_path, "mode: observe", account="required: true")
    for partition in range(4):
        driver.send(event(1), event(2, -1, account="a"), event(3, account="a"), partition=partition)
    assert (counts(driver.drain()), driver.outcome_counts) == ((12, 4, 8), (12, 3, 0, 9))


MAIL = "ann@example.com"


def test_they_survive_replay_and_repair_and_reach_only_the_validated_topic(deployment, monkeypatch):
    monkeypatch.setenv("HEADRACE_MASK_KEY", "k" * 40)
    items = {"name": "items", "type": array(record("Item", n="int")), "default": []}
    schema = {**kind(), "fields": [*kind()["fields"], items]}
    deployment.stream("masked: {hash: [account]}\nhome: primaryKey", account="tags: [pii]", schema=schema)
    sent = [event(1, contact=MAIL), event(2, -1, contact=MAIL), event(3, -3, items=[{"n": 1, "by": MAIL}])]
    deployment.send([json.dumps(one | {"kind": "SALE"}) for one in sent], headers=JSON)
    wide = Registry(deployment.env.registry).register(f"{deployment.env.prefix}wide", parse(WIDE))
    deployment.send(
        [avro(event(4, -1, kind="GIFT"), wide, WIDE)], headers=[("headrace.unknown-fields", b'{"a":1}')]
    )
    drain(deployment)

    replay(deployment, "amount=1", where="amount = -1")
    file, selector = deployment.root / "fix.jsonl", choose(deployment, where="amount = -3")
    export_records(selector, file)
    file.write_text(file.read_text().replace('"amount": -3', '"amount": 3').replace('"n": 1', '"n": 2'))
    replay_records(selector, EditedFile(file, selector))
    drain(deployment)

    with Consumer("events", group="g", workspace=deployment.root, env="test") as consumer:
        read = {one.value["id"]: one.unknown_fields for one in islice(consumer.records(idle=30), 4)}
    assert read == {
        "1": {"contact": MAIL},
        "2": {"contact": MAIL},
        "3": {"items": {"0": {"by": MAIL}}},
        "4": {"a": 1},
    }
    assert deployment.status()["unknown_fields"] == {"contact": {"accepted": 2}}
    shown = list(tail(deployment.workspace.stream("events"), deployment.catalog))
    assert [one["value"]["kind"] for one in shown if one["value"]["id"] == "4"] == ["GIFT"]
    masked = deployment.read_topic(deployment.catalog.get("events").masked.topic)
    assert len(masked) == 4
    assert MAIL not in repr([shown, *((one.value(), one.headers()) for one in masked)])
