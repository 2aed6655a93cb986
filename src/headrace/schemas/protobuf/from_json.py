"""Converts JSON records to Protobuf: Avro's JSON kernel writes rows, and those are written as messages."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from headrace.schemas.avro.format import AVRO
from headrace.schemas.envelope import Positions
from headrace.schemas.format import DecodedGroup, DecodeFindings, GroupDecoder, JsonOptions, RecordSchema
from headrace.schemas.json.codec import JsonDecoder
from headrace.schemas.model.types import Type
from headrace.schemas.model.violations import violation_of
from headrace.schemas.protobuf.codec import as_avro, field_table
from headrace.schemas.protobuf.rows import write_rows


class JsonToProtobuf(GroupDecoder):
    def __init__(self, reader: RecordSchema, prefix: bytes, options: JsonOptions) -> None:
        self._table, self._prefix = field_table(reader, reader), prefix
        self._to_rows = JsonDecoder(as_avro(reader, reader.root), b"", options, [])

    def decode(
        self, batch: Sequence[bytes], positions: Positions, findings: DecodeFindings
    ) -> list[DecodedGroup]:
        groups = self._to_rows.decode(
            batch, positions, replace(findings, encoded=(rows := dict[int, bytes]()))
        )
        written, converted = write_rows(self._table, list(rows.values()), self._prefix), list(rows)
        findings.encoded.update(zip(converted, written, strict=True))
        for job, error in written.errors().items():
            findings.violations[at := converted[job]] = [violation_of("type", error)]
            del findings.encoded[at]
        return groups


json_decoder = JsonToProtobuf


def json_converter(node: Type, options: JsonOptions) -> Callable[[Any], tuple[Any, bool]]:
    return AVRO.json_converter(node, options)
