"""A loop as one of a worker's jobs."""

import time

from headrace.pipelines.engine.horizon import Horizon
from headrace.pipelines.engine.loop import Loop

_ASK_WHILE_BUSY = 1.0


class LoopJob:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._horizon: Horizon | None = None
        self._busy = False
        self._asked = 0.0

    def step(self) -> int:
        records = self._loop.step()
        self._busy = records >= self._loop.tuning.most_records
        return records

    def say_waiting(self, reason: str) -> None:
        self._loop.say_waiting(reason)

    def drained(self) -> bool:
        """Whether all that was there at the first call has an outcome, whichever worker holds it."""
        self._horizon = self._horizon or self._loop.horizon()
        if self._busy and time.monotonic() - self._asked < _ASK_WHILE_BUSY:
            return False
        self._asked = time.monotonic()
        if drained := self._loop.has_passed(self._horizon):
            self._loop.tidy_up()
        return drained

    def close(self) -> None:
        self._loop.close()
