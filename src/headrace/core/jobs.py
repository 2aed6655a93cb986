"""A worker's job that is a process of its own, so that it never holds up the gate.

The process of a ChildJob. It reads its orders from its parent, and ends when that pipe closes.
"""

import asyncio
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import psutil

from headrace.core.errors import ConfigError, HeadraceError, Unreachable, safe_traceback
from headrace.core.logs import start_logging

_RESTART_SECONDS = 10.0
_MEASURE_SECONDS = 2.0

_resident: "dict[ChildProcessJob, int]" = {}


def children_bytes() -> int:
    """The resident memory of the processes of all ChildJobs, as last measured."""
    return sum(list(_resident.values()))


class ChildProcessJob:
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

    def report_waiting(self, reason: str) -> None:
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


log = logging.getLogger(__name__)

_GRACE_SECONDS = 3.0


def run_child(serve: Callable[..., Coroutine[Any, Any, None]]) -> None:
    """`serve` gets an event that is set once the parent has gone, and then the orders."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears Ctrl-C too, and says when to end.
    os.nice(5)
    start_logging(others=logging.CRITICAL)
    orders, orphaned = pickle.load(sys.stdin.buffer), threading.Event()
    threading.Thread(target=_await_parent, args=(orphaned,), daemon=True).start()
    try:
        asyncio.new_event_loop().run_until_complete(serve(orphaned, *orders))
    except HeadraceError as error:
        print(error, flush=True)
        os._exit(error.exit_status)
    except BaseException as error:
        log.error("%s", safe_traceback(error))
        os._exit(1)
    os._exit(0)


def _await_parent(orphaned: threading.Event) -> None:
    """The pipe closes however the parent ends."""
    sys.stdin.buffer.read()
    orphaned.set()
    threading.Event().wait(_GRACE_SECONDS)
    os._exit(0)


class Job(Protocol):
    def step(self) -> int:
        """Does a bounded piece of work and counts its records. May be called again after any error."""

    def report_waiting(self, reason: str) -> None:
        """Lets `status` know, where that is possible."""

    def drained(self) -> bool:
        """Whether all that was there at the first call is done."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class JobSpec:
    #: Called on the job's own thread, and again after Unreachable.
    start: Callable[[], Job]
    #: In a drain, the jobs that feed this one and so must end first.
    after: tuple[str, ...] = ()
    #: Such a job serves the others, and does not keep alive a worker whose real work has failed.
    auxiliary: bool = False
    #: Under `follow`, the job is started anew when this changes.
    revision: object = None
    #: Such a job takes on a new edition by itself, unless it has failed.
    reloads: bool = False
