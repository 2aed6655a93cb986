"""What has become of a stream's records, from the last ledger entry of each partition."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from headrace.client.brake import read_brake
from headrace.client.catalog import Catalog
from headrace.client.join_manifest import JoinManifest
from headrace.client.manifest import OLDEST, Manifest
from headrace.client.rejections import read_rejections
from headrace.clock import show_time
from headrace.cluster import Cluster
from headrace.errors import Unreachable
from headrace.ops.monitor.report import health_report
from headrace.ops.quarantine import depth
from headrace.ops.retirement import retirement
from headrace.pipelines.gate.expiry import deadlines
from headrace.pipelines.ledger import Entry, Totals, last_entries
from headrace.pipelines.wirings import applied_topics
from headrace.scans import Partition, Scanner, offset_of

_OUTCOMES = ("accepted", "quarantined", "duplicates")
_COUNTS = (
    "received",
    "replayed",
    *_OUTCOMES,
    "degraded",
    "observed",
    "overridden",
    "incomplete",
    "recovered",
    "discarded",
    "erased",
    "expired",
)
_DIMENSIONS = {
    "rules": "rule",
    "missing": "missing",
    "unknown_fields": "unknown_field",
    "producers": "producer",
    "builds": "build",
    "contracts": "contract",
}


def status(catalog: Catalog, name: str) -> dict[str, Any]:
    """Ready for JSON. Costs the same however long the ledger is."""
    cluster, manifest = catalog.cluster, catalog.get(name)
    totals, state = standing(cluster, manifest)
    held, pause = depth(catalog, name), read_brake(catalog, name)
    expiry = deadlines(catalog, manifest)
    counts = {count: totals.counts.get(count, 0) for count in _COUNTS}
    in_flight = counts["received"] + counts["replayed"] - sum(counts[outcome] for outcome in _OUTCOMES)
    if in_flight and not state["workers"] and state["gate"] == "ok":
        state["gate"] = "unattended"
    return {
        **counts,
        "in_flight": in_flight,
        **health_report(catalog, name),
        **state,
        "paused": pause and {"time": show_time(pause.time), "by": pause.by, "reason": pause.reason},
        "consumers": _consumers(cluster, manifest.topics.validated),
        "topic": manifest.topics.validated,
        "previous": _previous(cluster, manifest, totals),
        "quarantine": {
            "open": held.open,
            "oldest": show_time(held.oldest) if held.oldest else None,
            "expires": show_time(expiry.of(held.oldest)) if expiry and held.oldest else None,
        },
        "replay_success": _replay_success(totals.counts),
        "rejections": read_rejections(cluster, manifest),
        "newest": {what: show_time(time) for what, time in totals.newest.items() if "/" not in what},
        **{title: _nonzero(totals.by.get(dimension, {})) for title, dimension in _DIMENSIONS.items()},
        "quarantine_by": {one: _quarantine_by(totals.by.get(one, {})) for one in ("producer", "contract")},
    }


def standing(cluster: Cluster, manifest: Manifest | JoinManifest) -> tuple[Totals, dict[str, Any]]:
    """A loop's totals; and its gate's state, lag and moves, ready for JSON."""
    found = cluster.topics([manifest.topics.ledger, *manifest.sources])
    ledger = found.pop(manifest.topics.ledger, None)
    entries = last_entries(cluster, ledger.partitions, wait=False) if ledger else {}
    spans = cluster.spans([partition for topic in found.values() for partition in topic.partitions])
    lag = sum(max(0, spans[p].stop - offset) for p, offset in next_offsets(manifest, entries, spans).items())
    waiting = {entry.waiting for entry in entries.values() if entry.waiting}
    try:  # A worker that lacks one of these cannot write its reason into the ledger.
        applied_topics(cluster, manifest.topic_ids, *manifest.sources, *manifest.topics.internal)
    except Unreachable as error:
        waiting.add(str(error))
    workers = cluster.members(manifest.group)
    return Totals.of_all(entry.totals for entry in entries.values()), {
        "gate": "waiting" if waiting else "unattended" if lag and not workers else "ok",
        "waiting": sorted(waiting),
        "workers": workers,
        "lag": lag,
        "moves": [
            {"time": show_time(move.time), "by": move.by, "reason": move.reason, "places": move.places}
            for move in manifest.moves
        ],
    }


def next_offsets(
    manifest: Manifest | JoinManifest, entries: Mapping[int, Entry], spans: Mapping[Partition, range]
) -> dict[Partition, int]:
    """Where each source partition will be read next, counting moves that no worker has taken in yet."""
    positions = {}
    for partition, span in spans.items():
        entry = entries.get(partition.number % manifest.partitions, Entry())
        offset = entry.moved(manifest.moves).get(partition, 0)
        positions[partition] = span.start if offset == OLDEST else offset
    return positions


def _previous(cluster: Cluster, manifest: Manifest, totals: Totals) -> dict[str, Any] | None:
    if manifest.previous is None:
        return None
    topic = manifest.editions[manifest.previous.major].validated
    return retirement(manifest.previous, topic, _consumers(cluster, topic), totals)


def _consumers(cluster: Cluster, name: str) -> dict[str, dict[str, int]]:
    """Each group's lag, up to the last record: the marker behind it is nothing to read."""
    topic = cluster.topics([name]).get(name)
    if not topic or not (groups := cluster.readers(topic)):
        return {}
    spans = cluster.spans(topic.partitions)
    if cluster.may_read(name):
        with closing(Scanner(cluster.env)) as scanner:
            found = scanner.last(spans, 1, wait=False)
        ends = {p: offset_of(last[0]) + 1 for p, last in found.items() if last}
    else:  # A viewer sees no records, and takes each partition to end with one marker.
        ends = {p: span.stop - 1 for p, span in spans.items() if span}
    return {
        group: {"lag": sum(max(0, end - max(at.get(p, 0), spans[p].start)) for p, end in ends.items())}
        for group, at in sorted(groups.items())
    }


def _quarantine_by(labels: Mapping[str, Mapping[str, int]]) -> dict[str, dict[str, Any]]:
    """A replay closes a record; one that fails again is quarantined, and so opened, once more."""
    return {
        label: {
            "open": counts["quarantined"]
            - sum(counts.get(one, 0) for one in ("replayed", "discarded", "erased", "expired")),
            "replay_success": _replay_success(counts),
        }
        for label, counts in sorted(labels.items())
        if counts.get("quarantined")
    }


def _replay_success(counts: Mapping[str, int]) -> float | None:
    return round(counts.get("recovered", 0) / counts["replayed"], 4) if counts.get("replayed") else None


def _nonzero(labels: Mapping[str, Mapping[str, int]]) -> dict[str, Mapping[str, int]]:
    return {label: counts for label, counts in sorted(labels.items()) if counts}
