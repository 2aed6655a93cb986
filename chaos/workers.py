"""A worker's process, and what it logs."""

import resource
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from chaos.services import crash_report, variables
from chaos.waiting import expect, pause, within

_OUT_OF_REACH = 3
#: These workers fill their batches after any fault, and so judge the next one during a commit.
_AHEAD, _SMALL_BATCHES = ("w0", "w2"), ("--batch", "500")


class Worker:
    def __init__(self, name: str, root: Path, logs: Path, breakages: Sequence[str]) -> None:
        self.name, self.state = name, root / ".headrace/workers/chaos" / name
        self.lines: list[str] = []
        self._mishaps: list[str] = []
        program = ["chaos.sabotage", ",".join(breakages)] if breakages else ["headrace"]
        self._command = [sys.executable, "-m", *program, "run", "--name", name]
        self._command += ["--only", "gate,connectors,joins", *(_SMALL_BATCHES if name in _AHEAD else ())]
        self._root, self._log = root, logs / f"{name}.log"
        self._process: subprocess.Popen[str] | None = None

    def start(self) -> None:
        """Like a supervisor, tries again while the worker exits because a service is out of reach."""

        def runs() -> bool:
            if self._process is None or self._process.poll() == _OUT_OF_REACH:
                self._launch()
            return self.said(f"worker {self.name} runs", mark) or self._process.poll() not in (
                None,
                _OUT_OF_REACH,
            )

        mark = len(self.lines)
        expect(f"{self.name} to start", 120, runs)

    def revive(self) -> None:
        if self._process and self._process.poll() is not None:
            self.stop(signal.SIGKILL)
            self.start()

    def send(self, how: signal.Signals) -> None:
        if self._process:
            self._process.send_signal(how)

    def stop(self, how: signal.Signals, *, signalled: bool = False) -> int | None:
        """Gives the exit status. A worker that is still there after 45 s logs its stacks, and dies."""
        if (process := self._process) is None:
            return None
        if process.poll() is not None and not signalled:
            self._mishaps.append(f"ended by itself, with {self._ending(process)}")
            self._process = None
            return process.returncode
        process.send_signal(how)
        try:
            if process.wait(45) not in (0, -how, -signal.SIGKILL):
                self._mishaps.append(f"ended at {how.name} with {self._ending(process)}")
        except subprocess.TimeoutExpired:
            self._mishaps.append(f"did not end at {how.name}")
            process.send_signal(signal.SIGABRT)
            within(5, lambda: process.poll() is not None)
            process.kill()
        self._process = None
        return process.wait()

    def limit_files(self, most_bytes: int | None) -> None:
        """No file that it writes can grow past this, as on a full disk. Its log is a pipe."""
        if self._process and self._process.poll() is None:
            hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
            resource.prlimit(self._process.pid, resource.RLIMIT_FSIZE, (most_bytes or hard, hard))

    def lose_disk(self) -> int:
        """Counts the files that were lost."""
        files = sum(path.is_file() for path in self.state.rglob("*"))
        shutil.rmtree(self.state, ignore_errors=True)
        return files

    def said(self, words: str, mark: int) -> str | None:
        """The first line with these words, after the first `mark` lines."""
        return next((line.strip() for line in self.lines[mark:] if words in line), None)

    def troubles(self) -> list[str]:
        """No fault excuses a crash, a job that gives up, or an error that the product did not expect."""
        logged = filter(None, (self.said(words, 0) for words in ("Traceback", ": stopped:", '  File "')))
        return [f"{self.name} {what}" for what in (*self._mishaps, *(f"logged `{line}`" for line in logged))]

    def _ending(self, process: subprocess.Popen[str]) -> str:
        if process.returncode >= 0:
            return str(process.returncode)
        self._listener.join(5)
        return f"{process.returncode}: {crash_report(''.join(self.lines[self._launched :]))}"

    def _launch(self) -> None:
        pause(0)
        # Under a limit, Python can leave a cut bytecode file behind.
        careful = {"PYTHONDONTWRITEBYTECODE": "1"}
        self._process = subprocess.Popen(
            self._command,
            cwd=self._root,
            env=variables() | careful,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self._launched = len(self.lines)
        self._listener = threading.Thread(target=self._listen, args=[self._process], daemon=True)
        self._listener.start()

    def _listen(self, process: subprocess.Popen[str]) -> None:
        with process.stdout as output, self._log.open("a", buffering=1) as log:
            for line in output:
                self.lines.append(line)
                log.write(line)
