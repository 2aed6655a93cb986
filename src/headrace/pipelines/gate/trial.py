"""One step of a rollout as a worker runs it: some slots under two versions, and the rest under one."""

import time
from collections.abc import Collection, Mapping

from headrace.pipelines.engine.batch import Batch
from headrace.pipelines.engine.plan import Result
from headrace.pipelines.gate.hearing import TRIAL, Candidate, CandidateFault, stage_of
from headrace.pipelines.gate.plan import GatePlan
from headrace.pipelines.state.overlay import Overlay

#: In place of the step, in the ledger: the worker cannot run the candidate.
BROKEN = "broken"
_THROTTLED_SECONDS = 0.1


class Trial:
    """Once the candidate has failed, the running version judges alone, and the ledger says so."""

    def __init__(self, proposal: str, step: str, slots: Collection[int], partitions: int) -> None:
        self.slots, self._partitions = frozenset(slots), partitions
        self._proposal, self._step = proposal, step
        self.candidate: Candidate | None = None
        #: Why there is no candidate.
        self.fault: str | None = None

    def process(self, plan: GatePlan, batch: Batch, states: Mapping[int, Overlay]) -> Result:
        whole, deferred = Result(), list[int]()
        tried = [number % self._partitions in self.slots for number in batch.partitions]
        for on_trial in True, False:
            if own := {slot: state for slot, state in states.items() if (slot in self.slots) == on_trial}:
                positions = [position for position, one in enumerate(tried) if one == on_trial]
                part = batch if len(positions) == len(batch) else batch.only(positions)
                result = self._tried(plan, part, own) if on_trial else plan.process(part, own)
                for topic, outputs in result.outputs.items():
                    whole.outputs.setdefault(topic, []).extend(outputs)
                whole.tallies |= result.tallies
                whole.paused |= result.paused
                deferred += map(positions.__getitem__, result.deferred)
        if deferred and len(deferred) == len(batch):
            time.sleep(_THROTTLED_SECONDS)
        whole.deferred = sorted(deferred)
        whole.stage = stage_of(self._proposal, self._step if self.candidate else BROKEN)
        return whole

    def _tried(self, plan: GatePlan, batch: Batch, states: Mapping[int, Overlay]) -> Result:
        if self.candidate:
            try:
                return plan.process(batch, states, self.candidate)
            except CandidateFault as fault:
                self.candidate, self.fault = None, str(fault)
                for state in states.values():
                    state.changes.clear()
        result = plan.process(batch, states)
        for tally in result.tallies.values():
            tally.labelled[TRIAL, stage_of(self._proposal, self._step)][BROKEN] += 1
        return result
