"""Knowing when everything that had arrived by some moment has an outcome."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from headrace.clock import now_ms
from headrace.cluster import Cluster
from headrace.pipelines.engine import positions
from headrace.pipelines.engine.plan import Wiring
from headrace.scans import Partition


class Lag(NamedTuple):
    """The partitions that keep a horizon from being passed."""

    wiring: Wiring
    ends: dict[Partition, int]
    reached: dict[Partition, int]
    #: Those that other workers hold.
    elsewhere: set[Partition]


class Horizon:
    """Follows the records through loops, in order: once all workers have passed the ends that a loop's
    sources had, it notes the ends of its inbox, again for each hop; once they have passed those, the next
    loop's sources.

    It goes by offsets alone, so no record's timestamp can bring it forward.
    """

    def __init__(self, cluster: Cluster, wirings: Sequence[Wiring]) -> None:
        self.time = now_ms()
        #: As the last call of `passed` found it.
        self.lag: Lag | None = None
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
            wiring = self._legs[0][0]
            reached = dict(own) if wiring is self._legs[-1][0] else {}
            if others := self._ends.keys() - reached.keys():
                reached |= positions.current(wiring, self.cluster.committed(wiring.group, others))
            if ends := {p: end for p, end in self._ends.items() if reached.get(p, -1) < end}:
                self.lag = Lag(wiring, ends, {p: reached.get(p, -1) for p in ends}, others & ends.keys())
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
