"""An answer that many may want at once, from a service that may be slow to give it."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from headrace.errors import Unreachable

T = TypeVar("T")


class Latest(Generic[T]):
    """Asks only on demand, one question at a time, and keeps the answer or error for `lasts` seconds."""

    def __init__(self, ask: Callable[[], T], lasts: float) -> None:
        self._ask, self._lasts = ask, lasts
        self._lock, self._thread = threading.Lock(), ThreadPoolExecutor(1)
        self._answer: Future[T] | None = None
        self._answered = 0.0

    def get(self, patience: float | None = None) -> T:
        """Raises what the question raised, or Unreachable after `patience` seconds."""
        with self._lock:
            if not self._answer or (self._answer.done() and time.monotonic() - self._answered > self._lasts):
                self._answer = self._thread.submit(self._timed)
            answer = self._answer
        try:
            return answer.result(patience)
        except TimeoutError:
            raise Unreachable(f"Kafka has not answered within {patience:g} s") from None

    def forget(self) -> None:
        """For after an act that changed the answer."""
        with self._lock:
            self._answer = None

    def _timed(self) -> T:
        try:
            return self._ask()
        finally:
            self._answered = time.monotonic()
