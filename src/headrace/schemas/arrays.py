"""Taking Arrow arrays apart and putting them together again, nulls kept."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

#: An Arrow array. pyarrow has no type annotations.
Array = Any
TEXT, BINARY = pa.large_string(), pa.large_binary()


def nulls_of(array: Array) -> Array | None:
    return array.is_null() if array.null_count else None


def struct_of(children: Mapping[str, Array], length: int, nulls: Array | None = None) -> Array:
    if children:
        return pa.StructArray.from_arrays(list(children.values()), names=list(children), mask=nulls)
    absent = [False] * length if nulls is None else nulls.to_pylist()
    return pa.array([None if null else {} for null in absent], pa.struct([]))


def children_of(struct: Array) -> dict[str, Array]:
    """A child is null wherever its parent is."""
    return dict(zip(struct.type.names, struct.flatten(), strict=True))


def list_of(offsets: NDArray[np.int64], items: Array, nulls: Array | None) -> Array:
    return pa.LargeListArray.from_arrays(pa.array(offsets), items, mask=nulls)


def items_of(lists: Array) -> tuple[NDArray[np.int64], Array]:
    """Where each list starts among the items and where the last one ends, and the items."""
    offsets = lists.offsets.to_numpy().astype(np.int64)
    return offsets - offsets[0], lists.values[offsets[0] : offsets[-1]]


def owners(offsets: NDArray[np.int64]) -> NDArray[np.intp]:
    """For each item, the list that holds it."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def raw(array: Array, dtype: str) -> NDArray[Any]:
    """The memory of a fixed-width array. What lies under a null is arbitrary."""
    width = np.dtype(dtype).itemsize
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array), array.offset * width)
