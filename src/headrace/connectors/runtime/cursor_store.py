"""What Kafka keeps of a connector: a record of its cursor topic, and the metadata of its offset.

A connector's cursor in Kafka: the last record of a compacted topic, at which its offset points.

Writing a connector's records and its cursor in one transaction.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, Literal, NamedTuple

import msgspec
from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition
from msgspec.structs import replace

from headrace.connectors.paging.cursor import Cursor
from headrace.core.errors import NEEDS_A_PERSON, ConfigError, Unreachable
from headrace.core.stored import load_json
from headrace.kafka import clients
from headrace.kafka import headers as h
from headrace.kafka.cluster import Cluster, CommittedOffset, Topic
from headrace.kafka.errors import translate_error
from headrace.kafka.records import Partition, offset_of
from headrace.kafka.scanner import Scanner
from headrace.kafka.transactions import send_offsets

STATE_VERSION = 1
_METADATA_BYTES = 4_000
MOST_REASON = 2_000


class ConnectorTrouble(msgspec.Struct, frozen=True):
    #: `slowed` is a pause between attempts, and `unavailable` follows the last of them.
    kind: Literal["slowed", "unavailable", "failed"]
    reason: str
    #: The tags of the items that the raw topic cannot take, if that is the reason.
    too_big: tuple[str, ...] = ()

    @property
    def blocked(self) -> bool:
        """Whether the worker keeps trying what will not succeed until a person acts."""
        return self.reason.startswith(NEEDS_A_PERSON)


class ConnectorState(msgspec.Struct, frozen=True, kw_only=True):
    version: int = STATE_VERSION
    #: The id of the raw topic that holds what the cursor covers.
    topic_id: str
    cursor: Cursor | None = None
    trouble: ConnectorTrouble | None = None
    #: Whether the API's links were seen to count rows or pages.
    positional: bool = False
    #: Whether a drain elsewhere waits for a pass.
    due: bool = False
    #: The tags of items that an operator allows to be left out while they are too big, with the reasons.
    excused: dict[str, str] = {}

    @property
    def passes(self) -> int:
        return self.cursor.passes if self.cursor else 0

    @property
    def finished(self) -> bool:
        return self.cursor is not None and self.cursor.finished

    def metadata(self) -> str:
        """The cursor, less what an offset has no room for: digests and gaps, and then a long token."""
        cursor = self.cursor and replace(self.cursor, seen=b"", gaps=())
        if cursor and cursor.checkpoint:
            cursor = replace(cursor, checkpoint=replace(cursor.checkpoint, recent=b"", trail=(), gaps=()))
            if len(self._brief(cursor)) > _METADATA_BYTES:
                cursor = replace(cursor, checkpoint=None)
        return self._brief(cursor).decode()

    def _brief(self, cursor: Cursor | None) -> bytes:
        return msgspec.json.encode({"version": STATE_VERSION, "topic_id": self.topic_id, "cursor": cursor})


CURSOR_TOPIC_CONFIG = {"cleanup.policy": "compact", "segment.ms": "3600000", "segment.bytes": str(32 * 2**20)}


class CursorRecord(NamedTuple):
    #: None if the topic has no record.
    offset: int | None
    saved: ConnectorState


class CursorStore:
    """Reads, and disturbs no writer."""

    def __init__(self, cluster: Cluster, name: str) -> None:
        self.cluster, self.name = cluster, name
        #: Without the environment's prefix. It is the transactional id too.
        self.group = f"headrace-connector.{name}"
        self.partition = Partition(f"{cluster.env.prefix}headrace.cursor.{name}", 0)

    def exists(self) -> bool:
        return bool(self.cluster.topics([self.partition.topic]))

    def require(self) -> None:
        if not self.exists():
            raise ConfigError(
                f"connector {self.name} has not been applied to {self.cluster.env.name}; run `headrace apply`"
            )

    def require_usable(self) -> None:
        """For a topic that exists, and that we therefore do not alter."""
        name = self.partition.topic
        if self.cluster.topic(name).size != 1 or self.cluster.config(name)["cleanup.policy"] != "compact":
            raise ConfigError(
                f"{name} exists, and is not one compacted partition, as a cursor needs; rename the connector"
            )

    def end(self) -> int:
        return self.cluster.ends([self.partition])[self.partition]

    def committed(self, *, wait: bool = True) -> CommittedOffset | None:
        return self.cluster.committed(self.group, [self.partition], stable=wait).get(self.partition)

    def latest(self, topic_id: str, *, wait: bool = True) -> CursorRecord:
        """A cursor for a raw topic with another id is void. With `wait`, outlasts an open transaction."""
        with closing(Scanner(self.cluster.env)) as scanner:
            found = scanner.last(self.cluster.spans([self.partition]), 1, wait=wait)[self.partition]
        offset, record = (offset_of(found[0]), found[0].value()) if found else (None, self._metadata(wait))
        saved = record and load_json(
            record, ConnectorState, STATE_VERSION, f"the cursor in {self.partition.topic}"
        )
        return CursorRecord(
            offset, saved if saved and saved.topic_id == topic_id else ConnectorState(topic_id=topic_id)
        )

    def _metadata(self, wait: bool) -> bytes | None:
        """Stands in when someone has deleted the topic's records."""
        committed = self.committed(wait=wait)
        return committed.metadata.encode() if committed else None


#: Value, key and partition.
SourceRecord = tuple[bytes, bytes | None, int]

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
        self._patience = clients.transaction_timeout(env) / 1000
        self._producer = clients.producer(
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
        with closing(clients.consumer(env, store.group)) as consumer:
            self._group = consumer.consumer_group_metadata()
        with self._failing_as("cannot start transactions"):
            self._producer.list_topics(
                store.partition.topic, clients.TIMEOUT
            )  # Else it waits 500 ms to retry.
            self._producer.init_transactions(clients.TIMEOUT)
        self.offset, self.saved = store.latest(raw.id)

    def commit(self, saved: ConnectorState, records: Iterable[SourceRecord] = ()) -> None:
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

    def _send(
        self, topic: str, records: Iterable[SourceRecord], headers: h.Headers, delivered: Any = None
    ) -> None:
        produce: Any = self._producer.produce
        for value, key, partition in records:
            while True:
                try:
                    produce(topic, value, key, partition, delivered, None, 0, headers)
                    break
                except BufferError:
                    self._producer.poll(0.05)

    def _send_cursor(self, saved: ConnectorState) -> int:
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
            raise translate_error(what, self._producer.cause_of(failure.args[0])) from None
