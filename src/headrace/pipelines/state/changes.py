"""One batch's changes to one slot's state: collected in a transaction, then packed for the journal."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Self

import msgspec
import numpy as np
import xxhash

from headrace.core.stored import require_version

#: Keys are stored hashed. XXH3's output is fixed by its specification, whatever the library's version.
state_key = xxhash.xxh3_128_digest
KEY_BYTES = 16

#: Version 1 has the same layout but other fingerprints, so its workers must reject today's records.
VERSION = 2
#: A journal record is cut once it passes this size, far below the topic's limit.
_RECORD_BYTES = 768 * 1024


@dataclass(eq=False)
class StateTransaction:
    """Write to `changes`, and `read` sees it. Nothing reaches the store unless the batch commits."""

    _stored: Callable[[Sequence[bytes]], Mapping[bytes, bytes]]
    changes: dict[bytes, bytes] = field(default_factory=dict, repr=False)

    def read(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """The values of those of `keys` that have one."""
        found = dict(self._stored(keys))
        if self.changes:
            found.update((key, self.changes[key]) for key in self.changes.keys() & keys)
        return found


@dataclass(frozen=True)
class StateChanges:
    """New values for keys. Their lifetime runs from `time`, when the batch was processed."""

    time: int
    values: dict[bytes, bytes]

    def pack(self) -> Iterator[bytes]:
        """Journal records: one version byte, then MessagePack of the time, the joined keys and the values."""
        keys, values = list(self.values), list(self.values.values())
        for part in slices_by_size(values, KEY_BYTES, _RECORD_BYTES) if keys else ():
            yield bytes([VERSION]) + msgspec.msgpack.encode((self.time, b"".join(keys[part]), values[part]))

    @classmethod
    def unpack(cls, record: bytes, source: str) -> Self:
        if record[0] != 1:
            require_version(record[0], VERSION, source)
        time, keys, values = msgspec.msgpack.decode(record[1:], type=tuple[int, bytes, list[bytes]])
        return cls(time, dict(zip(np.frombuffer(keys, f"V{KEY_BYTES}").tolist(), values, strict=True)))


def slices_by_size(values: Sequence[bytes], overhead: int, size: int) -> list[slice]:
    """Cuts values, each with its overhead, into one or more slices of about `size` bytes."""
    ends = np.cumsum(np.fromiter(map(len, values), np.int64, len(values)) + overhead)
    cuts = [0, *(np.flatnonzero(np.diff(ends // size)) + 1).tolist(), len(values)]
    return [slice(start, stop) for start, stop in pairwise(cuts)]
