"""Running a workspace's streams as one worker."""

import logging
import threading
from collections.abc import Collection
from functools import partial

from headrace.client.catalog import Catalog
from headrace.client.manifest import Topics
from headrace.client.workspace import Workspace
from headrace.cluster import Cluster
from headrace.contracts.join import Join
from headrace.contracts.stream import Stream
from headrace.errors import InvalidFiles
from headrace.ops.connectors import connector_duties
from headrace.ops.monitor.job import MonitorJob
from headrace.ops.monitor.watch import judge_once
from headrace.ops.seat import take_seat
from headrace.ops.worker import Duty, work
from headrace.pipelines.engine.job import LoopJob
from headrace.pipelines.engine.loop import Loop, Tuning
from headrace.pipelines.engine.plan import Plan
from headrace.pipelines.gate.plan import GatePlan
from headrace.pipelines.join.plan import JoinPlan
from headrace.schemas.registry import Registry
from headrace.settings import Environment

log = logging.getLogger(__name__)

PARTS = ("gate", "connectors", "joins", "monitor")


def run(
    workspace: Workspace,
    env: Environment,
    stop: threading.Event,
    *,
    drain: bool = False,
    only: Collection[str] | None = None,
    name: str | None = None,
    tuning: Tuning = Tuning(),  # noqa: B008
) -> None:
    """Blocks until `stop` is set or, with `drain`, until all that is there has an outcome.

    A drain leaves the monitor out unless `only` names it. It then judges once, after all else has drained.
    """
    only = [part for part in PARTS if not drain or part != "monitor"] if only is None else only
    if "monitor" in only and env.alert_faults:
        raise InvalidFiles(env.alert_faults)
    streams = workspace.streams()
    cluster = Cluster(env)
    catalog, registry = Catalog(cluster), Registry(env.registry)
    joins = workspace.joins() if "joins" in only else []
    plans: dict[str, Plan] = {
        one.name: GatePlan(one, catalog, registry, drain=drain) for one in streams if "gate" in only
    }
    plans |= {join.name: JoinPlan(join, catalog, registry) for join in joins}
    upstream = _upstream(streams, joins, env.prefix)
    for finding in sorted({finding for stream in streams for finding in stream.contract.unenforced}):
        log.warning("%s", finding)
    with take_seat(workspace.root, env.name, name) as seat:

        def start(job: str, plan: Plan) -> LoopJob:
            return LoopJob(Loop(cluster, plan, seat.name, seat.directory / job, stop, tuning))

        feeders = (
            connector_duties(workspace, catalog, streams, seat.name, drain=drain)
            if "connectors" in only
            else {}
        )
        duties = {
            job: Duty(partial(start, job, plan), (*feeders, *upstream[job])) for job, plan in plans.items()
        }
        duties |= feeders
        if "monitor" in only and not drain:
            duties["the monitor"] = Duty(
                partial(MonitorJob, workspace.root, env, seat.directory / ".monitor"), auxiliary=True
            )
        if duties or "monitor" not in only:
            log.info("worker %s runs %s", seat.name, ", ".join(duties) or "nothing")
        work(duties, stop, drain=drain)
    if drain and "monitor" in only and not stop.is_set():
        judge_once(workspace, env)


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
