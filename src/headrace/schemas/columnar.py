"""The fast path: many records of one writer at once. It takes only records that it is sure of."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from headrace.schemas.adapters import NotColumnar, adapter
from headrace.schemas.arrays import Array
from headrace.schemas.framing import Positions
from headrace.schemas.native import NativeReader
from headrace.schemas.reference import item_weight
from headrace.schemas.sieve import Sieve, fixed_width
from headrace.schemas.types import Type

#: The native reader reserves a fixed's whole size even for a null.
_LARGEST_FIXED = 64
#: The native reader's offsets are 32-bit.
_LARGEST_BATCH = 2**30
#: The native reader's JSON parser refuses a schema that nests much deeper, and Arrow's C interface a column.
_DEEPEST = 20


class ColumnarReader:
    def __init__(self, writer: Type, reader: Type, start: int) -> None:
        """`start` is where in each value the record begins. Raises NotColumnar."""
        if not all(map(_supported, writer.walk())):
            raise NotColumnar
        self._adapt = adapter(writer, reader)
        self._sieve, self._native, self._start = Sieve(writer), NativeReader(writer, start), start

    def read(self, values: Sequence[bytes]) -> tuple[Positions, Array | None]:
        """The positions of the records that it took, and their stored column, if there are any."""
        sizes = np.fromiter(map(len, values), np.int64, len(values))
        ends = np.cumsum(sizes)
        if ends[-1] > _LARGEST_BATCH:
            return np.empty(0, np.intp), None
        data = b"".join([*values, Sieve.PADDING])
        sound = self._sieve.sound(data, ends - sizes + self._start, ends)
        taken = np.flatnonzero(sound)
        if not len(taken):
            return taken, None
        whole = len(taken) == len(values)
        body = memoryview(data)[: ends[-1]] if whole else b"".join(compress(values, sound.tolist()))
        written = self._native.read(body, len(taken))
        return (taken[:0], None) if written is None else self._checked(taken, written)

    def _checked(self, taken: Positions, written: Array) -> tuple[Positions, Array]:
        doubts: list[Positions] = []
        records = self._adapt(written, doubts)
        if not any(map(len, doubts)):
            return taken, records
        sure = np.ones(len(taken), bool)
        sure[np.concatenate(doubts)] = False
        return taken[sure], records.filter(sure)


def _supported(node: Type) -> bool:
    if sum(map(node.path.count, ".[{")) > _DEEPEST:
        return False
    match node.kind:
        case "union" | "recursion":
            return False
        case "optional":
            return len(node.members) == 2
        case "record":
            return fixed_width(node) != 0 and all(field.type.kind != "null" for field in node.fields)
        case "array" | "map":
            return fixed_width(node.inner) != 0 and item_weight(node) == 1
        case "fixed":
            return 0 < node.size <= (16 if node.logical else _LARGEST_FIXED)
    return True
