"""A connector's source offset in Kafka, committed in one transaction with its records.

The state is the last record of the compacted topic `headrace.cursor.NAME`. The connector's group commits that
record's offset, with a shorter copy of the state as metadata, so either can be lost.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec
from confluent_kafka import TopicPartition
from msgspec.structs import replace

from headrace.connectors.paging.cursor import Cursor
from headrace.core.errors import NEEDS_A_PERSON, ConfigError, Unreachable
from headrace.core.stored import StoredJson
from headrace.kafka.cluster import Cluster, CommittedOffset, Topic
from headrace.kafka.latest import last_record
from headrace.kafka.records import OutputRecord, Partition, offset_of
from headrace.kafka.transactions import TransactionalProducer, memberless_group

CURSOR_TOPIC_CONFIG = {"cleanup.policy": "compact", "segment.ms": "3600000", "segment.bytes": str(32 * 2**20)}
_CURSOR_BYTES = 1_000_000
_METADATA_BYTES = 4_000

#: `slowed` is a pause between attempts, `unavailable` follows the last of them, and `failed` is permanent.
TroubleKind = Literal["slowed", "unavailable", "failed"]


class ConnectorTrouble(msgspec.Struct, frozen=True):
    kind: TroubleKind
    reason: str
    #: The hashes of the items that are too big for the raw topic, if that is the reason.
    too_big: tuple[str, ...] = ()

    @property
    def blocked(self) -> bool:
        """Whether the worker keeps trying what will not succeed until a person acts."""
        return self.reason.startswith(NEEDS_A_PERSON)


class ConnectorState(StoredJson, frozen=True, kw_only=True):
    #: The id of the raw topic that holds what the cursor covers.
    topic_id: str
    cursor: Cursor | None = None
    trouble: ConnectorTrouble | None = None
    #: Whether the API's links were seen to count rows or pages.
    positional: bool = False
    #: Whether a draining standby has asked for a pass now.
    due: bool = False
    #: The hashes of items that `connector skip` allows to be left out while they are too big, with reasons.
    excused: dict[str, str] = msgspec.field(default_factory=dict)

    @property
    def passes(self) -> int:
        return self.cursor.passes if self.cursor else 0

    @property
    def finished(self) -> bool:
        return self.cursor is not None and self.cursor.finished

    def metadata(self) -> str:
        """The cursor, less what offset metadata has no room for: digests and gaps, and then a long token."""
        cursor = self.cursor and replace(self.cursor, seen=b"", gaps=())
        if cursor and cursor.checkpoint:
            cursor = replace(cursor, checkpoint=replace(cursor.checkpoint, recent=b"", trail=(), gaps=()))
            if len(self._brief(cursor)) > _METADATA_BYTES:
                cursor = replace(cursor, checkpoint=None)
        return self._brief(cursor).decode()

    def _brief(self, cursor: Cursor | None) -> bytes:
        return msgspec.json.encode({"version": self.version, "topic_id": self.topic_id, "cursor": cursor})


class CursorRecord(NamedTuple):
    #: None if the topic has no record.
    offset: int | None
    state: ConnectorState


class CursorStore:
    """Read access, which fences no writer."""

    def __init__(self, cluster: Cluster, name: str) -> None:
        self.cluster, self.name = cluster, name
        #: Without the environment's prefix. It is the transactional id too.
        self.group = f"headrace-connector.{name}"
        self.partition = Partition(f"{cluster.env.prefix}headrace.cursor.{name}", 0)

    def exists(self) -> bool:
        return bool(self.cluster.topics([self.partition.topic]))

    def require(self) -> None:
        if not self.exists():
            env = self.cluster.env.name
            raise ConfigError(f"connector {self.name} has not been applied to {env}; run `headrace apply`")

    def require_usable(self) -> None:
        """Checks an existing topic, which may be someone else's and so is never altered."""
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
        """The state for the raw topic with that id. With `wait`, blocks until an open transaction ends."""
        last = last_record(self.cluster, self.cluster.spans([self.partition]), wait=wait).get(self.partition)
        if last is not None:
            offset, data = offset_of(last), last.value()
        else:  # Someone may have deleted the topic's records.
            committed = self.committed(wait=wait)
            offset, data = None, committed.metadata.encode() if committed else None
        state = ConnectorState.load(data, f"the cursor in {self.partition.topic}") if data else None
        if state is None or state.topic_id != topic_id:
            state = ConnectorState(topic_id=topic_id)
        return CursorRecord(offset, state)


class CursorWriter:
    """A connector has one transactional id, so making a writer fences every earlier one.

    Any failure raises Unreachable and leaves the outcome unknown. Close the writer then: the next one
    settles the transaction, and only after that reads the state.
    """

    def __init__(self, store: CursorStore, raw: Topic, max_bytes: int = _CURSOR_BYTES) -> None:
        """`max_bytes` is the raw topic's max.message.bytes."""
        self._store, self._raw, env = store, raw, store.cluster.env
        # No member's metadata, so that neither a rebalance nor a running worker invalidates the offset.
        self._group = memberless_group(env, store.group)
        sizes = max(max_bytes, _CURSOR_BYTES), min(max_bytes, _CURSOR_BYTES)
        self._producer = TransactionalProducer(env, store.group, *sizes, first_topic=store.partition.topic)
        self.offset, self.state = store.latest(raw.id)

    def commit(self, state: ConnectorState, records: Sequence[OutputRecord] = ()) -> None:
        if self._store.cluster.topic(self._raw.name).id != self._raw.id:
            raise Unreachable(f"{self._raw.name} was made again, so the connector starts again")
        producer, (topic, partition) = self._producer, self._store.partition
        producer.begin()
        producer.write(self._raw.name, records)
        offsets = producer.write_noting_offsets(topic, [(state.dump(), b"cursor", partition, 0, [])])
        producer.flush(topic)
        producer.send_offsets([TopicPartition(topic, partition, offsets[0], state.metadata())], self._group)
        producer.commit()
        self.offset, self.state = offsets[0], state

    def commit_trouble(self, kind: TroubleKind, reason: str, too_big: tuple[str, ...] = ()) -> None:
        if (trouble := ConnectorTrouble(kind, reason[:2_000], too_big)) != self.state.trouble:
            self.commit(replace(self.state, trouble=trouble))

    def close(self) -> None:
        self._producer.close()
