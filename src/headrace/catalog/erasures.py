"""The raw records that were erased from quarantine, which the gate drops if a seek has it read them again.

The catalog keeps them for good, under `erased/STREAM/0`, `erased/STREAM/1` and so on. It holds only where
each one was and its timestamp.
"""

import zlib
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from headrace.catalog.catalog import Catalog
from headrace.catalog.manifest import Manifest
from headrace.core.clock import now_ms
from headrace.core.stored import StoredJson

#: So many fit a catalog record of 1 MB even if they do not compress.
_PER_RECORD = 30_000

#: A raw record's partition and offset as one number, as in `RecordBatch.origins`, and its timestamp.
ErasedSource = tuple[int, int]


class _ConsumedRecords(Protocol):
    topics: list[str]
    timestamps: Sequence[int]

    @property
    def origins(self) -> NDArray[np.int64]: ...


class _StoredErasures(StoredJson, frozen=True, kw_only=True):
    time: int
    #: Of the raw topic. Offsets mean nothing in another.
    topic_id: str
    #: Whether they were deduced, for erasures that did not list their records.
    deduced: bool
    #: zlib of 64-bit integers: each source less the one before it.
    sources: bytes


class Erasures:
    """One stream's erased records, as far as the catalog has been read."""

    def __init__(self) -> None:
        #: When the records of unlisted erasures were last deduced.
        self.deduced = 0
        self._read = 0
        #: By the raw topic's id, and sorted.
        self._sources: dict[str, np.ndarray] = {}

    def catch_up(self, catalog: Catalog, name: str) -> None:
        while stored := catalog.load(_key(name, self._read), _StoredErasures):
            self.take_in(stored)

    def take_in(self, stored: _StoredErasures) -> None:
        new = np.frombuffer(zlib.decompress(stored.sources), "<i8").reshape(-1, 2).cumsum(axis=0)
        both = np.concatenate([self._sources.get(stored.topic_id, new[:0]), new])
        self._sources[stored.topic_id] = np.asfortranarray(both[both[:, 0].argsort(kind="stable")])
        self.deduced = max(self.deduced, stored.time * stored.deduced)
        self._read += 1

    def add(
        self, catalog: Catalog, manifest: Manifest, sources: Iterable[ErasedSource], *, deduced: bool = False
    ) -> None:
        """Stores them under the first free keys, for which other writers may compete."""
        ordered, name = sorted(sources), manifest.stream
        for first in range(0, len(ordered) or deduced, _PER_RECORD):
            record, stored = pack(manifest, ordered[first : first + _PER_RECORD], deduced=deduced), False
            while not stored:
                self.catch_up(catalog, name)
                key = _key(name, self._read)
                stored = catalog.update(key, partial(_if_free, catalog, key, record))

    def among(self, batch: _ConsumedRecords, manifest: Manifest) -> list[int]:
        """The positions of the erased records."""
        raw = manifest.topics.raw
        sources = self._sources.get(manifest.topic_ids.get(raw, ""))
        if sources is None:
            return []
        origins = batch.origins
        firsts, stops = (np.searchsorted(sources[:, 0], origins, side) for side in ("left", "right"))
        # The timestamp tells a record from one that an earlier topic of this name had at its offset. One that
        # had none may have been given one in the inbox.
        return [
            at
            for at in np.flatnonzero(firsts < stops).tolist()
            if batch.topics[at] == raw
            and (batch.timestamps[at] <= 0 or batch.timestamps[at] in sources[firsts[at] : stops[at], 1])
        ]


def pack(manifest: Manifest, sources: list[ErasedSource], *, deduced: bool = False) -> _StoredErasures:
    steps = np.diff(np.array(sources, "<i8").reshape(-1, 2), axis=0, prepend=0)
    topic_id, packed = manifest.topic_ids.get(manifest.topics.raw, ""), zlib.compress(steps.tobytes())
    return _StoredErasures(time=now_ms(), topic_id=topic_id, deduced=deduced, sources=packed)


def _if_free(catalog: Catalog, key: str, record: _StoredErasures) -> _StoredErasures | None:
    return None if catalog.record(key) else record


def _key(name: str, number: int) -> str:
    return f"erased/{name}/{number}"
