"""Decodes a batch of Kafka values into a frame of the reader's columns, and a violation for each bad record.

The decoder takes the envelope off, looks up each writer's schema, and hands each group to its codec.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property, lru_cache
from typing import Any
from uuid import UUID

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from headrace.schemas.envelope import (
    Framing,
    FramingGroups,
    Headers,
    PackedValues,
    Positions,
    group_by_framing,
)
from headrace.schemas.format import (
    Codec,
    DecodedGroup,
    DecodeFindings,
    GroupDecoder,
    JsonOptions,
    RecordSchema,
    SchemaLookup,
    WriterGroup,
)
from headrace.schemas.forms import FormOptions
from headrace.schemas.model.columns import struct_of, to_frame, visible
from headrace.schemas.model.resolution import added_paths
from headrace.schemas.model.types import Field, FieldError, Type, within
from headrace.schemas.model.violations import UnknownSchema, Violation

#: A registry gives ids in sequence. A larger "id" is more likely a value's own first bytes, which may be
#: personal, so no message shows it.
_LIKELY_IDS = 2**20
#: A registry's ids lie closer together than this.
_ID_RANGE = 2**24
_FINDINGS = [each.name for each in fields(DecodeFindings)]


@dataclass(frozen=True, kw_only=True)
class DecodedBatch(DecodeFindings):
    reader: RecordSchema
    #: The ids of the writers' schemas, for the framed records that were decoded.
    writers: frozenset[int | UUID]
    parts: Sequence[DecodedGroup] = field(repr=False)
    _columns: dict[str, pl.Series] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def rows(self) -> Positions:
        """The positions in the batch that have a row in the frames, ascending."""
        positions = np.concatenate([np.empty(0, np.intp), *(part.positions for part in self.parts)])
        return np.sort(positions, kind="stable") if len(self.parts) > 1 else positions

    def columns(self, paths: Iterable[str]) -> pl.DataFrame:
        """Only the top-level fields of `frame` that hold these paths. One that the reader lacks gives none.

        The decoder takes these fields out of later batches in its first pass, and no others.
        """
        fields = _fields_holding(self.reader.root, tuple(paths))
        if missing := {at: one for at, one in fields.items() if one.name not in self._columns}:
            self._columns.update(self._frame(missing).to_dict())
        return pl.DataFrame(
            [self._columns[one.name] for one in fields.values()] or None, height=len(self.rows)
        )

    @cached_property
    def frame(self) -> pl.DataFrame:
        """All fields. An enum has the symbol that was written, even one that the reader lacks."""
        frame = self._frame(dict(enumerate(self.reader.root.fields)), always=False)
        self._columns.update(frame.to_dict())
        return frame

    @cached_property
    def resolved(self) -> pl.DataFrame:
        """The frame as a stock reader sees it: with an enum's default for a symbol that the reader lacks."""
        fields = dict(enumerate(self.reader.root.fields))
        return self._frame(fields, fallbacks=True, always=False) if self.defaulted else self.frame

    @cached_property
    def defaulted(self) -> frozenset[int]:
        """The positions with a symbol that the reader lacks."""
        own = self.reader.root.fields
        fields = {at: own[at] for part in self.parts for at in _with_symbols(part.type) if at < len(own)}
        if not fields:
            return frozenset()
        differs = self._frame(fields).to_struct().ne_missing(self._frame(fields, fallbacks=True).to_struct())
        return frozenset(self.rows[differs.to_numpy()].tolist())

    def has_more(self, position: int) -> bool:
        """Whether the record would lose a field or a symbol if it were written under the reader's schema."""
        return position in self.unknown or position in self.defaulted

    def fingerprints(self, ignore: Collection[str] = ()) -> NDArray[np.uint64]:
        """A digest of each row's values as they leave the gate, without those at the `ignore` paths."""
        result = np.empty(self.rows[-1] + 1 if len(self.rows) else 0, np.uint64)
        for part in self.parts:
            added = added_paths(self.reader.root, part.type) if part.rewritten else ()
            options = FormOptions(frozenset([*ignore, *added]), added_symbols=not part.rewritten)
            result[part.positions] = part.stored.digests(options)
        return result[self.rows]

    def placed(self, positions: Sequence[int]) -> "DecodedBatch":
        """The same records, renumbered to these ascending positions of a larger batch."""
        at = np.array(positions, np.intp)
        moved: dict[str, Any] = {
            name: {positions[index]: one for index, one in getattr(self, name).items()} for name in _FINDINGS
        }
        parts = [part._replace(positions=at[part.positions]) for part in self.parts]
        return replace(self, parts=parts, **moved)

    def merged(self, other: "DecodedBatch") -> "DecodedBatch":
        """These and other records of the same batch, which must have the same reader."""
        return replace(
            self,
            writers=self.writers | other.writers,
            parts=[*self.parts, *other.parts],
            **{name: getattr(self, name) | getattr(other, name) for name in _FINDINGS},
        )

    def _frame(self, fields: dict[int, Field], fallbacks: bool = False, always: bool = True) -> pl.DataFrame:
        """Those of the reader's fields, by index, with the groups' rows in the order of the batch."""
        names, records = [one.name for one in fields.values()], []
        if not self.parts:
            return pl.DataFrame(list(map(self.reader.empty_frame.get_column, names)))
        for part in self.parts:
            columns = {
                one.name: visible(one.type, part.type.fields[at].type, column, fallbacks)
                for (at, one), column in zip(fields.items(), part.stored.fields(names, always), strict=True)
            }
            records.append(struct_of(columns, len(part.positions)))
        if len(records) == 1:
            return to_frame(records[0])
        order = np.argsort(np.concatenate([part.positions for part in self.parts]), kind="stable")
        return to_frame(pa.concat_arrays(records).take(order))


