"""Breaches that come before a retention deletes unread raw records or open quarantine records.

Each begins at half of the retention, which leaves the other half to act in.
"""

from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import islice

from confluent_kafka import Message

from headrace.catalog.catalog import Catalog
from headrace.catalog.ledger import last_entries, next_offsets
from headrace.catalog.manifest import Manifest
from headrace.catalog.quarantine import deadlines
from headrace.catalog.retention import read_marks
from headrace.kafka.cluster import Cluster, Topic
from headrace.kafka.headers import read_headers
from headrace.kafka.records import Partition
from headrace.kafka.scanner import Scanner
from headrace.ops.monitor.evidence import Entries, Measurement, ObjectiveEvidence
from headrace.ops.monitor.ledger_objectives import show_length
from headrace.ops.quarantine import quarantine_depth

Offsets = Mapping[Partition, range]
#: The unread offsets at risk, what threatens them, and how else than by reading them to end that.
Risk = tuple[Offsets, str, str]

_SIZED_BY = 20
#: What Kafka stores with a record besides its key, value and headers, at the least.
_OVERHEAD_BYTES = 7


def unread_expiry(
    catalog: Catalog, manifest: Manifest, evidence: ObjectiveEvidence, *, paused: bool
) -> Measurement:
    """The value is the number of unread offsets that are at risk, or already deleted."""
    cluster, name = catalog.cluster, manifest.stream
    raw = cluster.topic(manifest.topics.raw)
    spans = cluster.spans(raw.partitions)
    if _deleted(manifest, evidence.entries, spans):  # The gate may have read them since `evidence`.
        entries = last_entries(cluster, cluster.topic(manifest.topics.ledger).partitions, wait=False)
        if lost := _deleted(manifest, entries, spans):
            return _breach(
                lost,
                f"unread offsets of {raw.name} were deleted ({{}}). "
                f"To go on without them, run `headrace seek {name} past-gap`",
            )
    places = next_offsets(manifest, evidence.entries, spans)
    if unread := {
        p: left for p, span in spans.items() if (left := range(max(places[p], span.start), span.stop))
    }:
        act = f"Run `headrace resume {name}`" if paused else "Get the gate running or add workers"
        for check in _by_age, _by_size, _by_upstream:
            for at_risk, danger, remedy in check(catalog, manifest, raw, unread, evidence.now):
                return _breach(
                    at_risk, f"{raw.name} has unread offsets ({{}}), and {danger}. {act}, or {remedy}"
                )
    return Measurement(True, 0, "no unread record is near deletion")


def quarantine_expiry(
    catalog: Catalog, manifest: Manifest, evidence: ObjectiveEvidence
) -> Measurement | None:
    """The value is the age of the oldest open record. None if open records are kept for ever."""
    name, topic = manifest.stream, manifest.topics.quarantine
    if topic in manifest.own_topics:
        retention, source = manifest.retention_ms, "the contract's retention"
    else:
        retention, source = _limit(catalog.cluster, topic, "retention.ms"), f"{topic}'s retention"
    if retention is None:
        return None
    oldest = quarantine_depth(catalog, name).oldest
    age = 0 if oldest is None else max(0, evidence.now - oldest)
    if oldest is None or age <= retention / 2:
        expired = sum(entry.totals.counts.get("expired", 0) for entry in evidence.entries.values())
        words = "no open record is near deletion" + (f"; {expired:,} have expired so far" if expired else "")
        return Measurement(True, age / 1_000, words)
    expiry = deadlines(catalog, manifest)
    goes = expiry.of(oldest) if expiry else oldest + retention
    return Measurement(
        False,
        age / 1_000,
        f"{source} of {show_length(retention / 1_000)} deletes the oldest open quarantine record "
        f"{_when(goes - evidence.now)}. See `headrace quarantine list {name}`, then replay or discard it",
    )


