"""Evaluating one step of a rollout. A stream passes only on the evidence of its ledger."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from headrace.config.units import milliseconds
from headrace.core.clock import now_ms
from headrace.governance import events as e
from headrace.governance.backend import ProposedChange, RolloutBackend, SlotProgress
from headrace.governance.lease import ExecutorLease
from headrace.governance.policy import POLICY
from headrace.governance.rollout_rules import evaluate_evidence
from headrace.governance.versions import BROKEN, canary_label

#: How long a verdict waits for acknowledgements, which say who has switched, and why one could not.
_ACK_MS = 5_000


def busiest_slots(slots: list[SlotProgress], percent: float) -> tuple[int, ...]:
    """That share of the slots, and at least one. A canary on idle slots would show nothing."""
    ranked = sorted(range(len(slots)), key=lambda number: -slots[number].accepted)
    return tuple(sorted(ranked[: max(1, math.ceil(len(ranked) * percent / 100))]))


class StepResult(NamedTuple):
    verdict: e.StepVerdict
    reason: str
    evidence: dict[str, e.CanaryEvidence]


class StepEvaluator:
    def __init__(
        self, lease: ExecutorLease, change: ProposedChange, backend: RolloutBackend, step: e.StepBegun
    ) -> None:
        self._lease, self._change, self._backend, self._step = lease, change, backend, step
        self._label, self._limits = canary_label(lease.proposal_id, step.step), lease.state.policy.rollout
        #: By stream and slot: its position, and since when it has been there.
        self._positions: dict[tuple[str, int], tuple[object, float]] = {}

    def poll(self) -> StepResult | None:
        """Reads the ledgers and acknowledgements. None while it is too early to say."""
        lease, limits = self._lease, self._limits
        streams = {name: self._backend.progress(name) for name in self._change.canaries}
        age = now_ms() - lease.rollout.since  # Taken first, so that all acks up to that age are read.
        lease.confirm_acks()
        paused = [name for name in streams if name in lease.state.pauses or self._backend.is_paused(name)]
        evidence = {f"stream/{name}": self._evidence(name, streams[name], name in paused) for name in streams}
        expect = lease.proposal.content.expect
        verdicts = {name: evaluate_evidence(one, expect, limits) for name, one in evidence.items()}
        failures = [
            *self._faults(streams, await_reason=age < _ACK_MS),
            *(f"{name}: {why}" for name, (verdict, why) in verdicts.items() if verdict == "failed"),
            *(why for name, slots in streams.items() for why in self._stalls(name, slots, name in paused)),
        ]
        if failures:
            return StepResult("failed", failures[0], evidence)

        acknowledged = {ack.resource for ack in lease.rollout.acks.values()}
        silent = sorted(self._change.resources.keys() - acknowledged - {POLICY})
        switching = any(slot.stage != self._label for slots in streams.values() for slot in slots)
        if switching or (age < _ACK_MS and silent):
            return None
        # An acknowledgement is the only evidence that a join or a connector can run.
        unproven = [one for one in silent if not one.startswith("stream/") and self._change.resources[one]]
        if unproven:
            why, wait = f"{unproven[0]}: no worker has said that it can run it", limits.stall
        elif not (lacking := [f"{name}: {why}" for name, (_, why) in verdicts.items() if why]):
            return StepResult("passed", "", evidence)
        elif paused:
            return StepResult("inconclusive", f"{lacking[0]}, and {paused[0]} is paused", evidence)
        else:
            why, wait = lacking[0], limits.patience
        return StepResult("inconclusive", why, evidence) if age > milliseconds(wait) else None

    def _counts(self, slots: list[SlotProgress]) -> Counter[str]:
        return sum((Counter(slot.counts.get(self._label, {})) for slot in slots), Counter())

    def _evidence(self, name: str, slots: list[SlotProgress], paused: bool) -> e.CanaryEvidence:
        """Lag from before the rollout, or from a pause, does not count against the candidate."""
        counts, earlier_lag = self._counts(slots), self._step.marks.get("lag", {}).get(name, 0)
        lag = 0 if paused else max(0, sum(slot.lag for slot in slots) - earlier_lag)
        return e.CanaryEvidence(counts["records"], counts["stricter"], counts["looser"], lag)

    def _faults(self, streams: Mapping[str, list[SlotProgress]], *, await_reason: bool) -> Iterator[str]:
        """Why workers cannot run the candidate. For a stream with a canary, the ledger must show that too."""
        reasons = {
            ack.resource: f"{ack.resource}: the worker {ack.worker} cannot run it: {ack.fault}"
            for ack in self._lease.rollout.acks.values()
            if ack.fault
        }
        broken_label = canary_label(self._lease.proposal_id, BROKEN)
        for name, slots in streams.items():
            why = reasons.pop(f"stream/{name}", None)
            broken = any(slot.stage == broken_label for slot in slots) or self._counts(slots)[BROKEN]
            if broken and (why or not await_reason):
                yield why or f"stream/{name}: a worker cannot run it; its log says why"
        yield from reasons.values()

    def _stalls(self, name: str, slots: list[SlotProgress], paused: bool) -> Iterator[str]:
        """A slot stalls while it has not switched, or has records waiting and takes none."""
        now, most = time.monotonic(), self._limits.stall.total_seconds()
        may_wait = paused or any(one.throttles for one in self._change.versions[name][0].pipeline.rate_limits)
        for number, slot in enumerate(slots):
            key, behind = (name, number), slot.stage != self._label
            position = None if behind else slot.positions if slot.lag and not may_wait else now
            if key not in self._positions or self._positions[key][0] != position:
                self._positions[key] = position, now
            if now - self._positions[key][1] > most:
                what = "has not taken the step up" if behind else "has judged nothing"
                why = f" ({slot.waiting})" if slot.waiting else ""
                worker = f"stream/{name}: the worker of partition {number}"
                yield f"{worker} stalled, and {what} in {most:g} s{why}"
