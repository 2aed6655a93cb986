"""Writing a connector's records and its cursor in one transaction."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import msgspec
from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from headrace import kafka
from headrace.client import headers as h
from headrace.cluster import Topic
from headrace.connectors.saved import Saved
from headrace.connectors.store import CursorStore
from headrace.errors import Unreachable
from headrace.kafka_errors import failure_of
from headrace.offsets import send_offsets
from headrace.scans import offset_of

#: Value, key and partition.
Record = tuple[bytes, bytes | None, int]

_CURSOR_BYTES = 1_000_000


class CursorWriter:
    """A connector has one transactional id, so making a writer fences every earlier one.

    Any failure raises Unreachable and leaves the outcome unknown. Close the writer then: the next one
    settles the transaction, and only after that reads the cursor.
    """

    def __init__(
        self, store: CursorStore, raw: Topic, limit: int = _CURSOR_BYTES, headers: h.Headers | None = None
    ) -> None:
        """`limit` is the raw topic's max.message.bytes. Every record gets `headers`."""
        self._headers = headers or []
        self._store, self._raw, env = store, raw, store.cluster.env
        self._patience = kafka.transaction_timeout(env) / 1000
        self._producer = kafka.producer(
            env,
            {
                "transactional.id": env.prefix + store.group,
                "message.max.bytes": max(limit, _CURSOR_BYTES),
                "batch.size": min(limit, _CURSOR_BYTES) // 2,
                "topic.metadata.propagation.max.ms": 5_000,
                "retry.backoff.ms": 10,
            },
        )
        # Sent as no member of the group, so that neither a rebalance nor a running worker refuses it.
        with closing(kafka.consumer(env, store.group)) as consumer:
            self._group = consumer.consumer_group_metadata()
        with self._failing_as("cannot start transactions"):
            self._producer.list_topics(store.partition.topic, kafka.TIMEOUT)  # Else it waits 500 ms to retry.
            self._producer.init_transactions(kafka.TIMEOUT)
        self.offset, self.saved = store.latest(raw.id)

    def commit(self, saved: Saved, records: Iterable[Record] = ()) -> None:
        if self._store.cluster.topic(self._raw.name).id != self._raw.id:
            raise Unreachable(f"{self._raw.name} was made again, so the connector starts again")
        with self._failing_as("cannot commit"):
            self._producer.begin_transaction()
            self._send(self._raw.name, records, self._headers)
            offset = self._send_cursor(saved)
            place = TopicPartition(*self._store.partition, offset, saved.metadata())
            send_offsets(self._producer, [place], self._group, self._patience)
            self._producer.commit_transaction(self._patience)
        self.offset, self.saved = offset, saved

    def close(self) -> None:
        """Aborts if it can, so that readers need not wait for the transaction to time out."""
        with suppress(KafkaException):
            self._producer.abort_transaction(2)
        with suppress(KafkaException):
            self._producer.purge(blocking=False)
            self._producer.poll(0)

    def _send(self, topic: str, records: Iterable[Record], headers: h.Headers, delivered: Any = None) -> None:
        produce: Any = self._producer.produce
        for value, key, partition in records:
            while True:
                try:
                    produce(topic, value, key, partition, delivered, None, 0, headers)
                    break
                except BufferError:
                    self._producer.poll(0.05)

    def _send_cursor(self, saved: Saved) -> int:
        reports: list[tuple[KafkaError | None, Message]] = []
        topic, number = self._store.partition
        self._send(
            topic, [(msgspec.json.encode(saved), b"cursor", number)], [], lambda *it: reports.append(it)
        )
        self._producer.flush(self._patience)
        if not reports or reports[0][0]:
            raise KafkaException(reports[0][0] if reports else KafkaError(KafkaError._TIMED_OUT))
        return offset_of(reports[0][1])

    @contextmanager
    def _failing_as(self, what: str) -> Iterator[None]:
        try:
            yield
        except KafkaException as failure:
            raise failure_of(what, self._producer.cause_of(failure.args[0])) from None
