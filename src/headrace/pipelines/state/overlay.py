"""State as the stages see it during one batch."""

from collections.abc import Callable, Mapping, Sequence

import xxhash

#: Keys are stored hashed. XXH3's output is fixed by its specification, whatever the library's version.
state_key = xxhash.xxh3_128_digest


class Overlay:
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
