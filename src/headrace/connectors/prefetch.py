"""One page on its way, on a thread of its own."""

import threading

from headrace.connectors.api import Api, Fetched
from headrace.connectors.errors import Closed
from headrace.connectors.page import PageRequest


class Prefetch:
    def __init__(self, api: Api, request: PageRequest) -> None:
        self._outcome: Fetched | BaseException = Closed()
        self._ready = threading.Event()
        threading.Thread(target=self._run, args=(api, request), name="headrace-prefetch", daemon=True).start()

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

    def _run(self, api: Api, request: PageRequest) -> None:
        try:
            self._outcome = api.fetch(request)
        except BaseException as error:
            self._outcome = error
        self._ready.set()
