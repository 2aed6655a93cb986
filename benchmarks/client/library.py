"""Producing and consuming orders as dicts, in this process. The CPU time includes librdkafka's threads."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import confluent_kafka
import polars as pl
from click import ClickException
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from benchmarks.bench import Lane
from benchmarks.client.commands import validated_orders
from benchmarks.gate.contenders import headrace
from benchmarks.gate.inputs import SCHEMA, Input, plan
from benchmarks.gate.outputs import Tally, require_output
from headrace.client import Consumer, Producer
from headrace.kafka.cluster import Cluster

Order = dict[str, Any]

#: Records that are not timed, in which a client connects and compiles.
_WARM_UP = 1_000
_IDLE_SECONDS = 30


def send(lane: Lane, records: int) -> float:
    source, sent = plan(lane.env, records)
    headrace(lane, source)
    with Producer("orders", name="bench", workspace=lane.folder, env="bench") as producer:
        return _time_sending(lane, source, sent, producer.send, producer.flush)


def confluent_send(lane: Lane, records: int) -> float:
    source, sent = plan(lane.env, records)
    serialize = AvroSerializer(SchemaRegistryClient({"url": lane.env.registry.url}), SCHEMA.read_text())
    context = SerializationContext(source.topic, MessageField.VALUE)
    settings = {"enable.idempotence": True, "compression.type": "lz4", "partitioner": "murmur2_random"}
    producer = confluent_kafka.Producer({"bootstrap.servers": lane.env.bootstrap, **settings})

    def produce(order: Order) -> None:
        producer.produce(source.topic, serialize(order, context), order["order_id"])
        producer.poll(0)

    return _time_sending(lane, source, sent, produce, producer.flush)


def consume(lane: Lane, records: int) -> float:
    _, accepted = validated_orders(lane, records)
    with Consumer("orders", group="bench", workspace=lane.folder, env="bench") as consumer:
        return _time_reading((record.value for record in consumer.records(idle=_IDLE_SECONDS)), accepted)


def confluent_consume(lane: Lane, records: int) -> float:
    topic, accepted = validated_orders(lane, records)
    deserialize = AvroDeserializer(SchemaRegistryClient({"url": lane.env.registry.url}))
    context = SerializationContext(topic, MessageField.VALUE)
    settings = {"group.id": f"{lane.env.prefix}bench", "auto.offset.reset": "earliest"}
    with closing(confluent_kafka.Consumer({"bootstrap.servers": lane.env.bootstrap, **settings})) as consumer:
        consumer.subscribe([topic])

        def orders() -> Iterator[Order]:
            while (message := consumer.poll(_IDLE_SECONDS)) is not None:
                yield deserialize(message.value(), context)

        return _time_reading(orders(), accepted)


def _time_sending(
    lane: Lane, source: Input, sent: pl.DataFrame, produce: Callable[[Order], Any], flush: Callable[[], Any]
) -> float:
    valid = sent.filter(fate="accepted")
    dated = pl.col("event_time").cast(pl.Datetime("ms", "UTC"))
    orders = valid["order"].struct.unnest().with_columns(dated).to_dicts()
    for part in orders[:_WARM_UP], orders[_WARM_UP:]:
        began = time.process_time()
        for order in part:
            produce(order)
        flush()
    cost = 1e6 * (time.process_time() - began) / len(part)
    expected = Tally.of(valid.select("home", "key", "avro", note=pl.lit(b"")))
    require_output(Cluster(lane.env), "The producer", source.topic, expected)
    return cost


def _time_reading(orders: Iterable[Order], accepted: pl.DataFrame) -> float:
    amounts = (order["total_amount"] for order in orders)
    total, began = sum(islice(amounts, _WARM_UP)), time.process_time()
    total += sum(islice(amounts, timed := len(accepted) - _WARM_UP))
    cost = 1e6 * (time.process_time() - began) / timed
    if total != accepted["total_amount"].sum():
        raise ClickException("the consumer did not read the orders that were accepted")
    return cost
