"""How a worker's jobs are doing. It leaves that in a file, for the process that answers probes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec

from headrace.clock import now_ms
from headrace.errors import HeadraceError, Unreachable
from headrace.formats import load_json
from headrace.ops.worker import Duty, Job

VERSION = 1
_EVERY_MS = 1_000

State = Literal["starting", "running", "waiting", "stopped"]


class Vitals(msgspec.Struct):
    state: State = "starting"
    records: int = 0
    setbacks: int = 0
    #: When its last step ended, well or not.
    stepped: int = msgspec.field(default_factory=now_ms)


class Beat(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    time: int
    jobs: dict[str, Vitals]


class Pulse:
    def __init__(self, file: Path) -> None:
        self.file, self._written = file, 0
        self._jobs: dict[str, Vitals] = {}

    def felt(self, duties: Mapping[str, Duty]) -> dict[str, Duty]:
        """The same duties, whose jobs now leave their vitals here. Other jobs are forgotten."""
        self._jobs = {
            name: self._jobs.get(name) or Vitals() for name, duty in duties.items() if not duty.auxiliary
        }
        return dict(duties) | {
            name: replace(duties[name], start=partial(_Felt, duties[name].start, vitals))
            for name, vitals in self._jobs.items()
        }

    def beat(self) -> None:
        """Writes once a second at most."""
        if abs((now := now_ms()) - self._written) >= _EVERY_MS:
            draft, self._written = self.file.with_suffix(".draft"), now
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(msgspec.json.encode(Beat(time=now, jobs=self._jobs)))
            draft.replace(self.file)


def last_beat(file: Path) -> Beat:
    try:
        return load_json(file.read_bytes(), Beat, VERSION, str(file))
    except FileNotFoundError:
        return Beat(time=0, jobs={})


class _Felt:
    def __init__(self, start: Callable[[], Job], vitals: Vitals) -> None:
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

    def say_waiting(self, reason: str) -> None:
        self._job.say_waiting(reason)

    def drained(self) -> bool:
        return self._job.drained()

    def close(self) -> None:
        self._vitals.state = "stopped"
        self._job.close()

    def _note(self, state: State) -> None:
        self._vitals.state, self._vitals.stepped = state, now_ms()
        self._vitals.setbacks += state != "running"
