"""The orders as Debezium's change events for a PostgreSQL table, in Avro.

An order is created and updated twice, but one in ten is created and deleted. Updates have no `before`, as
under the default replica identity. A repeat has its original's position, and a later `ts_ms`.
"""

import json
from functools import reduce
from itertools import repeat
from operator import add
from typing import Any

import polars as pl
from confluent_kafka import murmur2

from benchmarks.gate.encoding import as_avro, avro_long, avro_optional, avro_text
from benchmarks.gate.inputs import SCHEMA
from benchmarks.gate.orders import FIRST_TIME, PARTITIONS

_NULL, _PRESENT = pl.lit(b"\0"), pl.lit(b"\2")
_TIMES = {"ts_ms": 1, "ts_us": 1_000, "ts_ns": 1_000_000}
_TEXT, _NUMBER = ["null", "string"], ["null", "long"]
_SOURCE = {
    "version": "string",
    "connector": "string",
    "name": "string",
    "ts_ms": "long",
    "snapshot": _TEXT,
    "db": "string",
    "sequence": _TEXT,
    "ts_us": _NUMBER,
    "ts_ns": _NUMBER,
    "schema": "string",
    "table": "string",
    "txId": _NUMBER,
    "lsn": _NUMBER,
    "xmin": _NUMBER,
    "origin": _TEXT,
    "origin_lsn": _NUMBER,
}
_CONSTANTS = {
    "version": "3.7.1.Final",
    "connector": "postgresql",
    "name": "shop",
    "snapshot": "false",
    "db": "postgres",
    "schema": "public",
    "table": "orders",
}


def _record(name: str, types: dict[str, Any]) -> dict[str, Any]:
    optional = {name for name, declared in types.items() if isinstance(declared, list)}
    fields = [{"name": n, "type": t} | ({"default": None} if n in optional else {}) for n, t in types.items()]
    return {"type": "record", "name": name, "fields": fields, "connect.name": name}


KEY_SCHEMA = json.dumps(_record("shop.public.orders.Key", {"order_id": "string"}))


def envelope_schema() -> str:
    block = _record("event.block", {"id": "string", "total_order": "long", "data_collection_order": "long"})
    types = {
        "before": ["null", json.loads(SCHEMA.read_text())],
        "after": ["null", "shop.Order"],
        "source": _record("io.debezium.connector.postgresql.Source", _SOURCE),
        "transaction": ["null", block],
        "op": "string",
    }
    return json.dumps(_record("shop.public.orders.Envelope", types | dict.fromkeys(_TIMES, _NUMBER)))


def keyed_by_order(contract: str) -> str:
    return contract.replace(", primaryKey: true", "").replace("partitioned: true", "primaryKey: true")


def as_changes(sent: pl.DataFrame, key_prefix: pl.Expr, prefix: pl.Expr) -> pl.DataFrame:
    """`sent` is as `records` makes it, and so is the result. The prefixes have the schemas' ids."""
    orders = sent["order"].struct.unnest()
    number, time = orders["event_time"] - FIRST_TIME, orders["event_time"]
    deleted, tombstone = number % 30 == 28, number % 30 == 29
    op = pl.when(deleted).then(pl.lit(b"\2d")).when(number % 3 == 0).then(pl.lit(b"\2c")).otherwise(b"\2u")
    row = _PRESENT + as_avro(orders, 0).bin.slice(5)
    rows = pl.when(deleted).then(row + _NULL).otherwise(_NULL + row)
    sent_at = pl.int_range(len(sent), eager=True) + FIRST_TIME + 5
    times = (_PRESENT + avro_long(sent_at * unit) for unit in _TIMES.values())
    event = reduce(add, (prefix, rows, pl.lit(_source(number, time)), _NULL, op, *times))
    keys = orders.select(key_prefix + avro_text("order_id")).to_series()
    partition = pl.Series(map(murmur2, keys.to_list(), repeat(PARTITIONS)))
    value = pl.when(~tombstone).then(event)
    cell = pl.when(deleted | tombstone).then(pl.lit(b"")).otherwise("cell")
    return sent.with_columns(key=keys, partition=partition, value=value, avro=value, cell=cell)


def _source(number: pl.Series, time: pl.Series) -> pl.Series:
    lsn = 2**32 + 160 * number
    values = pl.DataFrame({"lsn": lsn, "txId": 1_000 + number} | {n: time * u for n, u in _TIMES.items()})
    values = values.with_columns(
        sequence=pl.format('["{}","{}"]', "lsn", "lsn"), **{n: pl.lit(t) for n, t in _CONSTANTS.items()}
    )

    def encoded(name: str, declared: Any) -> pl.Expr:
        if name not in values:
            return _NULL
        value = avro_text(name) if declared in ("string", _TEXT) else avro_long(values[name])
        return avro_optional(value) if isinstance(declared, list) else value

    return values.select(reduce(add, map(encoded, _SOURCE, _SOURCE.values()))).to_series()
