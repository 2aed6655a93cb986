"""All that the checker knows: the committed records of the topics, and the senders' notes."""

import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, TopicPartition

#: The header that numbers a send.
SEND = "send"
SUCCEEDED, FAILED, UNKNOWN = b"sfu"

TOPICS = (
    *(
        f"{one}.{role}"
        for one in ("orders", "drivers")
        for role in ("raw", "validated", "quarantine", "ledger")
    ),
    *("near.matches", "near.late", "near.ledger"),
)

_PATIENCE = 60


class Record(NamedTuple):
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes
    headers: Mapping[str, bytes]

    @property
    def send(self) -> int:
        return int(self.headers.get(SEND, -1))

    @property
    def attempt(self) -> int:
        """0, unless it was replayed."""
        return int(self.headers.get("headrace.replayed", 0))


@dataclass
class History:
    #: Each partition's records are in order.
    topics: dict[str, list[Record]]
    #: By send: SUCCEEDED, FAILED or UNKNOWN.
    notes: bytes
    #: How many items the API has. Their ids count from 0.
    items: int


def read_topics(bootstrap: str) -> dict[str, list[Record]]:
    """Nothing may be writing, and no transaction may be open."""
    settings = {
        "bootstrap.servers": bootstrap,
        "group.id": "checker",
        "isolation.level": "read_committed",
        "enable.auto.commit": False,
        "enable.partition.eof": True,
        "fetch.queue.backoff.ms": 10,
        "fetch.wait.max.ms": 10,
    }
    with closing(Consumer(settings)) as consumer:
        known = consumer.list_topics(timeout=_PATIENCE).topics
        return {topic: list(_read(consumer, topic, set(known[topic].partitions))) for topic in TOPICS}


def _read(consumer: Consumer, topic: str, left: set[int]) -> Iterator[Record]:
    consumer.assign([TopicPartition(topic, number, OFFSET_BEGINNING) for number in left])
    deadline = time.monotonic() + _PATIENCE
    while left:
        if messages := consumer.consume(10_000, 0.05):
            deadline = time.monotonic() + _PATIENCE
        elif time.monotonic() > deadline:
            raise TimeoutError(f"cannot read {topic} to its end")
        for one in messages:
            if (error := one.error()) is None:
                headers = dict(one.headers() or ())
                yield Record(
                    one.partition(), one.offset(), one.timestamp()[1], one.key(), one.value(), headers
                )
            elif error.code() == KafkaError._PARTITION_EOF:
                left.discard(one.partition())
            else:
                raise KafkaException(error)
