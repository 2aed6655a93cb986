"""A worker's post: what all its jobs are started with."""

import logging
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

from headrace.client.catalog import Catalog
from headrace.client.manifest import Topics
from headrace.client.workspace import Workspace
from headrace.contracts.join import Join
from headrace.contracts.stream import Stream
from headrace.ops.child_job import ChildJob
from headrace.ops.seat import Seat
from headrace.ops.worker import Duty
from headrace.pipelines.engine.budget import Budget
from headrace.pipelines.engine.job import LoopJob
from headrace.pipelines.engine.loop import Loop, Tuning
from headrace.pipelines.engine.plan import Plan
from headrace.schemas.registry import Registry

log = logging.getLogger(__name__)

MONITOR = "the monitor"


@dataclass(frozen=True)
class Post:
    catalog: Catalog
    registry: Registry
    seat: Seat
    stop: threading.Event
    tuning: Tuning
    only: Collection[str]
    drain: bool
    #: Adds the console or the metrics to some duties, if this worker serves either.
    with_web: Callable[[Mapping[str, Duty]], Mapping[str, Duty]]
    budget: Budget

    @property
    def monitors(self) -> bool:
        return "monitor" in self.only and not self.drain

    def loop(self, name: str, plan: Plan) -> LoopJob:
        seat, cluster = self.seat, self.catalog.cluster
        directory = seat.directory / name
        return LoopJob(Loop(cluster, plan, seat.name, directory, self.stop, self.tuning, self.budget))

    def monitor(self, workspace: Workspace) -> Duty:
        orders = workspace.root.resolve(), self.catalog.cluster.env, self.seat.directory / ".monitor"
        return Duty(partial(ChildJob, "headrace.ops.monitor", *orders), auxiliary=True, edition=workspace)

    def announce(self, duties: Collection[str]) -> None:
        """Raises ConfigError if the budget is too small for them."""
        self.budget.require_enough(len(duties) - (MONITOR in duties))
        if duties or {"monitor", "console"}.isdisjoint(self.only):
            log.info("worker %s runs %s", self.seat.name, ", ".join(duties) or "nothing")


def in_order(
    duties: Mapping[str, Duty], streams: list[Stream], joins: list[Join], prefix: str
) -> dict[str, Duty]:
    """For a drain, in which each loop ends after the connectors and the streams that feed it."""
    upstream = _upstream(streams, joins, prefix)
    feeders = [name for name in duties if name not in upstream]
    return {
        name: replace(duty, after=(*feeders, *upstream[name])) if name in upstream else duty
        for name, duty in duties.items()
    }


def _upstream(streams: list[Stream], joins: list[Join], prefix: str) -> dict[str, list[str]]:
    """For each stream and join, the streams whose output it reads."""
    topics = {stream.name: Topics.of(stream, prefix) for stream in streams}
    outputs = {
        one.name: {topics[one.name].quarantine}
        | {Topics.of(one, prefix, since).validated for since in (0, *(each.major for each in one.versions))}
        for one in streams
    }
    return {join.name: [side.name for side in join.sides] for join in joins} | {
        name: [other for other, theirs in outputs.items() if own.raw in theirs]
        for name, own in topics.items()
    }
