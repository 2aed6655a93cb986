"""The monitor as one of a worker's jobs: a process of its own, so that it never holds up the gate."""

import pickle
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from headrace.errors import ConfigError, Unreachable
from headrace.settings import Environment

_RESTART_SECONDS = 10.0


class MonitorJob:
    def __init__(self, root: Path, env: Environment, directory: Path) -> None:
        self._orders = pickle.dumps((root.resolve(), env, directory.resolve()))
        self._child: subprocess.Popen[bytes] | None = None
        self._ended = -_RESTART_SECONDS

    def step(self) -> int:
        if not self._child and time.monotonic() - self._ended > _RESTART_SECONDS:
            self._child = self._start()
        time.sleep(0.1)
        if self._child and self._child.poll() is not None:
            child, self._child, self._ended = self._child, None, time.monotonic()
            reason = child.communicate()[0].decode(errors="replace").strip()
            if child.returncode == ConfigError.exit_status:
                raise ConfigError(reason)
            raise Unreachable(
                reason or f"its process ended with status {child.returncode}; starting it again"
            )
        return 0

    def say_waiting(self, reason: str) -> None:
        """Its silence says so: health becomes unknown."""

    def drained(self) -> bool:
        return True

    def close(self) -> None:
        if self._child:
            with suppress(subprocess.TimeoutExpired):
                self._child.communicate(timeout=5)
            self._child.kill()
            self._child.wait()

    def _start(self) -> "subprocess.Popen[bytes]":
        """The orders hold passwords, so they go by pipe. With -P, no file in the workspace is imported."""
        command = [sys.executable, "-P", "-m", "headrace.ops.monitor"]
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert child.stdin
        child.stdin.write(self._orders)
        child.stdin.flush()
        return child
