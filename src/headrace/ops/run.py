"""Running a workspace's streams as one worker."""

import logging
import threading
from collections.abc import Collection
from functools import partial

from headrace.client.catalog import Catalog
from headrace.client.workspace import Workspace
from headrace.cluster import Cluster
from headrace.connectors.feed import Feed
from headrace.connectors.folder import load_connectors
from headrace.ops.connectors import connector_duties
from headrace.ops.seat import take_seat
from headrace.ops.worker import Duty, work
from headrace.pipelines.engine.job import LoopJob
from headrace.pipelines.engine.loop import Loop, Tuning
from headrace.pipelines.engine.plan import Plan
from headrace.pipelines.gate.plan import GatePlan
from headrace.schemas.registry import Registry
from headrace.settings import Environment

log = logging.getLogger(__name__)

PARTS = ("gate", "connectors")


def run(
    workspace: Workspace,
    env: Environment,
    stop: threading.Event,
    *,
    drain: bool = False,
    only: Collection[str] = PARTS,
    name: str | None = None,
    tuning: Tuning = Tuning(),  # noqa: B008
) -> None:
    """Blocks until `stop` is set or, with `drain`, until all that is there has an outcome."""
    streams = workspace.streams()
    cluster = Cluster(env)
    catalog, registry = Catalog(cluster), Registry(env.registry)
    plans = {stream.name: GatePlan(stream, catalog, registry) for stream in streams if "gate" in only}
    connectors = load_connectors(workspace) if "connectors" in only else {}
    feeds = [Feed(one, connector, catalog, workspace.root) for one, connector in connectors.items()]
    for finding in sorted({finding for stream in streams for finding in stream.contract.unenforced}):
        log.warning("%s", finding)
    with take_seat(workspace.root, env.name, name) as seat:

        def start(job: str, plan: Plan) -> LoopJob:
            return LoopJob(Loop(cluster, plan, seat.name, seat.directory / job, stop, tuning))

        feeders = connector_duties(feeds, streams, seat.name, drain=drain)
        duties = {job: Duty(partial(start, job, plan), tuple(feeders)) for job, plan in plans.items()}
        duties |= feeders
        log.info("worker %s runs %s", seat.name, ", ".join(duties) or "nothing")
        work(duties, stop, drain=drain)
