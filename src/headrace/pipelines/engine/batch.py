"""A batch of consumed records, as parallel lists."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np
from confluent_kafka import TIMESTAMP_LOG_APPEND_TIME, Message
from numpy.typing import NDArray

from headrace.client.headers import Headers, read_headers
from headrace.clock import now_ms
from headrace.scans import Partition

OFFSET_BITS = 44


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
    #: The partitions whose end was reached, after any records of theirs in the batch.
    ended: frozenset[Partition] = frozenset()
    #: Only if the batch before it has not committed yet, and may never: the offsets that are committed.
    ahead: Mapping[Partition, int] | None = None
    #: The bytes that the plan may use for it, outputs included.
    memory: int = 2**27

    def __len__(self) -> int:
        return len(self.values)

    @classmethod
    def of(cls, messages: list[Message]) -> Self:
        stamps = np.fromiter(chain.from_iterable(map(Message.timestamp, messages)), np.int64)
        headers, unreadable = read_headers(messages)
        return cls(
            topics=list(map(Message.topic, messages)),  # type: ignore[arg-type]
            partitions=list(map(Message.partition, messages)),  # type: ignore[arg-type]
            offsets=list(map(Message.offset, messages)),  # type: ignore[arg-type]
            keys=list(map(Message.key, messages)),
            values=list(map(Message.value, messages)),
            headers=headers,
            timestamps=stamps[1::2].tolist(),
            stamped=stamps[::2] == TIMESTAMP_LOG_APPEND_TIME,
            time=now_ms(),
            unreadable=unreadable,
        )

    @cached_property
    def size(self) -> int:
        """The bytes of its keys, values and headers."""
        headers = chain.from_iterable(chain.from_iterable(filter(None, self.headers)))
        return sum(map(len, filter(None, chain(self.keys, self.values, headers))))

    @cached_property
    def stamps(self) -> NDArray[np.int64]:
        return np.fromiter(self.timestamps, np.int64, len(self))

    @cached_property
    def numbers(self) -> NDArray[np.int64]:
        """Of the partitions."""
        return np.fromiter(self.partitions, np.int64, len(self))

    @property
    def arrivals(self) -> NDArray[np.int64]:
        """A producer's timestamp that is absent, or later than now, cannot be the time of arrival."""
        times = self.stamps
        return np.where(self.stamped | ((times > 0) & (times <= self.time)), times, self.time)

    @property
    def origins(self) -> NDArray[np.int64]:
        """Each record's partition and offset, as one number."""
        origins = np.fromiter(self.offsets, np.int64, len(self))
        origins |= self.numbers << OFFSET_BITS
        return origins

    def only(self, positions: Sequence[int]) -> Self:
        """The records at these positions, in that order."""
        lists = ("topics", "partitions", "offsets", "keys", "values", "headers", "timestamps")
        chosen: Any = {name: list(map(getattr(self, name).__getitem__, positions)) for name in lists}
        unreadable = [new for new, old in enumerate(positions) if old in self.unreadable]
        return replace(self, **chosen, stamped=self.stamped[list(positions)], unreadable=unreadable)

    def source(self, position: int) -> str:
        return f"{self.topics[position]}:{self.partitions[position]}:{self.offsets[position]}"
