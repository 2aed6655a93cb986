"""Runs the two kernels between Protobuf records and Avro rows, and holds what they give."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from headrace.core.kernels import Bytes, Table
from headrace.schemas.avro.from_json import listed, split
from headrace.schemas.envelope import PackedValues, Positions
from headrace.schemas.model.columns import Array
from headrace.schemas.model.types import FieldError
from headrace.schemas.protobuf import to_rows as t
from headrace.schemas.protobuf import wire as w
from headrace.schemas.protobuf.from_rows import from_rows
from headrace.schemas.protobuf.steps import FieldTable


class KernelOutput(Sequence[bytes]):
    """A kernel's output for each *job*, which is the index of a record among those that it was given."""

    def __init__(self, table: FieldTable, data: Bytes, results: Table) -> None:
        self._table, self.data, self.results = table, data, results
        self.ends = np.ascontiguousarray(results[:, w.END])

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, job: Any) -> Any:
        return self.data[self.ends[job] : self.ends[job + 1]].tobytes()

    def __iter__(self) -> Iterator[bytes]:
        return iter(listed(split(self.data, self.ends)))

    def faults(self) -> Iterator[tuple[int, int, int]]:
        """The job, fault and step of each record that failed."""
        jobs = np.flatnonzero(self.results[1:, w.FAULT])
        return zip(jobs.tolist(), *self.results[jobs + 1].T[[w.FAULT, w.STEP]].tolist(), strict=True)

    def errors(self) -> dict[int, FieldError]:
        if not np.count_nonzero(self.results[:, w.FAULT]):
            return {}
        error = cache(lambda fault, step: FieldError(self._table.paths[step], w.MESSAGES[fault]))
        return {job: error(fault, step) for job, fault, step in self.faults()}

    def packed(self) -> PackedValues:
        values = PackedValues(self)
        values.data, values.offsets = self.data, self.ends
        return values


def read_rows(
    table: FieldTable, values: PackedValues, positions: Positions, start: int
) -> tuple[KernelOutput, Table]:
    """The rows, and their extras."""
    spans = spans_of(values, positions, start)
    sizes = spans[:, 1] - spans[:, 0]
    cells = np.empty(t.most_cells(int(sizes.max(initial=0))) + 3 * table.widest, np.int64)
    cells[: table.widest] = 0
    memory = cells, table.widest, np.empty(t.STACK_SHAPE, np.int64), np.empty(t.COUNTERS, np.int64)
    out = np.empty(sizes.sum() * 5 // 4 + 16 * len(spans) + 2**12, np.uint8)
    job, count = 0, len(spans)
    extras, results = np.empty((count + 64, 3), np.int64), np.zeros((count + 1, w.RESULT_SIZE), np.int64)
    while (job := t.to_rows(values.data, spans, job, table.tables, out, results, extras, memory)) < count:
        out, extras = _doubled(out, results[job, w.END]), _doubled(extras, results[job, w.EXTRAS_END])
    return KernelOutput(table, out, results), extras[: results[-1, w.EXTRAS_END]]


def write_rows(table: FieldTable, rows: Sequence[bytes], prefix: bytes) -> KernelOutput:
    values, results = PackedValues(rows), np.zeros((len(rows) + 1, w.RESULT_SIZE), np.int64)
    data, offsets = values.data, values.offsets if len(rows) != 1 else np.array([0, len(rows[0])])
    given, job = (results, np.frombuffer(prefix, np.uint8), np.empty(t.STACK_SHAPE, np.int64)), 0
    out = np.empty(2 * len(data) + len(prefix) * len(rows), np.uint8)
    while (job := from_rows(data, offsets, job, table.tables, out, *given)) < len(rows):
        out = _doubled(out, results[job, w.END])
    return KernelOutput(table, out, results)


def each_once(column: Array, convert: Callable[[bytes], Any]) -> list[Any]:
    """Converts each distinct value of a column once."""
    coded = column.dictionary_encode()
    found = np.fromiter(map(convert, coded.dictionary.to_pylist()), object)
    return list(found[coded.indices.to_numpy()].tolist())


def spans_of(values: PackedValues, positions: Positions, start: int) -> Table:
    spans = np.empty((len(positions), 2), np.int64)
    spans[:, 1] = ends = values.offsets[1:][positions]
    spans[:, 0] = np.minimum(values.offsets[positions] + start, ends)
    return spans


def _doubled(array: Any, used: int) -> Any:
    larger = np.empty((2 * len(array), *array.shape[1:]), array.dtype)
    larger[:used] = array[:used]
    return larger
