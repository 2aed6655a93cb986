"""Reads many records of one writer with the kernel in `avro.walk`: checks, stored columns and digests.

A batch's one pass takes out what earlier batches were asked for. Anything else costs a further pass.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import cache, cached_property, lru_cache
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from headrace.core.kernels import Bytes, Int64s, Table
from headrace.schemas.avro import faults
from headrace.schemas.avro import walk as w
from headrace.schemas.avro.column_writer import NO_COLUMN, POOL, ROOM, USED
from headrace.schemas.avro.steps import StepTable
from headrace.schemas.avro.values import value_reader
from headrace.schemas.envelope import PackedValues, Positions
from headrace.schemas.forms import FormOptions, UnknownForms
from headrace.schemas.model.columns import BINARY, Array
from headrace.schemas.model.form_writer import UnknownKeys, key_table
from headrace.schemas.model.resolution import resolver
from headrace.schemas.model.types import FieldError, Type
from headrace.schemas.stored import StoredRecords, ValueRecords

#: The room for one record's form. It grows when a valid record needs more.
_LEAST_FORM_BYTES, _MOST_FORM_BYTES = 2**18, 2**25
#: Columns that seem to need more than this for each byte are measured before they get room.
_MOST_EXPANSION = 32
_NO_KEYS = key_table(np.empty(0, np.int64), 0, 0, [])


class ColumnarReader:
    def __init__(self, writer: Type, stored: Type, start: int, left_out: Collection[Type] = ()) -> None:
        """`start` is where in each value the record begins. It takes none that holds a `left_out` type.

        Raises FieldError if no record can be resolved.
        """
        self._writer, self.stored, self._start = writer, stored, start
        #: From a decoded value of the writer's type to one of the stored type.
        self.resolve = resolver(writer, stored)
        self._table = lru_cache(8)(lambda names, options: StepTable(writer, stored, names, options, left_out))
        #: The fields that the next batch's first pass takes out, by whether all later ones do too.
        self.names = dict.fromkeys((True, False), frozenset[str]())
        #: For the digests that the last batch was asked for first.
        self.options: FormOptions | None = None
        #: For some fields, what each of their columns took for a byte of the last batch.
        self._shares: tuple[frozenset[str], Any] = frozenset(), 0
        self._form_bytes = _LEAST_FORM_BYTES

    def read(self, values: Sequence[bytes], positions: Positions) -> tuple[Positions, StoredRecords]:
        """Those of the positions that it took, and their records. `faults` tells which others are valid."""
        values, names, options = PackedValues.of(values), self.names[True] | self.names[False], self.options
        self.names[False], self.options = frozenset(), None
        taken, fields, digests = self.walk(values, positions, names, options)
        positions = positions[taken]
        return positions, _WalkedRecords(self, values, positions, fields, {options: digests})

    def faults(self, values: Sequence[bytes], positions: Positions) -> dict[int, FieldError]:
        """What is wrong with each of these values that is not a record of the writer's schema."""
        values = PackedValues.of(values)
        jobs = self._jobs(values, positions, self._checks)
        self._run(self._checks, values, jobs, 0)
        bad = jobs[:, w.ENTRY] < 0
        errors = map(cache(self._error), *jobs[bad].T[[w.BEGIN, w.ENTRY, w.END]].tolist())
        return dict(zip(positions[bad].tolist(), errors, strict=True))

    def value(self, value: bytes) -> Any:
        """A record that has no fault, as a decoded value of the writer's type."""
        return self._value(value[self._start :])

    def walk(
        self,
        values: PackedValues,
        positions: Positions,
        names: frozenset[str],
        options: FormOptions | None,
        unknown: UnknownForms | None = None,
    ) -> tuple[NDArray[np.bool_], dict[str, Array], NDArray[np.uint64]]:
        """Which of the records it took; and of those, the columns, and with `options` the digests."""
        table, keys = self._table(names, options), _NO_KEYS
        jobs = self._jobs(values, positions, table)
        if unknown:
            keys = key_table(jobs[unknown.rows, w.END] - unknown.tails, *unknown[2:])
        size = max(1, int(jobs[:, w.BYTES].sum()))
        room = self._guess(table, names, size)
        columns, output, digests = self._run(table, values, jobs, room, options is not None, keys)
        if not (taken := jobs[:, w.ENTRY] >= 0).all():
            large = positions[jobs[:, w.ENTRY] == faults.NO_ROOM]
            may_grow = unknown or self._form_bytes < _MOST_FORM_BYTES
            if len(large) and may_grow and len(self.faults(values, large)) < len(large):
                self._form_bytes *= 2
                return self.walk(values, positions, names, options, unknown)
            digests = digests if options is None else digests[taken]
        if not names or not taken.any():
            return taken, {}, digests
        filled = columns[NO_COLUMN, ROOM]
        if not (filled and taken.all()):
            table = self._table(names, None)
            jobs = self._jobs(values, positions[taken], table)
            if not filled and (table.columns.pool.children or not taken.all()):
                columns = self._run(table, values, jobs, 0)[0]  # A bad record may have claimed any amount.
            columns, output, _ = self._run(table, values, jobs, columns[:, USED])
        self._shares = names, columns[:, USED] / size
        return taken, table.columns.arrays(columns, output), digests

    @cached_property
    def _checks(self) -> StepTable:
        return StepTable(self._writer)

    @cached_property
    def _value(self) -> Any:
        return value_reader(self._writer)

    def _error(self, step: int, fault: int, left: int) -> FieldError:
        return faults.error(fault, self._checks.nodes[step], left)

    def _jobs(self, values: PackedValues, positions: Positions, table: StepTable) -> Table:
        jobs = np.empty((len(positions), 4), np.int64)
        jobs[:, w.END] = ends = values.offsets[1:][positions]
        jobs[:, w.BEGIN] = begins = np.minimum(values.offsets[positions] + self._start, ends)
        jobs[:, w.ENTRY], jobs[:, w.BYTES] = table.entry, ends - begins
        return jobs

    def _guess(self, table: StepTable, names: frozenset[str], size: int) -> Int64s | int:
        """The room that each column will need. Too little costs a second pass."""
        if self._shares[0] != names or not names:
            return 0
        room: Int64s = (self._shares[1] * (1.25 * size)).astype(np.int64) + (64 + size // 1024)
        return room if table.columns.buffer_sizes(room).sum() < _MOST_EXPANSION * size + 2**20 else 0

    def _run(
        self,
        table: StepTable,
        values: PackedValues,
        jobs: Table,
        room: Int64s | int,
        hashes: bool = False,
        keys: UnknownKeys = _NO_KEYS,
    ) -> tuple[Table, Bytes, NDArray[np.uint64]]:
        """One pass: the table of columns, their buffer, and the digests. It marks the jobs that fail."""
        count, (columns, output) = len(jobs), table.columns.lay_out(room, len(jobs))
        if table.columns.pool.children:
            jobs, given = np.concatenate([jobs, np.empty((columns[POOL, ROOM], 4), np.int64)]), jobs
        forms, offsets = np.empty(w.RUN_BYTES + self._form_bytes, np.uint8), np.zeros(count + 1, np.int64)
        stack, marks = np.empty(w.STACK_SHAPE, np.int64), np.empty(self._form_bytes // 16, np.int64)
        arguments = count, self._start, *table.arrays, columns, output, stack, marks, forms, offsets, keys
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(forms)]

        def runs() -> Iterator[Any]:
            job = 0
            while job >= 0:
                first, job = job, w.walk(values.data, jobs, job, *arguments)
                if hashes and first < count:
                    done = (job if 0 <= job < count else count) - first
                    yield pa.Array.from_buffers(BINARY, done, buffers).to_numpy(zero_copy_only=False)

        digests = np.fromiter(map(xxh3_64_intdigest, chain.from_iterable(runs())), np.uint64)
        if table.columns.pool.children:
            given[:] = jobs[:count]
        return columns, output, digests


class RereadValues(Sequence[Any]):
    """Valid records as decoded values of the stored type. Those are large, so each use reads again."""

    def __init__(self, reader: ColumnarReader, values: Sequence[bytes], positions: list[int]) -> None:
        self._reader, self._values, self._positions = reader, values, positions

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, row: Any) -> Any:
        return self._reader.resolve(self._reader.value(self._values[self._positions[row]]))


