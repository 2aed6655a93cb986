"""Waiting that is bounded, and that ends at once when the campaign is called off."""

import threading
import time
from collections.abc import Callable

#: Set when the campaign ends, for whatever reason.
HALT = threading.Event()


class Halted(Exception):
    """The campaign is over, so start nothing more."""


class Overdue(Exception):
    """What was waited for did not come."""


def pause(seconds: float) -> None:
    if HALT.wait(max(0, seconds)):
        raise Halted


def within(seconds: float, done: Callable[[], object], every: float = 0.1) -> bool:
    deadline = time.monotonic() + seconds
    while not done():
        if time.monotonic() > deadline:
            return False
        pause(every)
    return True


def expect(what: str, seconds: float, done: Callable[[], object], every: float = 0.1) -> None:
    if not within(seconds, done, every):
        raise Overdue(f"waited {seconds:.0f} s for {what}")
