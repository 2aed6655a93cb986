"""A lock that refuses a second caller instead of making it wait."""

import threading

from headrace.connectors.errors import ConcurrentCall


class Exclusive:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            raise ConcurrentCall

    def __exit__(self, *_: object) -> None:
        self._lock.release()
