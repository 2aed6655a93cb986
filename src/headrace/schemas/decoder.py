"""A batch of Kafka values as a frame of the reader's columns, and a reason for each that has no row."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import filterfalse
from typing import Any
from uuid import UUID

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from headrace.schemas.avro.codec import AvroCodec, DecodedGroup, DecodeFindings, violation
from headrace.schemas.avro.columnar import NotColumnar
from headrace.schemas.avro.encoding import encoder
from headrace.schemas.avro.reference import ReferenceReader
from headrace.schemas.envelope import Framing, FramingGroups, Headers, Positions, frame, group_by_framing
from headrace.schemas.format import RecordSchema
from headrace.schemas.forms import FormOptions, digests
from headrace.schemas.json.codec import ColumnarJson
from headrace.schemas.json.records import ConversionNotes, JsonConverter
from headrace.schemas.model.columns import build, to_frame, visible
from headrace.schemas.model.json_data import cut_times, parse_object, to_json, unknown_values
from headrace.schemas.model.resolution import added_paths
from headrace.schemas.model.types import FieldError
from headrace.schemas.model.violations import UnknownSchema, Violation

#: Ids are given in sequence. A larger one in a value is more likely its first bytes, which may be personal.
_LIKELY_IDS = 2**20
_NO_SUCH_SCHEMA = Violation(
    "unknown_schema",
    "",
    "the value starts like a schema id, but the registry has no Avro schema of that id; "
    "write it with a Schema Registry serializer",
)
#: A registry's ids lie closer together than this.
_ID_RANGE = 2**24
_FINDINGS = [each.name for each in fields(DecodeFindings)]


@dataclass(frozen=True, kw_only=True)
class DecodedBatch(DecodeFindings):
    reader: RecordSchema
    #: The positions in the batch that have a row in `frame`, ascending.
    rows: Positions
    #: An enum has the symbol that was written, even one that the reader lacks.
    frame: pl.DataFrame
    #: The registered schemas that decoded Avro records were written with.
    writers: frozenset[int | UUID]
    parts: Sequence[DecodedGroup] = field(repr=False)

    @cached_property
    def resolved(self) -> pl.DataFrame:
        """The frame as the reader's schema gives it, with an enum's default for a symbol that it lacks."""
        if any(node.added_symbols for part in self.parts for node in part.type.walk()):
            frame = _in_order(self.reader, self.parts, fallbacks=True)[1]
            return self.frame if frame.equals(self.frame) else frame
        return self.frame

    @cached_property
    def defaulted(self) -> frozenset[int]:
        """The positions with a symbol that the reader lacks."""
        if self.resolved is self.frame:
            return frozenset()
        differs = self.frame.to_struct().ne_missing(self.resolved.to_struct())
        return frozenset(self.rows[differs.to_numpy()].tolist())

    def has_more(self, position: int) -> bool:
        """Whether the record would lose a field or a symbol under the reader's schema."""
        return position in self.unknown or position in self.defaulted

    def fingerprints(self, ignore: Collection[str] = ()) -> NDArray[np.uint64]:
        """A digest of each row's values as they leave the gate, less those at the `ignore` paths."""
        result = np.empty(self.rows[-1] + 1 if len(self.rows) else 0, np.uint64)
        for part in self.parts:
            added = added_paths(self.reader.root, part.type) if part.rewritten else ()
            options = FormOptions(frozenset([*ignore, *added]), added_symbols=not part.rewritten)
            result[part.positions] = digests(part.type, part.records, options)
        return result[self.rows]

    def placed(self, positions: Sequence[int]) -> "DecodedBatch":
        """For some records of a larger batch, which stand at these ascending positions in it."""
        at = np.array(positions, np.intp)
        moved: dict[str, Any] = {
            name: {positions[index]: one for index, one in getattr(self, name).items()} for name in _FINDINGS
        }
        parts = [part._replace(positions=at[part.positions]) for part in self.parts]
        return replace(self, rows=at[self.rows], parts=parts, **moved)

    def merged(self, other: "DecodedBatch") -> "DecodedBatch":
        """With other records of the same batch, under the same reader."""
        rows = np.concatenate([self.rows, other.rows])
        order = np.argsort(rows)
        return replace(
            self,
            rows=rows[order],
            frame=pl.concat([self.frame, other.frame])[order],
            writers=self.writers | other.writers,
            parts=[*self.parts, *other.parts],
            **{name: getattr(self, name) | getattr(other, name) for name in _FINDINGS},
        )


@dataclass(frozen=True, kw_only=True)
class _Found(DecodeFindings):
    parts: list[DecodedGroup] = field(default_factory=list)
    writers: set[int | UUID] = field(default_factory=set)


