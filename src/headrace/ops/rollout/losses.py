"""Replaying what only the losing version refused, and the later transitions that this stranded."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

from headrace.client import headers as h
from headrace.contracts.stream import Stream
from headrace.ops.quarantine import Quarantine
from headrace.ops.quarantine.held import Held
from headrace.ops.quarantine.packing import homes_of
from headrace.ops.quarantine.register import Register
from headrace.ops.quarantine.replay import replay_records
from headrace.ops.quarantine.selection import Chooser, Selection
from headrace.ops.rollout.change import Change
from headrace.ops.rollout.lease import Lease, Waiting
from headrace.pipelines.gate.hearing import CANDIDATE, RUNNING

#: A record that arrives while its forerunner is being replayed is stranded too, and needs another pass.
_MOST_PASSES = 10
_COUNTS = ("selected", "recovered", "failed_again", "duplicates")


def replay_losses(lease: Lease, change: Change, name: str) -> dict[str, Any]:
    """Call it once every worker has switched. Raises Waiting if it needs a gate, and none is judging."""
    rollout, id = lease.rollout, lease.proposal_id
    assert rollout.step
    winner, loser = (change.after, RUNNING) if rollout.outcome == "verified" else (change.before, CANDIDATE)
    quarantine, starts = Quarantine(winner, lease.catalog, name), rollout.step.marks.get("quarantine", {})
    losses = Losses(
        quarantine, f"{loser}:{id}", starts.get(name, ()), change.versions[name], rollout.concluded
    )
    totals, done = Counter[str](), dict[str, Any]()
    for _ in range(_MOST_PASSES if losses.transitions else 1):
        done = replay_records(losses, reason=f"the end of {id}", progress=lease.keep_often)
        totals.update({count: done.get(count, 0) for count in _COUNTS})
        if done["waiting"] and losses.transitions:
            raise Waiting(
                f"replays of {name} are queued, and {done['waiting']}. "
                f"Then finish with `headrace change execute {id} --key KEY`"
            )
        if not done["selected"]:
            break
    return {**totals, "skipped": done["skipped"], "waiting": done["waiting"]}


class Losses(Chooser):
    """Closed records count as causes too, so a replay that was cut short is chosen for again in full."""

    def __init__(
        self,
        quarantine: Quarantine,
        mark: str,
        starts: Sequence[int],
        versions: Sequence[Stream],
        concluded: int,
    ) -> None:
        """`starts` are where the quarantine's partitions ended when the rollout began."""
        super().__init__(quarantine, Selection())
        self._mark, self._starts, self._concluded = mark, dict(enumerate(starts)), concluded
        self.transitions = {
            (rule.name, rule.path)
            for stream in versions
            for one in stream.versions
            for rule in one.contract.transitions
        }

    def chosen(self, *, closed_too: bool = False) -> Iterator[list[Held]]:
        register = self.quarantine.register()
        self.spans = {
            partition: range(max(span.start, self._starts.get(partition.number, 0)), span.stop)
            for partition, span in self.quarantine.spans().items()
        }
        firsts = self._first_losses(register) if self.transitions else {}
        for portion in self.quarantine.read(register, self.spans):
            held = [one for one in portion if one.cell]
            moves = list(filter(self._may_be_stranded, held)) if firsts else []
            later = [home in firsts and firsts[home] <= one.arrived for one, home in self._homed(moves)]
            if records := [*filter(self._is_lost, held), *compress(moves, later)]:
                yield records

    def _first_losses(self, register: Register) -> dict[bytes | None, int]:
        """By home key, the earliest arrival that the loser alone refused."""
        firsts: dict[bytes | None, int] = {}
        for portion in self.quarantine.read(register, self.spans):
            for held, home in self._homed(list(filter(self._is_lost, portion))):
                firsts[home] = min(held.arrived, firsts.get(home, held.arrived))
        firsts.pop(None, None)
        return firsts

    def _homed(self, records: list[Held]) -> Iterator[tuple[Held, bytes | None]]:
        self.quarantine.make_whole(records)
        return zip(records, homes_of(self.quarantine, records), strict=True)

    def _is_lost(self, held: Held) -> bool:
        return held.text(h.REFUSED_BY) == self._mark

    def _may_be_stranded(self, held: Held) -> bool:
        """One that has been replayed since the conclusion, and refused again, is at fault itself."""
        retried = held.attempts and int(held.named[h.QUARANTINED]) >= self._concluded
        moves = any((one.rule, one.field) in self.transitions for one in held.violations)
        return moves and not retried and not self._is_lost(held)
