"""Keeping one partition's backlog from starving the others.

Whenever its queue has been full, librdkafka starts again at the same partition, and a small fetch is used up
by the first few. So the partitions that have been read are skipped for a while if others have records.

Reading the inputs, a batch at a time.
"""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import filterfalse
from typing import NamedTuple

from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from headrace.config.settings import Environment
from headrace.core.clock import now_ms
from headrace.kafka import clients
from headrace.kafka.errors import translate_error
from headrace.kafka.fetch_limits import FetchLimits
from headrace.kafka.open_transactions import OpenTransactionDetector
from headrace.kafka.records import Partition, offset_of, partition_of
from headrace.pipelines.processor.batch import RecordBatch

#: What was fetched of a skipped partition is fetched again, so turns must not be short.
_TURN_SECONDS = 2.0


class PartitionRotation:
    def __init__(self) -> None:
        self.skipped: frozenset[Partition] = frozenset()
        self._heard: set[Partition] = set()
        self._starved: set[Partition] = set()
        self._began = time.monotonic()

    def observe(
        self,
        heard: Collection[Partition],
        ended: Collection[Partition],
        lagging: Callable[[], set[Partition]],
    ) -> None:
        """Called for each batch. `lagging` gives the partitions, of those being read, that have records."""
        self._heard.update(heard)
        self._starved.difference_update(ended)
        if self.skipped and not (heard and self._starved):
            self._begin(set())
        elif time.monotonic() - self._began > _TURN_SECONDS:
            self._begin(lagging() - self._heard if self._heard else set())

    def _begin(self, starved: set[Partition]) -> None:
        self.skipped = self.skipped | self._heard if starved else frozenset()
        self._heard, self._starved, self._began = set(), starved, time.monotonic()


_IDLE = 0.2
_DORMANT, _DORMANT_AFTER = 1.0, 5.0
_LINGER = 0.005
_DORMANT_FETCH = {"fetch.wait.max.ms": 2_000}


class PolledBatch(NamedTuple):
    batch: RecordBatch
    #: The next offset of each partition that was heard from: past what the batch holds, and no further.
    reached: dict[Partition, int]

    def split(self, deferred: Sequence[int]) -> tuple[dict[Partition, int], "PolledBatch | None"]:
        """How far the batch was handled, and what is left of it."""
        if not deferred:
            return self.reached, None
        rest = replace(self.batch.only(deferred), time=now_ms())
        places = map(Partition, reversed(rest.topics), reversed(rest.partitions))
        return self.reached | dict(zip(places, reversed(rest.offsets), strict=True)), PolledBatch(
            rest, self.reached
        )


class BatchConsumer:
    """A batch is whatever has been fetched meanwhile, so batches grow with the load.

    After a silence it goes dormant, on a consumer whose fetches wait longer. A record ends that wait at once,
    but a rewind and a partition's end would sit it out, so the first record brings a brisk consumer back.
    """

    def __init__(self, env: Environment, group: str, queue_bytes: int) -> None:
        self.dormant = False
        #: Whether the last take got as many records as it asked for.
        self.full = False
        self.prefetch = FetchLimits(queue_bytes)
        self.open_transactions = OpenTransactionDetector(env)
        self._env, self._group = env, group
        #: From the first take that found no record, so a long time spent on one batch is no silence.
        self._silent_since = math.inf
        #: The next offset of each partition that the consumer is assigned.
        self._reading: dict[Partition, int] = {}
        self._rotation = PartitionRotation()
        self._skipped = self._rotation.skipped
        self._consumer = self._connect()

    @property
    def steady(self) -> bool:
        """False if `follow` has changes to make before the next take."""
        return not self.prefetch.outdated and self._skipped == self._rotation.skipped

    def rewind(self, offsets: Mapping[Partition, int]) -> None:
        """Reads these partitions from these offsets, forgetting whatever was fetched."""
        self._consumer.assign([TopicPartition(*partition, offset) for partition, offset in offsets.items()])
        self._reading, self._silent_since, self._rotation = dict(offsets), math.inf, PartitionRotation()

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

    def take(self, most: int, *, wait: bool = True) -> PolledBatch:
        """With `wait`, blocks for a first record, longer while dormant. After Unreachable, rewind."""
        messages = self._consumer.consume(1, (_DORMANT if self.dormant else _IDLE) if wait else 0)
        if messages and most > 1:
            messages += self._consumer.consume(most - 1, _LINGER)
        events = list(filter(Message.error, messages))
        batch = RecordBatch.of(list(filterfalse(Message.error, messages)) if events else messages)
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
        return PolledBatch(batch, reached)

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
        return clients.consumer(self.prefetch.applied_to(self._env), self._group, required)


def _after(batch: RecordBatch) -> dict[Partition, int]:
    if batch and batch.topics.count(topic := batch.topics[0]) == len(batch):
        ends = dict(zip(batch.partitions, batch.offsets, strict=True))
        return {Partition(topic, number): offset + 1 for number, offset in ends.items()}
    last = dict(zip(zip(batch.topics, batch.partitions, strict=True), batch.offsets, strict=True))
    return {Partition(*partition): offset + 1 for partition, offset in last.items()}


def _require_end(event: Message) -> None:
    error = event.error()
    if error and error.code() != KafkaError._PARTITION_EOF:
        raise translate_error(f"cannot read {event.topic() or 'Kafka'}", error)
