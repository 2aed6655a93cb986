"""How many records producers rejected before sending: counts by producer and rule, and no contents.

Each entry holds its own counts and the totals of all before some offset. So the last entry and the few that
were written beside it give the sum, and producers that report at once need no lock.
"""

from collections import Counter
from collections.abc import Mapping

from confluent_kafka import Message

from headrace.catalog.manifest import Manifest
from headrace.core.stored import StoredJson
from headrace.kafka.clients import Sender
from headrace.kafka.cluster import Cluster
from headrace.kafka.records import Partition, offset_of

CONFIG = {
    "cleanup.policy": "delete",
    "retention.ms": "-1",
    "retention.bytes": str(32 * 2**20),
    "segment.bytes": str(16 * 2**20),
}
#: Counted beside the rules: how many records were rejected.
RECORDS = "records"
_MOST_PRODUCERS = 64

Rejections = dict[str, dict[str, int]]


class _RejectionEntry(StoredJson, frozen=True, kw_only=True):
    producer: str
    counts: dict[str, int]
    #: The totals of the entries below the offset `upto`.
    totals: Rejections
    upto: int


def rejections_topic(prefix: str, stream: str) -> str:
    return f"{prefix}headrace.rejections.{stream}"


def read_rejections(cluster: Cluster, manifest: Manifest) -> Rejections:
    """By producer, then by rule."""
    partition = Partition(rejections_topic(cluster.env.prefix, manifest.stream), 0)
    return _totals(cluster, partition, cluster.topic_spans(partition.topic).get(partition, range(0)))


def report_rejections(cluster: Cluster, stream: str, producer: str, counts: Mapping[str, int]) -> None:
    """Adds to the producer's counts. Raises Unreachable."""
    partition = cluster.topic(rejections_topic(cluster.env.prefix, stream)).partitions[0]
    span = cluster.spans([partition])[partition]
    totals = _totals(cluster, partition, span)
    entry = _RejectionEntry(producer=producer[:80], counts=dict(counts), totals=totals, upto=span.stop)
    with Sender(cluster.env) as sender:
        sender.send(partition.topic, 0, None, entry.dump())


def _totals(cluster: Cluster, partition: Partition, span: range) -> Rejections:
    totals: Rejections = {}
    for last in map(_load, cluster.read({partition: span[-1:]})):
        beside = cluster.read({partition: range(max(span.start, last.upto), span.stop - 1)})
        totals = last.totals
        for entry in (*map(_load, beside), last):
            name = entry.producer if entry.producer in totals or len(totals) < _MOST_PRODUCERS else "other"
            totals[name] = dict(Counter(totals.get(name)) + Counter(entry.counts))
    return totals


def _load(message: Message) -> _RejectionEntry:
    return _RejectionEntry.load(message.value(), f"{message.topic()}:0:{offset_of(message)}")
