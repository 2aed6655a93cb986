"""Plans that follow the charter. They change between two batches, under a loop that keeps its slots."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from headrace.client.brake import Pause
from headrace.client.workspace import Workspace
from headrace.errors import ConfigError, Refused, Unreachable
from headrace.governance.standing import Standing
from headrace.ops.approved.acks import Acks, fault_of
from headrace.ops.approved.catalog import ApprovedCatalog
from headrace.ops.approved.charter import Charter, Terms
from headrace.ops.post import Post
from headrace.pipelines.engine.batch import Batch
from headrace.pipelines.engine.plan import Plan, Result, TooSoon, Wiring
from headrace.pipelines.gate.candidates import candidate_of, trial_gate
from headrace.pipelines.gate.hearing import stage_of
from headrace.pipelines.gate.plan import GatePlan
from headrace.pipelines.gate.trial import Trial
from headrace.pipelines.join.plan import JoinPlan
from headrace.pipelines.state.overlay import Overlay

log = logging.getLogger(__name__)

P = TypeVar("P", bound=Plan)


@dataclass(frozen=True)
class Means:
    post: Post
    charter: Charter
    acks: Acks

    def catalog(self, workspace: Workspace, *, trial: bool = False) -> ApprovedCatalog:
        return ApprovedCatalog(self.post.catalog, workspace, self.post.registry, trial=trial)


class _Approved(ABC, Generic[P]):
    def __init__(self, resource: str, means: Means) -> None:
        self._resource, self._name, self._means = resource, resource.partition("/")[2], means
        self._terms: Terms | None = None
        self._settled = 0
        self._follow()

    def wiring(self) -> Wiring:
        return self._plan.wiring()

    def process(self, batch: Batch, states: Mapping[int, Overlay]) -> Result:
        try:
            standing = self._follow(ahead=bool(batch.ahead))
        except ConfigError as error:  # What it ran so far is no longer the approved version.
            raise (Refused if self._means.post.drain else Unreachable)(str(error)) from None
        result = self._process(batch, states, standing)
        if result.stage is None:
            result.stage = (
                stage_of(standing.executing, standing.due) if standing.executing and standing.due else ""
            )
        return result

    def settle(self, time_ms: int) -> None:
        self._settled = time_ms
        self._plan.settle(time_ms)

    def needed_since(self, state: Overlay) -> int:
        return self._plan.needed_since(state)

    def _follow(self, *, ahead: bool = False) -> Standing:
        terms = self._means.charter.terms().get(self._resource)
        if terms is None or terms.running is None:
            raise ConfigError(f"{self._name} has no approved version to run; see `headrace audit verify`")
        if terms is not self._terms:
            if ahead:  # A switch is acknowledged only once the old terms' last batch has committed.
                raise TooSoon
            if not self._terms or terms.running != self._terms.running:
                catalog = self._means.catalog(terms.running)
                (plan := self._load(catalog)).wiring()
                self._plan, self._catalog = plan, catalog
                if self._terms:
                    log.info("%s: runs version %s", self._name, terms.standing.version)
            self._take_on(terms)
            self._terms = terms
        return terms.standing

    @abstractmethod
    def _load(self, catalog: ApprovedCatalog) -> P: ...

    def _take_on(self, terms: Terms) -> None:
        """All but the running files."""

    def _process(self, batch: Batch, states: Mapping[int, Overlay], standing: Standing) -> Result:
        return self._plan.process(batch, states)


class ApprovedJoin(_Approved[JoinPlan]):
    def _load(self, catalog: ApprovedCatalog) -> JoinPlan:
        return JoinPlan(catalog.join(self._name), catalog, self._means.post.registry)


class ApprovedGate(_Approved[GatePlan]):
    _trial: Trial | None = None

    def needed_since(self, state: Overlay) -> int:
        since, candidate = super().needed_since(state), self._trial and self._trial.candidate
        return min(since, self._settled - candidate.gate.stream.lifetime_ms) if candidate else since

    def _load(self, catalog: ApprovedCatalog) -> GatePlan:
        post = self._means.post
        return GatePlan(catalog.stream(self._name), catalog, post.registry, drain=post.drain)

    def _take_on(self, terms: Terms) -> None:
        standing, word = terms.standing, terms.standing.pause
        waivers = frozenset((one.terms.rule, one.terms.field) for one in standing.overrides)
        self._plan.obey(Pause(word.time, word.by, word.reason) if word else None, waivers)
        if not (standing.trial and terms.candidate):
            self._trial = None
        elif not (self._trial and self._terms) or self._terms.standing.trial != standing.trial:
            size, chosen = self._catalog.get(self._name).partitions, standing.trial.partitions
            proposal, step = standing.trial.proposal, standing.trial.step
            trial = Trial(proposal, step, range(size) if chosen is None else chosen, size)
            trial.fault = fault_of(partial(self._ready, trial, terms.candidate, proposal, step))
            self._trial = trial

    def _ready(self, trial: Trial, files: Workspace, proposal: str, step: str) -> None:
        catalog, registry = self._means.catalog(files, trial=True), self._means.post.registry
        gate_of = partial(trial_gate, catalog=catalog, registry=registry, proposal=proposal)
        running = self._catalog.stream(self._name)
        trial.candidate = candidate_of(running, catalog.stream(self._name), proposal, step, gate_of)

    def _process(self, batch: Batch, states: Mapping[int, Overlay], standing: Standing) -> Result:
        trial = self._trial
        result = trial.process(self._plan, batch, states) if trial else self._plan.process(batch, states)
        self._means.acks.say(self._resource, standing, states, trial.fault if trial else None)
        return result
