"""A batch's headers as columns, so that no Python runs for each record to find or to measure them."""

from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import chain, compress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from headrace.kafka.headers import Headers
from headrace.kafka.records import HEADER_BYTES

_LISTS = pa.large_list(pa.struct([("name", pa.large_string()), ("value", pa.large_binary())]))


class HeaderTable(list[Headers | None]):
    """Each record's headers, by position. The columns are made at first use, so never change the lists."""

    @classmethod
    def of(cls, headers: Iterable[Headers | None]) -> "HeaderTable":
        return headers if isinstance(headers, HeaderTable) else cls(headers)

    @cached_property
    def names(self) -> list[str]:
        """The distinct names."""
        return self._columns[1].dictionary.to_pylist() if any(self) else []

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        """The bytes of each record's headers, as `record_bytes` counts them."""
        if not self.names:
            return np.zeros(len(self), np.int64)
        owners, names, values = self._columns
        sizes = np.array([len(name.encode()) + HEADER_BYTES for name in self.names])[names.indices]
        return np.bincount(owners, sizes + pc.binary_length(values).fill_null(0), len(self)).astype(np.int64)

    def every(self, names: Collection[str]) -> tuple[NDArray[np.int64], Any]:
        """Every header with one of the names, in order: its record's position, and its value in Arrow."""
        if set(names).isdisjoint(self.names):
            return np.empty(0, np.int64), pa.nulls(0, pa.large_binary())
        (owners, _, values), rows = self._columns, np.flatnonzero(self._named(names))
        return owners[rows], values.take(rows)

    def has(self, name: str) -> NDArray[np.bool_]:
        return np.bincount(self.every([name])[0], minlength=len(self)) > 0

    def last(self, name: str, for_null: bytes | None = b"") -> Any:
        """Each record's last value under the name, in Arrow; null if it has none."""
        owners, values = self.every([name])
        rows = np.full(len(self), -1)
        np.maximum.at(rows, owners, np.arange(len(owners)))
        return values.fill_null(for_null).take(pa.array(rows, mask=rows < 0))

    def without(self, names: Collection[str], among: list[int] | None = None) -> "HeaderTable":
        """Without the headers of those names: in the records at the positions `among`, or in all."""
        if set(names).isdisjoint(self.names):
            return self
        owners, kept = self._columns[0], ~self._named(names)
        if among is not None:
            kept |= ~np.isin(owners, among)
        if not kept.any():
            return HeaderTable([None] * len(self))
        pairs = list(compress(chain.from_iterable(filter(None, self)), kept.tolist()))
        ends = np.bincount(owners[kept], minlength=len(self)).cumsum().tolist()
        return HeaderTable([pairs[start:end] for start, end in zip([0, *ends], ends, strict=False)])

    def _named(self, names: Collection[str]) -> NDArray[np.bool_]:
        named = np.fromiter(map(set(names).__contains__, self.names), bool)
        return np.asarray(named[self._columns[1].indices])

    @cached_property
    def _columns(self) -> tuple[NDArray[np.int64], Any, Any]:
        """For each header: the position of its record, its name in a dictionary array, and its value."""
        lists = pa.array(self, _LISTS)
        names, values = lists.values.flatten()
        return np.asarray(lists.value_parent_indices()), names.dictionary_encode(), values
