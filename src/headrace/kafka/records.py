"""Where a record is in Kafka, how large it is, and how large it may be."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from confluent_kafka import Message

from headrace.kafka.headers import Headers

#: Value, key, partition, timestamp and headers. A plain tuple, since there is one for every record.
OutputRecord = tuple[bytes | None, bytes | None, int, int, Headers]

#: A partition and an offset are packed into one integer as `partition << OFFSET_BITS | offset`.
OFFSET_BITS = 44
#: The least max.message.bytes of a topic that we create to write to.
OWN_TOPIC_MESSAGE_BYTES = 8 * 2**20
#: The largest record that librdkafka can write.
CLIENT_MESSAGE_BYTES = 10**9
#: The default length of `message_batches`.
BATCH_RECORDS = 4_000
#: The most that Kafka's framing adds to a header.
HEADER_BYTES = 10
#: Room for Kafka's framing and for the headers that the gate adds, the names of warnings aside.
_OVERHEAD_BYTES = 1024


class Partition(NamedTuple):
    topic: str
    number: int

    def __str__(self) -> str:
        return f"{self.topic}:{self.number}"


@dataclass(frozen=True)
class LazyRecords:
    """Records that are made as they are read. Each is then freed while it is still in the CPU's cache."""

    count: int
    make: Callable[[], Iterator[OutputRecord]]

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[OutputRecord]:
        return self.make()


def partition_of(message: Message) -> Partition:
    return Partition(message.topic() or "", message.partition() or 0)


def offset_of(message: Message) -> int:
    return message.offset() or 0


def spans_from(spans: Mapping[Partition, range], starts: Mapping[Partition, int]) -> dict[Partition, range]:
    """What is left of each span from its offset in `starts` on; all of it, if it has none there."""
    return {p: range(max(span.start, starts.get(p, 0)), span.stop) for p, span in spans.items()}


def message_batches(
    messages: Iterable[Message], max_records: int = BATCH_RECORDS, max_bytes: int = 16 * 2**20
) -> Iterator[list[Message]]:
    """A batch ends at `max_records`, or with the record that takes its values past `max_bytes`."""
    batch: list[Message] = []
    size = 0
    for message in messages:
        batch.append(message)
        size += len(message)
        if len(batch) == max_records or size > max_bytes:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def record_bytes(key: bytes | None, value: bytes | None, headers: Headers | None) -> int:
    size = len(key or b"") + len(value or b"")
    if headers:
        size += sum(len(name.encode()) + len(text or b"") + HEADER_BYTES for name, text in headers)
    return size


def max_message_bytes(topic_config: Mapping[str, str]) -> int:
    return min(CLIENT_MESSAGE_BYTES, int(topic_config["max.message.bytes"]))


def usable_bytes(limit: int) -> int:
    """The largest record that surely fits under a topic's limit. Compression can make one a little larger."""
    return limit - limit // 200 - _OVERHEAD_BYTES
