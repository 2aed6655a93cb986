"""A worker's name and directory. The name outlasts restarts and disks, and no two workers share it.

A worker's post: what all its jobs are started with.
"""

import itertools
import logging
import re
import socket
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import xxhash
from filelock import FileLock, Timeout

from headrace.catalog.catalog import Catalog
from headrace.catalog.manifest import StreamTopics
from headrace.config.stack_directory import data_directory
from headrace.contracts.join import Join
from headrace.contracts.stream import Stream
from headrace.contracts.workspace import Workspace
from headrace.core.disk import require_room, unwritable_error
from headrace.core.errors import ConfigError
from headrace.core.jobs import ChildProcessJob, JobSpec
from headrace.pipelines.processor.api import Processor
from headrace.pipelines.processor.budget import MemoryBudget
from headrace.pipelines.processor.stream_processor import ProcessorTuning, StreamProcessor, StreamProcessorJob
from headrace.schemas.registry import Registry

_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,79}"


class WorkerIdentity(NamedTuple):
    name: str
    directory: Path


@contextmanager
def claim_identity(root: Path, env_name: str, name: str | None = None) -> Iterator[WorkerIdentity]:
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
        raise unwritable_error(root.resolve() / ".headrace", error) from None
    require_room(workers)
    for candidate in [name] if name else (f"{stem}-{number}" for number in itertools.count(1)):
        try:
            held = FileLock(workers / f"{candidate}.lock").acquire(blocking=False)
        except Timeout:
            continue
        with held:
            yield WorkerIdentity(candidate, workers / candidate)
        return
    raise ConfigError(f"a worker named {name} is running here already")


log = logging.getLogger(__name__)

MONITOR = "the monitor"


@dataclass(frozen=True)
class WorkerContext:
    catalog: Catalog
    registry: Registry
    identity: WorkerIdentity
    stop: threading.Event
    tuning: ProcessorTuning
    only: Collection[str]
    drain: bool
    #: Adds the console or the metrics to some duties, if this worker serves either.
    with_web: Callable[[Mapping[str, JobSpec]], Mapping[str, JobSpec]]
    budget: MemoryBudget

    @property
    def monitors(self) -> bool:
        return "monitor" in self.only and not self.drain

    def loop(self, name: str, plan: Processor) -> StreamProcessorJob:
        identity, cluster = self.identity, self.catalog.cluster
        directory = identity.directory / name
        return StreamProcessorJob(
            StreamProcessor(cluster, plan, identity.name, directory, self.stop, self.tuning, self.budget)
        )

    def monitor(self, workspace: Workspace) -> JobSpec:
        orders = workspace.root.resolve(), self.catalog.cluster.env, self.identity.directory / ".monitor"
        return JobSpec(
            partial(ChildProcessJob, "headrace.ops.worker.monitor_process", *orders),
            auxiliary=True,
            revision=workspace,
        )

    def announce(self, specs: Collection[str]) -> None:
        """Raises ConfigError if the budget is too small for them."""
        self.budget.require_enough(len(specs) - (MONITOR in specs))
        if specs or {"monitor", "console"}.isdisjoint(self.only):
            log.info("worker %s runs %s", self.identity.name, ", ".join(specs) or "nothing")


def in_drain_order(
    specs: Mapping[str, JobSpec], streams: list[Stream], joins: list[Join], prefix: str
) -> dict[str, JobSpec]:
    """For a drain, in which each loop ends after the connectors and the streams that feed it."""
    upstream = _upstream(streams, joins, prefix)
    feeders = [name for name in specs if name not in upstream]
    return {
        name: replace(spec, after=(*feeders, *upstream[name])) if name in upstream else spec
        for name, spec in specs.items()
    }


def _upstream(streams: list[Stream], joins: list[Join], prefix: str) -> dict[str, list[str]]:
    """For each stream and join, the streams whose output it reads."""
    topics = {stream.name: StreamTopics.of(stream, prefix) for stream in streams}
    outputs = {
        one.name: {topics[one.name].quarantine}
        | {
            StreamTopics.of(one, prefix, since).validated
            for since in (0, *(each.major for each in one.versions))
        }
        for one in streams
    }
    return {join.name: [side.name for side in join.sides] for join in joins} | {
        name: [other for other, theirs in outputs.items() if own.raw in theirs]
        for name, own in topics.items()
    }
