"""How a worker's jobs are doing. It leaves that in a file, for the process that answers probes."""

from pathlib import Path
from typing import Literal

import msgspec

from headrace.core.clock import now_ms
from headrace.core.stored import load_json

VERSION = 1
_EVERY_MS = 1_000

State = Literal["starting", "running", "waiting", "stopped"]


class JobStats(msgspec.Struct):
    state: State = "starting"
    records: int = 0
    setbacks: int = 0
    #: When its last step ended, well or not.
    stepped: int = msgspec.field(default_factory=now_ms)


class WorkerHeartbeat(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    time: int
    jobs: dict[str, JobStats]


def read_heartbeat(file: Path) -> WorkerHeartbeat:
    try:
        return load_json(file.read_bytes(), WorkerHeartbeat, VERSION, str(file))
    except FileNotFoundError:
        return WorkerHeartbeat(time=0, jobs={})
