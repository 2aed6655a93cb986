"""The memory that all of a worker's stores share: RocksDB's block cache, and room for Bloom filters."""

import logging
import threading
import weakref

from rocksdict import Cache

from headrace.pipelines.state.bloom import Bloom

log = logging.getLogger(__name__)


class StateMemory:
    """A filter that does not fit is made smaller. That costs look-ups in RocksDB, and changes no answer."""

    def __init__(self, cache_bytes: int = 2**26, filter_bytes: int = 2**27) -> None:
        self.cache = Cache(cache_bytes)
        self._cache_bytes, self._filter_bytes = cache_bytes, filter_bytes
        self._filters, self._warned = 0, False
        self._lock = threading.RLock()

    @property
    def used_bytes(self) -> int:
        return self._cache_bytes + self._filters

    def new_filter(self, capacity: int) -> Bloom:
        """It takes at most half of what is left, so that later ones get some too."""
        most = Bloom.capacity_in(max(0, self._filter_bytes - self._filters) // 2)
        if most < capacity:
            self._warn()
        return self._counted(Bloom.sized_for(min(capacity, most)))

    def saved_filter(self, saved: bytes) -> Bloom:
        if self._filters + len(saved) > self._filter_bytes:
            self._warn()
            return Bloom.saturated()
        return self._counted(Bloom.load(saved))

    def _counted(self, bloom: Bloom) -> Bloom:
        self._count(bloom.size)
        weakref.finalize(bloom, self._count, -bloom.size)
        return bloom

    def _count(self, size: int) -> None:
        with self._lock:
            self._filters += size

    def _warn(self) -> None:
        if not self._warned:
            log.warning("the state has outgrown its Bloom filters, so look-ups are slower; raise --memory")
        self._warned = True
