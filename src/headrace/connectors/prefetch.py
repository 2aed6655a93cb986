"""One page on its way, on a thread of its own."""

import threading
from collections.abc import Callable

from headrace.connectors.api import Fetched
from headrace.connectors.errors import Closed


class Prefetch:
    def __init__(self, fetch: Callable[[], Fetched]) -> None:
        self._outcome: Fetched | BaseException = Closed()
        self._ready = threading.Event()
        threading.Thread(target=self._run, args=(fetch,), name="headrace-prefetch", daemon=True).start()

    def wait(self, timeout: float | None) -> bool:
        return self._ready.wait(timeout)

    def result(self) -> Fetched:
        self._ready.wait()
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    def abandon(self) -> None:
        """Wakes whoever waits, with Closed, even if the thread is stuck where it cannot be cut short."""
        self._ready.set()

    def _run(self, fetch: Callable[[], Fetched]) -> None:
        try:
            self._outcome = fetch()
        except BaseException as error:
            self._outcome = error
        self._ready.set()
