"""Knowing when everything that had arrived by some moment has an outcome."""

from collections.abc import Mapping

from headrace.clock import now_ms
from headrace.cluster import Cluster
from headrace.pipelines.engine import positions
from headrace.pipelines.engine.plan import Wiring
from headrace.scans import Partition


class Horizon:
    """Notes the ends of the sources; once all workers have passed those, the ends of the inbox.

    It goes by offsets alone, so no record's timestamp can bring it forward.
    """

    def __init__(self, cluster: Cluster, wiring: Wiring) -> None:
        self.time = now_ms()
        self._cluster = cluster
        self._ends = cluster.ends(wiring.source_partitions)
        self._inbox_noted = False

    def passed(self, wiring: Wiring, own: Mapping[Partition, int]) -> bool:
        """`own` holds the caller's committed positions; other workers' come from the group."""
        reached = positions.current(wiring, self._cluster.committed(wiring.group)) | dict(own)
        while all(reached.get(partition, -1) >= end for partition, end in self._ends.items()):
            if self._inbox_noted:
                return True
            self._ends, self._inbox_noted = self._cluster.ends(wiring.inbox.partitions), True
        return False
