"""A generation: the state written during one stretch of the journal, in a RocksDB of its own.

One partition's state on disk: a cache of its journal that is never ahead of Kafka.
"""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
from rocksdict import (
    BlockBasedIndexType,
    BlockBasedOptions,
    Cache,
    DBCompactionStyle,
    DBCompressionType,
    Options,
    Rdict,
    WriteBatch,
    WriteOptions,
)

from headrace.core.disk import DiskUnwritable, StateCorrupted, disk_faults
from headrace.pipelines.state.bloom import BloomFilter, BloomProbes, StateMemory
from headrace.pipelines.state.changes import KEY_BYTES, StateChanges

_SAVED = b"saved/1"
#: What a key takes in a write buffer, besides its value.
_ENTRY_BYTES = KEY_BYTES + 24


class SegmentExtent(msgspec.Struct):
    """What a generation holds: journal offsets `first` up to `next`, decided from `oldest` to `newest`."""

    first: int
    next: int
    oldest: int
    newest: int
    capacity: int
    count: int = 0


class Segment:
    """Written without a log of its own: the journal is the log.

    RocksDB flushes writes in order, so whatever survives a crash includes all that came before the last
    saved extent that survives. Replaying the journal from there writes the rest again.
    """

    def __init__(self, path: Path, db: Rdict, extent: SegmentExtent, bloom: BloomFilter) -> None:
        self.extent, self.bloom = extent, bloom
        self.unsaved = 0
        #: The bytes that RocksDB may still hold in its write buffer.
        self.buffered = 0
        self._path, self._db = path, db

    @classmethod
    def create(cls, path: Path, extent: SegmentExtent, memory: StateMemory) -> Self:
        shutil.rmtree(path, ignore_errors=True)
        return cls(path, _open(path, memory.cache), extent, memory.new_filter(extent.capacity))

    @classmethod
    def open(cls, path: Path, memory: StateMemory) -> Self | None:
        """None unless `path` holds a saved generation that can be read. Raises DiskUnwritable."""
        try:
            db = _open(path, memory.cache)
            with disk_faults(path):
                if saved := db.get(_SAVED):
                    extent, bloom = msgspec.msgpack.decode(saved, type=tuple[SegmentExtent, bytes])
                    return cls(path, db, extent, memory.saved_filter(bloom))
                db.close()
        except StateCorrupted:
            pass
        return None

    def get(self, keys: list[bytes]) -> list[bytes | None]:
        with disk_faults(self._path):
            return self._db.get(keys)  # type: ignore[arg-type, return-value]

    def put(self, values: Mapping[bytes, bytes]) -> None:
        keys, contents = list(values), list(values.values())
        self.bloom.add(probes := BloomProbes(keys))
        batch = WriteBatch(raw_mode=True)
        put = batch.put
        for place in probes.order():  # RocksDB takes them much faster in order.
            put(keys[place], contents[place])
        with disk_faults(self._path):
            self._db.write(batch, _unlogged())
        self.extent.count += len(keys)
        self.unsaved += len(keys)
        self.buffered += len(keys) * _ENTRY_BYTES + sum(map(len, contents))

    def save(self) -> None:
        if self.unsaved:
            with disk_faults(self._path):
                self._db.put(_SAVED, msgspec.msgpack.encode((self.extent, self.bloom.dump())), _unlogged())
            self.flush()
            self.unsaved = 0

    def flush(self) -> None:
        with disk_faults(self._path):
            self._db.flush(wait=False)
        self.buffered = 0

    def file_bytes(self) -> int:
        return self._db.property_int_value("rocksdb.total-sst-files-size") or 0

    def close(self) -> None:
        with disk_faults(self._path):
            self._db.close()

    def destroy(self) -> None:
        try:
            self.close()
        finally:
            shutil.rmtree(self._path, ignore_errors=True)


def _open(path: Path, cache: Cache) -> Rdict:
    table = BlockBasedOptions()
    table.set_block_cache(cache)
    # Such an index is read through the cache. A plain one stays in memory, and grows with the state.
    table.set_index_type(BlockBasedIndexType.two_level_index_search())
    options = Options(raw_mode=True)
    options.set_block_based_table_factory(table)
    # Keys are hashes, which do not compress. FIFO compaction would be cheaper still, but it drops live keys.
    options.set_compression_type(DBCompressionType.none())
    options.set_compaction_style(DBCompactionStyle.universal())
    options.set_level_zero_file_num_compaction_trigger(8)
    options.set_write_buffer_size(2**25)
    options.set_arena_block_size(2**18)
    options.set_keep_log_file_num(1)
    options.set_manifest_preallocation_size(2**14)
    with disk_faults(path):
        path.mkdir(parents=True, exist_ok=True)
        return Rdict(str(path), options)


def _unlogged() -> WriteOptions:
    options = WriteOptions()
    options.disable_wal = True  # type: ignore[method-assign, assignment]
    options.memtable_insert_hint_per_batch = True
    return options


_SMALLEST = 2**16
_ROOMY = 2**22
_LARGEST = 2**24
_SAVE_EVERY = 250_000
_SHORTEST_MS = 1_000


class StateStore:
    """Generations, oldest first. Writes go to the newest, and state expires a generation at a time."""

    def __init__(self, path: Path, memory: StateMemory | None = None) -> None:
        self._path, self._memory = path, memory or StateMemory()
        self._generations: list[Segment] = []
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
        probes, missing = BloomProbes(keys), np.ones(len(keys), dtype=bool)
        for generation in reversed(self._generations):
            places = np.flatnonzero(missing & generation.bloom.may_hold(probes)).tolist()
            values = generation.get([keys[place] for place in places]) if places else []
            for place, value in zip(places, values, strict=True):
                if value is not None:
                    found[keys[place]], missing[place] = value, False
        return found

    def apply(self, changes: StateChanges, offset: int, lifetime_ms: int) -> None:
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
        with suppress(StateCorrupted, DiskUnwritable):
            for generation in self._generations:
                generation.save()
        self._close_generations()

    def _get_one(self, key: bytes) -> dict[bytes, bytes]:
        """Sooner than its probe could be prepared."""
        values = (generation.get([key])[0] for generation in reversed(self._generations))
        return next(({key: value} for value in values if value is not None), {})

    def _close_generations(self) -> None:
        while self._generations:
            with suppress(StateCorrupted, DiskUnwritable):
                self._generations.pop().close()

    def _load(self) -> None:
        """Keeps generations for as long as each begins where the last one ends."""
        for path in sorted(self._path.glob("*")):
            generation = Segment.open(path, self._memory)
            if generation is None:
                shutil.rmtree(path, ignore_errors=True)
            elif self._held is None or self._held.stop == generation.extent.first:
                self._generations.append(generation)
                self._held = range(self._generations[0].extent.first, generation.extent.next)
            else:
                generation.destroy()

    def _writable(self, changes: StateChanges, first: int, lifetime_ms: int) -> Segment:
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
        extent = SegmentExtent(first, first, changes.time, changes.time, capacity)
        self._generations.append(Segment.create(self._path / f"{first:020}", extent, self._memory))
        return self._generations[-1]
