from contextlib import closing
from typing import NamedTuple

from confluent_kafka import Message

from headrace.catalog.catalog import Catalog
from headrace.kafka import headers as h
from headrace.kafka.scanner import Scanner


class QuarantineDepth(NamedTuple):
    open: int
    #: When the oldest open record was first quarantined, in milliseconds.
    oldest: int | None


def quarantine_depth(catalog: Catalog, name: str) -> QuarantineDepth:
    """From each slot's last record, so it costs the same however much is open."""
    cluster, topic = catalog.cluster, catalog.get(name).topics.open
    spans = cluster.spans([p for found in cluster.topics([topic]).values() for p in found.partitions])
    if not any(spans.values()):
        return QuarantineDepth(0, None)
    with closing(Scanner(cluster.env)) as scanner:
        last = [message for found in scanner.last(spans, 1, wait=False).values() for message in found]
    return depth_in(last)


def depth_in(last: list[Message]) -> QuarantineDepth:
    """From the last record of each slot."""
    slots = [(h.text_of(headers, h.DEPTH) or "0,0").split(",") for headers in h.read_headers(last)[0]]
    times = [int(oldest) for count, oldest in slots if int(count)]
    return QuarantineDepth(sum(int(count) for count, _ in slots), min(times, default=None))
