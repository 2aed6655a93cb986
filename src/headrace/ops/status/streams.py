"""What has become of a stream's records, from the last ledger entry of each partition.

What still depends on a stream's previous major version.
"""

from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

import msgspec

from headrace.catalog.catalog import Catalog
from headrace.catalog.ledger import OTHER, LedgerTotals, newest_key, processor_status
from headrace.catalog.manifest import Manifest, RetiringVersion
from headrace.catalog.monitor import health_report
from headrace.catalog.pause import read_pause
from headrace.catalog.quarantine import deadlines
from headrace.catalog.rejections import read_rejections
from headrace.contracts.pipeline import end_of
from headrace.core.clock import now_ms, show_time
from headrace.kafka.cluster import Cluster
from headrace.kafka.records import offset_of
from headrace.kafka.scanner import Scanner
from headrace.ops.quarantine import quarantine_depth
from headrace.pipelines.gate.stages.count import WRITER
from headrace.pipelines.join.repartition import NEEDED_GRACE


def retirement(
    old: RetiringVersion, topic: str, consumers: Mapping[str, Any], totals: LedgerTotals
) -> dict[str, Any]:
    """Ready for JSON. The writer that was heard from last comes first."""
    return {
        "version": old.major,
        "retires": old.retires.isoformat(),
        "retired": now_ms() >= end_of(old.retires),
        "topic": topic,
        "writers": sorted(_writers(old.major, totals), key=lambda one: one["last"], reverse=True),
        "consumers": consumers,
    }


def _writers(major: int, totals: LedgerTotals) -> Iterator[dict[str, Any]]:
    for label, counts in totals.by.get(WRITER, {}).items():
        if label != OTHER:
            written, producer, build = msgspec.json.decode(label)
            if written == major:
                last = show_time(totals.newest.get(newest_key(WRITER, label), 0))
                yield {"producer": producer, "build": build, "records": counts["received"], "last": last}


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
    totals, state = processor_status(cluster, manifest)
    held, pause = quarantine_depth(catalog, name), read_pause(catalog, name)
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


def _previous(cluster: Cluster, manifest: Manifest, totals: LedgerTotals) -> dict[str, Any] | None:
    if manifest.previous is None:
        return None
    topic = manifest.editions[manifest.previous.major].validated
    return retirement(manifest.previous, topic, _consumers(cluster, topic), totals)


def _consumers(cluster: Cluster, name: str) -> dict[str, dict[str, int]]:
    """Each group's lag, up to the last record: the marker behind it is nothing to read."""
    topic = cluster.topics([name]).get(name)
    if not topic or not (groups := cluster.group_offsets(topic)):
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


_JOIN_COUNTS = ("received", "joined", "late", "set_aside", "matches", "held")


def join_status(catalog: Catalog, name: str) -> dict[str, Any]:
    """Ready for JSON."""
    totals, state = processor_status(catalog.cluster, catalog.get_join(name))
    return {
        **{count: totals.counts.get(count, 0) for count in _JOIN_COUNTS},
        "health": state.pop("gate"),
        **state,
        "needed_grace_seconds": -(-totals.newest.get(NEEDED_GRACE, 0) // 1000),
        "streams": totals.by.get("stream", {}),
    }
