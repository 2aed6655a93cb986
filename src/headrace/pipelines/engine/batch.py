"""A batch of consumed records, as parallel lists."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from confluent_kafka import Message
from numpy.typing import NDArray

from headrace.client.headers import Headers
from headrace.clock import now_ms


@dataclass
class Batch:
    topics: list[str]
    partitions: list[int]
    offsets: list[int]
    keys: list[bytes | None]
    values: list[bytes | None]
    headers: list[Headers | None]
    timestamps: list[int]
    #: True where the broker set the timestamp, and not a producer.
    stamped: NDArray[np.bool_]
    #: When the batch was read.
    time: int
    #: Positions whose headers the client cannot hand over: a header's name is not UTF-8.
    unreadable: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.values)

    @classmethod
    def of(cls, messages: list[Message]) -> Self:
        stamps = list(map(Message.timestamp, messages))
        headers, unreadable = _headers(messages)
        return cls(
            topics=list(map(Message.topic, messages)),  # type: ignore[arg-type]
            partitions=list(map(Message.partition, messages)),  # type: ignore[arg-type]
            offsets=list(map(Message.offset, messages)),  # type: ignore[arg-type]
            keys=list(map(Message.key, messages)),
            values=list(map(Message.value, messages)),
            headers=headers,
            timestamps=[timestamp for _, timestamp in stamps],
            stamped=np.array([kind for kind, _ in stamps]) == _LOG_APPEND_TIME,
            time=now_ms(),
            unreadable=unreadable,
        )

    def source(self, position: int) -> str:
        return f"{self.topics[position]}:{self.partitions[position]}:{self.offsets[position]}"


_LOG_APPEND_TIME = 2


def _headers(messages: list[Message]) -> tuple[list[Headers | None], list[int]]:
    headers: list[Headers | None] = []
    unreadable = []
    for message in messages:
        try:
            headers.append(message.headers())  # type: ignore[arg-type]
        except (UnicodeDecodeError, SystemError):
            unreadable.append(len(headers))
            headers.append(None)
    return headers, unreadable
