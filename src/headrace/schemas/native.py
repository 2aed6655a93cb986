"""The one place that uses polars-avro. It does so through private API, hence the pinned version."""

import io
import itertools
import json
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import pyarrow as pa
from polars_avro._avro_rs import AvroError, AvroSource

from headrace.schemas.arrays import Array
from headrace.schemas.encoding import sized, varint
from headrace.schemas.types import Type

_SYNC = bytes(16)


class NativeReader:
    """Reads text as bytes, times as numbers and decimals unscaled, so that no value can fail a batch."""

    def __init__(self, writer: Type, start: int) -> None:
        names = (f"n{number}" for number in itertools.count())
        prefix = [Type("fixed", "", size=start)] if start else []
        schema = _record([*prefix, writer], names)
        metadata = varint(1) + sized(b"avro.schema") + sized(json.dumps(schema).encode()) + varint(0)
        self._header = b"Obj\x01" + metadata + _SYNC

    def read(self, data: bytes | memoryview, count: int) -> Array | None:
        """None if the library refuses them.

        `data` must be exactly `count` sound records: other bytes can make the library panic or spin.
        """
        file = b"".join([self._header, varint(count), varint(len(data)), data, _SYNC])
        source = AvroSource([lambda: nullcontext(io.BytesIO(file))], False, False)
        try:
            # The iterator needs a name: dropped while an error is in flight, it erases that error.
            batches = source.batch_iter(count, None)
            return pa.record_batch(next(batches)).columns[-1]
        except AvroError:
            return None


def _record(types: list[Type], names: Iterator[str]) -> Any:
    fields = [{"name": next(names), "type": _schema(each, names)} for each in types]
    return {"type": "record", "name": next(names), "fields": fields}


def _schema(node: Type, names: Iterator[str]) -> Any:
    decimal = {"logicalType": "decimal", "precision": node.precision, "scale": 0}
    match node.kind:
        case "record":
            return _record([field.type for field in node.fields], names)
        case "optional":
            return [_schema(branch, names) for branch in node.members]
        case "array":
            return {"type": "array", "items": _schema(node.inner, names)}
        case "map":
            return {"type": "array", "items": _record([Type("bytes", ""), node.inner], names)}
        case "fixed":
            plain = {"type": "fixed", "name": next(names), "size": node.size}
            return plain | decimal if node.logical == "decimal" else plain
        case "bytes" if node.logical:
            return {"type": "bytes", **decimal}
    return {"string": "bytes", "enum": "int"}.get(node.kind, node.kind)
