"""A batch's headers as columns, so that no Python runs for each record to find or to measure them."""

from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import chain, compress
from operator import length_hint
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.core.kernels import Int64s, ReadOnlyBytes, Table, kernel, subroutine
from headrace.kafka.headers import Headers
from headrace.kafka.records import HEADER_BYTES

#: What the columns say of each header: its record's position, its bytes as `record_bytes` counts them, and
#: the indices of its value (-1 for null) and of its name.
_OWNER, _SIZE, _VALUE, _NAME = range(4)


class HeaderTable(list[Headers | None]):
    """Each record's headers, by position. The columns are made at first use, so never change the lists."""

    @classmethod
    def of(cls, headers: Iterable[Headers | None]) -> "HeaderTable":
        return headers if isinstance(headers, HeaderTable) else cls(headers)

    @cached_property
    def names(self) -> list[str]:
        """The distinct names."""
        if not any(self):
            return []
        columns, names, _ = self._columns
        return list(compress(names, np.bincount(columns[_NAME]).tolist()))

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        """The bytes of each record's headers, as `record_bytes` counts them."""
        if not self.names:
            return np.zeros(len(self), np.int64)
        columns = self._columns[0]
        return np.bincount(columns[_OWNER], columns[_SIZE], len(self)).astype(np.int64)

    def every(self, names: Collection[str]) -> tuple[NDArray[np.int64], Any]:
        """Every header with one of the names, in order: its record's position, and its value in Arrow."""
        if set(names).isdisjoint(self.names):
            return np.empty(0, np.int64), pa.nulls(0, pa.large_binary())
        (columns, _, pieces), rows = self._columns, np.flatnonzero(self._named(names))
        values = columns[_VALUE][rows]
        return columns[_OWNER][rows], pieces.take(pa.array(values, mask=values < 0))

    def has(self, name: str) -> NDArray[np.bool_]:
        return np.bincount(self.every([name])[0], minlength=len(self)) > 0

    def last(self, name: str, for_null: bytes | None = b"") -> Any:
        """Each record's last value under the name, in Arrow; null if it has none."""
        owners, values = self.every([name])
        rows = np.full(len(self), -1)
        np.maximum.at(rows, owners, np.arange(len(owners)))
        return values.fill_null(for_null).take(pa.array(rows, mask=rows < 0))

    def without(self, names: Collection[str], among: Collection[int] | None = None) -> "HeaderTable":
        """Without the headers of those names: in the records at the positions `among`, or in all."""
        if set(names).isdisjoint(self.names):
            return self
        (columns, known, pieces), kept = self._columns, ~self._named(names)
        if among is not None:
            kept |= ~np.isin(columns[_OWNER], np.fromiter(among, np.intp))
        if not kept.any():
            return HeaderTable([None] * len(self))
        pairs = list(compress(chain.from_iterable(filter(None, self)), kept.tobytes()))
        columns = columns.compress(kept, axis=1)
        ends = np.bincount(columns[_OWNER], minlength=len(self)).cumsum().tolist()
        table = HeaderTable([pairs[start:end] for start, end in zip([0, *ends], ends, strict=False)])
        table._columns = columns, known, pieces
        return table

    def _named(self, names: Collection[str]) -> NDArray[np.bool_]:
        columns, known, _ = self._columns
        return np.asarray(np.fromiter(map(set(names).__contains__, known), bool)[columns[_NAME]])

    @cached_property
    def _columns(self) -> tuple[Table, list[str], Any]:
        """With the names and values that they point to. MessagePack is the quickest way out of the lists."""
        packed, count = msgspec.msgpack.encode(self), sum(map(length_hint, self))
        columns, offsets = np.empty((4, count), np.int64), np.zeros(4 * count + 1, np.int64)
        _cut_headers(np.frombuffer(packed, np.uint8), columns, offsets)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(packed)]
        pieces = pa.Array.from_buffers(pa.large_binary(), 4 * count, buffers)
        names = pieces.take(columns[_NAME]).dictionary_encode()
        columns[_NAME] = names.indices
        return columns, names.dictionary.view(pa.large_string()).to_pylist(), pieces


@kernel
def _cut_headers(packed: ReadOnlyBytes, columns: Table, offsets: Int64s) -> None:
    """Cuts each header into four pieces: framing, name, framing, value. It trusts msgspec's framing."""
    (records, at), row = _length(packed, 0), 0
    for position in range(records):
        count, at = _length(packed, at)
        for _ in range(count):
            name, name_at = _length(packed, at + 1)
            value, value_at = _length(packed, name_at + name)
            at, first = value_at + max(value, 0), 4 * row
            offsets[first + 1], offsets[first + 2] = name_at, name_at + name
            offsets[first + 3], offsets[first + 4] = value_at, at
            columns[_OWNER, row], columns[_SIZE, row] = position, name + max(value, 0) + HEADER_BYTES
            columns[_VALUE, row], columns[_NAME, row] = -1 if value < 0 else first + 3, first + 1
            row += 1


@subroutine
def _length(packed: ReadOnlyBytes, at: int) -> tuple[int, int]:
    """Of the array, text or bytes that begins there, or -1 for nil; and where its content begins."""
    tag, length = int(np.int64(packed[at])), 0
    if tag <= 0xC0:  # Short arrays from 0x90, short texts from 0xA0, and nil.
        return -1 if tag == 0xC0 else tag - (0x90 if tag < 0xA0 else 0xA0), at + 1
    width = 1 << tag - (0xC4 if tag < 0xD9 else 0xD9 if tag < 0xDC else 0xDB)  # Bytes, text, array.
    for place in range(1, width + 1):
        length = length << 8 | int(np.int64(packed[at + place]))
    return length, at + width + 1
