"""A batch's headers as columns, so that no Python runs for each record to find or to measure them."""

from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from headrace.kafka.headers import Headers
from headrace.kafka.records import HEADER_BYTES

_LISTS = pa.large_list(pa.struct([("name", pa.large_string()), ("value", pa.large_binary())]))


class _HeaderColumns(NamedTuple):
    """One row for each header."""

    #: The position of its record, ascending.
    owners: NDArray[np.int64]
    #: The index of its name among the batch's `names`.
    codes: NDArray[np.int32]
    names: list[str]
    values: Any


class HeaderTable(list[Headers | None]):
    """Each record's headers, by position. The columns are made at first use, so never change the lists."""

    @classmethod
    def of(cls, headers: Iterable[Headers | None]) -> "HeaderTable":
        return headers if isinstance(headers, HeaderTable) else cls(headers)

    @cached_property
    def names(self) -> list[str]:
        """The distinct names."""
        return self._columns.names if any(self) else []

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        """The bytes of each record's headers, as `record_bytes` counts them."""
        if not self.names:
            return np.zeros(len(self), np.int64)
        owners, codes, names, values = self._columns
        sizes = np.array([len(name.encode()) + HEADER_BYTES for name in names])[codes]
        sizes += np.asarray(pc.binary_length(values).fill_null(0))
        return np.bincount(owners, sizes, len(self)).astype(np.int64)

    def every(self, names: Collection[str]) -> tuple[NDArray[np.int64], Any]:
        """Every header with one of the names, in order: its record's position, and its value in Arrow."""
        if not any(name in names for name in self.names):
            return np.empty(0, np.int64), pa.nulls(0, pa.large_binary())
        rows = np.flatnonzero(self._named(names))
        return self._columns.owners[rows], self._columns.values.take(rows)

    def last(self, name: str, for_null: bytes | None = b"") -> Any:
        """Each record's last value under the name, in Arrow; null if it has none."""
        if name not in self.names:
            return pa.nulls(len(self), pa.large_binary())
        owners, values = self.every([name])
        rows = np.full(len(self), -1)
        np.maximum.at(rows, owners, np.arange(len(owners)))
        return values.fill_null(for_null).take(pa.array(rows, mask=rows < 0))

    def without(self, names: Collection[str], among: list[int] | None = None) -> "HeaderTable":
        """Without the headers of those names: in the records at the positions `among`, or in all."""
        if not any(name in names for name in self.names):
            return self
        owners, kept = self._columns.owners, ~self._named(names)
        if among is not None:
            kept |= ~np.isin(owners, among, kind="table" if among else None)
        if not kept.any():
            return HeaderTable([None] * len(self))
        pairs = list(compress(chain.from_iterable(filter(None, self)), kept.tolist()))
        ends = np.bincount(owners[kept], minlength=len(self)).cumsum().tolist()
        return HeaderTable([pairs[start:end] for start, end in zip([0, *ends], ends, strict=False)])

    def _named(self, names: Collection[str]) -> NDArray[np.bool_]:
        return np.array([name in names for name in self.names])[self._columns.codes]

    @cached_property
    def _columns(self) -> _HeaderColumns:
        lists = pa.array(self, _LISTS)
        names, values = lists.values.flatten()
        coded, owners = names.dictionary_encode(), np.asarray(lists.value_parent_indices())
        return _HeaderColumns(owners, np.asarray(coded.indices), coded.dictionary.to_pylist(), values)
