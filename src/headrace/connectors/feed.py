"""A connector, with the stream that it feeds and the places where its state is kept."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from headrace.client.catalog import Catalog
from headrace.cluster import Topic
from headrace.connectors.api import Api
from headrace.connectors.connector import Connector
from headrace.connectors.reader import BATCH_BYTES
from headrace.connectors.store import CursorStore


@dataclass(frozen=True)
class Feed:
    name: str
    connector: Connector
    catalog: Catalog
    #: The workspace, from which a Python source is found.
    root: Path
    #: Whether its stream has personal fields.
    personal: bool
    #: The bytes of items that one transaction may hold now.
    batch_bytes: Callable[[], int] = BATCH_BYTES.__int__

    @cached_property
    def store(self) -> CursorStore:
        return CursorStore(self.catalog.cluster, self.name)

    def raw_topic(self) -> Topic:
        return self.catalog.cluster.topic(self.catalog.get(self.connector.stream).topics.raw)

    def open_api(self) -> Api:
        env = self.catalog.cluster.env
        return Api(self.connector, redis=env.redis, prefix=env.prefix, root=self.root, personal=self.personal)
