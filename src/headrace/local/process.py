"""A local service's process, which outlives the command that starts it, and its ports on loopback."""

import contextlib
import fcntl
import os
import random
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from headrace.config.stack_directory import HOST, StackDirectory
from headrace.core.errors import Unreachable
from headrace.core.retry import RetryPolicy

# Below the ranges that systems give to outgoing connections, one of which could otherwise take the
# port of a service while it is stopped.
_PORTS = range(20_000, 32_000)
_STARTING = RetryPolicy(0.05, timeout=120)
_STOPPING = RetryPolicy(0.05, timeout=30)
# The process records its own id, so that no crash of ours can leave one that `down` cannot find. Nor
# could `down` find one whose directory was deleted, so a watcher in its process group then ends it.
_WRAPPER = """
echo $$ > pid || exit
(while [ -e pid ] && kill -0 $$; do sleep 2; done; kill -KILL -$$) </dev/null >/dev/null 2>&1 &
exec "$@"
"""


class ServiceProcess:
    def __init__(self, stack: StackDirectory, service: str) -> None:
        self._stack, self._service = stack, service
        self._pid_file = stack.pid_file(service)
        self.directory = self._pid_file.parent
        self._log = self.directory / "output.log"

    @property
    def running(self) -> bool:
        return self._stack.is_running(self._service)

    def launch(self, command: Sequence[str | Path], variables: Mapping[str, str]) -> None:
        """Runs `command` in the service's directory and a session of its own. Its stdin holds the lock."""
        self.directory.mkdir(exist_ok=True)
        if self._log.exists():
            self._log.replace(self.directory / "previous.log")
        with self._pid_file.open("w+b") as lock, self._log.open("wb") as log:
            fcntl.flock(lock, fcntl.LOCK_EX)
            child = subprocess.Popen(
                ["/bin/sh", "-c", _WRAPPER, self._service, *command],
                cwd=self.directory,
                env=variables,
                stdin=lock,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        threading.Thread(target=child.wait, daemon=True).start()

    def wait_until(self, ready: Callable[[], bool]) -> None:
        """Raises Unreachable if the process ends first, or takes too long."""
        if not _STARTING.wait_until(lambda: not self.running or ready()):
            raise self.failure(f"did not answer in {_STARTING.timeout} s")
        if not self.running:
            raise self.failure("stopped while starting")

    def wait_for_exit(self) -> None:
        if not _STARTING.wait_until(lambda: not self.running):
            raise self.failure(f"was not prepared in {_STARTING.timeout} s")

    def stop(self, *, kill: bool = False) -> None:
        for how in (signal.SIGKILL,) if kill else (signal.SIGTERM, signal.SIGKILL):
            self._signal(how)
            if _STOPPING.wait_until(lambda: not self.running):
                return
        raise self.failure("does not stop")

    def failure(self, what: str) -> Unreachable:
        tail = "\n".join(self._log.read_text(errors="replace").splitlines()[-25:])
        return Unreachable(f"the local {self._service} {what}. The end of {self._log}:\n{tail}")

    def _signal(self, how: signal.Signals) -> None:
        """The id is used only while the lock shows that its process lives."""
        _STOPPING.wait_until(lambda: not self.running or self._pid_file.read_text().endswith("\n"))
        if self.running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(int(self._pid_file.read_text()), how)


def is_free(port: int) -> bool:
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        return False
    return True


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((HOST, port)) == 0


def free_port(besides: Collection[int] = ()) -> int:
    candidates = random.SystemRandom().sample(_PORTS, len(_PORTS))
    return next(port for port in candidates if port not in besides and is_free(port))
