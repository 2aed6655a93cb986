"""Avro's `Codec`. A batch goes through the columnar decoder, and what that leaves through the reference."""

import io
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import fastavro
import numpy as np
import pyarrow as pa

from headrace.schemas.avro.columnar import ColumnarReader, NotColumnar
from headrace.schemas.avro.encoding import Encode, encoder, encodes_as_column, joined, pieces_of
from headrace.schemas.avro.reference import ReferenceReader
from headrace.schemas.envelope import Positions
from headrace.schemas.format import Codec, DecodedGroup, DecodeFindings, RecordSchema
from headrace.schemas.model.columns import BINARY, Array, build
from headrace.schemas.model.json_data import to_json, unknown_values
from headrace.schemas.model.resolution import Convert, added_paths, matched, resolver, widened
from headrace.schemas.model.types import FieldError, Type
from headrace.schemas.model.violations import violation_of

#: Fewer records than this are decoded faster one by one.
COLUMNAR_FROM = 40


class AvroCodec(Codec):
    def __init__(
        self, writer: RecordSchema, reader: RecordSchema, start: int, rewrite_prefix: bytes | None
    ) -> None:
        self._writer, self._reader, self._parsed, self._start = writer.root, reader.root, reader.parsed, start
        self._wide = widened(writer.root, reader.root)
        self._to_wide = resolver(writer.root, self._wide)
        self._reference = ReferenceReader(writer.root)
        pairs = list(matched(writer.root, reader.root))
        self._rewrite_prefix = rewrite_prefix if any(_other_unit(*pair) for pair in pairs) else None
        takes = Counter(read for written, read in pairs if written.name)
        #: The writer's named types that resolve to one type of the reader, so the columns cannot tell which.
        self._merged = {written for written, read in pairs if takes[read] > 1}
        self._unknown = tuple(dict.fromkeys(added_paths(reader.root, self._wide)))

    def decode(
        self, batch: Sequence[bytes], positions: Positions, findings: DecodeFindings
    ) -> list[DecodedGroup]:
        groups = []
        if len(positions) >= COLUMNAR_FROM and self._columnar:
            values = batch if len(positions) == len(batch) else [batch[at] for at in positions.tolist()]
            taken, records = self._columnar.read(values)
            groups.append(DecodedGroup(positions[taken], self._wide, records, self._writer))
            positions = np.delete(positions, taken)
        if len(positions):
            groups.append(self._one_by_one(batch, positions, findings))
        for group in groups if self._unknown else ():
            findings.unknown.update(dict.fromkeys(group.positions.tolist(), self._unknown))
        return [group for group in groups if len(group.positions)]

    def read(self, value: bytes) -> Any:
        return self._to_reader(self._reference.read(value, self._start))

    def to_python(self, value: bytes) -> Any:
        return fastavro.schemaless_reader(io.BytesIO(value[self._start :]), self._parsed, None)

    def write(self, record: Any) -> bytes:
        return self._encode(record)

    def write_columns(
        self, prefix: bytes, columns: Mapping[str, Array], values: Mapping[str, Sequence[Any]]
    ) -> list[bytes]:
        pieces = [pa.scalar(prefix, BINARY)]
        for field in self._reader.fields:
            if encode := self._field_encoders.get(field.name):
                pieces.append(pa.array(list(map(encode, values[field.name])), BINARY))
            else:
                pieces += pieces_of(field.type, columns[field.name])
        written: list[bytes] = joined(pieces).to_numpy(zero_copy_only=False).tolist()
        return written

    def _one_by_one(
        self, batch: Sequence[bytes], positions: Positions, findings: DecodeFindings
    ) -> DecodedGroup:
        records: dict[int, Any] = {}
        prefix = self._rewrite_prefix
        for position in positions.tolist():
            rule = "decode"
            try:
                written = self._reference.read(batch[position], self._start)
                rule = "wrong_schema"
                records[position] = self._to_wide(written)
            except FieldError as error:
                findings.violations[position] = [violation_of(rule, error)]
                continue
            if self._merged and (names := " ".join(_type_names(self._writer, written, self._merged))):
                findings.marks[position] = names.encode()
            if prefix:
                findings.encoded[position] = prefix + self._encode(self._to_reader(written))
                if kept := unknown_values(self._reader, self._wide, records[position]):
                    findings.kept[position] = to_json(kept)
        stored = build(self._wide, list(records.values())) if records else None
        return DecodedGroup(np.array(list(records), np.intp), self._wide, stored, self._writer, bool(prefix))

    # Most codecs are used in only one way, so each of these is built at its first use.

    @cached_property
    def _columnar(self) -> ColumnarReader | None:
        try:
            return ColumnarReader(self._writer, self._wide, self._start)
        except NotColumnar:
            return None

    @cached_property
    def _to_reader(self) -> Convert:
        return resolver(self._writer, self._reader)

    @cached_property
    def _encode(self) -> Encode:
        return encoder(self._reader)

    @cached_property
    def _field_encoders(self) -> dict[str, Encode]:
        return {f.name: encoder(f.type) for f in self._reader.fields if not encodes_as_column(f.type)}


def _other_unit(written: Type, read: Type) -> bool:
    """Whether a stock reader would get a wrong number: Avro's own resolution ignores logical types."""
    units = {(each.scale, each.ticks) for each in (written, read)}
    return bool(written.logical and read.logical) and len(units) > 1


def _type_names(node: Type, value: Any, among: set[Type]) -> Iterator[str]:
    """The names of those types `among` that the value holds, in order."""
    if value is None:
        return
    if node in among:
        yield node.name
    match node.kind:
        case "optional" | "recursion":
            yield from _type_names(node.inner, value, among)
        case "union":
            yield from _type_names(node.members[value[0]], value[1], among)
        case "array" | "map":
            for item in value if node.kind == "array" else map(value.get, sorted(value)):
                yield from _type_names(node.inner, item, among)
        case "record":
            for each in node.fields:
                yield from _type_names(each.type, value[each.name], among)