class Decoder:
    def __init__(
        self,
        reader: RecordSchema,
        reader_id: int,
        lookup: Callable[[int | UUID], RecordSchema],
        *,
        always_json: bool = False,
        rewrites: bool = False,
        drops_unknown: bool = False,
        timezones: Mapping[str, str] = {},
        personal: Collection[str] = (),
    ) -> None:
        """`rewrites` is for raw records: Avro in another time unit or decimal scale is encoded again."""
        self._reader_id, self._raw, self._drops_unknown = reader_id, rewrites, drops_unknown
        self._reader, self._lookup, self._always_json = reader, lookup, always_json
        self._json = JsonConverter(reader.root, timezones, personal, keep=not drops_unknown)
        self._prefix, self._encode = frame(reader_id, b""), encoder(reader.root)
        self._writers: dict[Framing, AvroCodec | Violation] = {}

    def decode(self, values: Sequence[bytes], headers: Sequence[Headers]) -> DecodedBatch:
        """Raises only what `lookup` does on an outage. No record's result depends on another record."""
        batch = (
            FramingGroups([], list(range(len(values))), {})
            if self._always_json
            else group_by_framing(values, headers)
        )
        found = _Found(violations={at: [Violation("framing", "", why)] for at, why in batch.unframed.items()})
        for framing, positions in batch.framed:
            self._read_avro(framing, values, positions, found)
        self._read_json(values, batch.json, found)
        if self._drops_unknown:
            found.kept.clear()
        rows, records = _in_order(self._reader, found.parts)
        return DecodedBatch(
            reader=self._reader,
            rows=rows,
            frame=records,
            writers=frozenset(found.writers),
            parts=found.parts,
            **{name: getattr(found, name) for name in _FINDINGS},
        )

    def decode_among(
        self, values: Sequence[bytes], headers: Sequence[Headers], positions: Sequence[int]
    ) -> DecodedBatch:
        """Only the records at these ascending positions."""
        return self.decode([values[at] for at in positions], [headers[at] for at in positions]).placed(
            positions
        )

    def _is_unlikely(self, framing: Framing) -> bool:
        """Serializers put a GUID in a header, and an id in the prefix is near the reader's."""
        near = isinstance(framing.ref, int) and framing.ref < self._reader_id + _ID_RANGE
        return self._raw and framing.start > 0 and not near

    def _is_record(self, value: bytes, start: int) -> bool:
        try:
            self._own.read(value, start)
        except FieldError:
            return False
        return True

    @cached_property
    def _own(self) -> ReferenceReader:
        return ReferenceReader(self._reader.root)

    def _read_avro(
        self, framing: Framing, values: Sequence[bytes], positions: Positions, found: _Found
    ) -> None:
        if self._is_unlikely(framing):  # A value that is plainly unframed costs no request.
            for at in positions.tolist():
                if self._is_record(values[at], 0) and not self._is_record(values[at], framing.start):
                    found.violations[at] = [_NO_SUCH_SCHEMA]
            positions = np.fromiter(filterfalse(found.violations.__contains__, positions.tolist()), np.intp)
            if not len(positions):
                return
        writer = self._writer(framing)
        if isinstance(writer, Violation):
            found.violations.update({position: [writer] for position in positions.tolist()})
            return
        for part in writer.read(values, positions, found):
            found.parts.append(part)
            found.writers.add(framing.ref)
            if writer.unknown:
                found.unknown.update(dict.fromkeys(part.positions.tolist(), writer.unknown))

    def _writer(self, framing: Framing) -> AvroCodec | Violation:
        if framing not in self._writers:
            try:
                written, prefix = self._lookup(framing.ref).root, self._prefix if self._raw else None
                self._writers[framing] = AvroCodec(written, self._reader.root, framing.start, prefix)
            except UnknownSchema as error:
                shown = not framing.start or (isinstance(framing.ref, int) and framing.ref < _LIKELY_IDS)
                hidden = error.rule == _NO_SUCH_SCHEMA.rule and not shown
                return _NO_SUCH_SCHEMA if hidden else Violation(error.rule, "", str(error))
            except FieldError as misfit:
                message = f"under schema {framing.ref}, the {'field' if misfit.path else 'record'} {misfit}"
                self._writers[framing] = Violation("wrong_schema", misfit.path, message)
        return self._writers[framing]

    @cached_property
    def _columnar_json(self) -> ColumnarJson | None:
        try:
            return ColumnarJson(self._reader.root, self._json, self._prefix)
        except NotColumnar:
            return None

    def _read_json(self, values: Sequence[bytes], positions: list[int], found: _Found) -> None:
        if positions and self._columnar_json and (sure := self._columnar_json.read(values, positions)):
            found.parts.append(
                DecodedGroup(np.array(sure.positions, np.intp), self._reader.root, sure.records)
            )
            found.encoded.update(zip(sure.positions, sure.values, strict=True))
            found.cut.update(sure.cut)
            found.kept.update({at: to_json(cut_times(times)) for at, times in sure.cut.items()})
            positions = list(filterfalse(found.encoded.__contains__, positions))
        records: dict[int, Any] = {}
        for position in positions:
            try:
                records[position] = self._convert(parse_object(values[position]), position, found)
            except FieldError as misfit:
                found.violations[position] = [violation("json", misfit)]
        if records:
            root = self._reader.root
            found.parts.append(
                DecodedGroup(np.array(list(records), np.intp), root, build(root, list(records.values())))
            )

    def _convert(self, document: dict[str, Any], position: int, found: _Found) -> Any:
        notes = ConversionNotes()
        record = self._json.convert(document, notes)
        if notes.violations:
            found.violations[position] = list(notes.violations.values())
        else:
            found.encoded[position] = self._prefix + self._encode(record)
            kept = cut_times(notes.cut)
            if notes.cut:
                found.cut[position] = notes.cut
            if notes.unknown and not self._drops_unknown:
                kept |= unknown_values(self._reader.root, self._reader.root, record)
                found.whole[position] = record
            if kept:
                found.kept[position] = to_json(kept)
        if notes.unknown:
            found.unknown[position] = tuple(dict.fromkeys(notes.unknown.values()))
        return record


def _in_order(
    reader: RecordSchema, parts: Sequence[DecodedGroup], fallbacks: bool = False
) -> tuple[Positions, pl.DataFrame]:
    if not parts:
        return np.empty(0, np.intp), reader.empty_frame.clone()
    columns = [visible(reader.root, part.type, part.records, fallbacks) for part in parts]
    if len(parts) == 1:
        return parts[0].positions, to_frame(columns[0])
    positions = np.concatenate([part.positions for part in parts])
    order = np.argsort(positions, kind="stable")
    return positions[order], to_frame(pa.concat_arrays(columns).take(order))