class Decoder:
    def __init__(
        self,
        reader: RecordSchema,
        reader_id: int,
        lookup: SchemaLookup,
        *,
        always_json: bool = False,
        unframed: bool = False,
        rewrites: bool = False,
        drops_unknown: bool = False,
        timezones: Mapping[str, str] = {},
        personal: Collection[str] = (),
    ) -> None:
        """`rewrites` is for raw topics: a record in another time unit or decimal scale is written again.

        With `unframed`, a value that is not JSON is a bare record of the reader, as is each that is written.
        """
        self._reader, self._reader_id, self._lookup = reader, reader_id, lookup
        self._always_json, self._raw, self._drops_unknown = always_json, rewrites, drops_unknown
        self._json_options = JsonOptions(timezones, personal, keep_unknown=not drops_unknown)
        self._prefix, self._unframed = b"" if unframed else reader.prefix(reader_id), unframed
        self._own_codec = cache(reader.codec)
        self._known: dict[int | UUID, RecordSchema] = {}
        #: For a writer that can never be read, the reason.
        self._codecs: dict[tuple[int | UUID, RecordSchema, int], Codec | Violation] = {}
        self._no_such_schema = Violation(
            "unknown_schema",
            "",
            f"the value starts like a schema id, but the registry has no {reader.format.name} schema of that "
            "id; write it with a Schema Registry serializer, or set `input: unframed`",
        )

    def decode(self, values: Sequence[bytes], headers: Sequence[Headers]) -> DecodedBatch:
        """Blocks on `lookup` for a new writer, and raises only what that does on an outage."""
        packed = PackedValues.of(values)
        if self._always_json:
            groups = FramingGroups([], list(range(len(values))), {})
        else:
            groups = group_by_framing(packed, headers, self._reader_id if self._unframed else None)
        findings = DecodeFindings(
            violations={at: [Violation("framing", "", why)] for at, why in groups.unframed.items()}
        )
        parts, writers = [], set()
        for framing, positions in groups.framed:
            if decoded := self._decode_framed(framing, packed, positions, findings):
                parts += decoded
                writers.add(framing.ref)
        if groups.json:
            parts += self._json.decode(packed, np.array(groups.json, np.intp), findings)
        if self._drops_unknown:
            findings.kept.clear()
        return DecodedBatch(reader=self._reader, writers=frozenset(writers), parts=parts, **vars(findings))

    def decode_among(
        self, values: Sequence[bytes], headers: Sequence[Headers], positions: Sequence[int]
    ) -> DecodedBatch:
        """As `decode`, for only the records at these ascending positions."""
        decoded = self.decode([values[at] for at in positions], [headers[at] for at in positions])
        return decoded.placed(positions)

    @cached_property
    def _json(self) -> GroupDecoder:
        return self._reader.format.json_decoder(self._reader, self._prefix, self._json_options)

    def _decode_framed(
        self, framing: Framing, values: PackedValues, positions: Positions, findings: DecodeFindings
    ) -> list[DecodedGroup]:
        if self._is_unlikely(framing):  # A value that is plainly unframed costs no request.
            whole = np.setdiff1d(positions, self._no_records(values, positions, 0))
            unframed = self._no_records(values, whole, framing.start)
            findings.violations.update({at: [self._no_such_schema] for at in unframed.tolist()})
            if not len(positions := np.setdiff1d(positions, unframed)):
                return []
        parts = []
        for writer, start, own in self._writers(framing, values, positions):
            codec = writer if isinstance(writer, Violation) else self._codec(framing.ref, writer, start)
            if isinstance(codec, Violation):
                findings.violations.update({position: [codec] for position in own.tolist()})
            else:
                parts += codec.decode(values, own, findings)
        return parts

    def _is_unlikely(self, framing: Framing) -> bool:
        """Whether no serializer would write that prefix: GUIDs go in headers, and ids are close together."""
        near = isinstance(framing.ref, int) and framing.ref < self._reader_id + _ID_RANGE
        return self._raw and framing.start > 0 and not near

    def _no_records(self, values: Sequence[bytes], positions: Positions, start: int) -> Positions:
        """Those that are not a record of the reader from `start` on."""
        return np.fromiter(self._own_codec(start).faults(values, positions), np.intp)

    def _writers(self, framing: Framing, values: PackedValues, positions: Positions) -> Iterable[WriterGroup]:
        """An unknown schema is not remembered, since it may be registered later."""
        reader = self._reader
        try:
            writer = reader if self._unframed else self._known.get(framing.ref) or self._lookup(framing.ref)
        except UnknownSchema as error:
            shown = not framing.start or (isinstance(framing.ref, int) and framing.ref < _LIKELY_IDS)
            hidden = error.rule == self._no_such_schema.rule and not shown
            why = self._no_such_schema if hidden else Violation(error.rule, "", str(error))
            return [WriterGroup(why, 0, positions)]
        self._known[framing.ref] = writer
        if writer.format is not reader.format:
            message = (
                f"schema {framing.ref} is {writer.format.name}, and the pipeline's is {reader.format.name}"
            )
            return [WriterGroup(Violation("wrong_schema", "", message), 0, positions)]
        return writer.format.by_record(writer, framing, values, positions, [reader])

    def _codec(self, ref: int | UUID, writer: RecordSchema, start: int) -> Codec | Violation:
        if (key := (ref, writer, start)) not in self._codecs:
            try:
                prefix = self._prefix if self._raw else None
                self._codecs[key] = writer.format.codec(writer, self._reader, start, prefix)
            except FieldError as error:
                message = f"under schema {ref}, the {'field' if error.path else 'record'} {error}"
                self._codecs[key] = Violation("wrong_schema", error.path, message)
        return self._codecs[key]


@lru_cache(maxsize=1024)
def _fields_holding(root: Type, paths: tuple[str, ...]) -> dict[int, Field]:
    return {at: one for at, one in enumerate(root.fields) if any(within(path, one.name) for path in paths)}


@lru_cache(maxsize=1024)
def _with_symbols(stored: Type) -> list[int]:
    """The top-level fields that may hold a symbol which only the writer has."""
    fields = enumerate(stored.fields) if any(node.added_symbols for node in stored.walk()) else ()
    return [at for at, one in fields if any(node.added_symbols or node.target for node in one.type.walk())]
