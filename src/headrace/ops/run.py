"""Running a workspace's streams as one worker."""

import logging
import threading
from collections.abc import Collection
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial

from headrace.client.audit_log import AuditLog
from headrace.client.catalog import Catalog
from headrace.client.workspace import Workspace
from headrace.cluster import Cluster
from headrace.errors import HeadraceError, InvalidFiles
from headrace.ops.approved.roster import run_approved
from headrace.ops.child_job import children_bytes
from headrace.ops.connectors import connector_duties
from headrace.ops.console.doors import Doors
from headrace.ops.console.job import open_web
from headrace.ops.monitor.watch import judge_once
from headrace.ops.post import MONITOR, Post, in_order
from headrace.ops.raw_retention import trimming_raw_topics
from headrace.ops.seat import take_seat
from headrace.ops.worker import Duty, work
from headrace.pipelines.engine.budget import Budget
from headrace.pipelines.engine.loop import Tuning
from headrace.pipelines.engine.plan import Plan
from headrace.pipelines.gate.plan import GatePlan
from headrace.pipelines.join.plan import JoinPlan
from headrace.schemas.registry import Registry
from headrace.settings import Environment

log = logging.getLogger(__name__)

PARTS = ("gate", "connectors", "joins", "monitor", "console")

_LOOK_SECONDS = 3.0


def run(
    workspace: Workspace,
    env: Environment,
    stop: threading.Event,
    *,
    drain: bool = False,
    only: Collection[str] | None = None,
    name: str | None = None,
    tuning: Tuning = Tuning(),  # noqa: B008
    doors: Doors = Doors(),  # noqa: B008
) -> None:
    """Blocks until `stop` is set or, with `drain`, until all that is there has an outcome.

    A drain leaves the monitor out unless `only` names it. It then judges once, after all else has drained.
    It serves neither the console nor metrics.
    In a governed environment the approved files are run, and the workspace only holds the worker's state.
    """
    only = [part for part in PARTS if not drain or part != "monitor"] if only is None else only
    if "monitor" in only and env.alert_faults:
        raise InvalidFiles(env.alert_faults)
    budget = Budget(tuning.memory_bytes, monitor="monitor" in only and not drain, children=children_bytes)
    budget.require_enough(1)
    audit = AuditLog(cluster := Cluster(env))
    console, doors = "console" in only and not drain, Doors() if drain else doors
    with (
        take_seat(workspace.root, env.name, name) as seat,
        open_web(workspace.root, env, seat, doors, console=console) as with_web,
        trimming_raw_topics(Catalog(cluster), drain=drain) if "gate" in only else nullcontext(),
    ):
        post = Post(
            Catalog(cluster), Registry(env.registry), seat, stop, tuning, only, drain, with_web, budget
        )
        if audit.book().governed or _run_until_governed(workspace, audit, post):
            workspace = run_approved(workspace, audit, post)
    if drain and "monitor" in only and not stop.is_set():
        judge_once(workspace, env)


def _run_until_governed(workspace: Workspace, audit: AuditLog, post: Post) -> bool:
    """True if it was `change init` that ended it."""
    halt, governed = threading.Event(), threading.Event()

    def look() -> None:
        while not (post.stop.wait(_LOOK_SECONDS) or halt.is_set()):
            with suppress(HeadraceError):
                if audit.book().governed:
                    log.info("%s is governed now", audit.env.name)
                    governed.set()
                    break
        halt.set()

    threading.Thread(target=look, name="the audit", daemon=True).start()
    try:
        _run_files(workspace, replace(post, stop=halt))
    finally:
        halt.set()
    return governed.is_set() and not post.stop.is_set()


def _run_files(workspace: Workspace, post: Post) -> None:
    catalog, registry, drain = post.catalog, post.registry, post.drain
    streams, joins = workspace.streams(), workspace.joins() if "joins" in post.only else []
    plans: dict[str, Plan] = {
        one.name: GatePlan(one, catalog, registry, drain=drain) for one in streams if "gate" in post.only
    }
    plans |= {join.name: JoinPlan(join, catalog, registry) for join in joins}
    for finding in sorted({finding for stream in streams for finding in stream.contract.unenforced}):
        log.warning("%s", finding)
    duties = {job: Duty(partial(post.loop, job, plan)) for job, plan in plans.items()}
    if "connectors" in post.only:
        duties |= connector_duties(
            workspace, catalog, streams, post.seat.name, drain=drain, budget=post.budget
        )
    duties = in_order(duties, streams, joins, catalog.cluster.env.prefix)
    if post.monitors:
        duties[MONITOR] = post.monitor(workspace)
    post.announce(duties)
    work(post.with_web(duties), post.stop, drain=drain)
