"""Deleting the records of Headrace's own raw topics that were read long ago.

Kafka's retention cannot tell read records from unread ones, so it is off unless the contract states one.
Workers store marks of how far a topic has been read, and delete up to a mark once it is old enough.
"""

import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from headrace.catalog.catalog import Catalog
from headrace.catalog.ledger import last_entries, next_offsets
from headrace.catalog.manifest import Manifest
from headrace.catalog.retention import add_mark, expired_below, mark_interval
from headrace.catalog.topic_configs import FOR_EVER
from headrace.core.clock import now_ms
from headrace.core.errors import HeadraceError
from headrace.kafka.cluster import Cluster, Topic
from headrace.kafka.headers import TRACKED
from headrace.kafka.records import Partition
from headrace.ops.quarantine.reader import OpenSetSnapshot
from headrace.ops.quarantine.record import parse_quarantined

log = logging.getLogger(__name__)

_EVERY_SECONDS = 600.0
_STOP_SECONDS = 2.0
_EXPIRES = "Kafka may delete unread records, by a retention that no contract states; run `headrace apply`"


@contextmanager
def trimming_raw_topics(catalog: Catalog, *, drain: bool) -> Iterator[None]:
    """On a thread of its own, since scanning quarantine can take long. A drain waits for one pass."""
    done = threading.Event()

    def trim() -> None:
        trim_raw_topics(catalog, now_ms())
        while not done.wait(_EVERY_SECONDS):
            trim_raw_topics(catalog, now_ms())

    (thread := threading.Thread(target=trim, name="raw retention", daemon=True)).start()
    try:
        yield
    finally:
        done.set()
    thread.join(None if drain else _STOP_SECONDS)


def trim_raw_topics(catalog: Catalog, now: int) -> None:
    """Any worker may call it at any time. Where a reader's offset cannot be found, nothing is deleted."""
    try:
        manifests = catalog.manifests()
    except HeadraceError as error:
        return log.warning("cannot delete old raw records now: %s", error)
    for one in manifests:
        name, retention = one.topics.raw, one.read_retention_ms
        if one.applied and name in one.own_topics and not one.retention_ms:
            try:
                _disable_kafka_retention(catalog, one)
            except HeadraceError as error:
                log.warning("%s: %s: %s", name, _EXPIRES, error)
        if one.applied and retention and now - one.moves[0].time >= mark_interval(retention):
            try:
                _trim(catalog, name, _streams_on(name, manifests), retention, now)
            except HeadraceError as error:
                log.warning("%s: cannot delete old records now: %s", name, error)


def _disable_kafka_retention(catalog: Catalog, manifest: Manifest) -> None:
    """For a raw topic that was created with Kafka's retention. Its period then applies to read records only.

    It is done only once, since an `apply` that adds a retention configures the topic before the manifest.
    """
    name = manifest.topics.raw
    config = catalog.cluster.config(name)
    if FOR_EVER.items() <= config.items():
        return
    if manifest.read_retention_ms:
        return log.warning("%s: %s", name, _EXPIRES)
    kept = int(config["retention.ms"])
    catalog.compare_and_set(manifest, replace(manifest, read_retention_ms=kept if kept > 0 else None))
    catalog.cluster.configure(name, FOR_EVER)


def _trim(catalog: Catalog, name: str, streams: list[Manifest], retention: int, now: int) -> None:
    """Deletes expired records, up to the first that a gate, a replay or another group still needs."""
    cluster = catalog.cluster
    topic = cluster.topic(name)
    if any(one.topic_ids.get(name) != topic.id for one in streams):  # Not yet applied, or made again.
        return
    # Only the worker that adds the mark goes on.
    if not add_mark(catalog, topic, retention, now, lambda: _read_by_all(cluster, topic, streams)):
        return
    if not (below := expired_below(catalog, topic, retention, now)):
        return
    own_groups = {cluster.env.prefix + one.group for one in streams}
    needed = [
        *(place for one in streams for place in _referenced(cluster, one)),
        *(
            (partition, offsets.get(partition.number, 0))
            for group, offsets in cluster.group_offsets().get(name, {}).items()
            if group not in own_groups
            for partition in below
        ),
        # Last and afresh, since a seek may have gone back meanwhile.
        *_read_by_all(cluster, topic, _streams_on(name, catalog.manifests())).items(),
    ]
    for partition, offset in needed:
        if partition in below:
            below[partition] = min(below[partition], offset)
    cluster.trim(below)


def _streams_on(topic: str, manifests: Iterable[Manifest]) -> list[Manifest]:
    return [one for one in manifests if one.topics.raw == topic]


def _read_by_all(cluster: Cluster, topic: Topic, streams: list[Manifest]) -> dict[Partition, int]:
    spans = cluster.spans(topic.partitions)
    each = [
        next_offsets(one, last_entries(cluster, cluster.topic(one.topics.ledger).partitions), spans)
        for one in streams
    ]
    return {partition: min(span.stop, *(own[partition] for own in each)) for partition, span in spans.items()}


def _referenced(cluster: Cluster, stream: Manifest) -> Iterator[tuple[Partition, int]]:
    """The raw offsets that a replay would read, for an unresolved record's value or its later versions."""
    quarantine, open_set = cluster.topic(stream.topics.quarantine), OpenSetSnapshot()
    open_set.catch_up(cluster, cluster.topic(stream.topics.open), quarantine.id)
    slots = {slot for slot, head in open_set.heads().items() if head.live}
    spans = cluster.spans([partition for partition in quarantine.partitions if partition.number in slots])
    for records in parse_quarantined(cluster.read(spans)):
        open_set.mark(references := [one for one in records if not one.loaded or TRACKED in one.named])
        yield from ((Partition(*one.source[:2]), one.source[2]) for one in references if one.cell)
