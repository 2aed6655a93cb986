"""Running a contender as a process of its own."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import psutil
from click import ClickException

Command = Sequence[str | Path]

# Settings meant for the user's own programs could tune a contender, or point it at another host.
_FOREIGN = ("headrace_", "quix")


class Program:
    def __init__(self, process: psutil.Popen, log: Path) -> None:
        self._process, self._log = process, log

    def resident_bytes(self) -> int:
        """Raises if the program has ended."""
        if (status := self._process.poll()) is not None:
            raise self.failure(f"ended with status {status}")
        return self._process.memory_info().rss

    def resident_bytes_until_done(self) -> int:
        """0 once the program has ended."""
        return 0 if self._process.poll() is not None else self._process.memory_info().rss

    def finish(self) -> None:
        if status := self._process.wait():
            raise self.failure(f"ended with status {status}")

    def failure(self, what: str) -> ClickException:
        command = " ".join(map(str, self._process.args))
        return ClickException(f"`{command}` {what}. Its last output:\n{self._log.read_text()[-3000:]}")


@contextmanager
def running(command: Command, folder: Path) -> Iterator[Program]:
    log = folder / "output.log"
    with log.open("w") as output:
        process = psutil.Popen(command, cwd=folder, env=_variables(), stdout=output, stderr=subprocess.STDOUT)
    try:
        yield Program(process, log)
    finally:
        _stop(process)


def _variables() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not name.lower().startswith(_FOREIGN)}
    return {**kept, "no_proxy": "*", "NO_PROXY": "*"}


def _stop(process: psutil.Popen) -> None:
    """Politely at first, so that no open transaction holds up whoever reads the output."""
    if process.poll() is None:
        process.terminate()
        if psutil.wait_procs([process], timeout=20)[1]:
            process.kill()
            process.wait()
