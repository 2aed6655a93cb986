"""Plans that follow the charter. They change between two batches, under a loop that keeps its slots."""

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
from headrace.governance.approved_config import ApprovedConfig, ApprovedResource
from headrace.governance.versions import ResourceVersion, canary_label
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


@dataclass(frozen=True)
class GovernedContext:
    context: WorkerContext
    charter: ApprovedConfig
    acks: AckWriter

    def catalog(self, workspace: Workspace, *, trial: bool = False) -> ApprovedCatalog:
        return ApprovedCatalog(self.context.catalog, workspace, self.context.registry, trial=trial)


class _GovernedProcessor(ABC, Generic[P]):
    def __init__(self, resource: str, means: GovernedContext) -> None:
        self._resource, self._name, self._means = resource, resource.partition("/")[2], means
        self._terms: ApprovedResource | None = None
        self._settled = 0
        self._follow()

    def topology(self) -> Topology:
        return self._plan.topology()

    def process(self, batch: RecordBatch, states: Mapping[int, StateTransaction]) -> ProcessorResult:
        try:
            standing = self._follow(ahead=bool(batch.ahead))
        except ConfigError as error:  # What it ran so far is no longer the approved version.
            raise (Refused if self._means.context.drain else Unreachable)(str(error)) from None
        result = self._process(batch, states, standing)
        if result.stage is None:
            result.stage = (
                canary_label(standing.executing, standing.due) if standing.executing and standing.due else ""
            )
        return result

    def settle(self, time_ms: int) -> None:
        self._settled = time_ms
        self._plan.settle(time_ms)

    def needed_since(self, state: StateTransaction) -> int:
        return self._plan.needed_since(state)

    def _follow(self, *, ahead: bool = False) -> ResourceVersion:
        terms = self._means.charter.terms().get(self._resource)
        if terms is None or terms.running is None:
            raise ConfigError(f"{self._name} has no approved version to run; see `headrace audit verify`")
        if terms is not self._terms:
            if ahead:  # A switch is acknowledged only once the old terms' last batch has committed.
                raise CannotProcessAhead
            if not self._terms or terms.running != self._terms.running:
                catalog = self._means.catalog(terms.running)
                (plan := self._load(catalog)).topology()
                self._plan, self._catalog = plan, catalog
                if self._terms:
                    log.info("%s: runs version %s", self._name, terms.standing.version)
            self._take_on(terms)
            self._terms = terms
        return terms.standing

    @abstractmethod
    def _load(self, catalog: ApprovedCatalog) -> P: ...

    def _take_on(self, terms: ApprovedResource) -> None:
        """All but the running files."""

    def _process(
        self, batch: RecordBatch, states: Mapping[int, StateTransaction], standing: ResourceVersion
    ) -> ProcessorResult:
        return self._plan.process(batch, states)


class GovernedJoinProcessor(_GovernedProcessor[JoinProcessor]):
    def _load(self, catalog: ApprovedCatalog) -> JoinProcessor:
        return JoinProcessor(catalog.join(self._name), catalog, self._means.context.registry)


class GovernedGateProcessor(_GovernedProcessor[GateProcessor]):
    _trial: CanaryStep | None = None

    def needed_since(self, state: StateTransaction) -> int:
        since, candidate = super().needed_since(state), self._trial and self._trial.candidate
        return min(since, self._settled - candidate.gate.stream.lifetime_ms) if candidate else since

    def _load(self, catalog: ApprovedCatalog) -> GateProcessor:
        context = self._means.context
        return GateProcessor(catalog.stream(self._name), catalog, context.registry, drain=context.drain)

    def _take_on(self, terms: ApprovedResource) -> None:
        standing, word = terms.standing, terms.standing.pause
        waivers = frozenset((one.terms.rule, one.terms.field) for one in standing.overrides)
        self._plan.set_approved(Pause(word.time, word.by, word.reason) if word else None, waivers)
        if not (standing.trial and terms.candidate):
            self._trial = None
        elif not (self._trial and self._terms) or self._terms.standing.trial != standing.trial:
            size, chosen = self._catalog.get(self._name).partitions, standing.trial.partitions
            proposal, step = standing.trial.proposal, standing.trial.step
            trial = CanaryStep(proposal, step, range(size) if chosen is None else chosen, size)
            trial.fault = fault_of(partial(self._ready, trial, terms.candidate, proposal, step))
            self._trial = trial

    def _ready(self, trial: CanaryStep, files: Workspace, proposal: str, step: str) -> None:
        catalog, registry = self._means.catalog(files, trial=True), self._means.context.registry
        gate_of = partial(candidate_gate, catalog=catalog, registry=registry, proposal=proposal)
        running = self._catalog.stream(self._name)
        trial.candidate = candidate_of(running, catalog.stream(self._name), proposal, step, gate_of)

    def _process(
        self, batch: RecordBatch, states: Mapping[int, StateTransaction], standing: ResourceVersion
    ) -> ProcessorResult:
        trial = self._trial
        result = trial.process(self._plan, batch, states) if trial else self._plan.process(batch, states)
        self._means.acks.say(self._resource, standing, states, trial.fault if trial else None)
        return result
