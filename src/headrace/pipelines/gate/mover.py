"""Deleting records from the middle of a quarantine topic.

Kafka deletes only from the front of a partition, so the records there that are to stay are first written
again at its end.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping

from confluent_kafka import Message, TopicPartition

from headrace import kafka
from headrace.client import headers as h
from headrace.client.manifest import Manifest
from headrace.cluster import Cluster
from headrace.pipelines.engine.plan import Output
from headrace.pipelines.engine.transactions import Writer
from headrace.scans import Partition, offset_of

PORTION = 4_000
_PORTION_BYTES = 16 * 2**20


class Mover:
    """A newer one fences this one off, and goes on from the offsets that were committed with the copies.

    So no record is copied twice, and none that one deletion has passed over is brought back by another.
    """

    def __init__(self, cluster: Cluster, manifest: Manifest) -> None:
        self._cluster, self._topic = cluster, manifest.topics.quarantine
        self._group, most = f"{manifest.group}:erase", manifest.limits.quarantine_bytes
        self._writer = Writer(cluster.env, self._group, most, most)
        self._member = kafka.consumer(cluster.env, self._group)

    def cut(
        self,
        cuts: Mapping[Partition, int],
        goes: Callable[[Mapping[str, bytes | None]], bool],
        tick: Callable[[], None] | None = None,
    ) -> None:
        """Below each offset, deletes the records whose headers satisfy `goes`. `tick` may raise to stop."""
        committed = self._cluster.committed(
            self._group, self._cluster.topic(self._topic).partitions, stable=True
        )
        moved = {p: one.offset for p, one in committed.items()}
        for partition, start in self._cluster.starts(cuts).items():
            span = range(max(start, moved.get(partition, 0)), cuts[partition])
            if not span:  # A newer mover may have copied what was to go. If so, this fails.
                self._commit([], TopicPartition(*partition, span.start))
            for portion in message_portions(self._cluster.read({partition: span}, tick)):
                copies: list[Output] = [
                    (one.value(), one.key(), partition.number, 0, _marked(headers or []))
                    for one, headers in zip(portion, h.read_headers(portion)[0], strict=True)
                    if not goes(dict(headers or ()))
                ]
                self._commit(copies, TopicPartition(*partition, offset_of(portion[-1]) + 1))
        self._cluster.trim({p: max(cuts.get(p, 0), moved.get(p, 0)) for p in {*cuts, *moved}})

    def close(self) -> None:
        self._writer.close()
        self._member.close()

    def _commit(self, copies: list[Output], reached: TopicPartition) -> None:
        self._writer.begin()
        self._writer.write(self._topic, copies)
        self._writer.send_offsets([reached], self._member.consumer_group_metadata())
        self._writer.commit()


def message_portions(messages: Iterable[Message]) -> Iterator[list[Message]]:
    portion: list[Message] = []
    size = 0
    for message in messages:
        portion.append(message)
        size += len(message)
        if len(portion) == PORTION or size > _PORTION_BYTES:
            yield portion
            portion, size = [], 0
    if portion:
        yield portion


def _marked(headers: h.Headers) -> h.Headers:
    return [*(pair for pair in headers if pair[0] != h.MOVED), (h.MOVED, b"true")]
