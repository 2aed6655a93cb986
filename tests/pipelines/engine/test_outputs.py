"""No record stops a partition, and no outage decides a record's fate."""

import json
import random
from contextlib import closing
from dataclasses import replace

import pytest
from confluent_kafka import TopicPartition, murmur2
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from headrace import kafka
from headrace.errors import Unreachable
from headrace.pipelines.engine.transactions import Writer
from headrace.pipelines.gate import writers
from tests import wire
from tests.events import SCHEMA, avro, event, rules_of, write_stream
from tests.site import eventually


def test_stock_clients_write_and_read_through_the_gate_with_any_version_and_framing(site):
    site.stream()
    raw, validated = site.topic("raw"), site.topic("validated")
    registry = SchemaRegistryClient({"url": site.env.registry.url})
    newer = {**SCHEMA, "fields": [*SCHEMA["fields"], {"name": "tag", "type": "string", "default": ""}]}
    serializers = [
        AvroSerializer(registry, json.dumps(SCHEMA)),
        AvroSerializer(registry, json.dumps(newer)),
        AvroSerializer(
            registry, json.dumps(SCHEMA), conf={"schema.id.serializer": header_schema_id_serializer}
        ),
    ]
    with site.producer() as producer:
        for number, serialize in enumerate(serializers):
            headers = [("trace", b"\x00\xff"), ("empty", None)]
            value = serialize(
                event(number, tag="new"), SerializationContext(raw, MessageField.VALUE, headers)
            )
            producer.produce(raw, value, b"key-%d" % number, number, headers=headers)
    site.drain()
    came, left = (sorted(site.read(role), key=lambda message: message.key()) for role in ("raw", "validated"))
    for before, after in zip(came, left, strict=True):
        assert (after.key(), after.value(), after.timestamp()[1]) == (
            before.key(),
            before.value(),
            before.timestamp()[1],
        )
        assert after.headers()[:-1] == before.headers()
    deserialize = AvroDeserializer(SchemaRegistryClient({"url": site.env.registry.url}))
    records = [
        deserialize(m.value(), SerializationContext(validated, MessageField.VALUE, m.headers())) for m in left
    ]
    assert [(record["id"], record.get("tag")) for record in records] == [
        ("0", None),
        ("1", "new"),
        ("2", None),
    ]
    assert len(registry.get_versions(f"{validated}-value")) == 2


def test_records_at_and_far_over_the_raw_topics_limit_each_get_an_outcome(site):
    site.stream()
    schema_id, rubbish = site.catalog.get("events").schema_id, random.Random(1).randbytes(1_048_000)
    values = [
        rubbish,
        *(avro(event(n, note="x" * size), schema_id) for n, size in enumerate([5_000_000, 30_000_000, 1])),
    ]
    with site.producer(
        **{"message.max.bytes": 50_000_000, "compression.type": "zstd", "batch.num.messages": 1}
    ) as big:
        for value in values:
            big.produce(site.topic("raw"), value, partition=0)
    site.drain()
    assert site.accepted_ids() == ["0", "2"]
    whole, reference = site.read("quarantine")
    assert whole.value() == rubbish
    assert (reference.value(), dict(reference.headers())["headrace.source"]) == (
        None,
        f"{site.topic('raw')}:0:2".encode(),
    )


def test_a_header_whose_name_is_not_text_does_not_stop_the_partition(site):
    site.stream()
    value = avro(event(1), site.catalog.get("events").schema_id)
    site.send([event(2)] * 200, partition=0, headers=[("fine", b"")])
    wire.produce(site.env.bootstrap, site.topic("raw"), value, header_name=b"\xff\xfe")
    site.send([event(3)], partition=0)
    site.drain()
    assert site.accepted_ids() == ["2", "3"]
    assert [rules_of(message.headers()) for message in site.read("quarantine")] == [[("headers", "")]]


def test_a_full_producer_queue_drops_nothing(site):
    site.stream()
    site.send([event(n, note="x" * 100) for n in range(500)])
    cramped = replace(site.env, producer={"queue.buffering.max.kbytes": 12})
    with site.running(cramped):
        eventually(lambda: site.status()["accepted"] == 500)
    assert len(site.accepted_ids()) == 500


