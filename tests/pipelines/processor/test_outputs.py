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

from headrace.core.errors import Unreachable
from headrace.kafka import clients
from headrace.kafka.transactions import TransactionalProducer
from headrace.pipelines.gate import writer_schemas
from tests import wire
from tests.events import SCHEMA, avro, event, rules_of, write_stream
from tests.kafka_workspace import eventually


def test_stock_clients_write_and_read_through_the_gate_with_any_version_and_framing(deployment):
    deployment.stream()
    raw, validated = deployment.topic("raw"), deployment.topic("validated")
    registry = SchemaRegistryClient({"url": deployment.env.registry.url})
    newer = {**SCHEMA, "fields": [*SCHEMA["fields"], {"name": "tag", "type": "string", "default": ""}]}
    serializers = [
        AvroSerializer(registry, json.dumps(SCHEMA)),
        AvroSerializer(registry, json.dumps(newer)),
        AvroSerializer(
            registry, json.dumps(SCHEMA), conf={"schema.id.serializer": header_schema_id_serializer}
        ),
    ]
    with deployment.producer() as producer:
        for number, serialize in enumerate(serializers):
            headers = [("trace", b"\x00\xff"), ("empty", None)]
            value = serialize(
                event(number, tag="new"), SerializationContext(raw, MessageField.VALUE, headers)
            )
            producer.produce(raw, value, b"key-%d" % number, number, headers=headers)
    deployment.drain()
    came, left = (
        sorted(deployment.read(role), key=lambda message: message.key()) for role in ("raw", "validated")
    )
    for before, after in zip(came, left, strict=True):
        assert (after.key(), after.value(), after.timestamp()[1]) == (
            before.key(),
            before.value(),
            before.timestamp()[1],
        )
        assert after.headers()[:-1] == before.headers()
    deserialize = AvroDeserializer(SchemaRegistryClient({"url": deployment.env.registry.url}))
    records = [
        deserialize(m.value(), SerializationContext(validated, MessageField.VALUE, m.headers())) for m in left
    ]
    assert [(record["id"], record.get("tag")) for record in records] == [
        ("0", None),
        ("1", "new"),
        ("2", None),
    ]
    assert len(registry.get_versions(f"{validated}-value")) == 2


def test_records_at_and_far_over_the_raw_topics_limit_each_get_an_outcome(deployment):
    deployment.stream()
    schema_id, rubbish = deployment.catalog.get("events").schema_id, random.Random(1).randbytes(1_048_000)
    values = [
        rubbish,
        *(avro(event(n, note="x" * size), schema_id) for n, size in enumerate([5_000_000, 30_000_000, 1])),
    ]
    with deployment.producer(
        **{"message.max.bytes": 50_000_000, "compression.type": "zstd", "batch.num.messages": 1}
    ) as big:
        for value in values:
            big.produce(deployment.topic("raw"), value, partition=0)
    deployment.drain()
    assert deployment.accepted_ids() == ["0", "2"]
    whole, reference = deployment.read("quarantine")
    assert whole.value() == rubbish
    assert (reference.value(), dict(reference.headers())["headrace.source"]) == (
        None,
        f"{deployment.topic('raw')}:0:2".encode(),
    )


def test_a_header_whose_name_is_not_text_does_not_stop_the_partition(deployment):
    deployment.stream()
    value = avro(event(1), deployment.catalog.get("events").schema_id)
    deployment.send([event(2)] * 200, partition=0, headers=[("fine", b"")])
    wire.produce(deployment.env.bootstrap, deployment.topic("raw"), value, header_name=b"\xff\xfe")
    deployment.send([event(3)], partition=0)
    deployment.drain()
    assert deployment.accepted_ids() == ["2", "3"]
    assert [rules_of(message.headers()) for message in deployment.read("quarantine")] == [[("headers", "")]]


def test_a_full_producer_queue_drops_nothing(deployment):
    deployment.stream()
    deployment.send([event(n, note="x" * 100) for n in range(500)])
    cramped = replace(deployment.env, producer={"queue.buffering.max.kbytes": 12})
    with deployment.running(cramped):
        eventually(lambda: deployment.status()["accepted"] == 500)
    assert len(deployment.accepted_ids()) == 500


def test_a_topic_that_refuses_writes_makes_the_stream_wait_and_say_so(deployment):
    deployment.stream()
    validated = deployment.topic("validated")
    deployment.cluster.configure(validated, {"max.message.bytes": "100"})
    deployment.send([event("abc")], partition=murmur2(b"abc", 4))
    with deployment.running():
        waiting = eventually(lambda: deployment.status()["waiting"])
        assert validated in waiting[0]
        assert deployment.status()["gate"] == "waiting"
        assert deployment.outcome_counts() == (0, 0, 0, 0)
        deployment.apply()
        eventually(lambda: deployment.status()["accepted"] == 1)
        eventually(lambda: deployment.status()["gate"] == "ok")
    assert deployment.accepted_ids() == ["abc"]


