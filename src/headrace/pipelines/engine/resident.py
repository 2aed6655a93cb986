"""The memory that this process really holds."""

import ctypes
import platform

import psutil  # type: ignore[import-untyped]


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def release_freed() -> None:
    """glibc keeps what a thread has freed for that thread, so one job could not use what another gave up."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
