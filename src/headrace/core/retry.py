"""The one retry policy: how long to pause between attempts, and when to give up.

It keeps no exception between attempts. A traceback would hold a failed Kafka client, and its threads, alive.
"""

import math
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from itertools import count
from typing import TypeVar

from headrace.core.errors import Unreachable

T = TypeVar("T")


@dataclass(frozen=True)
class RetryPolicy:
    """`RetryPolicy(0.1, max_pause=3, timeout=60)` pauses for 0.1 s, 0.2 s, 0.4 s ... 3 s, for a minute.

    Times are in seconds. With neither `timeout` nor `max_attempts`, it never gives up.
    """

    pause: float
    _: KW_ONLY
    #: If set, the pause grows by `factor` after each failure, up to this.
    max_pause: float | None = None
    factor: float = 2
    #: The share of each pause that may be cut off at random, so that competing writers fall out of step.
    jitter: float = 0
    #: An attempt that fails later than this after the first began is the last. None is interrupted.
    timeout: float = math.inf
    max_attempts: float = math.inf

    def pause_after(self, failures: int) -> float:
        """The pause after that many failures in a row, for a caller that does its own waiting."""
        pause = self.pause
        if self.max_pause is not None:
            pause = min(self.max_pause, pause * self.factor ** min(failures - 1, 64))
        return pause * (1 - self.jitter * random.random())

    def attempts(self) -> Iterator[int]:
        """Yields 1 at once, then 2, 3... after a sleep. Leave the loop on success. Ends on giving up."""
        deadline = time.monotonic() + self.timeout
        for attempt in count(1):
            yield attempt
            if attempt >= self.max_attempts or time.monotonic() > deadline:
                return
            time.sleep(self.pause_after(attempt))

    def call(self, action: Callable[[], T], on: type[Exception] = Unreachable) -> T:
        """Calls `action` again while it raises `on`. Raises the last such error on giving up."""
        attempts = self.attempts()
        next(attempts)
        while True:
            try:
                return action()
            except on:
                if not next(attempts, 0):
                    raise

    def wait_until(self, done: Callable[[], object]) -> bool:
        """Polls `done`. False if it was still false on giving up."""
        return any(done() for _ in self.attempts())
