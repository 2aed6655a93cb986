"""Faults of the disk that holds the state, and checks that it has room."""

import errno
import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headrace.core.errors import Blocked, Unreachable

#: With less free space than this, the disk counts as full.
LEAST_FREE_BYTES = 2**20

_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_NOT_PERMITTED = {errno.EACCES, errno.EPERM, errno.EROFS}


class StateCorrupted(Unreachable):
    """The state on disk is damaged. It is only a cache, so the remedy is to build it again."""


class DiskUnwritable(Blocked):
    """The disk is full, or refuses writes. The state on it is sound, and is kept."""


@contextmanager
def disk_faults(path: Path) -> Iterator[None]:
    """Turns any error into DiskUnwritable or StateCorrupted."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _NO_ROOM | _NOT_PERMITTED:
            raise unwritable_error(path, error) from None
        raise StateCorrupted(f"cannot use the state in {path}: {error}") from None


def require_free(directory: Path, needed: int) -> None:
    with disk_faults(directory):
        usage = os.statvfs(directory)
    if usage.f_bavail * usage.f_frsize < needed:
        raise _full(directory, needed)


def require_room(directory: Path, needed: int = LEAST_FREE_BYTES) -> None:
    """Writes a file of that size and deletes it, since the free space shows no quota or read-only mount."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        require_free(directory, needed)
        with tempfile.TemporaryFile(dir=directory) as file:
            for _ in range(0, needed, LEAST_FREE_BYTES):
                file.write(bytes(LEAST_FREE_BYTES))
    except OSError as error:
        raise unwritable_error(directory, error, needed) from None


def unwritable_error(directory: Path, error: OSError, needed: int = LEAST_FREE_BYTES) -> DiskUnwritable:
    if error.errno in _NO_ROOM:
        return _full(directory, needed)
    return DiskUnwritable(
        f"cannot write the state in {directory}: {error.strerror}; make that folder writable"
    )


def _full(directory: Path, needed: int) -> DiskUnwritable:
    return DiskUnwritable(
        f"the state disk is full; free at least {math.ceil(needed / 2**20):,} MiB for {directory}"
    )
