"""Keeping one partition's backlog from starving the others.

Whenever its queue has been full, librdkafka starts again at the same partition, and a small fetch is used up
by the first few. So the partitions that have been read are skipped for a while if others have records.
"""

import time
from collections.abc import Callable, Collection

from headrace.scans import Partition

#: What was fetched of a skipped partition is fetched again, so turns must not be short.
_TURN_SECONDS = 2.0


class Rotation:
    def __init__(self) -> None:
        self.skipped: frozenset[Partition] = frozenset()
        self._heard: set[Partition] = set()
        self._starved: set[Partition] = set()
        self._began = time.monotonic()

    def observe(
        self,
        heard: Collection[Partition],
        ended: Collection[Partition],
        lagging: Callable[[], set[Partition]],
    ) -> None:
        """Called for each batch. `lagging` gives the partitions, of those being read, that have records."""
        self._heard.update(heard)
        self._starved.difference_update(ended)
        if self.skipped and not (heard and self._starved):
            self._begin(set())
        elif time.monotonic() - self._began > _TURN_SECONDS:
            self._begin(lagging() - self._heard if self._heard else set())

    def _begin(self, starved: set[Partition]) -> None:
        self.skipped = self.skipped | self._heard if starved else frozenset()
        self._heard, self._starved, self._began = set(), starved, time.monotonic()
