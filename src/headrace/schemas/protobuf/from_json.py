"""Converts JSON to Protobuf: plain JSON as for Avro, and also Protobuf's own JSON mapping.

Avro's JSON kernel writes rows, which are then written as messages.
"""

import base64
import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, time
from decimal import Decimal
from functools import cached_property
from typing import Any

from google.protobuf import any_pb2, duration_pb2, field_mask_pb2, json_format, struct_pb2

from headrace.schemas.avro import json_walk
from headrace.schemas.avro.encoding import encoder
from headrace.schemas.avro.from_json import JsonTranscoder
from headrace.schemas.avro.json_steps import JsonStepTable
from headrace.schemas.envelope import Positions
from headrace.schemas.format import DecodedGroup, DecodeFindings, JsonOptions, RecordSchema
from headrace.schemas.json.codec import JsonDecoder
from headrace.schemas.json.records import ConversionNotes, JsonConverter
from headrace.schemas.model.json_data import to_json, too_deep
from headrace.schemas.model.types import NO_DEFAULT, Field, Type, unrolled
from headrace.schemas.model.violations import violation_of
from headrace.schemas.protobuf.codec import as_avro, field_table
from headrace.schemas.protobuf.messages import to_dict
from headrace.schemas.protobuf.rows import write_rows

_Convert = Callable[[Any, ConversionNotes], Any]
_ANY_JSON: list[Any] = [struct_pb2.Struct, struct_pb2.Value, struct_pb2.ListValue, any_pb2.Any]
#: The records that have a JSON form of their own.
_WELL_KNOWN = {
    one.DESCRIPTOR.full_name: one for one in (*_ANY_JSON, duration_pb2.Duration, field_mask_pb2.FieldMask)
}
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_VALUE_KEYS = set(struct_pb2.Value.DESCRIPTOR.fields_by_name)


class ProtobufJsonConverter(JsonConverter):
    def __init__(self, reader: Type, options: JsonOptions, pool: Any = None) -> None:
        """`pool` has the messages that an `Any` may hold."""
        self._pool = pool
        super().__init__(reader, options)

    def compile(self, node: Type) -> _Convert:
        plain = super().compile(node)
        if node.kind == "enum":
            return _enum(node, plain)
        if node.name in _WELL_KNOWN:
            return self._well_known(node, plain)
        if node.kind in ("float", "double"):
            return lambda value, notes: (type(value) is str and _NOT_FINITE.get(value)) or plain(value, notes)
        if node.kind == "bytes" or node.meaning in ("date", "time"):
            return lambda value, notes: plain(_plain_form(node, value), notes)
        return plain

    def _record(self, node: Type) -> _Convert:
        plain = super()._record(node)
        optional = {
            key for one in node.fields if one.default is not NO_DEFAULT for key in (one.name, *one.aliases)
        }

        def convert(value: Any, notes: ConversionNotes) -> Any:
            if type(value) is dict:
                value = {key: each for key, each in value.items() if each is not None or key not in optional}
            return plain(value, notes)

        return convert

    def _well_known(self, node: Type, plain: _Convert) -> _Convert:
        message, report = _WELL_KNOWN[node.name], self._reporter(node)

        def convert(value: Any, notes: ConversionNotes) -> Any:
            if _has_fields(message, value):
                return plain(value, notes)
            # The library raises more than ParseError for a value of the wrong kind.
            with suppress(json_format.Error, ArithmeticError, AttributeError, TypeError, ValueError):
                parsed = json_format.ParseDict(
                    json.loads(to_json(value)), message(), descriptor_pool=self._pool
                )
                wrapped: Any = (record := to_dict(parsed))
                for _ in range(1 + sum(map(node.path.count, ".[{"))):  # The levels around it.
                    wrapped = [wrapped]
                if not too_deep(wrapped):
                    return record
            return report(value, notes, f"is not the JSON of a {node.name}")

        return convert


def _has_fields(message: Any, value: Any) -> bool:
    """Whether it is written as any other record is, which is how Headrace shows and exports it."""
    if type(value) is not dict or message not in _ANY_JSON:
        return type(value) is dict
    if message is any_pb2.Any or value.keys() != set(message.DESCRIPTOR.fields_by_name):
        return message is any_pb2.Any and "@type" not in value
    inside = value.get("fields", value.get("values", []))
    items = inside.values() if type(inside) is dict else inside if type(inside) is list else [None]
    return all(type(item) is dict and item.keys() == _VALUE_KEYS for item in items)


