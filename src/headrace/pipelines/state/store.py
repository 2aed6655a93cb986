"""One partition's state on disk: a cache of its journal that is never ahead of Kafka."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import numpy as np

from headrace.pipelines.state.bloom import Probes
from headrace.pipelines.state.disk import DiskFault, DiskUnwritable
from headrace.pipelines.state.generation import Extent, Generation
from headrace.pipelines.state.journal import Changes
from headrace.pipelines.state.memory import StateMemory

_SMALLEST = 2**16
_ROOMY = 2**22
_LARGEST = 2**24
_SAVE_EVERY = 250_000
_SHORTEST_MS = 1_000


class Store:
    """Generations, oldest first. Writes go to the newest, and state expires a generation at a time."""

    def __init__(self, path: Path, memory: StateMemory | None = None) -> None:
        self._path, self._memory = path, memory or StateMemory()
        self._generations: list[Generation] = []
        self._held: range | None = None
        try:
            self._load()
        except DiskUnwritable:
            self._close_generations()
            raise

    @property
    def buffered(self) -> int:
        """The bytes in write buffers. Only the newest generation has any."""
        return sum(generation.buffered for generation in self._generations[-1:])

    @property
    def needed_bytes(self) -> int:
        """The free disk space that it takes to flush the newest generation, and then to compact it."""
        return sum(one.buffered + one.file_bytes() for one in self._generations[-1:])

    def flush(self) -> None:
        for generation in self._generations[-1:]:
            generation.flush()

    def catch_up_from(self, journal: range) -> int:
        """Where to read on in a journal that holds these offsets. A store that does not fit starts anew."""
        held = self._held
        if held is None or not held.start <= journal.start <= held.stop <= journal.stop:
            self.wipe()
            self._held = held = range(journal.start, journal.start)
        return held.stop

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """Those of `keys` that are there. A filter only spares a look-up; RocksDB decides."""
        if len(keys) == 1:
            return self._get_one(keys[0])
        found: dict[bytes, bytes] = {}
        probes, missing = Probes(keys), np.ones(len(keys), dtype=bool)
        for generation in reversed(self._generations):
            places = np.flatnonzero(missing & generation.bloom.may_hold(probes)).tolist()
            values = generation.get([keys[place] for place in places]) if places else []
            for place, value in zip(places, values, strict=True):
                if value is not None:
                    found[keys[place]], missing[place] = value, False
        return found

    def apply(self, changes: Changes, offset: int, lifetime_ms: int) -> None:
        """Takes in the changes that the journal holds next, committed, up to and at `offset`."""
        assert self._held is not None, "catch up first"
        generation = self._writable(changes, self._held.stop, lifetime_ms)
        generation.put(changes.values)
        extent = generation.extent
        extent.next = offset + 1
        self._held = range(self._held.start, extent.next)
        extent.newest = max(extent.newest, changes.time)
        if generation.unsaved >= max(_SAVE_EVERY, extent.capacity // 16):
            generation.save()

    def dead_below(self, before_ms: int) -> int | None:
        """The journal offset up to which every generation is wholly older than the time, if any is."""
        dead = list(takewhile(lambda generation: generation.extent.newest < before_ms, self._generations))
        return dead[-1].extent.next if dead else None

    def drop_below(self, offset: int) -> None:
        while self._generations and self._generations[0].extent.next <= offset:
            self._generations.pop(0).destroy()

    def wipe(self) -> None:
        self._close_generations()
        shutil.rmtree(self._path, ignore_errors=True)
        self._held = None

    def close(self) -> None:
        with suppress(DiskFault, DiskUnwritable):
            for generation in self._generations:
                generation.save()
        self._close_generations()

    def _get_one(self, key: bytes) -> dict[bytes, bytes]:
        """Sooner than its probe could be prepared."""
        values = (generation.get([key])[0] for generation in reversed(self._generations))
        return next(({key: value} for value in values if value is not None), {})

    def _close_generations(self) -> None:
        while self._generations:
            with suppress(DiskFault, DiskUnwritable):
                self._generations.pop().close()

    def _load(self) -> None:
        """Keeps generations for as long as each begins where the last one ends."""
        for path in sorted(self._path.glob("*")):
            generation = Generation.open(path, self._memory)
            if generation is None:
                shutil.rmtree(path, ignore_errors=True)
            elif self._held is None or self._held.stop == generation.extent.first:
                self._generations.append(generation)
                self._held = range(self._generations[0].extent.first, generation.extent.next)
            else:
                generation.destroy()

    def _writable(self, changes: Changes, first: int, lifetime_ms: int) -> Generation:
        capacity = max(_SMALLEST, len(changes.values))
        if self._generations:
            newest = self._generations[-1]
            # Stretches lengthen while nothing can expire, so that a long backlog leaves few generations.
            stretch = max(
                _SHORTEST_MS, lifetime_ms // 4, (changes.time - self._generations[0].extent.oldest) // 8
            )
            full = newest.extent.count + len(changes.values) > newest.extent.capacity
            if not full and changes.time - newest.extent.oldest < stretch:
                return newest
            newest.save()
            # A filter takes all its memory at once, so a large store grows by no more than half.
            most = min(_LARGEST, max(_ROOMY, sum(one.extent.count for one in self._generations) // 2))
            capacity = max(capacity, min(most, newest.extent.count * (4 if full else 2)))
        extent = Extent(first, first, changes.time, changes.time, capacity)
        self._generations.append(Generation.create(self._path / f"{first:020}", extent, self._memory))
        return self._generations[-1]
