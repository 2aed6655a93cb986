"""Reading current state out of topics: the latest record of each key, or the last of each partition.

With `wait`, a reader waits for an open transaction to end, as a writer must before it acts on what it read.
Without, it sees only what lies before that transaction, and never blocks on one. All raise Unreachable.
"""

import math
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing

from confluent_kafka import Message

from headrace.kafka.cluster import Cluster
from headrace.kafka.records import Partition, offset_of
from headrace.kafka.scanner import Scanner


class LatestByKey:
    """A table over a compacted topic's partition 0. Each look-up reads only what is new. Thread-safe.

    A missing topic is an empty table, and one that was created again is read from its start. A tombstone
    is a key's latest record like any other. Records that fail `accept` are skipped.
    """

    def __init__(
        self,
        cluster: Cluster,
        topic: str,
        *,
        wait: bool = True,
        accept: Callable[[Message], bool] | None = None,
    ) -> None:
        self._cluster, self._partition = cluster, Partition(topic, 0)
        self._wait, self._accept = wait, accept
        self._lock = threading.Lock()
        self._topic_id = ""
        self._offset = 0
        self._refreshed = -math.inf
        self._records: dict[bytes | None, Message] = {}

    def get(self, key: bytes, max_age: float = 0) -> Message | None:
        """Asks Kafka, unless any thread did so within the last `max_age` seconds."""
        return self._refresh(max_age).get(key)

    def snapshot(self, max_age: float = 0) -> dict[bytes | None, Message]:
        records = self._refresh(max_age)
        with self._lock:
            return dict(records)

    def _refresh(self, max_age: float) -> dict[bytes | None, Message]:
        cluster, partition = self._cluster, self._partition
        with self._lock:
            if (now := time.monotonic()) - self._refreshed < max_age:
                return self._records
        topic = cluster.topics([partition.topic]).get(partition.topic)
        if topic is None:
            return {}
        end = cluster.ends([partition])[partition]
        with self._lock:
            if topic.id != self._topic_id:
                self._offset = cluster.starts([partition])[partition]
                self._topic_id, self._records, self._refreshed = topic.id, {}, -math.inf
            for message in cluster.read({partition: range(self._offset, end)}, wait=self._wait):
                if self._accept is None or self._accept(message):
                    self._records[message.key()] = message
                self._offset = offset_of(message) + 1
            if self._wait:  # Otherwise an open transaction may have ended the read before `end`.
                self._offset = max(self._offset, end)
            self._refreshed = max(self._refreshed, now)
            return self._records


def last_records(
    cluster: Cluster,
    spans: Mapping[Partition, range],
    count: int,
    *,
    wait: bool,
    tick: Callable[[], None] | None = None,
) -> dict[Partition, list[Message]]:
    """Each span's last `count` committed records, oldest first. The cost does not grow with the span."""
    if not any(spans.values()):
        return {partition: [] for partition in spans}
    with closing(Scanner(cluster.env)) as scanner:
        return scanner.last(spans, count, tick, wait=wait)


def last_record(
    cluster: Cluster, spans: Mapping[Partition, range], *, wait: bool, tick: Callable[[], None] | None = None
) -> dict[Partition, Message]:
    """The last committed record of each span that has one."""
    found = last_records(cluster, spans, 1, wait=wait, tick=tick)
    return {partition: messages[0] for partition, messages in found.items() if messages}
