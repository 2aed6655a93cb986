"""How big a record is, and how big it may be."""

from collections.abc import Mapping
from typing import NamedTuple

from confluent_kafka import Message

from headrace.kafka.headers import Headers

#: Room for Kafka's framing and for the headers that the gate adds, the names of warnings aside.
_ALLOWANCE = 1024

#: The least max.message.bytes of a topic that we make to write to.
OWN_TOPIC_MESSAGE_BYTES = 8 * 2**20
#: The most that librdkafka can write.
CLIENT_MESSAGE_BYTES = 10**9


def max_message_bytes(config: Mapping[str, str]) -> int:
    return min(CLIENT_MESSAGE_BYTES, int(config["max.message.bytes"]))


def record_bytes(key: bytes | None, value: bytes | None, headers: Headers | None) -> int:
    size = len(key or b"") + len(value or b"")
    return (
        size + sum(len(name.encode()) + len(text or b"") + 10 for name, text in headers) if headers else size
    )


def usable_bytes(limit: int) -> int:
    """The largest record that surely fits under a topic's limit. Compression can make one a little larger."""
    return limit - limit // 200 - _ALLOWANCE


class Partition(NamedTuple):
    topic: str
    number: int

    def __str__(self) -> str:
        return f"{self.topic}:{self.number}"


def partition_of(message: Message) -> Partition:
    return Partition(message.topic() or "", message.partition() or 0)


def offset_of(message: Message) -> int:
    return message.offset() or 0


OFFSET_BITS = 44

#: Value, key, partition, timestamp and headers. A plain tuple, since there is one for every record.
OutputRecord = tuple[bytes | None, bytes | None, int, int, Headers]
