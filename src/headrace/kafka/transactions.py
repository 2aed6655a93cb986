"""Putting a group's offsets into a transaction, within a bounded time.

Writing to Kafka in transactions. The one place where the producer's errors are handled.

Read-modify-write on a topic, safe across processes and hosts.

All writers of the audit log and the catalog share one transactional id. Taking it fences the writer before,
and ends its transaction. So if a writer commits, what it read after taking the id was still the latest.
"""

import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Message, Producer, TopicPartition

from headrace.config.settings import Environment
from headrace.core.errors import Unreachable
from headrace.governance.chain import MAX_EVENT_BYTES
from headrace.kafka import clients
from headrace.kafka.errors import translate_error
from headrace.kafka.records import OutputRecord, record_bytes


def send_offsets(producer: Producer, offsets: list[TopicPartition], group: Any, patience: float) -> None:
    """After a KafkaException, the producer is of no further use.

    librdkafka ignores the call's timeout while it waits for the group's coordinator, and does not look for
    another once that broker has left the cluster. So the call is made on a thread that can be left behind.
    That thread commits nothing, and ends when one of its producer's connections next opens or closes.
    The transaction cannot be aborted meanwhile; the next producer ends it, or else its timeout.
    """
    answers: SimpleQueue[KafkaError | None] = SimpleQueue()

    def send() -> None:
        try:
            producer.send_offsets_to_transaction(offsets, group, patience)
        except KafkaException as failure:
            answers.put(failure.args[0])  # The exception's traceback would keep the producer alive.
        else:
            answers.put(None)

    threading.Thread(target=send, name="offsets", daemon=True).start()
    if error := _await(answers, producer, time.monotonic() + patience):
        raise KafkaException(error)


def _await(answers: SimpleQueue[KafkaError | None], producer: Producer, deadline: float) -> KafkaError | None:
    """The request may be queued behind records, so silence counts only once those are delivered."""
    delivering = True
    while True:
        with suppress(Empty):
            return answers.get(timeout=clients.TIMEOUT / 2)
        if not delivering or time.monotonic() > deadline:
            silent = "a partition's leader" if delivering else "a coordinator"
            return KafkaError(KafkaError._TIMED_OUT, f"{silent} is silent")
        delivering = producer.flush(0) > 0


_SAMPLED = 8


class TransactionalProducer:
    """Any failure raises Unreachable, and the outcome of the open transaction is then unknown.

    The remedy is always the same: close this writer and make a new one, which settles the transaction one
    way or the other, then read from Kafka which way it went.
    """

    def __init__(self, env: Environment, name: str, largest_bytes: int, smallest_bytes: int) -> None:
        self._refusals: list[tuple[str | None, KafkaError]] = []
        #: About the most that `write` leaves in the producer's queue.
        self.queue_bytes = 2**26
        # Kafka has ended the transaction by then, and a worker that waits holds up every rebalance.
        self._patience = clients.transaction_timeout(env) / 1000
        self._producer = clients.producer(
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
            self._producer.init_transactions(clients.TIMEOUT)

    def begin(self) -> None:
        with self._failing_as("cannot begin a transaction"):
            self._producer.begin_transaction()

    def write(self, topic: str, outputs: Sequence[OutputRecord]) -> None:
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

    def write_noting_offsets(self, topic: str, outputs: Sequence[OutputRecord]) -> list[int]:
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

    def _produce(self, topic: str, outputs: Sequence[OutputRecord], delivered: Any) -> None:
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
            raise translate_error(f"{what}: {topic}" if topic else what, error) from None


AUDIT_MESSAGE_BYTES = MAX_EVENT_BYTES + 2**16
READ_MODIFY_WRITE_SECONDS = 60.0

_SETTINGS = {
    "message.max.bytes": AUDIT_MESSAGE_BYTES,
    "retry.backoff.ms": 10,
    "linger.ms": 0,
    "transaction.timeout.ms": 10_000,
}
_FORBIDDEN = KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED, KafkaError.TOPIC_AUTHORIZATION_FAILED

NextValue = Callable[[], bytes | None]


def read_modify_write(env: Environment, topic: str, key: bytes | None, next_value: NextValue) -> bytes | None:
    """Writes what `next_value` gives to partition 0, with no other write between its call and that.

    `next_value` reads the topic afresh, and gives None if there is nothing to write. It is called several
    times, also after a commit whose outcome is unknown. It may raise, and must not write in turn itself.
    Gives the value if this call is known to have written it. Raises Unreachable.
    """
    deadline, pause = time.monotonic() + READ_MODIFY_WRITE_SECONDS, 0.1
    while next_value():
        try:
            return _attempt(env, topic, key, next_value)
        except KafkaException as failure:
            error = failure.args[0]
        if error.code() in _FORBIDDEN:
            raise Unreachable(f"cannot write to {topic}: {error.str()}; grant what `headrace acls` prints")
        if time.monotonic() > deadline:
            raise Unreachable(f"cannot write to {topic}: {error.str()}")
        time.sleep(random.uniform(0, pause := min(2 * pause, 3.0)))
    return None


def _attempt(env: Environment, topic: str, key: bytes | None, next_value: NextValue) -> bytes | None:
    producer = clients.producer(env, {**_SETTINGS, "transactional.id": f"{env.prefix}headrace.audit"})
    producer.list_topics(topic, clients.TIMEOUT)
    producer.init_transactions(clients.TIMEOUT)
    if not (value := next_value()):
        return None
    try:
        producer.begin_transaction()
        producer.produce(topic, value, key, partition=0)
        producer.commit_transaction(clients.TIMEOUT)
    except KafkaException:
        with suppress(KafkaException):
            producer.abort_transaction(2)
        raise
    return value
