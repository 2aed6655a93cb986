"""The gate's job in Quix Streams. Runs in an environment of its own, from quix.txt.

Arguments: `avro` or `json`, bootstrap servers, registry, group, records a commit, then the input, validated
and quarantine topics.

Where there is a choice, it takes the faster way. It passes Avro on without encoding it again, and leaves the
types of JSON to the Avro encoder. Its ids never expire, and it does not compare a repeat with the first.
"""

import gc
import sys
from collections.abc import Callable
from io import BytesIO
from typing import NamedTuple

import orjson
from fastavro import schemaless_writer
from order_rules import Headers, Order, broken_rules, cell, decoder, fetch_schema, reasons
from quixstreams import Application, State
from quixstreams.models import SerializationContext, Serializer

Encode = Callable[[Order], bytes]

# Client metrics are the only telemetry that Quix Streams or its Kafka client has.
CLIENT = {"enable.metrics.push": False, "socket.nagle.disable": True, "retry.backoff.ms": 10}


class Verdict(NamedTuple):
    value: bytes
    valid: bool
    headers: Headers


class OriginalBytes(Serializer):
    def __call__(self, value: Verdict, ctx: SerializationContext) -> bytes:
        return value.value


def encoder(registry: str, topic: str) -> Encode:
    schema_id, schema = fetch_schema(registry, f"/subjects/{topic}-value/versions/latest")
    prefix = b"\0" + schema_id.to_bytes(4)

    def encode(order: Order) -> bytes:
        schemaless_writer(payload := BytesIO(), schema, order)
        return prefix + payload.getvalue()

    return encode


def judge(value: bytes, order: Order, state: State, encode: Encode | None) -> Verdict | None:
    """None for a duplicate. Quix scopes `state` to the record's key, which is the order's id."""
    if broken := broken_rules(order):
        return Verdict(value, False, reasons(broken))
    event = order["event_id"].encode()
    if state.exists(event):
        return None
    state.set_bytes(event, b"1")
    return Verdict(encode(order) if encode else value, True, cell(order))


def main(form: str, bootstrap: str, registry: str, group: str, commit_every: str, *topics: str) -> None:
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
    decode, encode = (
        (orjson.loads, encoder(registry, source)) if form == "json" else (decoder(registry), None)
    )
    good, bad = (app.topic(name, value_serializer=OriginalBytes()) for name in (validated, quarantine))
    (
        app.dataframe(app.topic(source, value_deserializer="bytes"))
        .apply(lambda value, state: judge(value, decode(value), state, encode), stateful=True)
        .filter(lambda verdict: verdict is not None)
        .set_headers(lambda verdict, key, timestamp, headers: verdict.headers)
        .to_topic(lambda verdict, key, timestamp, headers: good if verdict.valid else bad)
    )
    gc.freeze()
    gc.set_threshold(500_000)  # As Headrace's worker does.
    app.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
