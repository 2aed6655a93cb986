"""The user's cache of downloaded programs."""

from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path
from rich.console import Console

#: Progress goes here, so that standard output holds only a command's answer.
STDERR = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def cached(name: str, fill: Callable[[Path], None]) -> Path:
    """The cache's directory `name`. `fill` runs in one process at a time, until it has once succeeded."""
    directory = user_cache_path("headrace") / name
    complete = directory / ".complete"
    if not complete.exists():
        directory.mkdir(parents=True, exist_ok=True)
        with _announced(FileLock(directory.with_name(f"{name}.lock"))):
            if not complete.exists():
                fill(directory)
                complete.touch()
    return directory


def _announced(lock: FileLock) -> FileLock:
    try:
        with lock.acquire(blocking=False):
            pass
    except Timeout:
        STDERR.print("Waiting for another headrace command to finish the same download")
    return lock
