"""A shape's records in a topic, and what each output must hold afterwards, made with no code of the gate."""

import hmac
import io
import json
from collections.abc import Callable
from functools import lru_cache
from random import Random
from typing import Any, NamedTuple

import fastavro
import polars as pl

from benchmarks.gate.encoding import as_avro
from benchmarks.gate.inputs import SCHEMA, Input, create_input, register, send
from benchmarks.gate.orders import records
from benchmarks.gate.outputs import Tally
from benchmarks.shapes.changes import KEY_SCHEMA, as_changes, envelope_schema
from benchmarks.shapes.definitions import Fields, Shape, sample
from headrace.config.settings import Environment

SECRET = "no secret, only a benchmark's"

_UNKNOWN = b'"coupon":"SPRING"'
#: How many values of the further fields there are. Too many for LZ4's window to find a second use of most.
_SAMPLES = 2_000
_PREFIX_BYTES = 5

_orders = lru_cache(maxsize=1)(records)


class ShapedInput(NamedTuple):
    shape: Shape
    source: Input
    #: The stream's.
    schema: str
    schema_id: int
    writer_id: int
    mean_bytes: float
    #: What the masked topic or the second version's must hold, given its schema's id.
    second_output: Callable[[int], Tally]
    #: Sends the records from one number up to another.
    send: Callable[[int, int], None]


def plan(env: Environment, shape: Shape, count: int) -> ShapedInput:
    """The topic is left empty."""
    topic = f"{env.prefix}shaped"
    schema = _schema(shape.fields if shape.read_fields is None else shape.read_fields)
    writer = _schema(shape.fields).replace(
        "timestamp-millis", "timestamp-micros" if shape.micros else "timestamp-millis"
    )
    schema_id, sent = register(env, f"{topic}-stream", schema), _orders(count, shape.mix, 0)
    if other := shape.format:
        writer_id = register(env, f"{topic}-value", other.schema.read_text(), other.registry_type)
        value = _prefix(writer_id) + other.encode(sent["order"].struct.unnest())
        sent = sent.with_columns(value=value, avro=value)
    elif shape.changes:
        schema = envelope_schema()
        schema_id = writer_id = register(env, f"{topic}-value", schema)
        sent = as_changes(sent, _prefix(register(env, f"{topic}-key", KEY_SCHEMA)), _prefix(schema_id))
    else:
        writer_id = register(env, f"{topic}-value", writer)
        sent = _shaped(sent, shape, writer_id, schema_id)
    if shape.headers:
        sent = sent.with_columns(pl.col("cell") + pl.lit(b"".join(text for _, text in shape.headers)))
    # A change event is quarantined on its row's partition, and not on the one that it came in.
    source = create_input(
        env, topic, shape.mix, sent.with_columns(partition="home") if shape.changes else sent
    )
    second = _second_output(shape, sent) if shape.masked or shape.two_versions else lambda _: Tally()

    def send_part(start: int, stop: int) -> None:
        send(env, sent[start:stop], topic, headers=shape.headers)

    mean_bytes = sent["value"].bin.size().sum() / len(sent)
    return ShapedInput(shape, source, schema, schema_id, writer_id, mean_bytes, second, send_part)


def next_version(text: str) -> str:
    """Of the schema or the contract."""
    return text.replace("total_amount", "net_amount").replace("version: 1.0.0", "version: 2.0.0")


def _schema(more: Fields) -> str:
    order = json.loads(SCHEMA.read_text())
    return json.dumps(order | {"fields": order["fields"] + more})


def _shaped(sent: pl.DataFrame, shape: Shape, writer_id: int, schema_id: int) -> pl.DataFrame:
    more_avro, more_json = _further_fields(shape, sent["order"].struct["event_id"])
    body, cell = sent["avro"].bin.slice(_PREFIX_BYTES), pl.col("cell")
    avro = _prefix(schema_id if shape.micros else writer_id) + body + more_avro
    value = pl.col("avro")
    if shape.mix.json:
        value = sent["value"].bin.head(-1) + more_json
        cell += pl.lit(b"{%s}" % _UNKNOWN * shape.unknown_key)
    if shape.micros:
        in_micros = sent["order"].struct.unnest().with_columns(pl.col("event_time") * 1_000)
        value = as_avro(in_micros, writer_id)
    return sent.with_columns(avro=avro, cell=cell).with_columns(value=value)


def _further_fields(shape: Shape, ids: pl.Series) -> tuple[pl.Series, pl.Series]:
    """As Avro, and as the end of a JSON object. They are chosen by the id, so that a repeat has the same."""
    chance, schema = (
        Random(1),
        fastavro.parse_schema({"type": "record", "name": "More", "fields": shape.fields}),
    )
    samples = [sample(shape, chance) for _ in range(_SAMPLES)]

    def avro(values: dict[str, Any]) -> bytes:
        fastavro.schemaless_writer(written := io.BytesIO(), schema, values)
        return written.getvalue()

    def members(values: dict[str, Any]) -> bytes:
        further = b"," + json.dumps(values, separators=(",", ":"))[1:-1].encode() if values else b""
        return further + (b"," + _UNKNOWN) * shape.unknown_key + b"}"

    chosen = ids.hash() % _SAMPLES
    return pl.Series(map(avro, samples))[chosen], pl.Series(map(members, samples))[chosen]


def _second_output(shape: Shape, sent: pl.DataFrame) -> Callable[[int], Tally]:
    accepted = sent.filter(fate="accepted")
    orders, keys = accepted["order"].struct.unnest(), accepted["key"]
    if shape.masked:
        keys = _digests(keys).cast(pl.Binary)
        orders = orders.with_columns(customer_email=_digests(orders["customer_email"].cast(pl.Binary)))
    else:
        orders = orders.with_columns(total_amount=(pl.col("total_amount") / 1.19).round().cast(pl.Int64))
    rows = accepted.select("home", key=keys, body=as_avro(orders, 0).bin.slice(_PREFIX_BYTES), cell="cell")
    return lambda schema_id: Tally.of(rows.with_columns(body=_prefix(schema_id) + pl.col("body")))


def _digests(values: pl.Series) -> pl.Series:
    secret = SECRET.encode()
    return pl.Series([hmac.digest(secret, value, "sha256").hex() for value in values.to_list()])


def _prefix(schema_id: int) -> pl.Expr:
    return pl.lit(b"\0" + schema_id.to_bytes(4))
