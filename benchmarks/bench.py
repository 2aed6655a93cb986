"""A local stack in a scratch folder, and a clean place on it for each run."""

import itertools
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from headrace import kafka
from headrace.cluster import Cluster
from headrace.local.stack import Stack
from headrace.settings import Environment
from headrace.stackdir import SERVICES

# By default a deleted topic's files go a minute later, in the middle of another contender's run.
_BROKER = {"log.segment.delete.delay.ms": "0", "log.initial.task.delay.ms": "0"}

_TOML = """\
[env.bench]
bootstrap = "{env.bootstrap}"
registry = "{env.registry.url}"
redis = "{env.redis}"
prefix = "{env.prefix}"
"""


class Options(NamedTuple):
    records: int | None
    runs: int
    #: The contenders to run; empty means all.
    only: tuple[str, ...]


class Lane(NamedTuple):
    """An empty folder, and an environment whose prefix no other run has."""

    folder: Path
    env: Environment

    def write_environment(self) -> None:
        """Names it `bench`, for a workspace in the folder."""
        (self.folder / "headrace.toml").write_text(_TOML.format(env=self.env))


class Bench:
    def __init__(self, root: Path, env: Environment) -> None:
        self.env, self.cluster = env, Cluster(env)
        self._root, self._numbers = root, itertools.count(1)

    @contextmanager
    def lane(self) -> Iterator[Lane]:
        """Afterwards the folder is deleted, with every topic that has the prefix in its name."""
        name = f"lane{next(self._numbers)}"
        lane = Lane(self._root / name, replace(self.env, prefix=f"{name}."))
        lane.folder.mkdir()
        yield lane
        shutil.rmtree(lane.folder)
        self._delete_topics(lane.env.prefix)

    def _delete_topics(self, mark: str) -> None:
        admin = kafka.admin_client(self.env)
        if names := [name for name in admin.list_topics(timeout=kafka.TIMEOUT).topics if mark in name]:
            for answer in admin.delete_topics(names).values():
                answer.result()


@contextmanager
def open_bench() -> Iterator[Bench]:
    with tempfile.TemporaryDirectory(prefix="headrace-bench-") as folder:
        stack = Stack(Path(folder), broker=_BROKER)
        try:
            yield Bench(stack.root, stack.up())
        finally:
            for service in SERVICES:
                stack.stop(service, kill=True)
