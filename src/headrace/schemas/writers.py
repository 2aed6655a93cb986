"""Reading the records of one writer's schema as the reader's."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from headrace.schemas.adapters import NotColumnar
from headrace.schemas.arrays import Array
from headrace.schemas.columnar import ColumnarReader
from headrace.schemas.columns import build
from headrace.schemas.framing import Positions
from headrace.schemas.matching import added_paths, widened
from headrace.schemas.reference import ReferenceReader
from headrace.schemas.resolution import resolver
from headrace.schemas.types import Misfit, Type
from headrace.schemas.violation import Violation

#: Fewer records than this are decoded sooner one by one.
COLUMNAR_FROM = 40


class Part(NamedTuple):
    """Some of a batch's records, stored as `type`: the reader's, and any fields that only the writer has."""

    positions: Positions
    type: Type
    records: Array


def violation(rule: str, misfit: Misfit) -> Violation:
    return Violation(rule, misfit.path, f"the {'value' if misfit.path else 'record'} {misfit}")


class Writer:
    def __init__(self, writer: Type, reader: Type, start: int) -> None:
        """`start` is where in each value the record begins. Raises Misfit if none could be resolved."""
        self._type, self._start = widened(writer, reader), start
        self._resolve = resolver(writer, self._type)
        self._reference = ReferenceReader(writer)
        self._columnar = None
        with suppress(NotColumnar):
            self._columnar = ColumnarReader(writer, self._type, start)
        self.unknown = tuple(dict.fromkeys(added_paths(reader, self._type)))

    def read(
        self, batch: Sequence[bytes], positions: Positions, violations: dict[int, list[Violation]]
    ) -> list[Part]:
        """Decodes the records at those positions. Those that it cannot are added to `violations`."""
        parts = []
        if self._columnar and len(positions) >= COLUMNAR_FROM:
            values = batch if len(positions) == len(batch) else [batch[at] for at in positions.tolist()]
            taken, records = self._columnar.read(values)
            parts.append(Part(positions[taken], self._type, records))
            positions = np.delete(positions, taken)
        if len(positions):
            parts.append(self._one_by_one(batch, positions, violations))
        return [part for part in parts if len(part.positions)]

    def _one_by_one(
        self, batch: Sequence[bytes], positions: Positions, violations: dict[int, list[Violation]]
    ) -> Part:
        records: dict[int, Any] = {}
        for position in positions.tolist():
            rule = "decode"
            try:
                written = self._reference.read(batch[position], self._start)
                rule = "wrong_schema"
                records[position] = self._resolve(written)
            except Misfit as misfit:
                violations[position] = [violation(rule, misfit)]
        stored = build(self._type, list(records.values())) if records else None
        return Part(np.array(list(records), np.intp), self._type, stored)
