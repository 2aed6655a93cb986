"""A selection that cannot grow once it has been looked at."""

from collections import defaultdict
from collections.abc import Iterator

from headrace.ops.quarantine.access import Quarantine
from headrace.ops.quarantine.held import Held
from headrace.ops.quarantine.selection import Chooser, Selection
from headrace.pipelines.gate.cells import CHUNK


class FrozenChooser(Chooser):
    """After its first whole search, it chooses only what that one found and is still open."""

    def __init__(self, quarantine: Quarantine, selection: Selection) -> None:
        super().__init__(quarantine, selection)
        #: By slot and chunk, a bit for each entry. An entry's number is never used again.
        self._found: dict[tuple[int, int], int] | None = None

    def chosen(self, *, closed_too: bool = False) -> Iterator[list[Held]]:
        portions = super().chosen(closed_too=closed_too)
        if self._found is None:
            return self._noting(portions)
        return filter(None, (list(filter(self._was_found, portion)) for portion in portions))

    def _noting(self, portions: Iterator[list[Held]]) -> Iterator[list[Held]]:
        found = defaultdict[tuple[int, int], int](int)
        for portion in portions:
            for held in portion:
                found[held.slot, held.number // CHUNK] |= 1 << held.number % CHUNK
            yield portion
        self._found = found

    def _was_found(self, held: Held) -> bool:
        return bool((self._found or {}).get((held.slot, held.number // CHUNK), 0) >> held.number % CHUNK & 1)
