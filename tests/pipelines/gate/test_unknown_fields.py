"""Unknown keys on their way through Kafka: quarantine, repair, the masked topic, status and the clients."""

import json
from itertools import islice

from headrace.client import Consumer
from headrace.client.tail import tail
from headrace.ops.quarantine.files import EditedFile, export_records
from headrace.ops.quarantine.replay import replay_records
from headrace.schemas.registry import Registry
from tests.events import avro, event
from tests.ops.quarantine.test_on_kafka import choose, drain, replay
from tests.pipelines.gate.test_true_repeats import WIDE, kind
from tests.schemas.wire import JSON, array, parse, record

MAIL = "ann@example.com"


def test_they_survive_replay_and_repair_and_reach_only_the_validated_topic(site, monkeypatch):
    monkeypatch.setenv("HEADRACE_MASK_KEY", "k" * 40)
    items = {"name": "items", "type": array(record("Item", n="int")), "default": []}
    schema = {**kind(), "fields": [*kind()["fields"], items]}
    site.stream("masked: {hash: [account]}\nhome: primaryKey", account="tags: [pii]", schema=schema)
    sent = [event(1, contact=MAIL), event(2, -1, contact=MAIL), event(3, -3, items=[{"n": 1, "by": MAIL}])]
    site.send([json.dumps(one | {"kind": "SALE"}) for one in sent], headers=JSON)
    wide = Registry(site.env.registry).register(f"{site.env.prefix}wide", parse(WIDE))
    site.send(
        [avro(event(4, -1, kind="GIFT"), wide, WIDE)], headers=[("headrace.unknown-fields", b'{"a":1}')]
    )
    drain(site)

    replay(site, "amount=1", where="amount = -1")
    file, chooser = site.root / "fix.jsonl", choose(site, where="amount = -3")
    export_records(chooser, file)
    file.write_text(file.read_text().replace('"amount": -3', '"amount": 3').replace('"n": 1', '"n": 2'))
    replay_records(chooser, EditedFile(file, chooser))
    drain(site)

    with Consumer("events", group="g", workspace=site.root, env="test") as consumer:
        read = {one.value["id"]: one.unknown_fields for one in islice(consumer.records(idle=30), 4)}
    assert read == {
        "1": {"contact": MAIL},
        "2": {"contact": MAIL},
        "3": {"items": {"0": {"by": MAIL}}},
        "4": {"a": 1},
    }
    assert site.status()["unknown_fields"] == {"contact": {"accepted": 2}}
    shown = list(tail(site.workspace.stream("events"), site.catalog))
    assert [one["value"]["kind"] for one in shown if one["value"]["id"] == "4"] == ["GIFT"]
    masked = site.read_topic(site.catalog.get("events").masked.topic)
    assert len(masked) == 4
    assert MAIL not in repr([shown, *((one.value(), one.headers()) for one in masked)])
