"""The input: seeded orders, of which 1% break one rule and 1% are sent again, and what must come of them."""

import itertools
import json
import random
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import click
import pygeohash
from confluent_kafka import murmur2
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from fastavro import parse_schema, schemaless_writer

from benchmarks.gate.outputs import ONE_REASON, Tally
from headrace import kafka
from headrace.cluster import Cluster
from headrace.schemas.framing import frame
from headrace.settings import Environment

WORKSPACE = Path(__file__).parent / "workspace"
PARTITIONS = 4

_SCHEMA = (WORKSPACE / "schemas" / "order.avsc").read_text()
_SEED = 1
_FAULTS = (
    {"customer_id": None},
    {"customer_email": "nobody"},
    {"total_amount": -1},
    {"currency": "XXX"},
    {"status": "PAID", "total_amount": 0},
)


class Input(NamedTuple):
    topic: str
    everything: Tally
    accepted: Tally
    quarantined: Tally


class _Record(NamedTuple):
    key: bytes
    value: bytes
    #: None for one that breaks a rule.
    geohash: bytes | None
    repeat: bool = False


def fill(env: Environment, count: int) -> Input:
    """A new topic with the first `count` records, placed as Java's producer places their keys."""
    source = Input(f"{env.prefix}orders-{count}", Tally(), Tally(), Tally())
    Cluster(env).create([(source.topic, PARTITIONS, {"message.timestamp.type": "LogAppendTime"})])
    registry = SchemaRegistryClient({"url": env.registry.url})
    schema_id = registry.register_schema(f"{source.topic}-value", Schema(_SCHEMA, "AVRO"))
    producer, size = kafka.producer(env, {"linger.ms": 100, "queue.buffering.max.messages": 0}), 0
    for record in itertools.islice(_records(schema_id), count):
        partition = murmur2(record.key, PARTITIONS)
        producer.produce(source.topic, record.value, record.key, partition)
        _expect(source, partition, record)
        size += len(record.value)
        if source.everything.count % 10_000 == 0:
            producer.poll(0)
    producer.flush()
    click.echo(
        f"Input: {count:,} orders of {size / count:.0f} bytes on average; "
        f"{source.accepted.count:,} to accept, {source.quarantined.count:,} to quarantine, the rest repeats"
    )
    return source


def _expect(source: Input, partition: int, record: _Record) -> None:
    source.everything.add(partition, record.key, record.value, b"")
    if record.geohash is None:
        source.quarantined.add(partition, record.key, record.value, ONE_REASON)
    elif not record.repeat:
        source.accepted.add(partition, record.key, record.value, record.geohash)


def _records(schema_id: int) -> Iterator[_Record]:
    """A repeat may be of any age, so that a cache of recent ids cannot stand in for a store."""
    chance, schema, faults = random.Random(_SEED), parse_schema(json.loads(_SCHEMA)), itertools.cycle(_FAULTS)
    originals: list[_Record] = []
    for number in itertools.count():
        if number % 100 == 99:
            yield chance.choice(originals)._replace(repeat=True)
            continue
        order, broken, payload = _order(number, chance), number % 100 == 49, BytesIO()
        schemaless_writer(payload, schema, order | next(faults) if broken else order)
        geohash = None if broken else pygeohash.encode(order["lat"], order["lon"], 7).encode()
        record = _Record(order["order_id"].encode(), frame(schema_id, payload.getvalue()), geohash)
        if number % 20 == 0:
            originals.append(record)
        yield record


def _order(number: int, chance: random.Random) -> dict[str, Any]:
    customer = chance.getrandbits(19)
    return {
        "event_id": f"{chance.getrandbits(128):032x}",
        "order_id": f"order-{number // 3:09}",
        "customer_id": f"cust-{customer:07}",
        "customer_email": f"buyer{customer:07}@example.com",
        "status": ("CREATED", "PAID", "SHIPPED")[number % 3],
        "total_amount": 100 + chance.getrandbits(16),
        "currency": chance.choice(("EUR", "GBP", "USD")),
        "lat": chance.uniform(36, 60),
        "lon": chance.uniform(-10, 30),
        "event_time": 1_750_000_000_000 + number,
    }
