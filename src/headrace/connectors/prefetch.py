"""A request to the API on its way, on a thread of its own."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from headrace.connectors.errors import Closed

T = TypeVar("T")


class Prefetch(Generic[T]):
    def __init__(self, fetch: Callable[[], T]) -> None:
        self._outcome: T | BaseException = Closed()
        self._ready = threading.Event()
        threading.Thread(target=self._run, args=(fetch,), name="headrace-prefetch", daemon=True).start()

    def wait(self, timeout: float | None) -> bool:
        return self._ready.wait(timeout)

    def result(self) -> T:
        self._ready.wait()
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    def abandon(self) -> None:
        """Wakes whoever waits, with Closed, even if the thread is stuck where it cannot be cut short."""
        self._ready.set()

    def _run(self, fetch: Callable[[], T]) -> None:
        try:
            self._outcome = fetch()
        except BaseException as error:
            self._outcome = error
        self._ready.set()
