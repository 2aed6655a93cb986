"""Reading the inputs, a batch at a time."""

from collections.abc import Mapping
from typing import NamedTuple

from confluent_kafka import KafkaError, Message, TopicPartition

from headrace import kafka
from headrace.errors import Unreachable
from headrace.pipelines.engine.batch import Batch
from headrace.scans import Partition, offset_of, partition_of
from headrace.settings import Environment

_IDLE = 0.2
_LINGER = 0.01


class Taken(NamedTuple):
    batch: Batch
    #: The next offset of each partition that was heard from: past what the batch holds, and no further.
    reached: dict[Partition, int]


class Intake:
    """A batch is whatever has been fetched meanwhile, so batches grow with the load."""

    def __init__(self, env: Environment, group: str, most: int) -> None:
        self._most = most
        self._consumer = kafka.consumer(env, group, {"enable.partition.eof": True})

    def rewind(self, offsets: Mapping[Partition, int]) -> None:
        """Reads these partitions from these offsets, forgetting whatever was fetched."""
        self._consumer.assign([TopicPartition(*partition, offset) for partition, offset in offsets.items()])

    def take(self) -> Taken:
        """Blocks briefly. After Unreachable, rewind."""
        messages = self._consumer.consume(1, _IDLE)
        if messages and self._most > 1:
            messages += self._consumer.consume(self._most - 1, _LINGER)
        events = [message for message in messages if message.error() is not None]
        batch = Batch.of([message for message in messages if message.error() is None] if events else messages)
        last = dict(zip(zip(batch.topics, batch.partitions, strict=True), batch.offsets, strict=True))
        reached = {Partition(*partition): offset + 1 for partition, offset in last.items()}
        for event in events:
            _require_end(event)
            # The end of a partition may lie beyond its last record, behind markers and aborted records.
            reached[partition_of(event)] = max(offset_of(event), reached.get(partition_of(event), 0))
        return Taken(batch, reached)

    def close(self) -> None:
        self._consumer.close()


def _require_end(event: Message) -> None:
    error = event.error()
    if error and error.code() != KafkaError._PARTITION_EOF:
        raise Unreachable(f"cannot read {event.topic() or 'Kafka'}: {error.str()}")
