"""A connector's cursor in Kafka: the last record of a compacted topic, at which its offset points."""

from contextlib import closing
from typing import NamedTuple

from headrace.cluster import Cluster, Committed
from headrace.connectors.saved import VERSION, Saved
from headrace.errors import ConfigError
from headrace.formats import load_json
from headrace.scans import Partition, Scanner, offset_of

CONFIG = {"cleanup.policy": "compact", "segment.ms": "3600000", "segment.bytes": str(32 * 2**20)}


class Latest(NamedTuple):
    #: None if the topic has no record.
    offset: int | None
    saved: Saved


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

    def committed(self, *, wait: bool = True) -> Committed | None:
        return self.cluster.committed(self.group, [self.partition], stable=wait).get(self.partition)

    def latest(self, topic_id: str, *, wait: bool = True) -> Latest:
        """A cursor for a raw topic with another id is void. With `wait`, outlasts an open transaction."""
        with closing(Scanner(self.cluster.env)) as scanner:
            found = scanner.last(self.cluster.spans([self.partition]), 1, wait=wait)[self.partition]
        offset, record = (offset_of(found[0]), found[0].value()) if found else (None, self._metadata(wait))
        saved = record and load_json(record, Saved, VERSION, f"the cursor in {self.partition.topic}")
        return Latest(offset, saved if saved and saved.topic_id == topic_id else Saved(topic_id=topic_id))

    def _metadata(self, wait: bool) -> bytes | None:
        """Stands in when someone has deleted the topic's records."""
        committed = self.committed(wait=wait)
        return committed.metadata.encode() if committed else None
