"""Avro's `Codec`. The kernel checks every record, and reads nearly all into columns."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, partial
from itertools import chain, filterfalse
from typing import Any

import numpy as np

from headrace.schemas.avro.columnar import ColumnarReader, RereadValues
from headrace.schemas.avro.encoding import Encode, describe, encoder
from headrace.schemas.avro.unions import tag_of
from headrace.schemas.avro.values import read_record
from headrace.schemas.envelope import PackedValues, Positions
from headrace.schemas.format import Codec, DecodedGroup, DecodeFindings, RecordSchema
from headrace.schemas.model.columns import Array
from headrace.schemas.model.json_data import to_json, unknown_values
from headrace.schemas.model.resolution import Convert, added_paths, matched, resolver, widened
from headrace.schemas.model.serializer import Serializer
from headrace.schemas.model.types import FieldError, Type
from headrace.schemas.model.violations import violation_of
from headrace.schemas.stored import ValueRecords

#: A name or symbol of the writer's that is written out again for each item may have this many characters.
_LONGEST_NAME = 255


class AvroCodec(Codec):
    def __init__(
        self, writer: RecordSchema, reader: RecordSchema, start: int, rewrite_prefix: bytes | None
    ) -> None:
        self._writer, self._reader, self._parsed = writer.root, reader.root, reader.parsed
        self._start, self._tag = start + len(tag_of(writer)), tag_of(reader)
        self._wide = widened(writer.root, reader.root)
        pairs = list(matched(writer.root, reader.root))
        self._rewrite_prefix = rewrite_prefix if any(_other_unit(*pair) for pair in pairs) else None
        takes = Counter(read for written, read in pairs if written.name)
        #: The writer's named types that resolve to one type of the reader, so the columns cannot tell which.
        self._merged = {written for written, read in pairs if takes[read] > 1}
        self._columnar = ColumnarReader(writer.root, self._wide, self._start, self._merged)
        self._unknown = tuple(dict.fromkeys(added_paths(reader.root, self._wide)))
        adds_symbols = any(node.added_symbols for node in self._wide.walk())
        self._has_more = bool(self._unknown) or adds_symbols
        repeats_names = self._rewrite_prefix or self._merged or adds_symbols
        if repeats_names and _long_names(writer.root) - _long_names(reader.root):
            raise FieldError("", f"has a name of over {_LONGEST_NAME} characters that the reader lacks")

    def decode(
        self, batch: Sequence[bytes], positions: Positions, findings: DecodeFindings
    ) -> list[DecodedGroup]:
        values = PackedValues.of(batch)
        found = [self._columnar.read(values, positions)]
        if len(taken := found[0][0]) < len(positions):
            rest = self._one_by_one(values, np.setdiff1d(positions, taken, assume_unique=True), findings)
            stored = ValueRecords(self._wide, RereadValues(self._columnar, values, rest))
            found.append((np.array(rest, np.intp), stored))
        prefix = self._rewrite_prefix
        parts = [
            DecodedGroup(at, self._wide, one, self._writer, bool(prefix)) for at, one in found if len(at)
        ]
        for part in parts:
            if self._unknown:
                findings.unknown.update(dict.fromkeys(part.positions.tolist(), self._unknown))
            if prefix:
                written = self.write_columns(prefix, part.records, self._wide)
                findings.encoded.update(zip(part.positions.tolist(), written, strict=True))
            if prefix and self._has_more:
                for at, record in zip(part.positions.tolist(), part.stored.values(), strict=True):
                    if kept := unknown_values(self._reader, self._wide, record):
                        findings.kept[at] = to_json(kept)
        return parts

    def faults(self, batch: Sequence[bytes], positions: Positions) -> dict[int, FieldError]:
        return self._columnar.faults(batch, positions)

    def read_all(self, values: Sequence[bytes]) -> list[Any]:
        for error in self.faults(values, np.arange(len(values))).values():
            raise error
        return list(map(self._to_reader, map(self._columnar.value, values)))

    def to_python(self, value: bytes) -> Any:
        return read_record(self._parsed, value[self._start :])

    def write(self, record: Any) -> bytes:
        return self._tag + self._encode(record)

    def write_columns(self, prefix: bytes, records: Array, stored: Type | None = None) -> list[bytes]:
        out = Serializer()
        out.constant(prefix + self._tag)
        describe(out, self._reader, stored or self._reader, records)
        return list(out.rows(len(records)))

    def _one_by_one(self, batch: PackedValues, rest: Positions, findings: DecodeFindings) -> list[int]:
        """Those that are valid, though the kernel has no columns for them."""
        valid, faults = [], self.faults(batch, rest)
        violation = cache(partial(violation_of, "decode"))
        findings.violations.update({at: [violation(error)] for at, error in faults.items()})
        for position in filterfalse(faults.__contains__, rest.tolist()):
            try:
                self._columnar.resolve(written := self._columnar.value(batch[position]))
            except FieldError as error:
                findings.violations[position] = [violation_of("wrong_schema", error)]
                continue
            valid.append(position)
            if self._merged and (names := " ".join(_type_names(self._writer, written, self._merged))):
                findings.marks[position] = names.encode()
        return valid

    # Most codecs are used in only one way, so each of these is built at its first use.

    @cached_property
    def _to_reader(self) -> Convert:
        return resolver(self._writer, self._reader)

    @cached_property
    def _encode(self) -> Encode:
        return encoder(self._reader)


def _other_unit(written: Type, read: Type) -> bool:
    """Whether a stock reader would get a wrong number: Avro's own resolution ignores logical types."""
    units = {(each.scale, each.ticks) for each in (written, read)}
    return bool(written.logical and read.logical) and len(units) > 1


def _long_names(root: Type) -> set[str]:
    names = ((node.name, *node.symbols, *(each.name for each in node.fields)) for node in root.walk())
    return {name for name in chain.from_iterable(names) if len(name) > _LONGEST_NAME}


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
