"""Knowing when everything that had arrived by some moment has an outcome."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from headrace.catalog.ledger import last_entries
from headrace.core.clock import now_ms
from headrace.core.errors import NEEDS_A_PERSON, Refused
from headrace.kafka import open_transactions
from headrace.kafka.cluster import Cluster
from headrace.kafka.records import Partition
from headrace.pipelines.processor import tasks
from headrace.pipelines.processor.topology import Topology


class BarrierLag(NamedTuple):
    """The partitions that keep a horizon from being passed."""

    topology: Topology
    ends: dict[Partition, int]
    reached: dict[Partition, int]
    #: Those that other workers hold.
    elsewhere: set[Partition]


class OffsetBarrier:
    """Follows the records through loops, in order: once all workers have passed the ends that a loop's
    sources had, it notes the ends of its inbox, again for each hop; once they have passed those, the next
    loop's sources.

    It goes by offsets alone, so no record's timestamp can bring it forward.
    """

    def __init__(self, cluster: Cluster, wirings: Sequence[Topology]) -> None:
        self.time = now_ms()
        #: As the last call of `passed` found it.
        self.lag: BarrierLag | None = None
        self.cluster = cluster
        self._legs = [
            (one, leg)
            for one in wirings
            for leg in (one.source_partitions, *[one.inbox.partitions] * one.hops)
        ]
        self._ends = cluster.ends(self._legs[0][1])

    def passed(self, own: Mapping[Partition, int]) -> bool:
        """`own` holds the caller's committed positions in the last loop; the rest come from the groups."""
        while self._legs:
            topology = self._legs[0][0]
            reached = dict(own) if topology is self._legs[-1][0] else {}
            if others := self._ends.keys() - reached.keys():
                reached |= tasks.trusted_offsets(topology, self.cluster.committed(topology.group, others))
            if ends := {p: end for p, end in self._ends.items() if reached.get(p, -1) < end}:
                self.lag = BarrierLag(
                    topology, ends, {p: reached.get(p, -1) for p in ends}, others & ends.keys()
                )
                return False
            passed, leg = self._ends, self._legs[0]
            self._ends = self._ends_of(1)
            del self._legs[0]
            if self._ends == passed:  # The inbox has not grown, so nothing has a further hop to make.
                rest = [later for later in self._legs if later != leg]
                self._ends, self._legs = self._ends_of(len(self._legs) - len(rest)), rest
        return True

    def _ends_of(self, index: int) -> dict[Partition, int]:
        return self.cluster.ends(self._legs[index][1]) if self._legs[index:] else {}


_LOOK_SECONDS = 5.0
#: A longer time between two calls may have been an outage, in which no transaction could time out.
_OUTAGE_SECONDS = 5.0


class DrainStallCheck:
    """Finds out why a drain gets no further, though none of its own steps fails."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._patience = open_transactions.patience(cluster.env)
        self._lag: BarrierLag | None = None
        self._moved = self._looked = self._called = time.monotonic()

    def require_progress(self, lag: BarrierLag) -> None:
        """Raises Refused once the lag stands still for a reason that will not pass soon."""
        now = time.monotonic()
        if lag != self._lag or now - self._called > _OUTAGE_SECONDS:
            self._lag, self._moved, self._looked = lag, now, now
        elif now - self._looked > _LOOK_SECONDS:
            self._looked = now
            self._require_no_blocked_worker(lag)
            if now - self._moved > self._patience:
                self._require_no_open_transaction(lag)
        self._called = time.monotonic()

    def _require_no_blocked_worker(self, lag: BarrierLag) -> None:
        slots = {partition.number % lag.topology.slots for partition in lag.elsewhere}
        ledger = [Partition(lag.topology.ledger.name, slot) for slot in slots]
        for entry in last_entries(self._cluster, ledger, wait=False).values() if ledger else ():
            if entry.waiting and entry.waiting.startswith(NEEDS_A_PERSON):
                raise Refused(
                    f"cannot drain {min(lag.elsewhere).topic}, since the worker {entry.worker} is waiting: "
                    f"{entry.waiting.removeprefix(NEEDS_A_PERSON)}"
                )

    def _require_no_open_transaction(self, lag: BarrierLag) -> None:
        for partition, stable in sorted(self._cluster.stable_ends(lag.ends).items()):
            if stable < lag.ends[partition]:
                reason = open_transactions.describe_open_transaction(partition, stable, self._patience)
                raise Refused(f"cannot drain {partition.topic}: {reason}")
