"""Bloom filters over hashed keys, tested a batch at a time, and the memory that they share."""

import logging
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from rocksdict import Cache

log = logging.getLogger(__name__)

#: Each key sets five bits of one 64-bit word. At four keys a word, one look-up in 200 is a false positive.
_KEYS_A_WORD = 4
_SHIFTS = np.arange(0, 30, 6, dtype=np.uint64)


class BloomProbes:
    """Keys, prepared once for any number of filters."""

    def __init__(self, keys: Sequence[bytes]) -> None:
        halves = np.frombuffer(b"".join(keys), dtype="<u8").reshape(len(keys), 2)
        self.words: NDArray[np.uint64] = halves[:, 0]
        self.masks: NDArray[np.uint64] = np.zeros(len(keys), dtype=np.uint64)
        for shift in _SHIFTS:
            self.masks |= np.uint64(1) << ((halves[:, 1] >> shift) & np.uint64(63))

    def order(self) -> list[int]:
        """The positions of the keys, sorted by their first eight bytes."""
        order: list[int] = np.argsort(self.words.byteswap()).tolist()
        return order


@dataclass(eq=False)
class BloomFilter:
    """Has no false negatives. Past its capacity it only has more false positives."""

    words: NDArray[np.uint64]

    @classmethod
    def sized_for(cls, capacity: int) -> Self:
        return cls(np.zeros(capacity // _KEYS_A_WORD + 1, dtype="<u8"))

    @classmethod
    def load(cls, saved: bytes) -> Self:
        return cls(np.frombuffer(saved, dtype="<u8").copy())

    def dump(self) -> bytes:
        return self.words.tobytes()

    def add(self, probes: BloomProbes) -> None:
        np.bitwise_or.at(self.words, self._indexes(probes), probes.masks)

    def may_hold(self, probes: BloomProbes) -> NDArray[np.bool_]:
        return np.asarray(self.words[self._indexes(probes)] & probes.masks == probes.masks)

    def _indexes(self, probes: BloomProbes) -> NDArray[np.intp]:
        return (probes.words % np.uint64(len(self.words))).astype(np.intp)


class StateMemory:
    """What all of a worker's stores share: RocksDB's block cache, and a limit for Bloom filters.

    A filter that does not fit is made smaller. That costs look-ups in RocksDB, and changes no answer.
    """

    def __init__(self, cache_bytes: int = 2**26, filter_bytes: int = 2**27) -> None:
        self.cache = Cache(cache_bytes)
        self._cache_bytes, self._filter_limit = cache_bytes, filter_bytes
        self._filters, self._warned, self._lock = 0, False, threading.RLock()

    @property
    def used_bytes(self) -> int:
        return self._cache_bytes + self._filters

    def new_filter(self, capacity: int) -> BloomFilter:
        """Takes at most half of what is left, so that later filters get some too."""
        most = max(0, self._filter_limit - self._filters) // 2 // 8 * _KEYS_A_WORD
        if most < capacity:
            self._warn()
        return self._counted(BloomFilter.sized_for(min(capacity, most)))

    def saved_filter(self, saved: bytes) -> BloomFilter:
        if self._filters + len(saved) > self._filter_limit:
            self._warn()
            return BloomFilter.load(b"\xff" * 8)  # One word, which matches every key.
        return self._counted(BloomFilter.load(saved))

    def _counted(self, bloom: BloomFilter) -> BloomFilter:
        self._count(bloom.words.nbytes)
        weakref.finalize(bloom, self._count, -bloom.words.nbytes)
        return bloom

    def _count(self, size: int) -> None:
        with self._lock:
            self._filters += size

    def _warn(self) -> None:
        if not self._warned:
            log.warning("the state has outgrown its Bloom filters, so look-ups are slower; raise --memory")
        self._warned = True
