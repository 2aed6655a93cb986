"""Protobuf's `Codec`. Kernels turn records into Avro rows and back, and Avro's codec does the rest."""

import struct
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.kernels import Int64s, Table
from headrace.schemas.avro.format import AVRO
from headrace.schemas.avro.from_json import split
from headrace.schemas.envelope import PackedValues, Positions
from headrace.schemas.format import Codec, DecodedGroup, DecodeFindings, RecordSchema
from headrace.schemas.forms import FormOptions, UnknownForms
from headrace.schemas.model.columns import Array
from headrace.schemas.model.types import FieldError, Type, child_path, within
from headrace.schemas.model.violations import violation_of
from headrace.schemas.protobuf import to_rows as t
from headrace.schemas.protobuf import wire as w
from headrace.schemas.protobuf.messages import descriptor_of, parsed, record_reader, varint
from headrace.schemas.protobuf.rows import KernelOutput, each_once, read_rows, write_rows
from headrace.schemas.protobuf.steps import FieldTable
from headrace.schemas.stored import StoredRecords

field_table = lru_cache(64)(FieldTable)


def as_avro(schema: RecordSchema, root: Type) -> RecordSchema:
    """The schema of rows of that type."""
    return RecordSchema(AVRO, schema.text, schema.name, root, None)


class ProtobufCodec(Codec):
    def __init__(self, writer: RecordSchema, reader: RecordSchema, start: int) -> None:
        self._reader, self._start, self._table = reader, start, field_table(writer, reader)
        self._stored = stored = as_avro(reader, self._table.stored)
        self._rows = stored.codec()

    def decode(
        self, batch: Sequence[bytes], positions: Positions, findings: DecodeFindings
    ) -> list[DecodedGroup]:
        rows, extras = self._read(batch, positions)
        faults, found = rows.results[1:, w.FAULT], DecodeFindings()
        for job, error in rows.errors().items():
            found.violations[job] = [
                violation_of("wrong_schema" if faults[job] == w.MISREAD else "decode", error)
            ]
        parts = self._rows.decode(rows.packed(), np.flatnonzero(faults == 0), found)
        findings.violations.update({positions.item(job): each for job, each in found.violations.items()})
        if len(extras):
            ends = rows.results[:, w.EXTRAS_END]
            jobs, paths = self._unknown(extras, ends, found.violations)
            findings.unknown.update(zip(positions[jobs].tolist(), paths, strict=True))
            parts = [one._replace(stored=_ExtendedRecords(one, self._table, extras, ends)) for one in parts]
        return [part._replace(positions=positions[part.positions]) for part in parts]

    def faults(self, batch: Sequence[bytes], positions: Positions) -> dict[int, FieldError]:
        rows, _ = self._read(batch, positions)
        errors = rows.errors() | self._rows.faults(
            rows.packed(), np.flatnonzero(rows.results[1:, w.FAULT] == 0)
        )
        return {positions.item(job): error for job, error in sorted(errors.items())}

    def read_all(self, values: Sequence[bytes]) -> list[Any]:
        rows, _ = self._read(values, np.arange(len(values)))
        return self._narrowing.read_all(_checked(rows).packed())

    def to_python(self, value: bytes) -> Any:
        return self._to_python(value[self._start :])

    def write(self, record: Any) -> bytes:
        """Raises FieldError for what the type model allows and Protobuf does not."""
        return bytes(_checked(write_rows(self._own_table, [self._own.write(record)], b""))[0])

    def write_columns(self, prefix: bytes, records: Array, stored: Type | None = None) -> list[bytes]:
        """A row that Protobuf cannot hold becomes a value that no parser takes, and that names the field."""
        table = self._own_table
        written = list(out := write_rows(table, self._own.write_columns(b"", records, stored), prefix))
        for job, _, step in out.faults():
            written[job] = prefix + varint(table.numbers[step] << 3 | w.NO_WIRE_TYPE)
        return written

    def _read(self, batch: Sequence[bytes], positions: Positions) -> tuple[KernelOutput, Table]:
        rows, extras = read_rows(self._table, PackedValues.of(batch), positions, self._start)
        if self._table.has_extensions:
            results, message = rows.results[1:], descriptor_of(self._reader)
            jobs = np.flatnonzero((results[:, w.UNDECLARED] > 0) & (results[:, w.FAULT] == 0))
            bad = [parsed(message, batch[at][self._start :]) is None for at in positions[jobs].tolist()]
            results[jobs[bad], w.FAULT] = w.BAD_EXTENSION
        return rows, extras

    def _unknown(self, extras: Table, ends: Int64s, invalid: Collection[int]) -> tuple[Positions, list[Any]]:
        """The jobs with unknown fields, and their paths."""
        listed, paths = extras[:, t.NUMBER] != t.DETAIL, self._table.paths
        if not listed.any():
            return np.empty(0, np.intp), []
        ends = np.concatenate([[0], listed.cumsum()])[ends]
        jobs = np.setdiff1d(np.flatnonzero(np.diff(ends)), list(invalid), assume_unique=True)

        def named(pairs: bytes) -> tuple[str, ...]:
            found = set(struct.iter_unpack("<qq", pairs))
            return tuple(sorted({_unknown_path(paths[step], number) for step, number in found}))

        pairs = np.ascontiguousarray(extras[listed, : t.HASH])
        return jobs, each_once(split(pairs.view(np.uint8), 16 * ends).take(jobs), named)

    # Most codecs are used in only one way, so each of these is built at its first use.

    @cached_property
    def _own(self) -> Codec:
        return as_avro(self._reader, self._reader.root).codec()

    @cached_property
    def _own_table(self) -> FieldTable:
        return field_table(self._reader, self._reader)

    @cached_property
    def _narrowing(self) -> Codec:
        return AVRO.codec(self._stored, as_avro(self._reader, self._reader.root))

    @cached_property
    def _to_python(self) -> Callable[[bytes], Any]:
        return record_reader(self._reader)