def test_a_missing_topic_is_waited_for_and_never_made_by_the_gate(deployment):
    deployment.stream()
    quarantine = deployment.topic("quarantine")
    deployment.delete_topic(quarantine)
    deployment.send([event(1, -1)])
    with deployment.running():
        assert quarantine in eventually(lambda: deployment.status()["waiting"])[0]
        assert not deployment.cluster.topics([quarantine])
        deployment.apply()
        eventually(lambda: deployment.status()["quarantined"] == 1)


def test_a_registry_outage_holds_up_only_the_stream_that_needs_it(deployment, stack):
    deployment.stream()
    deployment.stream("input: json", name="other")
    deployment.send([event(1)])
    stack.stop("registry", kill=True)
    try:
        with deployment.running():
            assert "registry" in eventually(lambda: deployment.status()["waiting"])[0]
            deployment.send([b'{"id": "1", "amount": 1}'], "other")
            eventually(lambda: deployment.status("other")["accepted"] == 1)
            assert deployment.outcome_counts() == (0, 0, 0, 0)
            stack.start("registry")
            eventually(lambda: deployment.status()["accepted"] == 1)
    finally:
        stack.start("registry")
    assert deployment.outcome_counts() == (1, 1, 0, 0)


def test_junk_that_names_a_new_schema_in_every_record_is_taken_a_little_at_a_time(deployment, monkeypatch):
    deployment.stream()
    deployment.send([*(b"\1" + n.to_bytes(16) for n in range(50)), event("good")], partition=0)
    monkeypatch.setattr(writer_schemas, "MOST_LOOKUPS", 10)
    deployment.drain()
    assert deployment.outcome_counts() == (51, 1, 50, 0)
    entries = [json.loads(entry.value()) for entry in deployment.read("ledger")]
    slowed = [one for one in entries if "no framing" in (one.get("waiting") or "")]
    assert {10, 20, 30, 40} <= {one["totals"]["counts"].get("received", 0) for one in slowed}
    assert deployment.status()["gate"] == "ok"


def test_only_the_schemas_of_accepted_records_are_shared_and_a_refusal_is_waited_out(deployment):
    deployment.stream()
    registry, subject = (
        SchemaRegistryClient({"url": deployment.env.registry.url}),
        f"{deployment.topic('validated')}-value",
    )
    registry.set_compatibility(subject, "FULL")
    newer = {**SCHEMA, "fields": [*SCHEMA["fields"], {"name": "tag", "type": "string"}]}
    schema_id = registry.register_schema(deployment.env.prefix + "test.Event", Schema(json.dumps(newer)))
    deployment.send([avro(event(1, -1, tag=""), schema_id, newer)])
    with deployment.running():
        eventually(lambda: deployment.status()["quarantined"] == 1)
        deployment.send([avro(event(1, tag=""), schema_id, newer)])
        assert "NONE" in eventually(lambda: deployment.status()["waiting"])[0]
        registry.set_compatibility(subject, "NONE")
        eventually(lambda: deployment.status()["accepted"] == 1)


def test_a_stream_that_reads_anothers_output_is_applied_and_drained_after_it(deployment):
    write_stream(deployment.root, "a-second", f"topics: {{raw: {deployment.env.prefix}events.validated}}")
    deployment.stream()
    deployment.send([event(n) for n in range(200)])
    deployment.drain(most_records=20)
    assert deployment.outcome_counts("a-second") == (200, 200, 0, 0)


def test_status_names_a_missing_topic_that_keeps_a_worker_from_saying_so(deployment):
    deployment.stream()
    deployment.delete_topic(deployment.topic("ledger"))
    assert deployment.topic("ledger") in deployment.status()["waiting"][0]


def test_a_refusal_is_named_when_it_is_the_offsets_that_fail(deployment):
    topic = deployment.create_topic("small", 1, {"max.message.bytes": "100"})
    producer = TransactionalProducer(deployment.env, "refused", 1_000_000, 1_000_000)
    with closing(producer), closing(clients.consumer(deployment.env, "group")) as member:
        producer.begin()
        producer.write(topic, [(random.Random(1).randbytes(500), None, 0, 0, [])])

        def send():
            producer.send_offsets([TopicPartition(topic, 0, 1)], member.consumer_group_metadata())

        with pytest.raises(Unreachable, match=f"{topic}: .*too large"):
            eventually(send)
