"""The catalog: one compacted topic that holds the manifest of each stream and join."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

import msgspec

from headrace.client.join_manifest import JoinManifest
from headrace.client.manifest import VERSION, Manifest
from headrace.client.sending import Sender
from headrace.cluster import Cluster
from headrace.errors import ConfigError
from headrace.formats import load_json
from headrace.scans import Partition

if TYPE_CHECKING:
    from headrace.contracts.stream import Stream

CONFIG = {"cleanup.policy": "compact"}

_LATELY_SECONDS = 1.0
_oldest_answer = ContextVar("oldest_answer", default=0.0)


@contextmanager
def lately() -> Iterator[None]:
    """Within it, this thread's look-ups may go by what any thread was told in the last second."""
    before = _oldest_answer.set(_LATELY_SECONDS)
    try:
        yield
    finally:
        _oldest_answer.reset(before)


class Catalog:
    """Safe to share between threads. A look-up reads only what is new in the topic."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.topic = f"{cluster.env.prefix}headrace.catalog"
        self._lock = threading.Lock()
        self._topic_id = ""
        self._offset = 0
        self._asked = -math.inf
        self._records: dict[bytes | None, bytes | None] = {}

    def find(self, name: str) -> Manifest | None:
        record = self.record(name)
        return load_json(record, Manifest, VERSION, f"{name} in {self.topic}") if record else None

    def get(self, name: str) -> Manifest:
        manifest = self.find(name)
        if manifest is None or not manifest.applied:
            raise self._unapplied(name)
        return manifest

    def matching(self, stream: "Stream") -> Manifest:
        """The stream's manifest, provided that its files have been applied as they stand."""
        manifest = self.get(stream.name)
        manifest.require_applied(stream, self.cluster.env.prefix)
        return manifest.of(stream)

    def reading(self, stream: "Stream") -> Manifest:
        """The stream's manifest, with the validated topic that its major version reads."""
        return self.get(stream.name).of(stream)

    def find_join(self, name: str) -> JoinManifest | None:
        record = self.record(f"join/{name}")
        return load_json(record, JoinManifest, VERSION, f"{name} in {self.topic}") if record else None

    def get_join(self, name: str) -> JoinManifest:
        manifest = self.find_join(name)
        if manifest is None or not manifest.applied:
            raise self._unapplied(name)
        return manifest

    def put(self, manifest: Manifest | JoinManifest) -> None:
        key = manifest.stream if isinstance(manifest, Manifest) else f"join/{manifest.join}"
        self.write(key, manifest)

    def record(self, key: str) -> bytes | None:
        return self._refreshed().get(key.encode())

    def write(self, key: str, record: msgspec.Struct) -> None:
        plain = msgspec.to_builtins(record, str_keys=True, order="deterministic")
        with Sender(self.cluster.env) as sender:
            sender.send(self.topic, 0, key.encode(), msgspec.json.encode(plain))

    def _unapplied(self, name: str) -> ConfigError:
        return ConfigError(f"{name} has not been applied to {self.cluster.env.name}; run `headrace apply`")

    def _refreshed(self) -> dict[bytes | None, bytes | None]:
        with self._lock:
            if (now := time.monotonic()) - self._asked < _oldest_answer.get():
                return self._records
        topic = self.cluster.topics([self.topic]).get(self.topic)
        if topic is None:
            return {}
        partition = Partition(self.topic, 0)
        end = self.cluster.ends([partition])[partition]
        with self._lock:
            if topic.id != self._topic_id:
                self._topic_id, self._offset, self._records, self._asked = topic.id, 0, {}, -math.inf
            for message in self.cluster.read({partition: range(self._offset, end)}):
                self._records[message.key()] = message.value()
            self._offset, self._asked = max(self._offset, end), max(self._asked, now)
            return self._records
