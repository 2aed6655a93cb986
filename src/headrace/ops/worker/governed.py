"""A worker in a governed environment: its jobs start, change and stop with the approved files."""

import logging
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import partial

from headrace.connectors import Reader
from headrace.connectors.runtime.handle import ConnectorHandle, open_connector
from headrace.contracts.workspace import Workspace
from headrace.core.errors import HeadraceError, Refused, Unreachable
from headrace.core.jobs import Job, JobSpec
from headrace.governance.acks import AckWriter
from headrace.governance.approved import ApprovedConfig, ApprovedResource
from headrace.governance.audit_log import AuditLog
from headrace.governance.files import require_trusted_policy
from headrace.ops.risk import assess_risk
from headrace.ops.worker.connectors import connector_jobs
from headrace.ops.worker.context import MONITOR, WorkerContext, in_drain_order
from headrace.ops.worker.governed_processors import (
    GovernedContext,
    GovernedGateProcessor,
    GovernedJoinProcessor,
)
from headrace.ops.worker.supervisor import run_changing_jobs, run_jobs
from headrace.pipelines.gate.processor import redis_for, secret_in

log = logging.getLogger(__name__)

#: The name under `--only` of each kind of resource.
_PARTS = {"stream": "gate", "join": "joins", "connector": "connectors"}
_FIRST_PAGE_SECONDS = 30.0


def run_governed(folder: Workspace, audit: AuditLog, worker: WorkerContext) -> Workspace:
    """Blocks until the worker stops or has drained. Returns the files that were running then."""
    if not audit.env.pin:
        log.warning("headrace.toml has no pin for %s, so the first policy is taken on trust", audit.env.name)
    config = ApprovedConfig(audit, assess_risk)
    with closing(AckWriter(audit.cluster, worker.identity.name)) as acks:
        jobs = _GovernedJobs(folder, audit, GovernedContext(worker, config, acks))
        worker.announce(specs := jobs.specs())
        if worker.drain:
            jobs.require_none_stopped()
            streams, joins = config.workspace.streams(), config.workspace.joins()
            run_jobs(in_drain_order(specs, streams, joins, audit.env.prefix), worker.stop, drain=True)
        else:
            run_changing_jobs(lambda: worker.with_web(jobs.refreshed_specs()), worker.stop)
    return config.workspace


class _GovernedJobs:
    def __init__(self, folder: Workspace, audit: AuditLog, context: GovernedContext) -> None:
        self._folder, self._audit, self._context, self._worker = folder, audit, context, context.worker
        self._resources: Mapping[str, ApprovedResource] = {}
        self._specs: dict[str, JobSpec] = {}

    def refreshed_specs(self) -> dict[str, JobSpec]:
        """In an outage the jobs stay as they are, and each reports that it waits."""
        with suppress(Unreachable):
            self._context.config.refresh()
            return self.specs()
        return self._specs

    def specs(self) -> dict[str, JobSpec]:
        """Also acknowledges a rollout's step for each resource that no running gate answers for."""
        if (resources := self._context.config.resources()) is not self._resources:
            specs: dict[str, JobSpec] = {}
            for name, approved in self._own(resources).items():
                specs |= self._spec(name, approved.running) if approved.running else {}
                if not (name.startswith("stream/") and approved.running):
                    probe = partial(self._probe, name, approved)
                    self._context.acks.acknowledge(name, approved.version, probe=probe)
            if self._worker.monitors:
                specs[MONITOR] = self._worker.monitor(self._context.config.workspace)
            self._resources, self._specs = resources, specs
        return self._specs

    def require_none_stopped(self) -> None:
        for name, approved in self._own(self._resources).items():
            if approved.version.doubts and not approved.running:
                raise Refused(f"{name} was not drained: have {approved.version.doubts[0]} approved")

    def _own(self, resources: Mapping[str, ApprovedResource]) -> dict[str, ApprovedResource]:
        only = self._worker.only
        return {name: one for name, one in resources.items() if _PARTS[name.partition("/")[0]] in only}

    def _spec(self, resource: str, files: Workspace) -> dict[str, JobSpec]:
        kind, _, name = resource.partition("/")
        if kind == "connector":
            return {f"connector {name}": JobSpec(partial(self._start_connector, name, files), revision=files)}
        return {name: JobSpec(partial(self._start_processor, resource), revision=files, reloads=True)}

    def _start_processor(self, resource: str) -> Job:
        kind, _, name = resource.partition("/")
        processor = GovernedGateProcessor if kind == "stream" else GovernedJoinProcessor
        return self._worker.loop(name, processor(resource, self._context))

    def _start_connector(self, name: str, files: Workspace) -> Job:
        require_trusted_policy(self._audit, self._folder)
        catalog, worker = self._context.catalog(files), self._worker
        specs = connector_jobs(
            files, catalog, files.streams(), worker.identity.name, drain=worker.drain, budget=worker.budget
        )
        return specs[f"connector {name}"].start()

    def _probe(self, resource: str, approved: ApprovedResource) -> None:
        """Raises if this worker could not run a candidate that is not tried on records."""
        kind, _, name = resource.partition("/")
        if not (files := approved.candidate):
            return
        if kind == "connector":
            require_trusted_policy(self._audit, self._folder)
            handle = open_connector(files, self._worker.catalog, name)
            _probe_connector(handle, fetch=approved.version.due == "canary")
        elif kind == "join":
            files.join(name)
        else:
            stream = files.stream(name)
            if stream.pipeline.masked:
                secret_in(stream.pipeline.masked.key_variable, name)
            if stream.pipeline.rate_limits:
                redis_for(stream, self._audit.env)


def _probe_connector(handle: ConnectorHandle, *, fetch: bool) -> None:
    """With `fetch`, an API must give its first page. A Python source is not read: that may consume it."""
    with Reader(api := handle.open_api()) as reader:
        if not (fetch and handle.connector.url):
            return
        deadline, hint = time.monotonic() + _FIRST_PAGE_SECONDS, "the worker's log says why"
        try:
            while reader.read(items=0) is None and time.monotonic() < deadline:
                pass
        except HeadraceError as error:  # It may quote a reply, and the audit keeps what is raised for ever.
            log.error("connector %s: %s", handle.name, error)
            raise Refused(f"its first page failed ({type(error).__name__}); {hint}") from None
        # A budget that the running connector has spent is no fault of the change.
        if time.monotonic() >= deadline and not handle.connector.budget:
            log.error("connector %s: %s", handle.name, api.waiting or "the API does not answer")
            raise Refused(f"its first page did not come in {_FIRST_PAGE_SECONDS:g} s; {hint}")
