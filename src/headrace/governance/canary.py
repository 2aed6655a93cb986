"""Watching one step until it has a verdict. Only the ledger can pass a stream."""

import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from headrace.catalog.pause import read_pause
from headrace.config.units import milliseconds
from headrace.core.clock import now_ms
from headrace.governance import events as e
from headrace.governance.lease import ExecutorLease
from headrace.governance.policy import POLICY
from headrace.governance.rollout_rules import evaluate_evidence
from headrace.governance.versions import BROKEN, canary_label
from headrace.ops.rollout import ProposalRollout, StreamProgress

#: How long a verdict waits for acknowledgements, which say who followed and why one could not.
_ACK_MS = 5_000


class StepResult(NamedTuple):
    verdict: e.StepVerdict
    reason: str
    evidence: dict[str, e.CanaryEvidence]


class StepEvaluator:
    def __init__(self, lease: ExecutorLease, change: ProposalRollout, step: e.StepBegun) -> None:
        self._lease, self._change, self._step = lease, change, step
        self._stage, self._limits = canary_label(lease.proposal_id, step.step), lease.book.policy.rollout
        #: By stream and slot: where it stood, and since when.
        self._stood: dict[tuple[str, int], tuple[object, float]] = {}

    def look(self) -> StepResult | None:
        """None while it is too early to say."""
        gauges = {name: StreamProgress.read(self._change.approved, name) for name in self._change.tried}
        age = now_ms() - self._lease.rollout.since  # Taken first, so that all acks up to that age are read.
        self._lease.confirm_acks()
        paused = [name for name in gauges if self._is_paused(name)]
        evidence = {
            f"stream/{name}": self._evidence(name, one, name in paused) for name, one in gauges.items()
        }
        expect = self._lease.proposal.content.expect
        weighed = {name: evaluate_evidence(one, expect, self._limits) for name, one in evidence.items()}
        failures = [
            *self._faults(gauges, explained=age < _ACK_MS),
            *(f"{name}: {why}" for name, (verdict, why) in weighed.items() if verdict == "failed"),
            *(why for name, one in gauges.items() for why in self._stalls(name, one, name in paused)),
        ]
        if failures:
            return StepResult("failed", failures[0], evidence)
        if any(one.behind(self._stage) for one in gauges.values()) or (age < _ACK_MS and self._unheard()):
            return None
        if unheard := [name for name in self._unheard() if self._needs_an_ack(name)]:
            why = f"{unheard[0]}: no worker has said that it can run it"
            return (
                StepResult("inconclusive", why, evidence) if age > milliseconds(self._limits.stall) else None
            )
        if not (lacking := [f"{name}: {why}" for name, (_, why) in weighed.items() if why]):
            return StepResult("passed", "", evidence)
        if paused:
            return StepResult("inconclusive", f"{lacking[0]}, and {paused[0]} is paused", evidence)
        return (
            StepResult("inconclusive", lacking[0], evidence)
            if age > milliseconds(self._limits.patience)
            else None
        )

    def _evidence(self, name: str, gauge: StreamProgress, paused: bool) -> e.CanaryEvidence:
        """A backlog that was there before the rollout, or that a pause makes, is not the candidate's."""
        counts = gauge.counts(self._stage)
        lag = 0 if paused else max(0, sum(gauge.lags) - self._step.marks.get("lag", {}).get(name, 0))
        return e.CanaryEvidence(counts["records"], counts["stricter"], counts["looser"], lag)

    def _faults(self, gauges: Mapping[str, StreamProgress], *, explained: bool) -> Iterator[str]:
        """With `explained`, only those whose worker has said why. Where there is no ledger, an ack counts."""
        said = {
            ack.resource: f"{ack.resource}: the worker {ack.worker} cannot run it: {ack.fault}"
            for ack in self._lease.rollout.acks.values()
            if ack.fault
        }
        for name, gauge in gauges.items():
            why, stages = said.pop(f"stream/{name}", None), {entry.stage for entry in gauge.entries}
            broken = (
                canary_label(self._lease.proposal_id, BROKEN) in stages or gauge.counts(self._stage)[BROKEN]
            )
            if broken and (why or not explained):
                yield why or f"stream/{name}: a worker cannot run it; its log says why"
        yield from said.values()

    def _stalls(self, name: str, gauge: StreamProgress, paused: bool) -> Iterator[str]:
        """A slot stalls while it has not switched, or has records waiting and takes none."""
        now, behind = time.monotonic(), gauge.behind(self._stage)
        held = paused or any(one.throttles for one in self._change.versions[name][0].pipeline.rate_limits)
        for slot, (entry, lag) in enumerate(zip(gauge.entries, gauge.lags, strict=True)):
            place = None if slot in behind else entry.positions if lag and not held else now
            if (name, slot) not in self._stood or self._stood[name, slot][0] != place:
                self._stood[name, slot] = place, now
            if now - self._stood[name, slot][1] > (most := self._limits.stall.total_seconds()):
                what = "has not taken the step up" if slot in behind else "has judged nothing"
                why = f" ({entry.waiting})" if entry.waiting else ""
                yield f"stream/{name}: the worker of partition {slot} stalled, and {what} in {most:g} s{why}"

    def _needs_an_ack(self, resource: str) -> bool:
        """Of a join or a connector that is to run, it is all the evidence that there is."""
        return not resource.startswith("stream/") and bool(self._lease.proposal.after[resource])

    def _unheard(self) -> list[str]:
        heard = {ack.resource for ack in self._lease.rollout.acks.values()}
        return sorted(self._lease.proposal.after.keys() - heard - {POLICY})

    def _is_paused(self, name: str) -> bool:
        return name in self._lease.book.pauses or bool(read_pause(self._lease.catalog, name))
