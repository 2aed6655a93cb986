"""The gate's job in Quix Streams. Runs in an environment of its own, from quix.txt.

Arguments: bootstrap servers, registry, group, records a commit, then the input, validated and quarantine
topics.

Where there is a choice, it takes the faster way. It calls fastavro itself, since Quix's AvroDeserializer goes
through Confluent's slower one, and passes the bytes on instead of encoding them again. Its ids never expire,
and it does not compare a repeat with the first record.
"""

import gc
import json
import re
import sys
from collections.abc import Callable
from functools import cache
from io import BytesIO
from typing import Any, NamedTuple

import pygeohash
from confluent_kafka.schema_registry import SchemaRegistryClient
from fastavro import parse_schema, schemaless_reader
from quixstreams import Application, State
from quixstreams.models import SerializationContext, Serializer

Order = dict[str, Any]

EMAIL = re.compile(r"^[^@ ]+@[^@ ]+$")
CURRENCIES = frozenset({"EUR", "GBP", "USD"})
# Client metrics are the only telemetry that Quix Streams or its Kafka client has.
CLIENT = {"enable.metrics.push": False, "socket.nagle.disable": True, "retry.backoff.ms": 10}


class Verdict(NamedTuple):
    value: bytes
    valid: bool
    headers: list[tuple[str, str]]


class OriginalBytes(Serializer):
    def __call__(self, value: Verdict, ctx: SerializationContext) -> bytes:
        return value.value


def decoder(registry: SchemaRegistryClient) -> Callable[[bytes], Order]:
    @cache
    def writer(prefix: bytes) -> Any:
        text = registry.get_schema(int.from_bytes(prefix[1:])).schema_str
        # No rule needs a datetime, so timestamps stay numbers.
        return parse_schema(json.loads(text, object_hook=lambda node: {**node, "logicalType": None}))

    return lambda value: schemaless_reader(BytesIO(value[5:]), writer(value[:5]))


def broken_rules(order: Order) -> list[str]:
    broken = []
    if order["customer_id"] is None:
        broken.append("customer_id")
    if order["customer_email"] is not None and not EMAIL.match(order["customer_email"]):
        broken.append("customer_email")
    if order["total_amount"] < 0:
        broken.append("total_amount")
    if order["currency"] not in CURRENCIES:
        broken.append("currency")
    if order["status"] == "PAID" and order["total_amount"] == 0:
        broken.append("paid_something")
    return broken


def judge(value: bytes, order: Order, state: State) -> Verdict | None:
    """None for a duplicate. Quix scopes `state` to the record's key, which is the order's id."""
    if broken := broken_rules(order):
        reasons = json.dumps([{"rule": rule} for rule in broken])
        return Verdict(value, False, [("headrace.violations", reasons)])
    event = order["event_id"].encode()
    if state.exists(event):
        return None
    state.set_bytes(event, b"1")
    return Verdict(value, True, [("headrace.geohash", pygeohash.encode(order["lat"], order["lon"], 7))])


def main(bootstrap: str, registry: str, group: str, commit_every: str, *topics: str) -> None:
    source, validated, quarantine = topics
    app = Application(
        broker_address=bootstrap,
        consumer_group=group,
        auto_offset_reset="earliest",
        processing_guarantee="exactly-once",
        commit_every=int(commit_every),  # Or after its default of five seconds.
        consumer_extra_config=CLIENT,
        producer_extra_config={**CLIENT, "compression.type": "lz4", "linger.ms": 100},
    )
    decode = decoder(SchemaRegistryClient({"url": registry}))
    good, bad = (app.topic(name, value_serializer=OriginalBytes()) for name in (validated, quarantine))
    (
        app.dataframe(app.topic(source, value_deserializer="bytes"))
        .apply(lambda value, state: judge(value, decode(value), state), stateful=True)
        .filter(lambda verdict: verdict is not None)
        .set_headers(lambda verdict, key, timestamp, headers: verdict.headers)
        .to_topic(lambda verdict, key, timestamp, headers: good if verdict.valid else bad)
    )
    gc.freeze()
    gc.set_threshold(500_000)  # As Headrace's worker does.
    app.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
