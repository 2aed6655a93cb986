"""What has become of a stream's records, from the last ledger entry of each partition."""

from collections.abc import Mapping
from typing import Any

from headrace.client.catalog import Catalog
from headrace.client.manifest import OLDEST, Manifest
from headrace.clock import show_time
from headrace.pipelines.ledger import Entry, Totals, last_entries
from headrace.scans import Partition

_COUNTS = ("received", "replayed", "accepted", "quarantined", "duplicates", "degraded", "incomplete")
_DIMENSIONS = {
    "rules": "rule",
    "missing": "missing",
    "producers": "producer",
    "builds": "build",
    "contracts": "contract",
}


def status(catalog: Catalog, name: str) -> dict[str, Any]:
    """Ready for JSON. Costs the same however long the ledger is."""
    manifest, cluster = catalog.get(name), catalog.cluster
    entries = last_entries(cluster, cluster.topic(manifest.topics.ledger).partitions, wait=False)
    totals = Totals.of_all(entry.totals for entry in entries.values())
    counts = {count: totals.counts.get(count, 0) for count in _COUNTS}
    spans = cluster.spans(cluster.topic(manifest.topics.raw).partitions)
    lag = sum(max(0, spans[p].stop - offset) for p, offset in raw_positions(manifest, entries, spans).items())
    in_flight = (
        counts["received"]
        + counts["replayed"]
        - counts["accepted"]
        - counts["quarantined"]
        - counts["duplicates"]
    )
    waiting = sorted({entry.waiting for entry in entries.values() if entry.waiting})
    workers = cluster.members(manifest.group)
    return {
        **counts,
        "health": "waiting" if waiting else "unattended" if (lag or in_flight) and not workers else "ok",
        "waiting": waiting,
        "workers": workers,
        "lag": lag,
        "in_flight": in_flight,
        "newest": {what: show_time(time) for what, time in totals.newest.items()},
        **{title: _nonzero(totals.by.get(dimension, {})) for title, dimension in _DIMENSIONS.items()},
        "moves": [
            {"time": show_time(move.time), "by": move.by, "reason": move.reason, "places": move.places}
            for move in manifest.moves
        ],
    }


def raw_positions(
    manifest: Manifest, entries: Mapping[int, Entry], spans: Mapping[Partition, range]
) -> dict[Partition, int]:
    """Where each raw partition will be read next, counting moves that no worker has taken in yet."""
    positions = {}
    for partition, span in spans.items():
        entry = entries.get(partition.number % manifest.partitions, Entry())
        offset = entry.moved(manifest.moves).get(partition, 0)
        positions[partition] = span.start if offset == OLDEST else offset
    return positions


def _nonzero(labels: Mapping[str, Mapping[str, int]]) -> dict[str, Mapping[str, int]]:
    return {label: counts for label, counts in sorted(labels.items()) if counts}
