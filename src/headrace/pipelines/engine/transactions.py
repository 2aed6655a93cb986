"""Writing to Kafka in transactions. The one place where the producer's errors are handled."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from headrace import kafka
from headrace.client.sizes import record_bytes
from headrace.kafka_errors import failure_of
from headrace.offsets import send_offsets
from headrace.pipelines.engine.plan import Output
from headrace.settings import Environment

_SAMPLED = 8


class Writer:
    """Any failure raises Unreachable, and the outcome of the open transaction is then unknown.

    The remedy is always the same: close this writer and make a new one, which settles the transaction one
    way or the other, then read from Kafka which way it went.
    """

    def __init__(self, env: Environment, name: str, largest_bytes: int, smallest_bytes: int) -> None:
        self._refusals: list[tuple[str | None, KafkaError]] = []
        #: About the most that `write` leaves in the producer's queue.
        self.queue_bytes = 2**26
        # Kafka has ended the transaction by then, and a worker that waits holds up every rebalance.
        self._patience = kafka.transaction_timeout(env) / 1000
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
        with self._failing_as("cannot start transactions"):
            self._producer.init_transactions(kafka.TIMEOUT)

    def begin(self) -> None:
        with self._failing_as("cannot begin a transaction"):
            self._producer.begin_transaction()

    def write(self, topic: str, outputs: Sequence[Output]) -> None:
        """Waits for delivery between portions, since librdkafka's own limit leaves out keys and headers."""
        sample = outputs[:: len(outputs) // _SAMPLED + 1]
        each = max((record_bytes(key, value, headers) for value, key, _, _, headers in sample), default=0)
        portion = max(1, self.queue_bytes // max(1, each))
        # Hearing of every delivery is slow. One is enough to learn that the topic is missing.
        self._produce(topic, outputs[:1], self._hearing([]))
        for start in range(1, len(outputs), portion):
            if start > 1:
                self._flush(topic)
            self._produce(topic, outputs[start : start + portion], None)

    def write_noting_offsets(self, topic: str, outputs: Sequence[Output]) -> list[int]:
        """The list that is returned holds the records' offsets once the transaction has committed."""
        offsets: list[int] = []
        self._produce(topic, outputs, self._hearing(offsets))
        return offsets

    def send_offsets(self, offsets: list[TopicPartition], proof: Any) -> None:
        with self._failing_as("cannot commit offsets"):
            send_offsets(self._producer, offsets, proof, self._patience)

    def commit(self) -> None:
        with self._failing_as("cannot commit"):
            self._producer.commit_transaction(self._patience)

    def close(self) -> None:
        """Aborts if it can, so that readers need not wait for the transaction to time out."""
        with suppress(KafkaException):
            self._producer.abort_transaction(2)
        with suppress(KafkaException):
            self._producer.purge(blocking=False)
            self._producer.poll(0)

    def _produce(self, topic: str, outputs: Sequence[Output], delivered: Any) -> None:
        """Fails if `produce` refuses a record, since the transaction would still commit, without it."""
        produce: Any = self._producer.produce
        with self._failing_as(f"{topic} refuses a record"):
            for value, key, partition, timestamp, headers in outputs:
                while True:
                    try:
                        produce(topic, value, key, partition, delivered, None, timestamp, headers)
                        break
                    except BufferError:
                        self._producer.poll(0.05)

    def _flush(self, topic: str) -> None:
        with self._failing_as(f"cannot write to {topic}"):
            if self._producer.flush(self._patience):
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT))

    def _hearing(self, offsets: list[int]) -> Callable[[KafkaError | None, Message], None]:
        refusals = self._refusals

        def delivered(error: KafkaError | None, message: Message) -> None:
            offsets.append(message.offset() or 0)
            if error and error.code() not in (KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT):
                refusals.append((message.topic(), error))

        return delivered

    @contextmanager
    def _failing_as(self, what: str) -> Iterator[None]:
        try:
            yield
        except KafkaException as failure:
            with suppress(KafkaException):  # A refusal fails the next call before its report is heard.
                self._producer.flush(0.5)
            topic, error = [*self._refusals, (None, self._producer.cause_of(failure.args[0]))][0]
            raise failure_of(f"{what}: {topic}" if topic else what, error) from None
