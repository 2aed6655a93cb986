"""The console and the metrics as a worker's duty. The worker holds the ports; a child process answers."""

import logging
import select
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from headrace.ops.child_job import ChildJob
from headrace.ops.console.doors import EVERYWHERE, Address, Doors
from headrace.ops.console.tokens import Note, Tokens, posted
from headrace.ops.metrics.pulse import Pulse
from headrace.ops.seat import Seat
from headrace.ops.worker import Duty
from headrace.pipelines.state.disk import unusable
from headrace.settings import Environment
from headrace.stackdir import HOST

log = logging.getLogger(__name__)


class _Ports(NamedTuple):
    console: socket.socket | None
    metrics: socket.socket | None


@contextmanager
def open_web(
    root: Path, env: Environment, seat: Seat, doors: Doors, *, console: bool
) -> Iterator[Callable[[Mapping[str, Duty]], Mapping[str, Duty]]]:
    """Gives a function that adds one more to the worker's duties, if anything is to be served."""
    if not (console or doors.metrics):
        yield dict
        return
    with ExitStack() as held:
        metrics = doors.metrics and held.enter_context(doors.metrics.listen("metrics"))
        ports = _Ports(
            held.enter_context(doors.console.listen_nearby("the console")) if console else None, metrics
        )
        note = None
        if doors.metrics and metrics:
            log.info("metrics are at %smetrics", _url(doors.metrics, metrics))
        if ports.console:
            note = Note(worker=seat.name, url=_url(doors.console, ports.console), tokens=Tokens.issue())
            held.enter_context(posted(note, seat.directory.parent))
            log.info("the console is at %s; `headrace console` gives a link with its token", note.url)
            if doors.announce:
                doors.announce(note.link("operator"))
        pulse = Pulse(seat.directory / ".pulse")
        start = partial(_WebJob, root.resolve(), env, pulse, ports, note)
        web = {"the console" if console else "the metrics": Duty(start, auxiliary=True)}
        yield lambda duties: pulse.felt(duties) | web


def _url(wanted: Address, listener: socket.socket) -> str:
    return f"http://{Address(HOST if wanted.host in EVERYWHERE else wanted.host, listener.getsockname()[1])}/"


class _WebJob(ChildJob):
    """A console that no one opens costs no process: the first caller waits while it starts."""

    def __init__(self, root: Path, env: Environment, pulse: Pulse, ports: _Ports, note: Note | None) -> None:
        numbers = [port.fileno() if port else None for port in ports]
        files = [number for number in numbers if number is not None]
        super().__init__("headrace.ops.console", root, env, pulse.file, note, *numbers, files=files)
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
            raise unusable(self._pulse.file.parent, error) from None
        return super().step()