class _ExtendedRecords(StoredRecords):
    """Records whose extras count in their digests."""

    def __init__(self, part: DecodedGroup, table: FieldTable, extras: Table, ends: Int64s) -> None:
        super().__init__(part.type, len(part.positions))
        self._part, self._table, self._extras, self._ends = part, table, extras, ends

    @property
    def taken(self) -> Collection[str]:
        return self._part.stored.taken

    def fields(self, names: Collection[str], always: bool = True) -> list[Array]:
        return self._part.stored.fields(names, always)

    def digests(self, options: FormOptions, unknown: UnknownForms | None = None) -> NDArray[np.uint64]:
        hashes = self._extras[:, t.HASH] * _counted(self._table, options.ignore)[self._extras[:, t.STEP]]
        return self._part.stored.digests(options, unknown) ^ self._sums(hashes).view(np.uint64)

    def inexact(self, name: str) -> NDArray[np.bool_]:
        inside = ~_counted(self._table, frozenset([name]))[self._extras[:, t.STEP]]
        return self._sums(inside & (self._extras[:, t.NUMBER] == t.DETAIL)) > 0

    def _sums(self, numbers: NDArray[Any]) -> Int64s:
        """For each record, from a number for each extra."""
        return np.diff(np.concatenate([[0], numbers.cumsum()])[self._ends])[self._part.positions]

    def _columns(self, names: frozenset[str]) -> dict[str, Array]:
        return dict(zip(names, self.fields(names), strict=True))


def _unknown_path(path: str, number: int) -> str:
    if number == t.ADDED:
        return path.removesuffix("[]")
    return child_path(path, "#partial" if number == t.PARTIAL else f"#{number}")


@lru_cache(256)
def _counted(table: FieldTable, ignore: frozenset[str]) -> NDArray[np.bool_]:
    return np.array([not any(within(path, ignored) for ignored in ignore) for path in table.paths])


def _checked(output: KernelOutput) -> KernelOutput:
    for error in output.errors().values():
        raise error
    return output


def write_pairs(prefix: bytes, pairs: Iterable[tuple[bytes, bytes, float]]) -> list[bytes]:
    """`left`, `right` and `distance_m` are the fields 1 to 3."""
    size, pack = lru_cache(1024)(varint), struct.Struct("<d").pack
    return [
        b"%b\x0a%b%b\x12%b%b\x19%b" % (prefix, size(len(left)), left, size(len(right)), right, pack(distance))
        for left, right, distance in pairs
    ]
