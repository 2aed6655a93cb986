from collections.abc import Iterable
from typing import NamedTuple

from confluent_kafka import Message

from headrace.catalog.catalog import Catalog
from headrace.kafka import headers as h
from headrace.kafka.latest import last_record


class QuarantineDepth(NamedTuple):
    open: int
    #: When the oldest open record was first quarantined, in milliseconds.
    oldest: int | None

    @classmethod
    def of(cls, heads: Iterable[Message]) -> "QuarantineDepth":
        """From the last record of each partition of the open topic."""
        slots = [(h.text_of(headers, h.DEPTH) or "0,0").split(",") for headers in h.read_headers(heads)[0]]
        times = [int(oldest) for count, oldest in slots if int(count)]
        return cls(sum(int(count) for count, _ in slots), min(times, default=None))


def quarantine_depth(catalog: Catalog, name: str) -> QuarantineDepth:
    """How many quarantined records are open, at a cost that does not grow with their number."""
    spans = catalog.cluster.topic_spans(catalog.get(name).topics.open)
    return QuarantineDepth.of(last_record(catalog.cluster, spans, wait=False).values())
