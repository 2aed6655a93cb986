"""Running a workspace as one worker."""

import logging
import threading
from collections.abc import Collection
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial

from headrace.catalog.catalog import Catalog
from headrace.config.settings import Environment
from headrace.contracts.workspace import Workspace
from headrace.core.errors import HeadraceError, InvalidFiles
from headrace.core.jobs import JobSpec, children_bytes
from headrace.governance.audit_log import AuditLog
from headrace.kafka.cluster import Cluster
from headrace.ops.console.access import WebConfig
from headrace.ops.monitor.watch import judge_once
from headrace.ops.worker.connectors import connector_jobs
from headrace.ops.worker.context import MONITOR, WorkerContext, claim_identity, in_drain_order
from headrace.ops.worker.governed import run_governed
from headrace.ops.worker.raw_retention import trimming_raw_topics
from headrace.ops.worker.supervisor import run_jobs
from headrace.ops.worker.web import open_web
from headrace.pipelines.gate.processor import GateProcessor
from headrace.pipelines.join.processor import JoinProcessor
from headrace.pipelines.processor.api import Processor
from headrace.pipelines.processor.budget import MemoryBudget
from headrace.pipelines.processor.stream_processor import ProcessorTuning
from headrace.schemas.registry import Registry

log = logging.getLogger(__name__)

PARTS = ("gate", "connectors", "joins", "monitor", "console")

#: How often an ungoverned worker checks whether `change init` has been run.
_AUDIT_POLL_SECONDS = 3.0


def run(
    workspace: Workspace,
    env: Environment,
    stop: threading.Event,
    *,
    drain: bool = False,
    only: Collection[str] | None = None,
    name: str | None = None,
    tuning: ProcessorTuning = ProcessorTuning(),  # noqa: B008
    web_config: WebConfig = WebConfig(),  # noqa: B008
) -> None:
    """Blocks until `stop` is set or, with `drain`, until all that is there has an outcome.

    A drain leaves the monitor out unless `only` names it. It then evaluates once, after all else has drained.
    It serves neither the console nor metrics.
    In a governed environment the approved files are run, and the workspace only holds the worker's state.
    """
    only = [part for part in PARTS if not drain or part != "monitor"] if only is None else only
    if "monitor" in only and env.alert_faults:
        raise InvalidFiles(env.alert_faults)
    monitor = "monitor" in only and not drain
    budget = MemoryBudget(tuning.memory_bytes, monitor=monitor, children=children_bytes)
    budget.require_enough(1)
    audit = AuditLog(cluster := Cluster(env))
    console, web_config = "console" in only and not drain, WebConfig() if drain else web_config
    with (
        claim_identity(workspace.root, env.name, name) as identity,
        open_web(workspace.root, env, identity, web_config, console=console) as with_web,
        trimming_raw_topics(Catalog(cluster), drain=drain) if "gate" in only else nullcontext(),
    ):
        context = WorkerContext(
            Catalog(cluster), Registry(env.registry), identity, stop, tuning, only, drain, with_web, budget
        )
        if audit.read().governed or _run_until_governed(workspace, audit, context):
            workspace = run_governed(workspace, audit, context)
    if drain and "monitor" in only and not stop.is_set():
        judge_once(workspace, env)


def _run_until_governed(workspace: Workspace, audit: AuditLog, context: WorkerContext) -> bool:
    """Runs the workspace's own files. True if that ended because the environment became governed."""
    halt, governed = threading.Event(), threading.Event()

    def watch_audit() -> None:
        while not (context.stop.wait(_AUDIT_POLL_SECONDS) or halt.is_set()):
            with suppress(HeadraceError):
                if audit.read().governed:
                    log.info("%s is governed now", audit.env.name)
                    governed.set()
                    break
        halt.set()

    threading.Thread(target=watch_audit, name="the audit", daemon=True).start()
    try:
        _run_files(workspace, replace(context, stop=halt))
    finally:
        halt.set()
    return governed.is_set() and not context.stop.is_set()


def _run_files(workspace: Workspace, context: WorkerContext) -> None:
    catalog, registry, drain = context.catalog, context.registry, context.drain
    streams, joins = workspace.streams(), workspace.joins() if "joins" in context.only else []
    gates = streams if "gate" in context.only else []
    processors: dict[str, Processor] = {
        s.name: GateProcessor(s, catalog, registry, drain=drain) for s in gates
    }
    processors |= {join.name: JoinProcessor(join, catalog, registry) for join in joins}
    for finding in sorted({finding for stream in streams for finding in stream.contract.unenforced}):
        log.warning("%s", finding)
    specs = {
        name: JobSpec(partial(context.start_processor, name, processor))
        for name, processor in processors.items()
    }
    if "connectors" in context.only:
        specs |= connector_jobs(
            workspace, catalog, streams, context.identity.name, drain=drain, budget=context.budget
        )
    specs = in_drain_order(specs, streams, joins, catalog.cluster.env.prefix)
    if context.monitors:
        specs[MONITOR] = context.monitor(workspace)
    context.announce(specs)
    run_jobs(context.with_web(specs), context.stop, drain=drain)
