"""A local stack in a scratch folder, and a clean place on it for each run."""

import itertools
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
from confluent_kafka import KafkaError

from headrace.config.settings import Environment
from headrace.config.stack_directory import SERVICES, StackDirectory
from headrace.kafka import clients
from headrace.kafka.cluster import Cluster
from headrace.local.stack import Stack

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
    #: Another checkout of Headrace.
    baseline: Path | None


class Lane(NamedTuple):
    """An empty folder, and an environment whose prefix no other run has."""

    folder: Path
    env: Environment

    def write_environment(self) -> None:
        """Names it `bench`, for a workspace in the folder."""
        (self.folder / "headrace.toml").write_text(_TOML.format(env=self.env))


class Bench:
    def __init__(self, root: Path, stack: Stack) -> None:
        self.env = stack.up()
        self.cluster = Cluster(self.env)
        self.broker = psutil.Process(int(StackDirectory(stack.root).pid_file("kafka").read_text()))
        self._root, self._numbers, self._mark = root, itertools.count(1), f"bench-{uuid.uuid4().hex[:6]}-"
        #: For inputs that several suites read.
        self.shared = replace(self.env, prefix=f"{self._mark}0.")

    def clear(self) -> None:
        self._delete_topics(self._mark)

    @contextmanager
    def lane(self) -> Iterator[Lane]:
        """Afterwards the folder is deleted, with every topic that has the prefix in its name."""
        name = f"{self._mark}{next(self._numbers)}"
        lane = Lane(self._root / name, replace(self.env, prefix=f"{name}."))
        lane.folder.mkdir()
        try:
            yield lane
        finally:
            shutil.rmtree(lane.folder)
            self._delete_topics(lane.env.prefix)

    def _delete_topics(self, mark: str) -> None:
        admin = clients.admin_client(self.env)
        if names := [name for name in admin.list_topics(timeout=clients.TIMEOUT).topics if mark in name]:
            for answer in admin.delete_topics(names).values():
                # One that has just been deleted may still be listed.
                if (error := answer.exception()) and error.args[0].code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                    raise error


@contextmanager
def open_bench(workspace: Path | None) -> Iterator[Bench]:
    """On the local stack of `workspace`, which stays up, or else on a new one."""
    with tempfile.TemporaryDirectory(prefix="headrace-bench-") as folder, ExitStack() as afterwards:
        stack = Stack(workspace or Path(folder), broker=_BROKER)
        for service in () if workspace else SERVICES:
            afterwards.callback(stack.stop, service, kill=True)
        bench = Bench(Path(folder), stack)
        if workspace:
            afterwards.callback(bench.clear)
        yield bench
