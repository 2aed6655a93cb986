"""A generation: the state written during one stretch of the journal, in a RocksDB of its own."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import msgspec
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

from headrace.pipelines.state.bloom import KEY_BYTES, Bloom, Probes
from headrace.pipelines.state.disk import DiskFault, disk_faults
from headrace.pipelines.state.memory import StateMemory

_SAVED = b"saved/1"
#: What a key takes in a write buffer, besides its value.
_ENTRY_BYTES = KEY_BYTES + 24


class Extent(msgspec.Struct):
    """What a generation holds: journal offsets `first` up to `next`, decided from `oldest` to `newest`."""

    first: int
    next: int
    oldest: int
    newest: int
    capacity: int
    count: int = 0


class Generation:
    """Written without a log of its own: the journal is the log.

    RocksDB flushes writes in order, so whatever survives a crash includes all that came before the last
    saved extent that survives. Replaying the journal from there writes the rest again.
    """

    def __init__(self, path: Path, db: Rdict, extent: Extent, bloom: Bloom) -> None:
        self.extent, self.bloom = extent, bloom
        self.unsaved = 0
        #: The bytes that RocksDB may still hold in its write buffer.
        self.buffered = 0
        self._path, self._db = path, db

    @classmethod
    def create(cls, path: Path, extent: Extent, memory: StateMemory) -> Self:
        shutil.rmtree(path, ignore_errors=True)
        return cls(path, _open(path, memory.cache), extent, memory.new_filter(extent.capacity))

    @classmethod
    def open(cls, path: Path, memory: StateMemory) -> Self | None:
        """None unless `path` holds a saved generation that can be read. Raises DiskUnwritable."""
        try:
            db = _open(path, memory.cache)
            with disk_faults(path):
                if saved := db.get(_SAVED):
                    extent, bloom = msgspec.msgpack.decode(saved, type=tuple[Extent, bytes])
                    return cls(path, db, extent, memory.saved_filter(bloom))
                db.close()
        except DiskFault:
            pass
        return None

    def get(self, keys: list[bytes]) -> list[bytes | None]:
        with disk_faults(self._path):
            return self._db.get(keys)  # type: ignore[arg-type, return-value]

    def put(self, values: Mapping[bytes, bytes]) -> None:
        keys, contents = list(values), list(values.values())
        self.bloom.add(probes := Probes(keys))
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
