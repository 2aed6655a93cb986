"""What a stream's ledger shows of a rollout.

A proposal's files before and after, and what they ask of topics and the registry.

Replaying what only the losing version refused, and the later transitions that this stranded.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, Self

from msgspec.structs import replace

from headrace.catalog.catalog import Catalog
from headrace.catalog.ledger import LedgerEntry, last_entries, next_offsets
from headrace.catalog.manifest import Manifest
from headrace.connectors.config.files import connector_files
from headrace.connectors.runtime import cursor_store as cursor_topic
from headrace.connectors.runtime.cursor_store import CursorStore
from headrace.contracts.stream import Stream
from headrace.contracts.workspace import Workspace
from headrace.core.clock import now_ms
from headrace.governance.files import checkout
from headrace.governance.lease import ExecutorLease, RolloutWaiting
from headrace.governance.resources import resources_of, with_changes
from headrace.governance.rollout_rules import canary_streams
from headrace.governance.state import GovernanceState, Proposal
from headrace.governance.versions import CANARY_DIMENSION, CANDIDATE, RUNNING
from headrace.kafka import headers as h
from headrace.kafka.cluster import Cluster
from headrace.ops.apply.workspace import apply
from headrace.ops.approved_catalog import ApprovedCatalog
from headrace.ops.quarantine import Quarantine
from headrace.ops.quarantine.reader import OpenSetSnapshot
from headrace.ops.quarantine.record import QuarantinedRecord
from headrace.ops.quarantine.replay import home_keys, replay_records
from headrace.ops.quarantine.selection import RecordSelector, Selection
from headrace.schemas.registry import Registry


@dataclass(frozen=True)
class StreamProgress:
    """By slot."""

    entries: list[LedgerEntry]
    lags: list[int]

    @classmethod
    def read(cls, catalog: Catalog, stream: str) -> Self:
        cluster, manifest = catalog.cluster, catalog.get(stream)
        entries = last_entries(cluster, cluster.topic(manifest.topics.ledger).partitions, wait=False)
        spans, lags = cluster.spans(cluster.topic(manifest.topics.raw).partitions), [0] * manifest.partitions
        for partition, offset in next_offsets(manifest, entries, spans).items():
            lags[partition.number % len(lags)] += max(0, spans[partition].stop - offset)
        return cls([entries.get(slot, LedgerEntry()) for slot in range(len(lags))], lags)

    def behind(self, stage: str) -> list[int]:
        """The slots whose worker has not committed under that stage."""
        return [slot for slot, entry in enumerate(self.entries) if entry.stage != stage]

    def counts(self, stage: str) -> Counter[str]:
        return sum(
            (Counter(one.totals.by.get(CANARY_DIMENSION, {}).get(stage, {})) for one in self.entries),
            Counter(),
        )

    def busiest(self, percent: float) -> tuple[int, ...]:
        """That share of the slots, and at least one. A canary with no records shows nothing."""
        accepted = [entry.totals.counts.get("accepted", 0) for entry in self.entries]
        ranked = sorted(range(len(accepted)), key=lambda slot: -accepted[slot])
        return tuple(sorted(ranked[: max(1, math.ceil(len(ranked) * percent / 100))]))


def ends_of(cluster: Cluster, topic: str) -> list[int]:
    """By partition."""
    return [end for _, end in sorted(cluster.ends(cluster.topic(topic).partitions).items())]


class ProposalRollout:
    """Streams are named without `stream/`."""

    def __init__(self, catalog: Catalog, book: GovernanceState, proposal: Proposal) -> None:
        self._catalog, self._env, self._resources = catalog, catalog.cluster.env, proposal.after
        verified = proposal.id in book.verified
        before = book.tree_at(book.verified.index(proposal.id)) if verified else book.tree
        self.before = checkout(self._env, before)
        self.after = checkout(self._env, with_changes(before, proposal.content.changes))
        #: Names the topics and groups to judge by. The stored catalog is unsigned, and operators write it.
        self.approved = ApprovedCatalog(catalog, self.before, Registry(self._env.registry), trial=True)
        self.streams = [name.removeprefix("stream/") for name in proposal.after if name.startswith("stream/")]
        #: Those that ran before it, and of those the ones that need evidence.
        self.running = [name for name in self.streams if f"stream/{name}" in resources_of(before)]
        self.tried = [name.removeprefix("stream/") for name in canary_streams(book, proposal)]

    @cached_property
    def versions(self) -> dict[str, tuple[Stream, Stream]]:
        """Of each stream on trial, the running one and the candidate."""
        return {name: (self.before.stream(name), self.after.stream(name)) for name in self.tried}

    def rehearse(self) -> None:
        self._apply(self.after, dry_run=True)

    def apply(self) -> dict[str, Any]:
        """Gives what it did, and where each validated topic ended, from which a rollback lists offsets."""
        cluster, changes = self._catalog.cluster, self._apply(self.after)
        connectors = [name for name in connector_files(self.after) if f"connector/{name}" in self._resources]
        cluster.ensure(
            [
                (CursorStore(cluster, one).partition.topic, 1, cursor_topic.CURSOR_TOPIC_CONFIG)
                for one in connectors
            ]
        )
        ends = {
            name: {topic: ends_of(cluster, topic) for topic in self._catalog.get(name).served}
            for name in self.streams
            if self._resources[f"stream/{name}"]
        }
        return {"changes": changes, "ends": ends}

    def adds_major(self, name: str) -> bool:
        """Whether a stream that ran before gets a second major version, and so another validated topic."""
        return bool(
            self._resources[f"stream/{name}"] and self.after.stream(name).previous and self._new(name)
        )

    def begin_serving(self, name: str) -> dict[str, Any]:
        """Its topic has every record only from when the workers have switched, which is after `apply`."""
        majors, now = self._new(name), now_ms()

        def begun() -> Manifest | None:
            old = self._catalog.get(name)
            editions = old.editions | {major: replace(old.editions[major], began=now) for major in majors}
            return None if editions == old.editions else replace(old, editions=editions)

        self._catalog.update(name, begun)
        return {"topics": [self._catalog.get(name).editions[major].validated for major in majors]}

    def _new(self, name: str) -> set[int]:
        old, new = ({one.major for one in files.stream(name).versions} for files in (self.before, self.after))
        return new - old

    def restore(self) -> dict[str, Any]:
        """Topics that were made and schemas that were registered stay, unused."""
        return {"changes": self._apply(self.before)}

    def _apply(self, workspace: Workspace, *, dry_run: bool = False) -> list[str]:
        """A join's matches carry the schemas of its sides, so it follows them."""
        names = [name for name in workspace.names() if name in self.streams] + [
            join.name
            for join in workspace.joins()
            if f"join/{join.name}" in self._resources or any(side.name in self.streams for side in join.sides)
        ]
        report = apply(workspace, self._env, names, dry_run=dry_run, approved=True) if names else {}
        return [f"{name}: {what}" for name, one in report.items() for what in one.changes]


