"""The console and the metrics as a worker's duty. The worker holds the ports; a child process answers."""

import logging
import select
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from headrace.config.settings import Environment
from headrace.config.stack_directory import HOST
from headrace.core.clock import now_ms
from headrace.core.disk import unwritable_error
from headrace.core.errors import HeadraceError, Unreachable
from headrace.core.jobs import ChildProcessJob, Job, JobSpec
from headrace.ops.console.access import (
    EVERYWHERE,
    ConsoleTokens,
    ListenAddress,
    RunningConsole,
    WebConfig,
    posted,
)
from headrace.ops.metrics.heartbeat import _EVERY_MS, JobStats, State, WorkerHeartbeat
from headrace.ops.worker.context import WorkerIdentity


class HeartbeatWriter:
    def __init__(self, file: Path) -> None:
        self.file, self._written = file, 0
        self._jobs: dict[str, JobStats] = {}

    def felt(self, specs: Mapping[str, JobSpec]) -> dict[str, JobSpec]:
        """The same duties, whose jobs now leave their vitals here. Other jobs are forgotten."""
        self._jobs = {
            name: self._jobs.get(name) or JobStats() for name, spec in specs.items() if not spec.auxiliary
        }
        return dict(specs) | {
            name: replace(specs[name], start=partial(_ReportingJob, specs[name].start, vitals))
            for name, vitals in self._jobs.items()
        }

    def beat(self) -> None:
        """Writes once a second at most."""
        if abs((now := now_ms()) - self._written) >= _EVERY_MS:
            draft, self._written = self.file.with_suffix(".draft"), now
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(msgspec.json.encode(WorkerHeartbeat(time=now, jobs=self._jobs)))
            draft.replace(self.file)


class _ReportingJob:
    def __init__(self, start: Callable[[], Job], vitals: JobStats) -> None:
        self._vitals = vitals
        if vitals.state == "stopped":  # Its forerunner, under other files.
            vitals.state = "starting"
        try:
            self._job = start()
        except BaseException as error:
            for_good = isinstance(error, HeadraceError) and not isinstance(error, Unreachable)
            self._note("stopped" if for_good else "waiting")
            raise

    def step(self) -> int:
        try:
            records = self._job.step()
        except BaseException:
            self._note("waiting")
            raise
        self._vitals.records += records
        self._note("running")
        return records

    def report_waiting(self, reason: str) -> None:
        self._job.report_waiting(reason)

    def drained(self) -> bool:
        return self._job.drained()

    def close(self) -> None:
        self._vitals.state = "stopped"
        self._job.close()

    def _note(self, state: State) -> None:
        self._vitals.state, self._vitals.stepped = state, now_ms()
        self._vitals.setbacks += state != "running"


log = logging.getLogger(__name__)


class _WebPorts(NamedTuple):
    console: socket.socket | None
    metrics: socket.socket | None


@contextmanager
def open_web(
    root: Path, env: Environment, identity: WorkerIdentity, web_config: WebConfig, *, console: bool
) -> Iterator[Callable[[Mapping[str, JobSpec]], Mapping[str, JobSpec]]]:
    """Gives a function that adds one more to the worker's duties, if anything is to be served."""
    if not (console or web_config.metrics):
        yield dict
        return
    with ExitStack() as held:
        metrics = web_config.metrics and held.enter_context(web_config.metrics.listen("metrics"))
        ports = _WebPorts(
            held.enter_context(web_config.console.listen_nearby("the console")) if console else None, metrics
        )
        note = None
        if web_config.metrics and metrics:
            log.info("metrics are at %smetrics", _url(web_config.metrics, metrics))
        if ports.console:
            note = RunningConsole(
                worker=identity.name,
                url=_url(web_config.console, ports.console),
                tokens=ConsoleTokens.issue(),
            )
            held.enter_context(posted(note, identity.directory.parent))
            log.info("the console is at %s; `headrace console` gives a link with its token", note.url)
            if web_config.announce:
                web_config.announce(note.link("operator"))
        pulse = HeartbeatWriter(identity.directory / ".pulse")
        start = partial(_WebJob, root.resolve(), env, pulse, ports, note)
        web = {"the console" if console else "the metrics": JobSpec(start, auxiliary=True)}
        yield lambda specs: pulse.felt(specs) | web


def _url(wanted: ListenAddress, listener: socket.socket) -> str:
    return f"http://{ListenAddress(HOST if wanted.host in EVERYWHERE else wanted.host, listener.getsockname()[1])}/"


class _WebJob(ChildProcessJob):
    """A console that no one opens costs no process: the first caller waits while it starts."""

    def __init__(
        self,
        root: Path,
        env: Environment,
        pulse: HeartbeatWriter,
        ports: _WebPorts,
        note: RunningConsole | None,
    ) -> None:
        numbers = [port.fileno() if port else None for port in ports]
        files = [number for number in numbers if number is not None]
        super().__init__(
            "headrace.ops.worker.web_process", root, env, pulse.file, note, *numbers, files=files
        )
        self._pulse, self._wanted, self._callers = pulse, ports.metrics is not None, select.poll()
        for number in files:
            self._callers.register(number, select.POLLIN)

    def step(self) -> int:
        self._wanted = self._wanted or bool(self._callers.poll(100))
        if not self._wanted:
            return 0
        try:
            self._pulse.beat()
        except OSError as error:
            raise unwritable_error(self._pulse.file.parent, error) from None
        return super().step()
