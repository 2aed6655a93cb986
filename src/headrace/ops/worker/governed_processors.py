"""Processors that follow the approved files. They switch version between two batches, with no rebalance."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from headrace.catalog.pause import Pause
from headrace.contracts.workspace import Workspace
from headrace.core.errors import ConfigError, Refused, Unreachable
from headrace.governance.acks import AckWriter, fault_of
from headrace.governance.approved import ApprovedConfig, ApprovedResource
from headrace.governance.versions import CanarySpec, ResourceVersion, canary_label
from headrace.ops.approved_catalog import ApprovedCatalog
from headrace.ops.worker.context import WorkerContext
from headrace.pipelines.gate.canary import CanaryStep, candidate_gate, candidate_of
from headrace.pipelines.gate.processor import GateProcessor
from headrace.pipelines.join.processor import JoinProcessor
from headrace.pipelines.processor.api import CannotProcessAhead, Processor, ProcessorResult
from headrace.pipelines.processor.batch import RecordBatch
from headrace.pipelines.processor.topology import Topology
from headrace.pipelines.state.changes import StateTransaction

log = logging.getLogger(__name__)

P = TypeVar("P", bound=Processor)
_States = Mapping[int, StateTransaction]


@dataclass(frozen=True)
class GovernedContext:
    worker: WorkerContext
    config: ApprovedConfig
    acks: AckWriter

    def catalog(self, workspace: Workspace, *, canary: bool = False) -> ApprovedCatalog:
        return ApprovedCatalog(self.worker.catalog, workspace, self.worker.registry, canary=canary)


class _GovernedProcessor(ABC, Generic[P]):
    """Delegates to a processor of the approved version, and replaces that when another is approved."""

    def __init__(self, resource: str, context: GovernedContext) -> None:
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


class GovernedJoinProcessor(_GovernedProcessor[JoinProcessor]):
    def _load(self, catalog: ApprovedCatalog) -> JoinProcessor:
        return JoinProcessor(catalog.join(self._name), catalog, self._context.worker.registry)


class GovernedGateProcessor(_GovernedProcessor[GateProcessor]):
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
        running, candidate = self._catalog.stream(self._name), catalog.stream(self._name)
        canary.candidate = candidate_of(running, candidate, spec.proposal, spec.step, gate_of)

    def _process(self, batch: RecordBatch, states: _States, version: ResourceVersion) -> ProcessorResult:
        canary = self._canary
        result = canary.process(self._inner, batch, states) if canary else self._inner.process(batch, states)
        self._context.acks.acknowledge(self._resource, version, states, canary.fault if canary else None)
        return result
