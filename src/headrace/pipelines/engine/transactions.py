"""Writing to Kafka in transactions. The one place where the producer's errors are handled."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from headrace import kafka
from headrace.errors import Unreachable
from headrace.pipelines.engine.plan import Output
from headrace.settings import Environment

_PATIENCE = 30.0


class Writer:
    """Any failure raises Unreachable, and the outcome of the open transaction is then unknown.

    The remedy is always the same: close this writer and make a new one, which settles the transaction one
    way or the other, then read from Kafka which way it went.
    """

    def __init__(self, env: Environment, name: str, largest_bytes: int, smallest_bytes: int) -> None:
        self._producer = kafka.producer(
            env,
            {
                "transactional.id": env.prefix + name,
                "message.max.bytes": largest_bytes,
                "batch.size": min(1_000_000, smallest_bytes // 2),
                "queue.buffering.max.messages": 1_000_000,
                "topic.metadata.propagation.max.ms": 5_000,
                "retry.backoff.ms": 10,
            },
        )
        with _failing_as("cannot start transactions"):
            self._producer.init_transactions(kafka.TIMEOUT)

    def begin(self) -> None:
        with _failing_as("cannot begin a transaction"):
            self._producer.begin_transaction()

    def write(self, topic: str, outputs: Iterable[Output], delivered: Any = None) -> None:
        """Fails if `produce` refuses a record, since the transaction would still commit, without it."""
        produce: Any = self._producer.produce
        with _failing_as(f"{topic} refuses a record"):
            for value, key, partition, timestamp, headers in outputs:
                while True:
                    try:
                        produce(topic, value, key, partition, delivered, None, timestamp, headers)
                        break
                    except BufferError:
                        self._producer.poll(0.05)

    def write_noting_offsets(self, topic: str, partition: int, values: Iterable[bytes]) -> list[int]:
        """The list that is returned holds the records' offsets once the transaction has committed."""
        offsets: list[int] = []

        def note(error: KafkaError | None, message: Message) -> None:
            offsets.append(message.offset() or 0)

        self.write(topic, ((value, None, partition, 0, []) for value in values), note)
        return offsets

    def send_offsets(self, offsets: list[TopicPartition], proof: Any) -> None:
        with _failing_as("cannot commit offsets"):
            self._producer.send_offsets_to_transaction(offsets, proof, _PATIENCE)

    def commit(self) -> None:
        with _failing_as("cannot commit"):
            self._producer.commit_transaction(_PATIENCE)

    def close(self) -> None:
        """Aborts if it can, so that readers need not wait for the transaction to time out."""
        with suppress(KafkaException):
            self._producer.abort_transaction(2)
        self._producer.purge(blocking=False)
        self._producer.poll(0)


@contextmanager
def _failing_as(what: str) -> Iterator[None]:
    try:
        yield
    except KafkaException as failure:
        raise Unreachable(f"{what}: {failure.args[0].str()}") from None