def _spellings(enum: Type) -> dict[str, str]:
    """For each name, and each number as text, the symbol that a consumer reads."""
    first = dict(zip(enum.numbers[::-1], enum.symbols[::-1], strict=True))
    names = {symbol: first[number] for symbol, number in zip(enum.symbols, enum.numbers, strict=True)}
    return names | {str(number): symbol for number, symbol in first.items()}


def _enum(node: Type, plain: _Convert) -> _Convert:
    spellings = _spellings(node)

    def convert(value: Any, notes: ConversionNotes) -> Any:
        text = str(value) if type(value) in (int, str) else ""
        with suppress(ValueError):
            if text in spellings or (
                node.is_open and str(int(text)) == text and -(2**31) <= int(text) < 2**31
            ):
                return spellings.get(text, text)
        return plain(value, notes)

    return convert


def _plain_form(node: Type, value: Any) -> Any:
    """The value as plain JSON has it, if it is URL-safe base64 or the fields of a date, time or decimal."""
    if not node.logical:
        return _standard_base64(value) if type(value) is str else value
    if type(value) is not dict:
        return value
    with suppress(ArithmeticError, TypeError, ValueError):
        if node.meaning == "date":
            return date(**value).isoformat()
        if node.meaning == "time":
            return _clock(**value)
        if not node.limits:
            return _decimal(**value)
    return value


def _clock(hours: int = 0, minutes: int = 0, seconds: int = 0, nanos: int = 0) -> str:
    return f"{time(hours, minutes, seconds, nanos // 1000):%H:%M:%S}.{nanos:09}"


def _decimal(value: str = "", precision: int = 0, scale: int = 0) -> Decimal:
    unscaled = base64.b64decode(_standard_base64(value), validate=True)
    return Decimal(f"{int.from_bytes(unscaled, signed=True)}e{-scale}")


def _standard_base64(text: str) -> str:
    return str.replace(text, "-", "+").replace("_", "/") + "=" * (-len(text) % 4)


class _LooseStepTable(JsonStepTable):
    def _step(self, node: Type, tag: int, field: Field | None) -> list[int]:
        first = len(self._names)
        step = super()._step(node, tag, field)
        if node is self.nodes[json_walk.ROOT]:
            step[json_walk.ZONE] = json_walk.LOOSE
        elif _WELL_KNOWN.get(unrolled(node).name) in _ANY_JSON:
            step[json_walk.ACTION] = json_walk.OTHER_TEXT
        elif node.kind == "enum":
            del self._names[first:]
            for text, symbol in _spellings(node).items():
                begin, end = self._span(encoder(node)(symbol))
                self._names.append([step[json_walk.CHILDREN], *self._span(text.encode()), begin << 32 | end])
            step[json_walk.ACTION] = json_walk.NUMBERED
        return step


class _LooseTranscoder(JsonTranscoder):
    def __init__(self, reader: Type, options: JsonOptions, converter: JsonConverter, lenient: bool) -> None:
        super().__init__(reader, b"", options, lenient)
        self._converter = converter

    @cached_property
    def _table(self) -> JsonStepTable:
        return _LooseStepTable(self._root, b"", self._converter, self._lenient)


class JsonToProtobuf(JsonDecoder):
    def __init__(self, reader: RecordSchema, prefix: bytes, options: JsonOptions) -> None:
        converter = ProtobufJsonConverter(reader.root, options, reader.parsed.file.pool)
        modes = [False] if reader.recursions else [False, True]
        first = [_LooseTranscoder(reader.root, options, converter, lenient) for lenient in modes]
        super().__init__(as_avro(reader, reader.root), b"", options, first)
        self._converter, self._table, self._framing = converter, field_table(reader, reader), prefix

    def decode(
        self, batch: Sequence[bytes], positions: Positions, findings: DecodeFindings
    ) -> list[DecodedGroup]:
        rows: dict[int, bytes] = {}
        groups = super().decode(batch, positions, replace(findings, encoded=rows))
        written, converted = write_rows(self._table, list(rows.values()), self._framing), list(rows)
        findings.encoded.update(zip(converted, written, strict=True))
        for job, error in written.errors().items():
            findings.violations[at := converted[job]] = [violation_of("type", error)]
            for found in findings.encoded, findings.kept, findings.cut:
                found.pop(at, None)
        return groups
