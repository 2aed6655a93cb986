"""The raw records that were erased from quarantine, which the gate drops if a seek has it read them again.

The catalog keeps them for good, under `erased/STREAM/0`, `erased/STREAM/1` and so on. It holds only where
each one was and its timestamp.
"""

import zlib
from collections.abc import Iterable

import msgspec
import numpy as np

from headrace.client.catalog import Catalog
from headrace.client.manifest import Manifest
from headrace.clock import now_ms
from headrace.formats import load_json
from headrace.pipelines.engine.batch import Batch
from headrace.pipelines.gate.mover import Mover

VERSION = 1
#: So many fit a catalog record of 1 MB even if they do not compress.
_PER_RECORD = 30_000

#: A raw record's partition and offset, as in `Batch.origins`, and its timestamp.
Source = tuple[int, int]


class _Stored(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    time: int
    #: Of the raw topic. Offsets mean nothing in another.
    topic_id: str
    #: Whether they were deduced, for erasures that did not list their records.
    deduced: bool
    #: zlib of 64-bit integers: each source less the one before it.
    sources: bytes


class Erasures:
    """One stream's, as far as the catalog has been read."""

    def __init__(self) -> None:
        #: When the records of unlisted erasures were last deduced.
        self.deduced = 0
        self._read = 0
        #: By the raw topic's id, in order.
        self._sources: dict[str, np.ndarray] = {}

    def catch_up(self, catalog: Catalog, name: str) -> None:
        while record := catalog.record(key := _key(name, self._read)):
            self.take_in(record, f"{key} in {catalog.topic}")

    def take_in(self, record: bytes, place: str) -> None:
        stored = load_json(record, _Stored, VERSION, place)
        new = np.frombuffer(zlib.decompress(stored.sources), "<i8").reshape(-1, 2).cumsum(axis=0)
        both = np.concatenate([self._sources.get(stored.topic_id, new[:0]), new])
        self._sources[stored.topic_id] = np.asfortranarray(both[both[:, 0].argsort(kind="stable")])
        self.deduced = max(self.deduced, stored.time * stored.deduced)
        self._read += 1

    def add(
        self,
        catalog: Catalog,
        manifest: Manifest,
        mover: Mover,
        sources: Iterable[Source],
        *,
        deduced: bool = False,
    ) -> None:
        """The mover's transaction keeps two writers from taking the same key."""
        self.catch_up(catalog, manifest.stream)
        ordered = sorted(sources)
        for number, first in enumerate(range(0, len(ordered) or deduced, _PER_RECORD), self._read):
            record = pack(manifest, ordered[first : first + _PER_RECORD], deduced=deduced)
            mover.commit(catalog.topic, [(record, _key(manifest.stream, number).encode(), 0, 0, [])])

    def among(self, batch: Batch, manifest: Manifest) -> list[int]:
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


def pack(manifest: Manifest, sources: list[Source], *, deduced: bool = False) -> bytes:
    steps = np.diff(np.array(sources, "<i8").reshape(-1, 2), axis=0, prepend=0)
    topic_id, packed = manifest.topic_ids.get(manifest.topics.raw, ""), zlib.compress(steps.tobytes())
    return msgspec.json.encode(_Stored(time=now_ms(), topic_id=topic_id, deduced=deduced, sources=packed))


def _key(name: str, number: int) -> str:
    return f"erased/{name}/{number}"
