"""What a workspace's local stack leaves on disk, and how to tell from that whether it runs."""

import fcntl
from pathlib import Path

import msgspec

from headrace.core.errors import ConfigError

HOST = "127.0.0.1"
SERVICES = ("kafka", "redis", "registry")

_FORMAT = 1


class StackPorts(msgspec.Struct, frozen=True):
    kafka: int
    controller: int
    registry: int
    redis: int


class StackRecord(msgspec.Struct, frozen=True):
    #: Where the stack was when it started. It differs in a workspace that was moved or copied.
    path: str
    ports: StackPorts
    #: True from the end of `up` to the start of `down`.
    up: bool
    format: int = _FORMAT


def data_directory(root: Path) -> Path:
    """Makes the workspace's `.headrace`, which only its owner reads and git ignores."""
    path = root.resolve() / ".headrace"
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    (path / ".gitignore").write_text("*\n")
    return path


class StackDirectory:
    """`.headrace/stack`: the stack's record, and a directory for each service."""

    def __init__(self, root: Path) -> None:
        self.path = root.resolve() / ".headrace" / "stack"
        self._record = self.path / "stack.json"

    def create(self) -> None:
        data_directory(self.path.parents[1])
        self.path.mkdir(mode=0o700, exist_ok=True)

    def read(self) -> StackRecord | None:
        """A damaged record counts as none: it holds nothing that `up` cannot choose again."""
        try:
            record = msgspec.json.decode(self._record.read_bytes(), type=StackRecord)
        except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
            return None
        if record.format != _FORMAT:
            raise ConfigError(f"{self._record} was written by a newer Headrace; upgrade this one")
        return record

    def write(self, ports: StackPorts, *, up: bool) -> None:
        draft = self._record.with_suffix(".draft")
        draft.write_bytes(msgspec.json.encode(StackRecord(str(self.path), ports, up)))
        draft.replace(self._record)

    def ports(self) -> StackPorts | None:
        """The ports that the stack last had in this very place."""
        record = self.read()
        return record.ports if record and record.path == str(self.path) else None

    def is_up(self) -> bool:
        """True while any service runs: one that is down is an outage. All are down after a reboot."""
        record = self.read()
        return bool(record and record.up and self.ports() and any(map(self.is_running, SERVICES)))

    def pid_file(self, service: str) -> Path:
        return self.path / service / "pid"

    def is_running(self, service: str) -> bool:
        """A service holds a lock on its pid file for life. No reboot, copy or reused pid can fake that."""
        try:
            with self.pid_file(service).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        return False
