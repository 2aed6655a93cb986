"""Reading the inputs, a batch at a time."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import filterfalse
from typing import NamedTuple

from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from headrace import kafka
from headrace.clock import now_ms
from headrace.kafka_errors import failure_of
from headrace.open_transactions import OpenTransactions
from headrace.pipelines.engine.batch import Batch
from headrace.pipelines.engine.rotation import Rotation
from headrace.prefetch import Prefetch
from headrace.scans import Partition, offset_of, partition_of
from headrace.settings import Environment

_IDLE = 0.2
_DORMANT, _DORMANT_AFTER = 1.0, 5.0
_LINGER = 0.005
_DORMANT_FETCH = {"fetch.wait.max.ms": 2_000}


class Taken(NamedTuple):
    batch: Batch
    #: The next offset of each partition that was heard from: past what the batch holds, and no further.
    reached: dict[Partition, int]

    def split(self, deferred: Sequence[int]) -> tuple[dict[Partition, int], "Taken | None"]:
        """How far the batch was handled, and what is left of it."""
        if not deferred:
            return self.reached, None
        rest = replace(self.batch.only(deferred), time=now_ms())
        places = map(Partition, reversed(rest.topics), reversed(rest.partitions))
        return self.reached | dict(zip(places, reversed(rest.offsets), strict=True)), Taken(
            rest, self.reached
        )


class Intake:
    """A batch is whatever has been fetched meanwhile, so batches grow with the load.

    After a silence it goes dormant, on a consumer whose fetches wait longer. A record ends that wait at once,
    but a rewind and a partition's end would sit it out, so the first record brings a brisk consumer back.
    """

    def __init__(self, env: Environment, group: str, queue_bytes: int) -> None:
        self.dormant = False
        #: Whether the last take got as many records as it asked for.
        self.full = False
        self.prefetch = Prefetch(queue_bytes)
        self.open_transactions = OpenTransactions(env)
        self._env, self._group = env, group
        #: From the first take that found no record, so a long time spent on one batch is no silence.
        self._silent_since = math.inf
        #: The next offset of each partition that the consumer is assigned.
        self._reading: dict[Partition, int] = {}
        self._rotation = Rotation()
        self._skipped = self._rotation.skipped
        self._consumer = self._connect()

    @property
    def steady(self) -> bool:
        """False if `follow` has changes to make before the next take."""
        return not self.prefetch.outdated and self._skipped == self._rotation.skipped

    def rewind(self, offsets: Mapping[Partition, int]) -> None:
        """Reads these partitions from these offsets, forgetting whatever was fetched."""
        self._consumer.assign([TopicPartition(*partition, offset) for partition, offset in offsets.items()])
        self._reading, self._silent_since, self._rotation = dict(offsets), math.inf, Rotation()

    def follow(self, offsets: Mapping[Partition, int]) -> None:
        """Reads just these partitions. Each offset must lie just past what has been taken."""
        self._skipped = self._rotation.skipped
        offsets = {p: offset for p, offset in offsets.items() if p not in self._skipped}
        if offsets.keys() - self._reading:
            self._silent_since = math.inf
        dormant = time.monotonic() - self._silent_since > _DORMANT_AFTER
        if dormant != self.dormant or self.prefetch.outdated:
            if dormant:
                self.prefetch.forget()
            self.dormant = dormant
            self._consumer.close()
            self._consumer, self._reading = self._connect(), {}
        if gone := self._reading.keys() - offsets.keys():
            self._consumer.incremental_unassign([TopicPartition(*partition) for partition in gone])
        if new := offsets.keys() - self._reading:
            self._consumer.incremental_assign([TopicPartition(*p, offsets[p]) for p in new])
        self._reading = offsets

    def take(self, most: int, *, wait: bool = True) -> Taken:
        """With `wait`, blocks for a first record, longer while dormant. After Unreachable, rewind."""
        messages = self._consumer.consume(1, (_DORMANT if self.dormant else _IDLE) if wait else 0)
        if messages and most > 1:
            messages += self._consumer.consume(most - 1, _LINGER)
        events = list(filter(Message.error, messages))
        batch = Batch.of(list(filterfalse(Message.error, messages)) if events else messages)
        self.full = len(messages) >= most
        self.prefetch.observe(len(batch), batch.size)
        reached = _after(batch)
        self._silent_since = math.inf if batch else min(self._silent_since, time.monotonic())
        for event in events:
            _require_end(event)
            # The end of a partition may lie beyond its last record, behind markers and aborted records.
            reached[partition_of(event)] = max(offset_of(event), reached.get(partition_of(event), 0))
        batch.ended = frozenset(partition_of(e) for e in events if offset_of(e) == reached[partition_of(e)])
        self._reading |= {p: offset for p, offset in reached.items() if p in self._reading}
        self._rotation.observe(reached, batch.ended, self._lagging)
        self.open_transactions.observe(self._reading, batch.ended, self._high_watermark)
        return Taken(batch, reached)

    def close(self) -> None:
        self._consumer.close()

    def _lagging(self) -> set[Partition]:
        """None are starved unless there is a backlog."""
        reading = self._reading if self.full else {}
        return {p for p, offset in reading.items() if offset < self._high_watermark(p)}

    def _high_watermark(self, partition: Partition) -> int:
        """As it came with the last fetch."""
        return self._consumer.get_watermark_offsets(TopicPartition(*partition), cached=True)[1]

    def _connect(self) -> Consumer:
        slow = _DORMANT_FETCH if self.dormant else {}
        required = {"enable.partition.eof": True, **slow}
        return kafka.consumer(self.prefetch.limiting(self._env), self._group, required)


def _after(batch: Batch) -> dict[Partition, int]:
    if batch and batch.topics.count(topic := batch.topics[0]) == len(batch):
        ends = dict(zip(batch.partitions, batch.offsets, strict=True))
        return {Partition(topic, number): offset + 1 for number, offset in ends.items()}
    last = dict(zip(zip(batch.topics, batch.partitions, strict=True), batch.offsets, strict=True))
    return {Partition(*partition): offset + 1 for partition, offset in last.items()}


def _require_end(event: Message) -> None:
    error = event.error()
    if error and error.code() != KafkaError._PARTITION_EOF:
        raise failure_of(f"cannot read {event.topic() or 'Kafka'}", error)
