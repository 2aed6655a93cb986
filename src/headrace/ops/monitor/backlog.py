"""What waits on a raw topic. The ledger knows nothing of it, so a slow gate could pass for silence."""

from contextlib import closing

from headrace.client.manifest import Manifest
from headrace.cluster import Cluster
from headrace.ops.monitor.evidence import Entries
from headrace.ops.status import next_offsets
from headrace.scans import Partition, Scanner


def unread(
    cluster: Cluster, manifest: Manifest, entries: Entries, before: int | None = None
) -> dict[Partition, int]:
    """The timestamp of each partition's last unread record; with `before`, of those older than that."""
    partitions = cluster.topic(manifest.topics.raw).partitions
    spans = cluster.spans(partitions)
    ends = (
        {p: spans[p].stop for p in partitions} if before is None else cluster.offsets_at(partitions, before)
    )
    places = next_offsets(manifest, entries, spans).items()
    if not (left := {p: span for p, at in places if (span := range(max(at, spans[p].start), ends[p]))}):
        return {}
    with closing(Scanner(cluster.env)) as scanner:
        return {p: last[0].timestamp()[1] for p, last in scanner.last(left, 1, wait=False).items() if last}
