"""A stream's rate limits, counted in Redis: one script for a batch that fits."""

import logging
import time
from collections.abc import Callable, Sequence
from hashlib import blake2s

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.client.manifest import Manifest
from headrace.clock import now_ms
from headrace.contracts.limits import RateLimit
from headrace.errors import Unreachable
from headrace.pipelines.limits import scripts
from headrace.pipelines.limits.cells import Cells
from headrace.pipelines.limits.claims import Claims, Outcome, Shortage
from headrace.pipelines.limits.connection import Connection

log = logging.getLogger(__name__)

VERSION = 1

_DROP_AT_ONCE = 500
_SHORTEST_REST_MS = 1_000
#: Under `onOutage: allow`, Redis is left alone for this many times as long as it took to fail.
_REST_FACTOR = 10


class Limiter:
    """Every key has the stream's hash tag, so that one script can reach them all on Redis Cluster."""

    def __init__(
        self,
        limits: Sequence[RateLimit],
        url: str,
        prefix: str,
        manifest: Manifest,
        clock: Callable[[], int] = now_ms,
        trial: str = "",
    ) -> None:
        """The limits of a version on trial are counted apart, under its name."""
        self._trial = trial
        #: Until when a throttle is known to be spent.
        self.closed_until = 0
        self._limits, self._redis, self._clock, self._name = limits, Connection(url), clock, manifest.stream
        # Environments with one Redis and one prefix must not drop each other's windows.
        cluster = blake2s(manifest.secret.encode(), digest_size=4).hexdigest()
        self._stem = f"{prefix}headrace:limits:{VERSION}:{{{prefix}{manifest.stream}}}:{cluster}:"
        self._shared = f"{self._stem}settled", f"{self._stem}index"
        self._settled = self._resting_until = 0
        self.follow(manifest)

    def follow(self, manifest: Manifest) -> None:
        """Counting begins anew at each move, after which an offset may come again, or be another's."""
        self._secret, self._began = manifest.secret, manifest.moves[-1].time
        reading = blake2s(
            f"{len(manifest.moves)}:{manifest.secret}{self._trial}".encode(), digest_size=6
        ).hexdigest()
        self._reading = f"{self._stem}{reading}:"

    def charge(self, claims: Claims, passing: NDArray[np.bool_]) -> Outcome | Shortage:
        """Raises Unreachable, unless the limits allow records through an outage."""
        if self._clock() < self._resting_until:
            return Outcome.UNCOUNTED
        started = time.monotonic()
        try:
            while not (answer := self._ask(claims, passing)):
                pass
        except Unreachable as error:
            if self._limits[0].on_outage == "wait":
                raise
            self._rest(error, time.monotonic() - started)
            return Outcome.UNCOUNTED
        if self._resting_until:
            log.info("%s: Redis is back, and rate limits hold again", self._name)
            self._resting_until = 0
        return answer

    def settle(self, time_ms: int) -> None:
        """Drops the windows that had ended by then. What an outage leaves goes the next time."""
        if self._clock() < self._resting_until:
            return
        try:
            while self._drop_some(time_ms) == _DROP_AT_ONCE:
                pass
        except Unreachable as error:
            log.warning("%s: cannot drop old windows now: %s", self._name, error)

    def _ask(self, claims: Claims, passing: NDArray[np.bool_]) -> Outcome | Shortage | None:
        """None if a window turns out to have been dropped. Asked again, it knows."""
        now = self._clock()
        cells = Cells(self._secret, self._began, self._settled, now)
        for limit, buckets in zip(self._limits, claims.buckets, strict=True):
            cells.add(limit, claims.times, buckets)
        keys = [*self._shared, *(self._reading + name for name in ("receipts", *cells.names))]
        records = claims.sources, (claims.owners + 1).tolist(), claims.offsets.tolist(), passing.tolist()
        request = msgspec.msgpack.encode((now, cells.windows, cells.buckets, cells.limits, *records))
        reply = self._redis.call("EVAL", scripts.CHARGE, len(keys), *keys, request)
        settled, counts, free = msgspec.msgpack.decode(reply, type=tuple[int, list[int], list[int]])
        self._settled = max(self._settled, settled)
        if any(window["due"] <= settled for window in cells.windows):
            return None
        if not counts:
            return Outcome.CHARGED
        shortage = cells.shortage(counts, free)
        for limit, own in zip(self._limits, shortage.cells, strict=True):
            if limit.throttles and shortage.room[own].min() == 0:
                self.closed_until = max(self.closed_until, (now // limit.window_ms + 1) * limit.window_ms)
        return shortage

    def _drop_some(self, time_ms: int) -> int:
        due = self._redis.call("ZRANGEBYSCORE", self._shared[1], "-inf", time_ms, "LIMIT", 0, _DROP_AT_ONCE)
        self._redis.call("EVAL", scripts.DROP, 2 + len(due), *self._shared, *due, time_ms)
        return len(due)

    def _rest(self, error: Unreachable, seconds: float) -> None:
        if not self._resting_until:
            log.warning("%s: records pass uncounted, marked degraded: %s", self._name, error)
        self._resting_until = self._clock() + max(_SHORTEST_REST_MS, int(seconds * 1000 * _REST_FACTOR))
