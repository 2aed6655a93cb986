"""A stream that gains record types, from `apply` to its consumers."""

from itertools import islice
from types import SimpleNamespace

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.serialization import MessageField, SerializationContext

from headrace.client import Consumer
from headrace.kafka import headers as h
from tests.format_streams import EMAIL
from tests.typed_streams import FIELDS, LISTED, PROTOBUF, SECRET, audited, paid, placed, shipped, write_stream


def test_a_stream_gains_types_and_stock_clients_read_them_all(deployment, monkeypatch):
    monkeypatch.setenv("HEADRACE_MASK_KEY", SECRET.decode())
    kind, client = PROTOBUF, SchemaRegistryClient({"url": deployment.env.registry.url})
    pipeline = {"masked": True, "otherTypes": "pass", "partitions": 2}

    def run(types, *records):
        write_stream(deployment.root, kind, types, pipeline)
        deployment.apply()
        context = SerializationContext(deployment.topic("raw", "orders"), MessageField.VALUE)
        values = [kind.serializer(client, {name: FIELDS[name]}, name, context)(one) for name, one in records]
        deployment.send(values, "orders", partition=0, key=lambda _: b"7")
        deployment.drain()

    run(["Placed"], placed(7), audited(7))
    run(LISTED, placed(7), paid(7, "p"), paid(7, "q", amount=-1), shipped(7))
    assert deployment.outcome_counts("orders") == (6, 4, 1, 1)
    records = [placed(7), audited(7), paid(7, "p"), shipped(7)]
    for (name, record), message in zip(records, deployment.read("validated", "orders"), strict=True):
        schema = SimpleNamespace(text=kind.text({name: FIELDS[name]}), name=f"shop.{name}")
        assert kind.read(client, schema, message.value()) == record
    masked = deployment.read_topic(deployment.catalog.get("orders").masked.topic)
    assert [h.text_of(one.headers(), h.TYPE) for one in masked] == [None, "paid", "shipped"]
    assert not any(EMAIL.encode() in one.value() for one in masked)
    with Consumer("orders", group="billing", workspace=deployment.root, env="test") as consumer:
        read = [record.value for record in islice(consumer.records(idle=30), 3)]
    assert read == [records[0][1], records[2][1], records[3][1]]
