"""A generation: the state written during one stretch of the journal, in a RocksDB of its own."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import msgspec
from rocksdict import (
    BlockBasedOptions,
    Cache,
    DBCompactionStyle,
    DBCompressionType,
    Options,
    Rdict,
    WriteBatch,
    WriteOptions,
)

from headrace.errors import Unreachable
from headrace.pipelines.state.bloom import Bloom, Probes

_SAVED = b"saved/1"
_CACHE = Cache(64 * 2**20)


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
        self._path, self._db = path, db

    @classmethod
    def create(cls, path: Path, extent: Extent) -> Self:
        shutil.rmtree(path, ignore_errors=True)
        return cls(path, _open(path), extent, Bloom.sized_for(extent.capacity))

    @classmethod
    def open(cls, path: Path) -> Self | None:
        """None unless `path` holds a saved generation that can be read."""
        try:
            db = _open(path)
            with _disk(path):
                if saved := db.get(_SAVED):
                    extent, bloom = msgspec.msgpack.decode(saved, type=tuple[Extent, bytes])
                    return cls(path, db, extent, Bloom.load(bloom))
                db.close()
        except DiskFault:
            pass
        return None

    def get(self, keys: list[bytes]) -> list[bytes | None]:
        with _disk(self._path):
            return self._db.get(keys)  # type: ignore[arg-type, return-value]

    def put(self, values: Mapping[bytes, bytes]) -> None:
        keys, contents = list(values), list(values.values())
        self.bloom.add(probes := Probes(keys))
        batch = WriteBatch(raw_mode=True)
        put = batch.put
        for place in probes.order():  # RocksDB takes them much faster in order.
            put(keys[place], contents[place])
        with _disk(self._path):
            self._db.write(batch, _unlogged())
        self.extent.count += len(keys)
        self.unsaved += len(keys)

    def save(self) -> None:
        if self.unsaved:
            with _disk(self._path):
                self._db.put(_SAVED, msgspec.msgpack.encode((self.extent, self.bloom.dump())), _unlogged())
                self._db.flush(wait=False)
            self.unsaved = 0

    def close(self) -> None:
        with _disk(self._path):
            self._db.close()

    def destroy(self) -> None:
        try:
            self.close()
        finally:
            shutil.rmtree(self._path, ignore_errors=True)


class DiskFault(Unreachable):
    """The state's disk is full or damaged. It is only a cache, so the remedy is to build it again."""


@contextmanager
def _disk(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # rocksdict raises nothing more exact
        raise DiskFault(f"cannot use the state in {path}: {error}") from None


def _open(path: Path) -> Rdict:
    table = BlockBasedOptions()
    table.set_block_cache(_CACHE)
    options = Options(raw_mode=True)
    options.set_block_based_table_factory(table)
    # Keys are hashes, which do not compress. FIFO compaction would be cheaper still, but it drops live keys.
    options.set_compression_type(DBCompressionType.none())
    options.set_compaction_style(DBCompactionStyle.universal())
    options.set_level_zero_file_num_compaction_trigger(8)
    options.set_write_buffer_size(2**25)
    options.set_arena_block_size(2**18)
    options.set_keep_log_file_num(1)
    with _disk(path):
        path.mkdir(parents=True, exist_ok=True)
        return Rdict(str(path), options)


def _unlogged() -> WriteOptions:
    options = WriteOptions()
    options.disable_wal = True  # type: ignore[method-assign, assignment]
    options.memtable_insert_hint_per_batch = True
    return options
