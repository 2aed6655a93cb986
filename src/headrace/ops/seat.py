"""A worker's name and directory. The name outlasts restarts and disks, and no two workers share it."""

import itertools
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import xxhash
from filelock import FileLock, Timeout

from headrace.errors import ConfigError
from headrace.pipelines.state.disk import require_room, unusable
from headrace.stackdir import data_directory

_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,79}"


class Seat(NamedTuple):
    name: str
    directory: Path


@contextmanager
def take_seat(root: Path, env_name: str, name: str | None = None) -> Iterator[Seat]:
    """Without a name: the lowest number that no running worker of this workspace and host holds.

    A worker that returns under its name takes its partitions back at once, and ends its open transaction.
    """
    if name is not None and not re.fullmatch(_NAME, name):
        raise ConfigError("a worker's name takes up to 80 letters, digits, `.`, `_` and `-`")
    host = re.sub(r"[^A-Za-z0-9-]", "-", socket.gethostname())[:60]
    stem = f"{host}-{xxhash.xxh32_hexdigest(bytes(root.resolve()))}"
    try:
        workers = data_directory(root) / "workers" / env_name
    except OSError as error:
        raise unusable(root.resolve() / ".headrace", error) from None
    require_room(workers)
    for candidate in [name] if name else (f"{stem}-{number}" for number in itertools.count(1)):
        try:
            held = FileLock(workers / f"{candidate}.lock").acquire(blocking=False)
        except Timeout:
            continue
        with held:
            yield Seat(candidate, workers / candidate)
        return
    raise ConfigError(f"a worker named {name} is running here already")
