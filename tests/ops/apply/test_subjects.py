"""The subjects that `apply` and a worker fill, for each way of naming them."""

import json
import random

import pytest
from confluent_kafka.schema_registry import (
    Rule,
    RuleKind,
    RuleMode,
    RuleSet,
    Schema,
    SchemaRegistryClient,
    topic_record_subject_name_strategy,
)
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from headrace.ops.apply.stream import StreamApplyPlan
from headrace.schemas.envelope import frame
from headrace.schemas.output_subjects import OutputSubjects
from headrace.schemas.registry import Registry
from tests.events import SCHEMA, write_stream
from tests.format_streams import PROTOBUF_STREAM, write_files
from tests.schemas.wire import default, record


@pytest.fixture
def client(env):
    with SchemaRegistryClient({"url": env.registry.url}) as client:
        yield client


def ids(client, subject):
    return {client.get_version(subject, version).schema_id for version in client.get_versions(subject)}


def plan(deployment, name="events"):
    stream = deployment.workspace.stream(name)
    return StreamApplyPlan(stream, deployment.catalog, Registry(deployment.env.registry))


def test_keys_and_subjects_by_topic_and_record_are_mirrored_for_the_validated_topic(deployment, client):
    raw, validated = deployment.create_topic("theirs", 1), f"{deployment.env.prefix}events.validated"
    write_stream(deployment.root, "events", f"topics: {{raw: {raw}}}", schema=SCHEMA | {"doc": raw})
    own = deployment.workspace.stream("events").schema
    rule = Rule("positive", None, RuleKind.CONDITION, RuleMode.WRITE, "CEL", *[None] * 6)
    client.register_schema(f"{raw}-{own.name}", Schema(own.text, rule_set=RuleSet([], [rule])))
    first_key = client.register_schema(f"{raw}-key", Schema('"string"'))
    assert (
        f"the rule set of the subject {raw}-{own.name} is not enforced: positive" in plan(deployment).notes()
    )
    deployment.apply()
    assert ids(client, f"{validated}-key") == {first_key}
    assert not list(plan(deployment).changes())

    wider = json.loads(own.text)
    wider["fields"] += record(more=default("int", 0))["fields"]
    conf = {"subject.name.strategy": topic_record_subject_name_strategy}
    sent = {
        one.name: None if one.type.nullable else {"string": "a"}.get(one.type.kind, 1)
        for one in own.root.fields
    }
    value = AvroSerializer(client, json.dumps(wider), conf=conf)(
        sent, SerializationContext(raw, MessageField.VALUE)
    )
    second_key = client.register_schema(f"{raw}-key", Schema('["string", "null"]'))
    with deployment.producer() as producer:
        producer.produce(raw, value, frame(second_key, b"\0\2a"))
    deployment.drain()

    assert [one.value() for one in deployment.read("validated")] == [value]
    assert ids(client, f"{validated}-key") == {first_key, second_key}
    assert int.from_bytes(value[1:5]) in ids(client, f"{validated}-{own.name}")


def test_binary_keys_register_nothing_and_cost_few_requests(env, client, monkeypatch):
    schema_id = client.register_schema(f"{env.prefix}in-value", Schema(json.dumps(record(n="int"))))
    subjects = OutputSubjects(registry := Registry(env.registry), f"{env.prefix}in", f"{env.prefix}out")
    calls, call, chance = [], registry._call, random.Random(1)
    monkeypatch.setattr(registry, "_call", lambda *given: calls.append(1) or call(*given))
    monkeypatch.setattr("headrace.schemas.output_subjects._SPACING_SECONDS", 3600)
    subjects.follow_keys([b"text", None, b""], [None] * 3)
    assert not calls
    subjects.follow_keys([(schema_id << 24).to_bytes(8)], [None])
    for _ in range(100):
        subjects.follow_keys([chance.randrange(2**48).to_bytes(8) for _ in range(100)], [None] * 100)
    assert len(calls) < 30
    assert not [one for one in client.get_subjects() if one.startswith(f"{env.prefix}out")]


def test_an_import_whose_subject_is_someone_elses_goes_under_our_own(deployment, client):
    name = f"{deployment.env.prefix}customer.proto"
    theirs = client.register_schema(name, Schema('syntax = "proto3"; message Other {}', "PROTOBUF"))
    PROTOBUF_STREAM.write(deployment.root)
    order, customer = PROTOBUF_STREAM.files.values()
    write_files(
        deployment.root,
        {"schemas/order.proto": order.replace("customer.proto", name), f"schemas/{name}": customer},
    )
    deployment.apply()

    [reference] = client.get_schema(deployment.catalog.get("orders").schema_id).references
    assert (reference.name, reference.subject) == (name, f"headrace.{name}")
    assert ids(client, name) == {theirs}
    assert not list(plan(deployment, "orders").changes())
