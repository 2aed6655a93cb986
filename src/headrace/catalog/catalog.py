"""The catalog: one compacted topic that holds the manifest of each stream and join."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

import msgspec

from headrace.catalog.join_manifest import JoinManifest
from headrace.catalog.manifest import VERSION, Manifest
from headrace.core.errors import ConfigError, Refused
from headrace.core.stored import StoredJson, load_json
from headrace.kafka.cluster import Cluster
from headrace.kafka.latest import LatestByKey
from headrace.kafka.transactions import read_modify_write

if TYPE_CHECKING:
    from headrace.contracts.stream import Stream

CONFIG = {"cleanup.policy": "compact"}

_oldest_answer = ContextVar("oldest_answer", default=0.0)

_RETRIES = 10

T = TypeVar("T")
StoredT = TypeVar("StoredT", bound=StoredJson)
ManifestT = TypeVar("ManifestT", Manifest, JoinManifest)


class ManifestConflict(Refused):
    """The manifest has changed since it was read. Read it again, and decide anew."""


def manifest_key(manifest: Manifest | JoinManifest) -> str:
    return manifest.stream if isinstance(manifest, Manifest) else f"join/{manifest.join}"


@contextmanager
def allow_stale_reads(seconds: float = 1.0) -> Iterator[None]:
    """Within it, this thread's look-ups may go by what any thread was told up to that long ago."""
    before = _oldest_answer.set(seconds)
    try:
        yield
    finally:
        _oldest_answer.reset(before)


class Catalog:
    """Safe to share between threads. A look-up reads only what is new in the topic."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.topic = f"{cluster.env.prefix}headrace.catalog"
        self._table = LatestByKey(cluster, self.topic)

    def find(self, name: str) -> Manifest | None:
        return self._as_stored(name)

    def _as_stored(self, name: str) -> Manifest | None:
        record = self.record(name)
        return load_json(record, Manifest, VERSION, f"{name} in {self.topic}") if record else None

    def get(self, name: str) -> Manifest:
        manifest = self.find(name)
        if manifest is None or not manifest.applied:
            raise self._unapplied(name)
        return manifest

    def applied_manifest(self, stream: "Stream") -> Manifest:
        """The stream's manifest, provided that its files have been applied as they stand."""
        manifest = self.get(stream.name)
        manifest.require_applied(stream, self.cluster.env.prefix)
        unknown = {one.major for one in stream.versions if not manifest.of(one).schema_id}
        stored = self._as_stored(stream.name) if unknown else None  # A trial's schema has no id yet.
        if stored and any(not one.schema_id for major, one in stored.editions.items() if major in unknown):
            raise ConfigError(f"{stream.name}: its schema id is stored as 0; run `headrace apply`")
        return manifest.of(stream)

    def version_manifest(self, stream: "Stream") -> Manifest:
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

    def manifests(self) -> list[Manifest]:
        """Of all streams, applied or not. The keys of all other records hold a slash."""
        keys = self._table.snapshot(_oldest_answer.get())
        names = [key.decode(errors="replace") for key in keys if key and b"/" not in key]
        return [manifest for name in names if (manifest := self.find(name))]

    def compare_and_set(self, old: ManifestT | None, new: ManifestT) -> None:
        """Compare and set. Raises Conflict unless the catalog holds `old`, or `new` already."""

        def change() -> ManifestT | None:
            stored = self.find(new.stream) if isinstance(new, Manifest) else self.find_join(new.join)
            if stored not in (old, new):
                raise ManifestConflict(
                    f"{manifest_key(new)} keeps being changed by other commands; try again"
                )
            return None if stored == new else new

        if new != old:
            self.update(manifest_key(new), change)

    def retrying(self, key: str, act: Callable[[], T]) -> T:
        """Calls `act` again if it fails while that record changes, since it may have gone by the old one."""
        for _ in range(_RETRIES):
            before = self.record(key)
            try:
                return act()
            except (ConfigError, Refused):
                if self.record(key) == before:
                    raise
        return act()

    def record(self, key: str) -> bytes | None:
        message = self._table.get(key.encode(), _oldest_answer.get())
        return message.value() if message is not None else None

    def load(self, key: str, model: type[StoredT]) -> StoredT | None:
        """None if nothing is stored under `key`. Raises ConfigError for a record that cannot be read."""
        record = self.record(key)
        return model.load(record, f"{key} in {self.topic}") if record else None

    def update(self, key: str, change: Callable[[], msgspec.Struct | None]) -> bool:
        """Stores what `change` gives, unless None. Nobody writes between its look-ups and that.

        `change` is called several times, and may find its own record stored; see `write_in_turn`.
        """

        def next_value() -> bytes | None:
            with allow_stale_reads(0):
                record = change()
            plain = msgspec.to_builtins(record, str_keys=True, order="deterministic")
            return None if record is None else msgspec.json.encode(plain)

        return bool(read_modify_write(self.cluster.env, self.topic, key.encode(), next_value))

    def _unapplied(self, name: str) -> ConfigError:
        return ConfigError(f"{name} has not been applied to {self.cluster.env.name}; run `headrace apply`")
