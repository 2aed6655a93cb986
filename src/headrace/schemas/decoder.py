"""A batch of Kafka values as a frame of the reader's columns, and a reason for each that has no row."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import filterfalse
from typing import Any
from uuid import UUID

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from headrace.schemas.adapters import NotColumnar
from headrace.schemas.avro import AvroSchema
from headrace.schemas.columns import build, to_frame, visible
from headrace.schemas.digests import digests
from headrace.schemas.encoding import encoder
from headrace.schemas.framing import Framing, Headers, Positions, Sorted, frame, sort_batch
from headrace.schemas.json_columnar import ColumnarJson
from headrace.schemas.json_records import JsonConverter, Notes
from headrace.schemas.json_text import parse_object
from headrace.schemas.types import Misfit
from headrace.schemas.violation import UnknownSchema, Violation
from headrace.schemas.writers import Part, Writer, violation


@dataclass(frozen=True)
class Decoded:
    #: The positions in the batch that have a row in `frame`, ascending.
    rows: Positions
    frame: pl.DataFrame
    #: By position. A JSON object with misfit fields also has a row, in which those fields are null.
    violations: dict[int, list[Violation]]
    #: By position: a JSON record that fits, as framed Avro.
    encoded: dict[int, bytes]
    #: By position: the paths that a record has and the reader lacks. A personal JSON key is `*`.
    unknown: dict[int, tuple[str, ...]]
    #: The registered schemas that decoded Avro records were written with.
    writers: frozenset[int | UUID]
    _parts: Sequence[Part] = field(default=(), repr=False)

    def fingerprints(self, ignore: Collection[str] = ()) -> NDArray[np.uint64]:
        """A digest of each row's values, less those at the `ignore` paths. Safe to store."""
        result = np.empty(self.rows[-1] + 1 if len(self.rows) else 0, np.uint64)
        for part in self._parts:
            result[part.positions] = digests(part.type, part.records, ignore)
        return result[self.rows]

    def placed(self, positions: Sequence[int]) -> "Decoded":
        """For some records of a larger batch, which stand at these ascending positions in it."""
        at = np.array(positions, np.intp)
        return replace(
            self,
            rows=at[self.rows],
            violations={positions[index]: found for index, found in self.violations.items()},
            encoded={positions[index]: value for index, value in self.encoded.items()},
            unknown={positions[index]: paths for index, paths in self.unknown.items()},
            _parts=[part._replace(positions=at[part.positions]) for part in self._parts],
        )

    def merged(self, other: "Decoded") -> "Decoded":
        """With other records of the same batch, under the same reader."""
        rows = np.concatenate([self.rows, other.rows])
        order = np.argsort(rows)
        return Decoded(
            rows[order],
            pl.concat([self.frame, other.frame])[order],
            self.violations | other.violations,
            self.encoded | other.encoded,
            self.unknown | other.unknown,
            self.writers | other.writers,
            [*self._parts, *other._parts],
        )


@dataclass
class _Found:
    parts: list[Part] = field(default_factory=list)
    violations: dict[int, list[Violation]] = field(default_factory=dict)
    encoded: dict[int, bytes] = field(default_factory=dict)
    unknown: dict[int, tuple[str, ...]] = field(default_factory=dict)
    writers: set[int | UUID] = field(default_factory=set)


class Decoder:
    def __init__(
        self,
        reader: AvroSchema,
        reader_id: int,
        lookup: Callable[[int | UUID], AvroSchema],
        *,
        always_json: bool = False,
        timezones: Mapping[str, str] = {},
        personal: Collection[str] = (),
    ) -> None:
        self._reader, self._lookup, self._always_json = reader, lookup, always_json
        self._json = JsonConverter(reader.root, timezones, personal)
        self._prefix, self._encode = frame(reader_id, b""), encoder(reader.root)
        self._writers: dict[Framing, Writer | Violation] = {}

    def decode(self, values: Sequence[bytes], headers: Sequence[Headers]) -> Decoded:
        """Raises only what `lookup` does on an outage. No record's result depends on another record."""
        batch = Sorted([], list(range(len(values))), {}) if self._always_json else sort_batch(values, headers)
        found = _Found(violations={at: [Violation("framing", "", why)] for at, why in batch.unframed.items()})
        for framing, positions in batch.avro:
            self._read_avro(framing, values, positions, found)
        self._read_json(values, batch.json, found)
        rows, records = self._in_order(found.parts)
        writers = frozenset(found.writers)
        return Decoded(rows, records, found.violations, found.encoded, found.unknown, writers, found.parts)

    def decode_among(
        self, values: Sequence[bytes], headers: Sequence[Headers], positions: Sequence[int]
    ) -> Decoded:
        """Only the records at these ascending positions."""
        return self.decode([values[at] for at in positions], [headers[at] for at in positions]).placed(
            positions
        )

    def _read_avro(
        self, framing: Framing, values: Sequence[bytes], positions: Positions, found: _Found
    ) -> None:
        writer = self._writer(framing)
        if isinstance(writer, Violation):
            found.violations |= {position: [writer] for position in positions.tolist()}
            return
        for part in writer.read(values, positions, found.violations):
            found.parts.append(part)
            found.writers.add(framing.ref)
            if writer.unknown:
                found.unknown |= dict.fromkeys(part.positions.tolist(), writer.unknown)

    def _writer(self, framing: Framing) -> Writer | Violation:
        if framing not in self._writers:
            try:
                self._writers[framing] = Writer(
                    self._lookup(framing.ref).root, self._reader.root, framing.start
                )
            except UnknownSchema as error:
                return Violation(error.rule, "", str(error))
            except Misfit as misfit:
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
            found.parts.append(Part(np.array(sure.positions, np.intp), self._reader.root, sure.records))
            found.encoded.update(zip(sure.positions, sure.values, strict=True))
            positions = list(filterfalse(found.encoded.__contains__, positions))
        records: dict[int, Any] = {}
        for position in positions:
            try:
                records[position] = self._convert(parse_object(values[position]), position, found)
            except Misfit as misfit:
                found.violations[position] = [violation("json", misfit)]
        if records:
            root = self._reader.root
            found.parts.append(
                Part(np.array(list(records), np.intp), root, build(root, list(records.values())))
            )

    def _convert(self, document: dict[str, Any], position: int, found: _Found) -> Any:
        notes = Notes()
        record = self._json.convert(document, notes)
        if notes.violations:
            found.violations[position] = list(notes.violations.values())
        else:
            found.encoded[position] = self._prefix + self._encode(record)
        if notes.unknown:
            found.unknown[position] = tuple(dict.fromkeys(notes.unknown.values()))
        return record

    def _in_order(self, parts: list[Part]) -> tuple[Positions, pl.DataFrame]:
        if not parts:
            return np.empty(0, np.intp), self._reader.empty_frame.clone()
        columns = [visible(self._reader.root, part.type, part.records) for part in parts]
        if len(parts) == 1:
            return parts[0].positions, to_frame(columns[0])
        positions = np.concatenate([part.positions for part in parts])
        order = np.argsort(positions, kind="stable")
        return positions[order], to_frame(pa.concat_arrays(columns).take(order))
