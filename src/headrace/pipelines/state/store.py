"""One slot's state on disk: a cache of its journal, in segments that expire whole."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
import rocksdict

from headrace.core.disk import DiskUnwritable, StateCorrupted, disk_faults
from headrace.pipelines.state.bloom import BloomFilter, BloomProbes, StateMemory
from headrace.pipelines.state.changes import KEY_BYTES, StateChanges

#: A segment's capacity in keys: the least, the most whatever the store's size, and the most of all.
_SMALLEST, _ROOMY, _LARGEST = 2**16, 2**22, 2**24
_SHORTEST_SEGMENT_MS = 1_000
_CHECKPOINT_KEYS = 250_000
#: The key of a segment's checkpoint, which holds its extent and its Bloom filter.
_CHECKPOINT = b"saved/1"
#: What a key takes in a write buffer, besides its value.
_ENTRY_BYTES = KEY_BYTES + 24


class StateStore:
    """Writes go to the newest segment, and reads try the newest first. May raise either disk fault."""

    def __init__(self, path: Path, memory: StateMemory | None = None) -> None:
        self._path, self._memory = path, memory or StateMemory()
        #: Oldest first.
        self._segments: list[Segment] = []
        #: The journal offsets that it holds.
        self._offsets: range | None = None
        try:
            self._load()
        except DiskUnwritable:
            self._close_segments()
            raise

    @property
    def buffered(self) -> int:
        """The bytes in write buffers. Only the newest segment has any."""
        return sum(segment.buffered for segment in self._segments[-1:])

    @property
    def needed_bytes(self) -> int:
        """The free disk space that it takes to flush the newest segment, and then to compact it."""
        return sum(segment.buffered + segment.file_bytes() for segment in self._segments[-1:])

    def flush(self) -> None:
        for segment in self._segments[-1:]:
            segment.flush()

    def catch_up_from(self, journal: range) -> int:
        """The offset to restore from, given the journal's offsets. A store that does not fit is wiped."""
        stored = self._offsets
        if stored is None or not stored.start <= journal.start <= stored.stop <= journal.stop:
            self.wipe()
            self._offsets = stored = range(journal.start, journal.start)
        return stored.stop

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """The values of those of `keys` that have one. A filter only spares a look-up; RocksDB decides."""
        if len(keys) == 1:  # One look-up is quicker than preparing its probe.
            stored = (segment.get([keys[0]])[0] for segment in reversed(self._segments))
            return next(({keys[0]: value} for value in stored if value is not None), {})
        found: dict[bytes, bytes] = {}
        probes, missing = BloomProbes(keys), np.ones(len(keys), dtype=bool)
        for segment in reversed(self._segments):
            places = np.flatnonzero(missing & segment.bloom.may_hold(probes)).tolist()
            values = segment.get([keys[place] for place in places]) if places else []
            for place, value in zip(places, values, strict=True):
                if value is not None:
                    found[keys[place]], missing[place] = value, False
        return found

    def apply(self, changes: StateChanges, offset: int, lifetime_ms: int) -> None:
        """Stores the journal's next committed changes, whose last record is at `offset`."""
        assert self._offsets is not None, "catch up first"
        segment = self._segment_for(changes, self._offsets.stop, lifetime_ms)
        segment.put(changes.values)
        extent = segment.extent
        extent.next, extent.newest = offset + 1, max(extent.newest, changes.time)
        self._offsets = range(self._offsets.start, extent.next)
        if segment.unsaved >= max(_CHECKPOINT_KEYS, extent.capacity // 16):
            segment.checkpoint()

    def expired_offset(self, before_ms: int) -> int | None:
        """The journal offset up to which every segment is wholly older than the time, if any is."""
        expired = list(takewhile(lambda segment: segment.extent.newest < before_ms, self._segments))
        return expired[-1].extent.next if expired else None

    def drop_below(self, offset: int) -> None:
        while self._segments and self._segments[0].extent.next <= offset:
            self._segments.pop(0).destroy()

    def wipe(self) -> None:
        self._close_segments()
        shutil.rmtree(self._path, ignore_errors=True)
        self._offsets = None

    def close(self) -> None:
        with suppress(StateCorrupted, DiskUnwritable):
            for segment in self._segments:
                segment.checkpoint()
        self._close_segments()

    def _close_segments(self) -> None:
        while self._segments:
            with suppress(StateCorrupted, DiskUnwritable):
                self._segments.pop().close()

    def _load(self) -> None:
        """Keeps segments for as long as each begins where the last one ends."""
        for path in sorted(self._path.glob("*")):
            segment = Segment.open(path, self._memory)
            if segment is None:
                shutil.rmtree(path, ignore_errors=True)
            elif self._offsets is None or self._offsets.stop == segment.extent.first:
                self._segments.append(segment)
                self._offsets = range(self._segments[0].extent.first, segment.extent.next)
            else:
                segment.destroy()

    def _segment_for(self, changes: StateChanges, first: int, lifetime_ms: int) -> "Segment":
        """The newest segment, or a new one if that is full or has covered a quarter of the lifetime."""
        capacity = max(_SMALLEST, len(changes.values))
        if self._segments:
            newest, age = self._segments[-1], changes.time - self._segments[0].extent.oldest
            # Segments get longer while nothing can expire, so that a long backlog leaves few of them.
            length_ms = max(_SHORTEST_SEGMENT_MS, lifetime_ms // 4, age // 8)
            full = newest.extent.count + len(changes.values) > newest.extent.capacity
            if not full and changes.time - newest.extent.oldest < length_ms:
                return newest
            newest.checkpoint()
            # A filter takes all its memory at once, so a large store grows by no more than half.
            most = min(_LARGEST, max(_ROOMY, sum(one.extent.count for one in self._segments) // 2))
            capacity = max(capacity, min(most, newest.extent.count * (4 if full else 2)))
        path = self._path / f"{first:020}"
        shutil.rmtree(path, ignore_errors=True)
        db = _open_db(path, self._memory)
        extent = SegmentExtent(first, first, changes.time, changes.time, capacity)
        self._segments.append(Segment(path, db, extent, self._memory.new_filter(capacity)))
        return self._segments[-1]


class SegmentExtent(msgspec.Struct):
    """A segment holds the journal offsets from `first` up to `next`, written from `oldest` to `newest`."""

    first: int
    next: int
    oldest: int
    newest: int
    #: In keys.
    capacity: int
    count: int = 0


@dataclass
class Segment:
    """The state from one stretch of the journal, in a RocksDB of its own, with no write-ahead log.

    RocksDB flushes writes in order, so whatever survives a crash includes all that came before the last
    checkpoint that survives. Replaying the journal from there writes the rest again.
    """

    path: Path
    db: rocksdict.Rdict
    extent: SegmentExtent
    bloom: BloomFilter
    #: The keys written since the last checkpoint, and the bytes that may still be in the write buffer.
    unsaved: int = 0
    buffered: int = 0

    @classmethod
    def open(cls, path: Path, memory: StateMemory) -> Self | None:
        """None unless `path` holds a readable segment with a checkpoint. Raises DiskUnwritable."""
        with suppress(StateCorrupted):
            db = _open_db(path, memory)
            with disk_faults(path):
                if saved := db.get(_CHECKPOINT):
                    extent, bloom = msgspec.msgpack.decode(saved, type=tuple[SegmentExtent, bytes])
                    return cls(path, db, extent, memory.saved_filter(bloom))
                db.close()
        return None

    def get(self, keys: list[bytes]) -> list[bytes | None]:
        with disk_faults(self.path):
            return self.db.get(keys)  # type: ignore[arg-type, return-value]

    def put(self, values: Mapping[bytes, bytes]) -> None:
        keys, contents = list(values), list(values.values())
        self.bloom.add(probes := BloomProbes(keys))
        batch = rocksdict.WriteBatch(raw_mode=True)
        put = batch.put
        for place in probes.order():  # RocksDB takes them much faster in order.
            put(keys[place], contents[place])
        with disk_faults(self.path):
            self.db.write(batch, _without_log())
        self.extent.count += len(keys)
        self.unsaved += len(keys)
        self.buffered += len(keys) * _ENTRY_BYTES + sum(map(len, contents))

    def checkpoint(self) -> None:
        if self.unsaved:
            saved = msgspec.msgpack.encode((self.extent, self.bloom.dump()))
            with disk_faults(self.path):
                self.db.put(_CHECKPOINT, saved, _without_log())
            self.flush()
            self.unsaved = 0

    def flush(self) -> None:
        with disk_faults(self.path):
            self.db.flush(wait=False)
        self.buffered = 0

    def file_bytes(self) -> int:
        return self.db.property_int_value("rocksdb.total-sst-files-size") or 0

    def close(self) -> None:
        with disk_faults(self.path):
            self.db.close()

    def destroy(self) -> None:
        try:
            self.close()
        finally:
            shutil.rmtree(self.path, ignore_errors=True)


def _open_db(path: Path, memory: StateMemory) -> rocksdict.Rdict:
    table = rocksdict.BlockBasedOptions()
    table.set_block_cache(memory.cache)
    # Such an index is read through the cache. A plain one stays in memory, and grows with the state.
    table.set_index_type(rocksdict.BlockBasedIndexType.two_level_index_search())
    options = rocksdict.Options(raw_mode=True)
    options.set_block_based_table_factory(table)
    # Keys are hashes, which do not compress. FIFO compaction would be cheaper still, but it drops live keys.
    options.set_compression_type(rocksdict.DBCompressionType.none())
    options.set_compaction_style(rocksdict.DBCompactionStyle.universal())
    options.set_level_zero_file_num_compaction_trigger(8)
    options.set_write_buffer_size(2**25)
    options.set_arena_block_size(2**18)
    options.set_keep_log_file_num(1)
    options.set_manifest_preallocation_size(2**14)
    with disk_faults(path):
        path.mkdir(parents=True, exist_ok=True)
        return rocksdict.Rdict(str(path), options)


def _without_log() -> rocksdict.WriteOptions:
    options = rocksdict.WriteOptions()
    options.disable_wal = True  # type: ignore[method-assign, assignment]
    options.memtable_insert_hint_per_batch = True
    return options
