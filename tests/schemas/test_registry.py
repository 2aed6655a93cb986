"""Against the real local registry, through Confluent's own client and serializers."""

import json
import uuid

import pytest
from confluent_kafka.schema_registry import (
    Schema,
    SchemaReference,
    SchemaRegistryClient,
    header_schema_id_serializer,
)
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from headrace.core.errors import Refused
from headrace.schemas.decoder import Decoder
from headrace.schemas.envelope import frame
from headrace.schemas.model.violations import UnknownSchema
from headrace.schemas.registry import LatestSchema, Registry
from tests.schemas.wire import JSON, broken, default, parse, record


@pytest.fixture
def registry(env):
    return Registry(env.registry)


@pytest.fixture
def client(env):
    with SchemaRegistryClient({"url": env.registry.url}) as client:
        yield client


def test_an_empty_subject_has_nothing_and_takes_anything(env, registry, client):
    subject, schema = f"{env.prefix}orders-value", parse(record(n="int"))
    assert (registry.latest(subject), registry.find(subject, schema)) == (None, None)
    assert registry.compatible(subject, schema)
    assert subject not in client.get_subjects()


def test_the_latest_version_is_never_stale(env, registry):
    subject = f"{env.prefix}shop.Order"
    old, new = parse(record(n="int")), parse(record(n="int", m=default("int", 0)))
    first = LatestSchema(registry.register(subject, old), 1, "AVRO")
    assert (registry.latest(subject), registry.find(subject, new)) == (first, None)

    second = LatestSchema(Registry(env.registry).register(subject, new), 2, "AVRO")

    assert registry.latest(subject) == second
    assert (registry.find(subject, new), registry.schema(second.id).paths) == (second.id, new.paths)


def test_an_incompatible_schema_is_refused(env, registry):
    subject, breaking = f"{env.prefix}orders-value", parse(record(n="string"))
    registry.register(subject, parse(record(n="int")))
    assert not registry.compatible(subject, breaking)
    with pytest.raises(Refused, match=subject):
        registry.register(subject, breaking)


@pytest.mark.parametrize("ref", [0, 2**31 - 1, 2**32 - 1, uuid.UUID(int=1)])
def test_an_id_that_is_not_registered_is_bad_data(registry, ref):
    with pytest.raises(UnknownSchema, match="not in the registry"):
        registry.schema(ref)


def test_a_registered_schema_that_is_not_a_record_is_wrong_schema(env, registry, client):
    schema_id = client.register_schema(f"{env.prefix}orders-key", Schema('"string"'))
    decoded = Decoder(parse(record(n="int")), 1, registry.schema).decode([frame(schema_id, b"\0")], [None])
    assert broken(decoded) == {0: [("wrong_schema", "")]}


def test_a_diamond_of_references_is_resolved_and_adopted_under_its_own_id(env, registry, client):
    def register(schema, *names):
        references = [SchemaReference(name, env.prefix + name, 1) for name in names]
        return client.register_schema(
            env.prefix + schema["name"], Schema(json.dumps(schema), references=references)
        )

    register(record("Money", cents="long"))
    register(record("Price", net="Money"), "Money")
    register(record("Tax", due="Money"), "Money")
    top = register(record(price="Price", tax="Tax"), "Price", "Tax")

    registry.adopt(f"{env.prefix}validated-value", top)

    assert {"price.net.cents", "tax.due.cents"} <= registry.schema(top).paths
    assert registry.latest(f"{env.prefix}validated-value").id == top


@pytest.mark.parametrize(
    "conf", [{}, {"schema.id.serializer": header_schema_id_serializer}], ids=["prefix", "header"]
)
def test_what_a_stock_serializer_writes_is_decoded(env, registry, client, conf):
    schema = parse(record(n="int"))
    context = SerializationContext(f"{env.prefix}orders", MessageField.VALUE, [])
    value = AvroSerializer(client, schema.text, conf=conf)({"n": 7}, context)
    assert Decoder(schema, 1, registry.schema).decode([value], [context.headers]).frame.item() == 7


def test_a_stock_deserializer_reads_an_encoded_json_record(env, registry, client):
    schema, topic = parse(record(n="int")), f"{env.prefix}orders"
    decoder = Decoder(schema, registry.register(f"{topic}-value", schema), registry.schema)
    value = decoder.decode([b'{"n": 7}'], [JSON]).encoded[0]
    assert AvroDeserializer(client)(value, SerializationContext(topic, MessageField.VALUE)) == {"n": 7}
