"""A worker's job that is a process of its own, so that it never holds up the gate."""

import pickle
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil  # type: ignore[import-untyped]

from headrace.errors import ConfigError, Unreachable

_RESTART_SECONDS = 10.0
_MEASURE_SECONDS = 2.0

_resident: "dict[ChildJob, int]" = {}


def children_bytes() -> int:
    """The resident memory of the processes of all ChildJobs, as last measured."""
    return sum(list(_resident.values()))


class ChildJob:
    def __init__(self, module: str, *orders: object, files: Sequence[int] = ()) -> None:
        """The module calls `child.obey`. It inherits the open `files`."""
        self._module, self._orders, self._files = module, pickle.dumps(orders), files
        self._child: subprocess.Popen[bytes] | None = None
        self._ended = self._measured = -_RESTART_SECONDS

    def step(self) -> int:
        if not self._child and time.monotonic() - self._ended > _RESTART_SECONDS:
            self._child = self._start()
        time.sleep(0.25)
        if self._child and self._child.poll() is not None:
            child, self._child, self._ended = self._child, None, time.monotonic()
            reason = child.communicate()[0].decode(errors="replace").strip()
            if child.returncode == ConfigError.exit_status:
                raise ConfigError(reason)
            raise Unreachable(
                reason or f"its process ended with status {child.returncode}; starting it again"
            )
        if self._child and time.monotonic() - self._measured > _MEASURE_SECONDS:
            _resident[self], self._measured = (
                psutil.Process(self._child.pid).memory_info().rss,
                time.monotonic(),
            )
        return 0

    def say_waiting(self, reason: str) -> None:
        """The child's silence says so."""

    def drained(self) -> bool:
        return True

    def close(self) -> None:
        _resident.pop(self, None)
        if self._child:
            with suppress(subprocess.TimeoutExpired):
                self._child.communicate(timeout=5)
            self._child.kill()
            self._child.wait()

    def _start(self) -> "subprocess.Popen[bytes]":
        """The orders hold passwords, so they go by pipe. With -P, no file in the workspace is imported."""
        command = [sys.executable, "-P", "-m", self._module]
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=self._files)
        assert child.stdin
        child.stdin.write(self._orders)
        child.stdin.flush()
        return child
