"""Decodes a batch of JSON records, and writes the valid ones in the format of the reader's schema."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import cache, partial
from itertools import compress, filterfalse
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np

from headrace.schemas.envelope import Positions
from headrace.schemas.format import DecodedGroup, DecodeFindings, GroupDecoder, JsonOptions, RecordSchema
from headrace.schemas.json.records import ConversionNotes, JsonConverter, unknown_paths
from headrace.schemas.model.columns import build, struct_of
from headrace.schemas.model.json_data import cut_times, from_json, parse_object, to_json, unknown_values
from headrace.schemas.model.types import MAX_DEPTH, NO_DEFAULT, Field, FieldError, Type
from headrace.schemas.model.violations import violation_of
from headrace.schemas.stored import ValueRecords

_ABSENT = msgspec.UNSET
#: As `DecodeFindings.cut`.
_CutTimes = dict[int, list[tuple[str, str]]]


class ConvertedColumns(NamedTuple):
    positions: list[int]
    #: The decoded values of each field.
    values: dict[str, list[Any]]
    cut: _CutTimes
    #: By position, the top-level keys that no field takes.
    unknown: dict[int, dict[str, Any]]


class JsonDecoder(GroupDecoder):
    def __init__(self, reader: RecordSchema, prefix: bytes, options: JsonOptions) -> None:
        self._root, self._codec, self._prefix = reader.root, reader.codec(len(prefix)), prefix
        self._converter, self._keep_unknown = JsonConverter(reader.root, options), options.keep_unknown
        self._personal = options.personal
        self._columnar = ColumnarJson(reader.root, self._converter) if _has_fast_path(reader.root) else None

    def decode(
        self, batch: Sequence[bytes], positions: Positions, findings: DecodeFindings
    ) -> list[DecodedGroup]:
        groups, rest = [], positions.tolist()
        if self._columnar and (converted := self._columnar.read(batch, rest)):
            groups += self._write_columns(converted, findings)
            rest = list(filterfalse(findings.encoded.__contains__, rest))
        records: dict[int, Any] = {}
        for position in rest:
            try:
                records[position] = self._convert(parse_object(batch[position]), position, findings)
            except FieldError as error:
                findings.violations[position] = [violation_of("json", error)]
        if records:
            stored = ValueRecords(self._root, list(records.values()))
            groups.append(DecodedGroup(np.array(list(records), np.intp), self._root, stored))
        return groups

    def _write_columns(self, converted: ConvertedColumns, findings: DecodeFindings) -> list[DecodedGroup]:
        """The codec reads them back. What it reads one by one is left to the slow path."""
        positions, values, cut, unknown = converted
        columns = {field.name: build(field.type, values[field.name]) for field in self._root.fields}
        written = self._codec.write_columns(self._prefix, struct_of(columns, len(positions)))
        parts = self._codec.decode(written, np.arange(len(written)), DecodeFindings())
        parts = [part for part in parts if not isinstance(part.stored, ValueRecords)]
        rows = [row for part in parts for row in part.positions.tolist()]
        encoded = findings.encoded
        encoded.update({positions[row]: written[row] for row in rows})
        cut = {at: times for at, times in cut.items() if at in encoded}
        unknown = {at: keys for at, keys in unknown.items() if at in encoded}
        findings.cut.update(cut)
        kept = {at: cut_times(times) for at, times in cut.items()}
        paths = cache(partial(unknown_paths, self._root, personal=self._personal))
        for at, keys in unknown.items():
            findings.unknown[at] = paths(tuple(keys))
            if self._keep_unknown:
                findings.beside[at] = stored = from_json(to_json(keys))
                kept[at] = kept[at] | stored if at in kept else stored
        findings.kept.update(zip(kept, map(to_json, kept.values()), strict=True))
        return [one._replace(positions=np.array(positions)[one.positions], writer=None) for one in parts]

    def _convert(self, document: dict[str, Any], position: int, findings: DecodeFindings) -> Any:
        notes = ConversionNotes()
        record = self._converter.convert(document, notes)
        if notes.violations:
            findings.violations[position] = list(notes.violations.values())
        else:
            findings.encoded[position] = self._prefix + self._codec.write(record)
            kept = cut_times(notes.cut)
            if notes.cut:
                findings.cut[position] = notes.cut
            if notes.unknown and self._keep_unknown:
                kept |= unknown_values(self._root, self._root, record)
                findings.whole[position] = record
            if kept:
                findings.kept[position] = to_json(kept)
        if notes.unknown:
            findings.unknown[position] = tuple(dict.fromkeys(notes.unknown.values()))
        return record


class ColumnarJson:
    """The fast path: converts, a column at a time, the objects with no fault, alias or nested unknown key.

    msgspec checks text, numbers and symbols as it parses; other fields go through `JsonConverter`. A record
    that fails either is left to the slow path, which gives the violations.
    """

    def __init__(self, reader: Type, converter: JsonConverter) -> None:
        self._fields = {f"f{index}": field for index, field in enumerate(reader.fields)}
        self._parse, self._parse_known = self._parser(strict=True), self._parser(strict=False)
        self._names = {field.name for field in reader.fields}
        self._aliases = {alias for field in reader.fields for alias in field.aliases}
        self._converters = {f: converter.compile(f.type) for f in reader.fields if _checked_as(f.type) is Any}

    def _parser(self, strict: bool) -> Callable[[bytes], Any]:
        shape = msgspec.defstruct(
            "Record",
            [_struct_field(slot, field) for slot, field in self._fields.items()],
            rename={slot: field.name for slot, field in self._fields.items()},
            kw_only=True,
            forbid_unknown_fields=strict,
            gc=False,
        )
        return msgspec.json.Decoder(shape, float_hook=Decimal).decode

    def read(self, batch: Sequence[bytes], positions: list[int]) -> ConvertedColumns | None:
        """Those of the records that it can take; None if there are none."""
        taken, documents, unknown = self._parsed(batch, positions)
        if not taken:
            return None
        values = map(list, zip(*map(msgspec.structs.astuple, documents), strict=True))
        columns = {field.name: column for field, column in zip(self._fields.values(), values, strict=True)}
        valid, cut_by_row = [True] * len(taken), _CutTimes()
        for field in self._converters:
            self._convert(field, columns[field.name], valid, cut_by_row)
        cut = {taken[row]: times for row, times in cut_by_row.items() if valid[row]}
        if not all(valid):
            taken = list(compress(taken, valid))
            columns = {name: list(compress(column, valid)) for name, column in columns.items()}
            unknown = {at: unknown[at] for at in taken if at in unknown}
        return ConvertedColumns(taken, columns, cut, unknown) if taken else None

    def _parsed(
        self, batch: Sequence[bytes], positions: list[int]
    ) -> tuple[list[int], list[Any], dict[int, dict[str, Any]]]:
        parse, names, taken, documents, unknown = self._parse, self._names, [], [], {}
        for position in positions:
            try:
                try:
                    document = parse(batch[position])
                except msgspec.ValidationError:
                    document, given = self._parse_known(batch[position]), parse_object(batch[position])
                    keys = {key: given[key] for key in filterfalse(names.__contains__, given)}
                    if not self._aliases.isdisjoint(keys):
                        continue
                    unknown[position] = keys
            except (msgspec.DecodeError, FieldError, UnicodeDecodeError, ArithmeticError, RecursionError):
                continue
            taken.append(position)
            documents.append(document)
        return taken, documents, unknown

    def _convert(self, field: Field, column: list[Any], valid: list[bool], cut: _CutTimes) -> None:
        convert, notes = self._converters[field], ConversionNotes()
        for row, value in enumerate(column):
            column[row] = field.blank if value is _ABSENT else convert(value, notes)
            if notes.cut:
                cut.setdefault(row, []).extend(notes.cut)
                notes.cut.clear()
            if notes.violations or notes.unknown:
                valid[row], notes = False, ConversionNotes()
            elif notes.tried:  # It is keyed by the `id` of values, which the next row's may reuse.
                notes = ConversionNotes()


def _has_fast_path(reader: Type) -> bool:
    """The fast path does not check depth, so it cannot take a type whose values might nest past the limit."""
    return bool(reader.fields) and not any(
        node.kind == "recursion" or sum(map(node.path.count, ".[{")) > MAX_DEPTH // 4
        for node in reader.walk()
    )


def _struct_field(slot: str, field: Field) -> Any:
    checked = _checked_as(field.type)
    if field.default is NO_DEFAULT and not field.type.nullable:
        return slot, checked
    return slot, checked, _ABSENT if checked is Any else field.blank


def _checked_as(node: Type) -> Any:
    """A type under which msgspec takes only what the converter would, with the same result; else Any."""
    if node.kind == "optional" and node.nullable and (inner := _checked_as(node.inner)) is not Any:
        return inner | None
    if node.logical:
        return Any
    if node.kind in ("int", "long"):
        return Annotated[int, msgspec.Meta(ge=node.bounds[0], le=node.bounds[1])]
    if node.kind == "enum" and node.symbols:
        return Literal[node.symbols]
    return {"string": str, "boolean": bool, "double": float}.get(node.kind, Any)
