"""The orders in the formats besides Avro, as Confluent's serializers frame them."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import polars as pl
from google.protobuf import descriptor_pb2, message_factory

from benchmarks.gate.encoding import as_json
from benchmarks.gate.inputs import SCHEMA


class OrderFormat(NamedTuple):
    registry_type: str
    schema: Path
    #: Each order as it stands after the schema's id.
    encode: Callable[[pl.DataFrame], pl.Series]


def _json(orders: pl.DataFrame) -> pl.Series:
    time = pl.col("event_time").cast(pl.Datetime("ms")).dt.to_string("%Y-%m-%dT%H:%M:%S%.3fZ")
    return as_json(orders.with_columns(time))


def _protobuf(orders: pl.DataFrame) -> pl.Series:
    with tempfile.NamedTemporaryFile() as compiled:
        paths = f"-I{SCHEMA.parent}", f"-I{files('grpc_tools') / '_proto'}", f"-o{compiled.name}"
        command = [sys.executable, "-m", "grpc_tools.protoc", *paths, "--include_imports", "order.proto"]
        subprocess.run(command, check=True)
        described = descriptor_pb2.FileDescriptorSet.FromString(compiled.read())
    order, time = message_factory.GetMessages(described.file)["shop.Order"], pl.col("event_time")
    rows = orders.with_columns(event_time=pl.struct(seconds=time // 1_000, nanos=time % 1_000 * 10**6))
    return pl.Series([b"\0" + order(**row).SerializeToString() for row in rows.iter_rows(named=True)])


JSON_SCHEMA = OrderFormat("JSON", SCHEMA.with_suffix(".json"), _json)
PROTOBUF = OrderFormat("PROTOBUF", SCHEMA.with_suffix(".proto"), _protobuf)