#: A record that arrives while its forerunner is being replayed is stranded too, and needs another pass.
_MOST_PASSES = 10
_COUNTS = ("selected", "recovered", "failed_again", "duplicates")


def replay_losses(lease: ExecutorLease, change: ProposalRollout, name: str) -> dict[str, Any]:
    """Call it once every worker has switched. Raises Waiting if it needs a gate, and none is judging."""
    rollout, id = lease.rollout, lease.proposal_id
    assert rollout.step
    winner, loser = (change.after, RUNNING) if rollout.outcome == "verified" else (change.before, CANDIDATE)
    quarantine, starts = Quarantine(winner, lease.catalog, name), rollout.step.marks.get("quarantine", {})
    losses = LoserRejections(
        quarantine, f"{loser}:{id}", starts.get(name, ()), change.versions[name], rollout.concluded
    )
    totals, done = Counter[str](), dict[str, Any]()
    for _ in range(_MOST_PASSES if losses.transitions else 1):
        done = replay_records(losses, reason=f"the end of {id}", progress=lease.keep_often)
        totals.update({count: done.get(count, 0) for count in _COUNTS})
        if done["waiting"] and losses.transitions:
            raise RolloutWaiting(
                f"replays of {name} are queued, and {done['waiting']}. "
                f"Then finish with `headrace change execute {id} --key KEY`"
            )
        if not done["selected"]:
            break
    return {**totals, "skipped": done["skipped"], "waiting": done["waiting"]}


class LoserRejections(RecordSelector):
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

    def selected(self, *, include_closed: bool = False) -> Iterator[list[QuarantinedRecord]]:
        open_set = self.quarantine.open_set()
        self.spans = {
            partition: range(max(span.start, self._starts.get(partition.number, 0)), span.stop)
            for partition, span in self.quarantine.spans().items()
        }
        firsts = self._first_losses(open_set) if self.transitions else {}
        for portion in self.quarantine.read(open_set, self.spans):
            held = [one for one in portion if one.cell]
            moves = list(filter(self._may_be_stranded, held)) if firsts else []
            later = [home in firsts and firsts[home] <= one.arrived for one, home in self._homed(moves)]
            if records := [*filter(self._is_lost, held), *compress(moves, later)]:
                yield records

    def _first_losses(self, open_set: OpenSetSnapshot) -> dict[bytes | None, int]:
        """By home key, the earliest arrival that the loser alone refused."""
        firsts: dict[bytes | None, int] = {}
        for portion in self.quarantine.read(open_set, self.spans):
            for held, home in self._homed(list(filter(self._is_lost, portion))):
                firsts[home] = min(held.arrived, firsts.get(home, held.arrived))
        firsts.pop(None, None)
        return firsts

    def _homed(self, records: list[QuarantinedRecord]) -> Iterator[tuple[QuarantinedRecord, bytes | None]]:
        self.quarantine.load_referenced(records)
        return zip(records, home_keys(self.quarantine, records), strict=True)

    def _is_lost(self, held: QuarantinedRecord) -> bool:
        return held.text(h.REFUSED_BY) == self._mark

    def _may_be_stranded(self, held: QuarantinedRecord) -> bool:
        """One that has been replayed since the conclusion, and refused again, is at fault itself."""
        retried = held.attempts and int(held.named[h.QUARANTINED]) >= self._concluded
        moves = any((one.rule, one.field) in self.transitions for one in held.violations)
        return moves and not retried and not self._is_lost(held)
