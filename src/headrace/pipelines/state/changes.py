"""State as the stages see it during one batch.

The journal's records: a batch's changes to one partition's state, packed.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import msgspec
import numpy as np
import xxhash

from headrace.core.stored import require_version

#: Keys are stored hashed. XXH3's output is fixed by its specification, whatever the library's version.
state_key = xxhash.xxh3_128_digest


class StateTransaction:
    """Reads see the batch's own changes first. Nothing reaches the store unless the batch commits."""

    def __init__(
        self,
        stored: Callable[[Sequence[bytes]], Mapping[bytes, bytes]],
        changes: dict[bytes, bytes] | None = None,
    ) -> None:
        self._stored, self.changes = stored, changes or {}

    def read(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """The values of those of `keys` that have one."""
        found = dict(self._stored(keys))
        if self.changes:
            found.update((key, self.changes[key]) for key in self.changes.keys() & keys)
        return found


KEY_BYTES = 16

#: Version 1 has the same layout. Its workers would misjudge today's fingerprints, so they must refuse these.
VERSION = 2

#: A record is cut once it passes this size, far below what the topic takes.
_RECORD_BYTES = 768 * 1024


@dataclass(frozen=True)
class StateChanges:
    """New values for keys. `time` is when they were decided; their lifetime runs from then."""

    time: int
    values: dict[bytes, bytes]

    def pack(self) -> Iterator[bytes]:
        """One version byte, then MessagePack: the time, the keys joined, and the values."""
        keys, values = list(self.values), list(self.values.values())
        sizes = np.cumsum(np.fromiter(map(len, values), np.int64, len(values)) + KEY_BYTES)
        cuts = [0, *(np.flatnonzero(np.diff(sizes // _RECORD_BYTES)) + 1).tolist(), len(keys)]
        for start, stop in pairwise(cuts):
            if stop > start:
                body = self.time, b"".join(keys[start:stop]), values[start:stop]
                yield bytes([VERSION]) + msgspec.msgpack.encode(body)

    @classmethod
    def unpack(cls, record: bytes, source: str) -> Self:
        if record[0] != 1:
            require_version(record[0], VERSION, source)
        time, keys, values = msgspec.msgpack.decode(record[1:], type=tuple[int, bytes, list[bytes]])
        return cls(time, dict(zip(np.frombuffer(keys, f"V{KEY_BYTES}").tolist(), values, strict=True)))
