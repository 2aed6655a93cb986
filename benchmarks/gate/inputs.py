"""Orders in a topic, with what each output must hold afterwards."""

from pathlib import Path
from typing import NamedTuple

import polars as pl
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient

from benchmarks.gate.orders import ONE_REASON, PARTITIONS, Mix, records
from benchmarks.gate.outputs import Tally, no_collection
from headrace.config.settings import Environment
from headrace.kafka import clients
from headrace.kafka.cluster import Cluster
from headrace.kafka.headers import Headers

WORKSPACE = Path(__file__).parent / "workspace"
SCHEMA = WORKSPACE / "schemas" / "order.avsc"

_BULK = {"linger.ms": 100, "queue.buffering.max.messages": 0}


class Input(NamedTuple):
    topic: str
    mix: Mix
    everything: Tally
    accepted: Tally
    quarantined: Tally


def fill(env: Environment, count: int, mix: Mix = Mix()) -> Input:  # noqa: B008
    """A topic with `count` records."""
    source, sent = plan(env, count, mix)
    send(env, sent, source.topic)
    return source


def plan(env: Environment, count: int, mix: Mix = Mix()) -> tuple[Input, pl.DataFrame]:  # noqa: B008
    """An empty topic, and the records that the caller is to send to it."""
    topic = f"{env.prefix}orders-{count}-{'-'.join(str(int(part)) for part in mix)}"
    sent = records(count, mix, register(env, f"{topic}-value", SCHEMA.read_text()))
    return create_input(env, topic, mix, sent), sent


def register(env: Environment, subject: str, schema: str, kind: str = "AVRO") -> int:
    return SchemaRegistryClient({"url": env.registry.url}).register_schema(subject, Schema(schema, kind))


def create_input(env: Environment, topic: str, mix: Mix, sent: pl.DataFrame) -> Input:
    """The topic is left empty."""
    Cluster(env).ensure([(topic, PARTITIONS, {"message.timestamp.type": "LogAppendTime"})])
    accepted, quarantined = (sent.filter(fate=fate) for fate in ("accepted", "quarantined"))
    return Input(
        topic,
        mix,
        Tally.of(sent.select("partition", "key", "value", note=pl.lit(b""))),
        Tally.of(accepted.select("home", "key", "avro", "cell")),
        Tally.of(quarantined.select("partition", "key", "value", note=pl.lit(ONE_REASON))),
    )


@no_collection()
def send(env: Environment, sent: pl.DataFrame, *topics: str, headers: Headers | None = None) -> None:
    producer = clients.producer(env, _BULK)
    for topic in topics:
        for chunk in sent.select("value", "key", "partition").iter_slices(50_000):
            for value, key, partition in chunk.rows():
                producer.produce(topic, value, key, partition, headers=headers)
            producer.flush()  # Large records would fill its queue.
