"""A worker in a governed environment: its jobs start, change and stop with the approved files.

A gate or join switches version between two batches, with no rebalance.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from headrace.catalog.approved import ApprovedCatalog
from headrace.catalog.pause import Pause
from headrace.connectors import Reader
from headrace.connectors.runtime.handle import ConnectorHandle, open_connector
from headrace.contracts.workspace import Workspace
from headrace.core.errors import ConfigError, HeadraceError, Refused, Unreachable
from headrace.core.jobs import Job, JobSpec
from headrace.governance.acks import AckWriter, fault_of
from headrace.governance.approved import ApprovedConfig, ApprovedResource
from headrace.governance.audit_log import AuditLog
from headrace.governance.files import require_trusted_policy
from headrace.governance.versions import CanarySpec, ResourceVersion, canary_label
from headrace.ops.risk import assess_risk
from headrace.ops.worker.connectors import connector_jobs
from headrace.ops.worker.context import MONITOR, WorkerContext, in_drain_order
from headrace.ops.worker.supervisor import run_changing_jobs, run_jobs
from headrace.pipelines.gate.canary import CanaryStep, candidate_gate, candidate_of
from headrace.pipelines.gate.processor import GateProcessor, redis_for, secret_in
from headrace.pipelines.join.processor import JoinProcessor
from headrace.pipelines.processor.api import CannotProcessAhead, Processor, ProcessorResult, Topology
from headrace.pipelines.processor.batch import RecordBatch
from headrace.pipelines.state.changes import StateTransaction

log = logging.getLogger(__name__)

#: The name under `--only` of each kind of resource.
_PARTS = {"stream": "gate", "join": "joins", "connector": "connectors"}
_FIRST_PAGE_SECONDS = 30.0

P = TypeVar("P", bound=Processor)
_States = Mapping[int, StateTransaction]


def run_governed(folder: Workspace, audit: AuditLog, worker: WorkerContext) -> Workspace:
    """Blocks until the worker stops or has drained. Returns the files that were running then."""
    if not audit.env.pin:
        log.warning("headrace.toml has no pin for %s, so the first policy is taken on trust", audit.env.name)
    config = ApprovedConfig(audit, assess_risk)
    with closing(AckWriter(audit.cluster, worker.identity.name)) as acks:
        jobs = _GovernedJobs(folder, audit, _GovernedContext(worker, config, acks))
        worker.announce(specs := jobs.specs())
        if worker.drain:
            jobs.require_none_stopped()
            streams, joins = config.workspace.streams(), config.workspace.joins()
            run_jobs(in_drain_order(specs, streams, joins, audit.env.prefix), worker.stop, drain=True)
        else:
            run_changing_jobs(lambda: worker.with_web(jobs.refreshed_specs()), worker.stop)
    return config.workspace


@dataclass(frozen=True)
class _GovernedContext:
    worker: WorkerContext
    config: ApprovedConfig
    acks: AckWriter

    def catalog(self, workspace: Workspace, *, canary: bool = False) -> ApprovedCatalog:
        return ApprovedCatalog(self.worker.catalog, workspace, self.worker.registry, canary=canary)


class _GovernedJobs:
    def __init__(self, folder: Workspace, audit: AuditLog, context: _GovernedContext) -> None:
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
        processor = _GovernedGateProcessor if kind == "stream" else _GovernedJoinProcessor
        return self._worker.start_processor(name, processor(resource, self._context))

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


class _GovernedProcessor(ABC, Generic[P]):
    """Delegates to a processor of the approved version, and replaces that when another is approved."""

    def __init__(self, resource: str, context: _GovernedContext) -> None:
        self._resource, self._name, self._context = resource, resource.partition("/")[2], context
        self._approved: ApprovedResource | None = None
        self._settled = 0
        self._refresh()

    def topology(self) -> Topology:
        return self._inner.topology()

    def process(self, batch: RecordBatch, states: _States) -> ProcessorResult:
        try:
            version = self._refresh(ahead=bool(batch.ahead))
        except ConfigError as error:  # What it ran so far is no longer the approved version.
            raise (Refused if self._context.worker.drain else Unreachable)(str(error)) from None
        result = self._process(batch, states, version)
        if result.stage is None:
            id, stage = version.executing, version.due
            result.stage = canary_label(id, stage) if id and stage else ""
        return result

    def settle(self, time_ms: int) -> None:
        self._settled = time_ms
        self._inner.settle(time_ms)

    def needed_since(self, state: StateTransaction) -> int:
        return self._inner.needed_since(state)

    def _refresh(self, *, ahead: bool = False) -> ResourceVersion:
        old, new = self._approved, self._context.config.resources().get(self._resource)
        if new is None or new.running is None:
            raise ConfigError(f"{self._name} has no approved version to run; see `headrace audit verify`")
        if new is not old:
            if ahead:  # A switch is acknowledged only once the old version's last batch has committed.
                raise CannotProcessAhead
            if not old or new.running != old.running:
                catalog = self._context.catalog(new.running)
                (inner := self._load(catalog)).topology()
                self._inner, self._catalog = inner, catalog
                if old:
                    log.info("%s: runs version %s", self._name, new.version.version)
            self._configure(old, new)
            self._approved = new
        return new.version

    @abstractmethod
    def _load(self, catalog: ApprovedCatalog) -> P: ...

    def _configure(self, old: ApprovedResource | None, new: ApprovedResource) -> None:
        """Applies what can change without new files: the pause, overrides and the canary."""

    def _process(self, batch: RecordBatch, states: _States, version: ResourceVersion) -> ProcessorResult:
        return self._inner.process(batch, states)


class _GovernedJoinProcessor(_GovernedProcessor[JoinProcessor]):
    def _load(self, catalog: ApprovedCatalog) -> JoinProcessor:
        return JoinProcessor(catalog.join(self._name), catalog, self._context.worker.registry)


class _GovernedGateProcessor(_GovernedProcessor[GateProcessor]):
    _canary: CanaryStep | None = None

    def needed_since(self, state: StateTransaction) -> int:
        since, candidate = super().needed_since(state), self._canary and self._canary.candidate
        return min(since, self._settled - candidate.gate.stream.lifetime_ms) if candidate else since

    def _load(self, catalog: ApprovedCatalog) -> GateProcessor:
        worker = self._context.worker
        return GateProcessor(catalog.stream(self._name), catalog, worker.registry, drain=worker.drain)

    def _configure(self, old: ApprovedResource | None, new: ApprovedResource) -> None:
        spec, pause = new.version.canary, new.version.pause
        overridden = frozenset((one.terms.rule, one.terms.field) for one in new.version.overrides)
        self._inner.set_approved(Pause(pause.time, pause.by, pause.reason) if pause else None, overridden)
        if not (spec and new.candidate):
            self._canary = None
        elif not (self._canary and old) or old.version.canary != spec:
            size = self._catalog.get(self._name).partitions
            slots = range(size) if spec.partitions is None else spec.partitions
            canary = CanaryStep(spec.proposal, spec.step, slots, size)
            canary.fault = fault_of(partial(self._load_candidate, canary, new.candidate, spec))
            self._canary = canary

    def _load_candidate(self, canary: CanaryStep, files: Workspace, spec: CanarySpec) -> None:
        catalog, registry = self._context.catalog(files, canary=True), self._context.worker.registry
        gate_of = partial(candidate_gate, catalog=catalog, registry=registry, proposal=spec.proposal)
        running, candidate = (one.settled(one.stream(self._name)) for one in (self._catalog, catalog))
        canary.candidate = candidate_of(running, candidate, spec.proposal, spec.step, gate_of)

    def _process(self, batch: RecordBatch, states: _States, version: ResourceVersion) -> ProcessorResult:
        canary = self._canary
        result = canary.process(self._inner, batch, states) if canary else self._inner.process(batch, states)
        self._context.acks.acknowledge(self._resource, version, states, canary.fault if canary else None)
        return result