def _by_age(catalog: Catalog, manifest: Manifest, raw: Topic, unread: Offsets, now: int) -> Iterator[Risk]:
    """Kafka deletes from the start of a log, so one recent timestamp protects all that follows it."""
    cluster = catalog.cluster
    if (retention := _limit(cluster, raw.name, "retention.ms")) is None:
        return
    recent = cluster.offsets_at(list(unread), max(0, now - retention // 2))
    old = {p: range(span.start, min(span.stop, recent[p])) for p, span in unread.items()}
    if stamps := {p: first[0].timestamp()[1] for p, first in _first(cluster, old, 1)}:
        if raw.name not in manifest.own_topics:
            remedy = "raise the topic's retention.ms"
        elif manifest.retention_ms is None:
            remedy = "run `headrace apply` to keep unread records"
        else:
            remedy = "raise the contract's retention"
        when, length = _when(min(stamps.values()) + retention - now), show_length(retention / 1_000)
        yield (
            {p: old[p] for p in stamps},
            f"its retention of {length} can delete the oldest {when}",
            remedy,
        )


def _by_size(catalog: Catalog, _manifest: Manifest, raw: Topic, unread: Offsets, _now: int) -> Iterator[Risk]:
    """The client cannot ask for a partition's size, so it is estimated from the first unread records."""
    if (limit := _limit(catalog.cluster, raw.name, "retention.bytes")) is None:
        return
    firsts = _first(catalog.cluster, unread, _SIZED_BY)
    sizes = {p: _stored_bytes(first) * len(unread[p]) // len(first) for p, first in firsts}
    if full := {p: unread[p] for p, size in sizes.items() if size > limit / 2}:
        yield (
            full,
            f"they take about {max(sizes.values()):,} bytes of one partition before compression; its "
            f"retention.bytes deletes beyond {limit:,}",
            "raise the topic's retention.bytes",
        )


def _by_upstream(
    catalog: Catalog, _manifest: Manifest, raw: Topic, unread: Offsets, now: int
) -> Iterator[Risk]:
    """For another stream's validated topic, which that stream's workers trim by their marks."""
    for writer in catalog.manifests():
        if (retention := writer.retention_ms) and raw.name in writer.served & writer.own_topics:
            times, old = [], {}
            for mark in read_marks(catalog, raw):
                ends = zip(raw.partitions, mark.ends, strict=False)
                below = {p: span for p, end in ends if p in unread and (span := range(unread[p].start, end))}
                if below and mark.time < now - retention / 2:
                    times.append(mark.time)
                    old = below
            if old:
                when = _when(times[0] + retention - now)
                yield (
                    old,
                    f"the retention of {writer.stream} can delete the oldest {when}",
                    "raise that retention",
                )


def _deleted(manifest: Manifest, entries: Entries, spans: Offsets) -> Offsets:
    places = next_offsets(manifest, entries, spans).items()
    return {p: gap for p, at in places if (gap := range(at, spans[p].start))}


def _limit(cluster: Cluster, topic: str, setting: str) -> int | None:
    config = cluster.config(topic)
    return limit if "delete" in config["cleanup.policy"] and (limit := int(config[setting])) >= 0 else None


def _first(cluster: Cluster, spans: Offsets, count: int) -> Iterator[tuple[Partition, list[Message]]]:
    """The first committed records of each span that has any."""
    if any(spans.values()):
        with closing(Scanner(cluster.env)) as scanner:
            for partition, span in spans.items():
                if first := list(islice(scanner.read({partition: span}, wait=False), count)):
                    yield partition, first


def _stored_bytes(records: list[Message]) -> int:
    parts = [part for headers in read_headers(records)[0] for pair in headers or () for part in pair]
    parts += [part for one in records for part in (one.key(), one.value())]
    return sum(len(part or b"") for part in parts) + _OVERHEAD_BYTES * len(records)


def _breach(offsets: Offsets, words: str) -> Measurement:
    """`words` has {} where the count goes."""
    count = sum(map(len, offsets.values()))
    return Measurement(
        False, count, words.replace("{}", f"{count:,}", 1), tuple(sorted(p.number for p in offsets))
    )


def _when(left_ms: int) -> str:
    return f"in {show_length(left_ms / 1_000)}" if left_ms > 0 else "at any moment"
