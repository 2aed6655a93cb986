"""Making a version ready for trial beside the running one.

One step of a rollout as a worker runs it: some slots under two versions, and the rest under one.
"""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

from headrace.catalog.catalog import Catalog
from headrace.contracts.stream import Stream
from headrace.governance.versions import BROKEN, CANARY_DIMENSION, canary_label
from headrace.pipelines.gate.pipeline import CanaryCandidate, CandidateError, Gate
from headrace.pipelines.gate.processor import GateProcessor, limiter_of, masker_of
from headrace.pipelines.gate.stages.convert import versions_of
from headrace.pipelines.gate.stages.dedupe import conflict
from headrace.pipelines.gate.stages.rate_limit import over_limit
from headrace.pipelines.gate.stages.superseded import SUPERSEDED
from headrace.pipelines.processor.api import ProcessorResult
from headrace.pipelines.processor.batch import RecordBatch
from headrace.pipelines.state.changes import StateTransaction
from headrace.schemas.registry import Registry


def candidate_gate(stream: Stream, catalog: Catalog, registry: Registry, proposal: str) -> Gate:
    """It writes no record, so the catalog may name topics and schemas that are yet to be made."""
    manifest, masker = (
        catalog.version_manifest(stream),
        partial(masker_of, catalog=catalog, registry=registry),
    )
    limiter = limiter_of(stream, manifest, catalog.cluster.env, proposal)
    return Gate(
        stream,
        manifest,
        stream.decoder(manifest.schema_id, registry.schema),
        limiter.charge if limiter else None,
        masker=masker(stream, manifest),
        versions=versions_of(stream, manifest, registry.schema, masker),
    )


def candidate_of(
    running: Stream, stream: Stream, proposal: str, step: str, gate_of: Callable[[Stream], Gate]
) -> CanaryCandidate:
    """A limit that both versions have is charged once, to the counts that all partitions share."""
    ours, theirs = running.pipeline.rate_limits, stream.pipeline.rate_limits
    kept = [one for one in ours if any(o.counter == one.counter and o.limit <= one.limit for o in theirs)]
    agreed = {*map(over_limit, kept), *([conflict(running)] if _shares_conflicts(running, stream) else ())}
    agreed.update(SUPERSEDED.values())
    own = stream.pipeline.model_copy(update={"rate_limits": tuple(one for one in theirs if one not in ours)})
    gate = gate_of(replace(stream, pipeline=own))
    return CanaryCandidate(
        gate, proposal, step, frozenset(agreed), adds_state(running, stream), _new_major(running, stream)
    )


def adds_state(running: Stream, candidate: Stream) -> bool:
    return candidate.keeps_state and not running.keeps_state


def _new_major(running: Stream, candidate: Stream) -> int | None:
    """Where two versions differ in their rules alone, a record means the same under both."""
    old, settings = candidate.previous, candidate.pipeline.previous
    if not (old and settings) or any(one.major == candidate.major for one in running.versions):
        return None
    return (
        candidate.major
        if settings.up or settings.down or old.schema.paths != candidate.schema.paths
        else None
    )


def _shares_conflicts(running: Stream, candidate: Stream) -> bool:
    ours, theirs = running.pipeline.dedupe, candidate.pipeline.dedupe
    alike = (theirs.version, theirs.updates) == (ours.version, ours.updates)
    return alike and bool(candidate.contract.primary_key) and not candidate.observes


_THROTTLED_SECONDS = 0.1


class CanaryStep:
    """Once the candidate has failed, the running version judges alone, and the ledger says so."""

    def __init__(self, proposal: str, step: str, slots: Collection[int], partitions: int) -> None:
        self.slots, self._partitions = frozenset(slots), partitions
        self._proposal, self._step = proposal, step
        self.candidate: CanaryCandidate | None = None
        #: Why there is no candidate.
        self.fault: str | None = None

    def process(
        self, plan: GateProcessor, batch: RecordBatch, states: Mapping[int, StateTransaction]
    ) -> ProcessorResult:
        whole, deferred = ProcessorResult(), list[int]()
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
        whole.stage = canary_label(self._proposal, self._step if self.candidate else BROKEN)
        return whole

    def _tried(
        self, plan: GateProcessor, batch: RecordBatch, states: Mapping[int, StateTransaction]
    ) -> ProcessorResult:
        if self.candidate:
            try:
                return plan.process(batch, states, self.candidate)
            except CandidateError as fault:
                self.candidate, self.fault = None, str(fault)
                for state in states.values():
                    state.changes.clear()
        result = plan.process(batch, states)
        for tally in result.tallies.values():
            tally.labelled[CANARY_DIMENSION, canary_label(self._proposal, self._step)][BROKEN] += 1
        return result