def test_a_topic_that_refuses_writes_makes_the_stream_wait_and_say_so(site):
    site.stream()
    validated = site.topic("validated")
    site.cluster.configure(validated, {"max.message.bytes": "100"})
    site.send([event("abc")], partition=murmur2(b"abc", 4))
    with site.running():
        waiting = eventually(lambda: site.status()["waiting"])
        assert validated in waiting[0]
        assert site.status()["gate"] == "waiting"
        assert site.books() == (0, 0, 0, 0)
        site.apply()
        eventually(lambda: site.status()["accepted"] == 1)
        eventually(lambda: site.status()["gate"] == "ok")
    assert site.accepted_ids() == ["abc"]


def test_a_missing_topic_is_waited_for_and_never_made_by_the_gate(site):
    site.stream()
    quarantine = site.topic("quarantine")
    site.delete_topic(quarantine)
    site.send([event(1, -1)])
    with site.running():
        assert quarantine in eventually(lambda: site.status()["waiting"])[0]
        assert not site.cluster.topics([quarantine])
        site.apply()
        eventually(lambda: site.status()["quarantined"] == 1)


def test_a_registry_outage_holds_up_only_the_stream_that_needs_it(site, stack):
    site.stream()
    site.stream("input: json", name="other")
    site.send([event(1)])
    stack.stop("registry", kill=True)
    try:
        with site.running():
            assert "registry" in eventually(lambda: site.status()["waiting"])[0]
            site.send([b'{"id": "1", "amount": 1}'], "other")
            eventually(lambda: site.status("other")["accepted"] == 1)
            assert site.books() == (0, 0, 0, 0)
            stack.start("registry")
            eventually(lambda: site.status()["accepted"] == 1)
    finally:
        stack.start("registry")
    assert site.books() == (1, 1, 0, 0)


def test_junk_that_names_a_new_schema_in_every_record_is_taken_a_little_at_a_time(site, monkeypatch):
    site.stream()
    site.send([*(b"\1" + n.to_bytes(16) for n in range(50)), event("good")], partition=0)
    monkeypatch.setattr(writers, "MOST_LOOKUPS", 10)
    site.drain()
    assert site.books() == (51, 1, 50, 0)
    entries = [json.loads(entry.value()) for entry in site.read("ledger")]
    slowed = [one for one in entries if "no framing" in (one.get("waiting") or "")]
    assert {10, 20, 30, 40} <= {one["totals"]["counts"].get("received", 0) for one in slowed}
    assert site.status()["gate"] == "ok"


def test_only_the_schemas_of_accepted_records_are_shared_and_a_refusal_is_waited_out(site):
    site.stream()
    registry, subject = (
        SchemaRegistryClient({"url": site.env.registry.url}),
        f"{site.topic('validated')}-value",
    )
    registry.set_compatibility(subject, "FULL")
    newer = {**SCHEMA, "fields": [*SCHEMA["fields"], {"name": "tag", "type": "string"}]}
    schema_id = registry.register_schema(site.env.prefix + "test.Event", Schema(json.dumps(newer)))
    site.send([avro(event(1, -1, tag=""), schema_id, newer)])
    with site.running():
        eventually(lambda: site.status()["quarantined"] == 1)
        site.send([avro(event(1, tag=""), schema_id, newer)])
        assert "NONE" in eventually(lambda: site.status()["waiting"])[0]
        registry.set_compatibility(subject, "NONE")
        eventually(lambda: site.status()["accepted"] == 1)


def test_a_stream_that_reads_anothers_output_is_applied_and_drained_after_it(site):
    write_stream(site.root, "a-second", f"topics: {{raw: {site.env.prefix}events.validated}}")
    site.stream()
    site.send([event(n) for n in range(200)])
    site.drain(most_records=20)
    assert site.books("a-second") == (200, 200, 0, 0)


def test_status_names_a_missing_topic_that_keeps_a_worker_from_saying_so(site):
    site.stream()
    site.delete_topic(site.topic("ledger"))
    assert site.topic("ledger") in site.status()["waiting"][0]


def test_a_refusal_is_named_when_it_is_the_offsets_that_fail(site):
    topic = site.create_topic("small", 1, {"max.message.bytes": "100"})
    writer = Writer(site.env, "refused", 1_000_000, 1_000_000)
    with closing(writer), closing(kafka.consumer(site.env, "group")) as member:
        writer.begin()
        writer.write(topic, [(random.Random(1).randbytes(500), None, 0, 0, [])])

        def send():
            writer.send_offsets([TopicPartition(topic, 0, 1)], member.consumer_group_metadata())

        with pytest.raises(Unreachable, match=f"{topic}: .*too large"):
            eventually(send)
