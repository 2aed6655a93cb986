"""Reading stretches of topics, outside any consumer group."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from headrace import kafka
from headrace.errors import Blocked, Unreachable
from headrace.kafka_errors import failure_of
from headrace.settings import Environment

#: Longer than a transaction may stay open, so that a dead worker's is waited out.
_PATIENCE = 50.0


class Partition(NamedTuple):
    topic: str
    number: int

    def __str__(self) -> str:
        return f"{self.topic}:{self.number}"


def partition_of(message: Message) -> Partition:
    return Partition(message.topic() or "", message.partition() or 0)


def offset_of(message: Message) -> int:
    return message.offset() or 0


class Scanner:
    def __init__(self, env: Environment) -> None:
        self._consumer = kafka.consumer(
            env, "headrace.reader", {"enable.partition.eof": True, "fetch.wait.max.ms": 10}
        )

    def read(
        self, spans: Mapping[Partition, range], tick: Callable[[], None] | None = None, *, wait: bool = True
    ) -> Iterator[Message]:
        """The committed records in `spans`, in order within each partition.

        Markers, aborted records and compaction leave gaps, so a span is done when the position reaches its
        end. An open transaction in a span is waited for; without `wait`, the span ends there. `tick` is
        called several times a second, and may raise to stop.
        """
        left = {partition: span.stop for partition, span in spans.items() if span}
        self._consumer.assign([TopicPartition(*partition, spans[partition].start) for partition in left])
        deadline = time.monotonic() + _PATIENCE
        while left:
            if tick:
                tick()
            if messages := self._consumer.consume(500, 0.01):
                yield from messages if _well_within(messages, left) else _sifted(messages, left, wait)
                deadline = time.monotonic() + _PATIENCE
            if left and time.monotonic() > deadline:
                raise self._unfinished(*min(left.items()))

    def last(
        self,
        spans: Mapping[Partition, range],
        count: int,
        tick: Callable[[], None] | None = None,
        *,
        wait: bool = True,
    ) -> dict[Partition, list[Message]]:
        """Each span's last `count` committed records, at a cost that does not grow with the span."""
        found: dict[Partition, list[Message]] = {partition: [] for partition in spans}
        reach = 2 * count + 6
        while spans:
            earlier = list(self.read({p: span[-reach:] for p, span in spans.items()}, tick, wait=wait))
            for partition in spans:
                found[partition][:0] = [message for message in earlier if partition_of(message) == partition]
            spans = {p: span[:-reach] for p, span in spans.items() if len(found[p]) < count and span[:-reach]}
            reach = max(reach, min(8 * reach, 10_000))
        return {partition: messages[-count:] for partition, messages in found.items()}

    def close(self) -> None:
        self._consumer.close()

    def _unfinished(self, partition: Partition, end: int) -> Unreachable:
        what = f"cannot read {partition} to its end"
        with suppress(KafkaException):
            _, stable = self._consumer.get_watermark_offsets(TopicPartition(*partition), kafka.TIMEOUT)
            if stable < end:
                return Blocked(f"{what}: a transaction stays open at offset {stable}; have it ended")
        return Unreachable(f"{what}: Kafka is silent")


def _well_within(messages: list[Message], stops: Mapping[Any, int]) -> bool:
    """Whether all are records, and none ends its span. It runs no Python for each."""
    if any(map(Message.error, messages)):
        return False
    places = zip(map(Message.topic, messages), map(Message.partition, messages), strict=True)
    last = dict(zip(places, map(Message.offset, messages), strict=True))
    return all((offset or 0) + 1 < stops.get(place, 0) for place, offset in last.items())


def _sifted(messages: list[Message], left: dict[Partition, int], wait: bool) -> Iterator[Message]:
    """Takes each partition out of `left` at the end of its span."""
    for message in messages:
        partition, error = partition_of(message), message.error()
        if error and error.code() != KafkaError._PARTITION_EOF:
            raise failure_of(f"cannot read {partition.topic or 'Kafka'}", error)
        if partition not in left:
            continue
        if not error and offset_of(message) < left[partition]:
            yield message
        if offset_of(message) + (not error) >= left[partition] or (error and not wait):
            del left[partition]
