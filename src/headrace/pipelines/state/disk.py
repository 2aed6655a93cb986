"""Faults of the disk that holds the state, and checks that it has room."""

import errno
import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headrace.errors import Blocked, Unreachable

#: With less free space than this, RocksDB cannot even open a store.
LEAST_FREE_BYTES = 2**20

_NO_ROOM = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


class DiskFault(Unreachable):
    """The state on disk is damaged. It is only a cache, so the remedy is to build it again."""


class DiskFull(Blocked):
    """The state on disk is sound, and is kept until there is room."""

    def __init__(self, directory: Path, needed: int = LEAST_FREE_BYTES) -> None:
        super().__init__(
            f"the state disk is full; free at least {math.ceil(needed / 2**20):,} MiB for {directory}"
        )


@contextmanager
def disk_faults(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # rocksdict raises nothing more exact
        if any(text in str(error) for text in _NO_ROOM):
            raise DiskFull(path) from None
        raise DiskFault(f"cannot use the state in {path}: {error}") from None


def require_room(directory: Path, needed: int = LEAST_FREE_BYTES) -> None:
    """Writes a file of that size and deletes it, since the free space shows no quota or read-only mount."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if free_bytes(directory) < needed:
            raise DiskFull(directory, needed)
        with tempfile.TemporaryFile(dir=directory) as file:
            for _ in range(0, needed, LEAST_FREE_BYTES):
                file.write(bytes(LEAST_FREE_BYTES))
    except OSError as error:
        raise unusable(directory, error, needed) from None


def unusable(directory: Path, error: OSError, needed: int = LEAST_FREE_BYTES) -> Blocked:
    if error.strerror in _NO_ROOM:
        return DiskFull(directory, needed)
    return Blocked(f"cannot write the state in {directory}: {error.strerror}; make that folder writable")


def free_bytes(directory: Path) -> int:
    usage = os.statvfs(directory)
    return usage.f_bavail * usage.f_frsize
