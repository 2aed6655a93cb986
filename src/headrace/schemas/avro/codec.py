"""Reading the records of one writer's schema as the reader's."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from headrace.schemas.avro.columnar import ColumnarReader, NotColumnar
from headrace.schemas.avro.encoding import encoder
from headrace.schemas.avro.reference import ReferenceReader
from headrace.schemas.envelope import Positions
from headrace.schemas.model.columns import Array, build
from headrace.schemas.model.json_data import to_json, unknown_values
from headrace.schemas.model.resolution import added_paths, matched, resolver, widened
from headrace.schemas.model.types import FieldError, Type
from headrace.schemas.model.violations import Violation

#: Fewer records than this are decoded sooner one by one.
COLUMNAR_FROM = 40


class DecodedGroup(NamedTuple):
    """Some of a batch's records, stored as `type`: the reader's, and any fields that only the writer has."""

    positions: Positions
    type: Type
    records: Array
    #: None for JSON.
    writer: Type | None = None
    #: Whether they leave under the reader's schema though they came as Avro.
    rewritten: bool = False


@dataclass(frozen=True, kw_only=True)
class DecodeFindings:
    """What decoding finds beside the columns. Each member is by position in the batch."""

    #: A JSON object with misfit fields also has a row, in which those fields are null.
    violations: dict[int, list[Violation]] = field(default_factory=dict)
    #: The framed Avro that leaves in a record's place: for JSON that fits, and Avro that is rewritten.
    encoded: dict[int, bytes] = field(default_factory=dict)
    #: The paths that a record has and the reader lacks. A JSON key that may be personal is `*`.
    unknown: dict[int, tuple[str, ...]] = field(default_factory=dict)
    #: What `encoded` has no place for, as `schemas.unknown` lays it out.
    kept: dict[int, bytes] = field(default_factory=dict, repr=False)
    #: The path and text of each JSON time that is finer than its field's unit. `kept` holds them too.
    cut: dict[int, list[tuple[str, str]]] = field(default_factory=dict, repr=False)
    #: For fingerprints: a record with its unknown JSON keys, and anything else that tells it from another.
    whole: dict[int, Any] = field(default_factory=dict, repr=False)
    marks: dict[int, bytes] = field(default_factory=dict, repr=False)


def violation(rule: str, error: FieldError) -> Violation:
    return Violation(rule, error.path, f"the {'value' if error.path else 'record'} {error}")


class AvroCodec:
    def __init__(self, writer: Type, reader: Type, start: int, prefix: bytes | None = None) -> None:
        """`start` is where in each value the record begins. Raises Misfit if none could be resolved.

        With the reader's `prefix`, it rewrites records that a stock reader would get other numbers from.
        """
        self._writer, self._reader, self._start = writer, reader, start
        self._type = widened(writer, reader)
        self._resolve = resolver(writer, self._type)
        self._reference = ReferenceReader(writer)
        pairs = list(matched(writer, reader))
        self._prefix = prefix if any(_other_unit(*pair) for pair in pairs) else None
        if self._prefix:
            self._narrow, self._encode = resolver(writer, reader), encoder(reader)
        takes = Counter(read for written, read in pairs if written.name)
        #: Named types that the reader takes as one, so that only the written value tells them apart.
        self._merged = {written for written, read in pairs if takes[read] > 1}
        self._columnar = None
        with suppress(NotColumnar):
            self._columnar = ColumnarReader(writer, self._type, start)
        self.unknown = tuple(dict.fromkeys(added_paths(reader, self._type)))

    def read(self, batch: Sequence[bytes], positions: Positions, found: DecodeFindings) -> list[DecodedGroup]:
        """Decodes the records at those positions. Those that it cannot get a violation."""
        parts = []
        if self._columnar and len(positions) >= COLUMNAR_FROM:
            values = batch if len(positions) == len(batch) else [batch[at] for at in positions.tolist()]
            taken, records = self._columnar.read(values)
            parts.append(DecodedGroup(positions[taken], self._type, records, self._writer))
            positions = np.delete(positions, taken)
        if len(positions):
            parts.append(self._one_by_one(batch, positions, found))
        return [part for part in parts if len(part.positions)]

    def _one_by_one(
        self, batch: Sequence[bytes], positions: Positions, found: DecodeFindings
    ) -> DecodedGroup:
        records: dict[int, Any] = {}
        for position in positions.tolist():
            rule = "decode"
            try:
                written = self._reference.read(batch[position], self._start)
                rule = "wrong_schema"
                records[position] = self._resolve(written)
            except FieldError as error:
                found.violations[position] = [violation(rule, error)]
                continue
            if self._merged and (names := " ".join(_branches(self._writer, written, self._merged))):
                found.marks[position] = names.encode()
            if self._prefix:
                found.encoded[position] = self._prefix + self._encode(self._narrow(written))
                if kept := unknown_values(self._reader, self._type, records[position]):
                    found.kept[position] = to_json(kept)
        stored = build(self._type, list(records.values())) if records else None
        return DecodedGroup(
            np.array(list(records), np.intp), self._type, stored, self._writer, bool(self._prefix)
        )


def _other_unit(written: Type, read: Type) -> bool:
    """Avro's own resolution ignores logical types, and gives a number as it was stored."""
    return bool(written.logical and read.logical) and (written.scale, written.ticks) != (
        read.scale,
        read.ticks,
    )


def _branches(node: Type, value: Any, among: set[Type]) -> Iterator[str]:
    """The names of those of the types that a value holds, in order."""
    if value is None:
        return
    if node in among:
        yield node.name
    match node.kind:
        case "optional" | "recursion":
            yield from _branches(node.inner, value, among)
        case "union":
            yield from _branches(node.members[value[0]], value[1], among)
        case "array" | "map":
            for item in value if node.kind == "array" else map(value.get, sorted(value)):
                yield from _branches(node.inner, item, among)
        case "record":
            for each in node.fields:
                yield from _branches(each.type, value[each.name], among)
