"""One batch's changes to one slot's state: collected in a transaction, then packed for the journal."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Self

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from headrace.core.stored import require_version
from headrace.pipelines.state.entries import KEY_BYTES, NO_ENTRIES, Entries, as_list, key_array, look_up

#: Keys are stored hashed. XXH3's output is fixed by its specification, whatever the library's version.
state_key = xxhash.xxh3_128_digest

#: Version 1 has the same layout but other fingerprints, so its workers must reject today's records.
VERSION = 2
#: A journal record is cut once it passes this size, far below the topic's limit.
_RECORD_BYTES = 768 * 1024


@dataclass(eq=False)
class StateTransaction:
    """Write to `changes` or `insert`, and `read` sees it. Nothing is stored unless the batch commits."""

    _stored: Callable[[Sequence[bytes]], Mapping[bytes, bytes]]
    changes: dict[bytes, bytes] = field(default_factory=dict, repr=False)
    _inserted: Entries = NO_ENTRIES

    def read(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """The values of those of `keys` that have one."""
        found = dict(self._stored(keys))
        if self._inserted:
            found |= look_up(keys, [self._inserted.table])
        if self.changes:
            found.update((key, self.changes[key]) for key in self.changes.keys() & keys)
        return found

    def insert(self, entries: Entries) -> None:
        """Writes keys that are not in `changes`, with no Python for each."""
        self._inserted = Entries.joined([self._inserted, entries])

    def written(self) -> Entries:
        return Entries.joined([self._inserted, Entries.of_mapping(self.changes)])

    def clear(self) -> None:
        self.changes, self._inserted = {}, NO_ENTRIES

    def checkpoint(self) -> Callable[[], None]:
        """Gives a function, to be called once at most, that undoes the writes made since."""
        return partial(vars(self).update, changes=dict(self.changes), _inserted=self._inserted)


@dataclass(frozen=True)
class StateChanges:
    """New values for keys. Their lifetime runs from `time`, when the batch was processed."""

    time: int
    entries: Entries

    def pack(self) -> Iterator[bytes]:
        """Journal records: one version byte, then MessagePack of the time, the joined keys and the values."""
        keys, packed, bounds = self.entries.packed()
        for part in slices_by_size(np.diff(bounds) + KEY_BYTES, _RECORD_BYTES) if self.entries else ():
            values = as_list(packed[bounds[part.start] : bounds[part.stop]], part.stop - part.start)
            yield bytes([VERSION]) + msgspec.msgpack.encode((self.time, keys[part].data, msgspec.Raw(values)))

    @classmethod
    def unpack(cls, record: bytes, source: str) -> Self:
        if record[0] != 1:
            require_version(record[0], VERSION, source)
        time, keys, values = msgspec.msgpack.decode(record[1:], type=tuple[int, bytes, list[bytes]])
        return cls(time, Entries.of(key_array([keys]), values))


def slices_by_size(lengths: NDArray[np.int64], size: int) -> list[slice]:
    """Cuts values of these lengths into one or more slices of about `size` bytes."""
    cuts = [0, *(np.flatnonzero(np.diff(np.cumsum(lengths) // size)) + 1).tolist(), len(lengths)]
    return [slice(start, stop) for start, stop in pairwise(cuts)]