class _WalkedRecords(StoredRecords):
    """Tells its reader what it is asked for."""

    def __init__(
        self,
        reader: ColumnarReader,
        values: PackedValues,
        positions: Positions,
        fields: dict[str, Array],
        digests: dict[FormOptions | None, NDArray[np.uint64]],
    ) -> None:
        super().__init__(reader.stored, len(positions))
        self._reader, self._values, self._positions = reader, values, positions
        self._fields, self._digests = fields, digests

    def fields(self, names: Collection[str], always: bool = True) -> list[Array]:
        self._reader.names[always] |= frozenset(names)
        return super().fields(names)

    def digests(self, options: FormOptions, unknown: UnknownForms | None = None) -> NDArray[np.uint64]:
        reader = self._reader
        if not unknown:
            reader.options = reader.options or options
            if options in self._digests:
                return self._digests[options]
        taken, _, found = reader.walk(self._values, self._positions, frozenset(), options, unknown)
        digests = np.empty(len(taken), np.uint64)
        digests[taken] = found
        if not taken.all():  # Their forms are too large to be held.
            large = RereadValues(reader, self._values, self._positions[~taken].tolist())
            digests[~taken] = ValueRecords(self._type, large).digests(options)
        return digests

    def _columns(self, names: frozenset[str]) -> dict[str, Array]:
        """Also those that it has already: a recursion's columns must share one pool, and so one pass."""
        taken, fields, _ = self._reader.walk(self._values, self._positions, names.union(self.taken), None)
        assert taken.all()
        return fields
