"""What the catalog says has been applied, beside the workspace's files and the cluster's topics."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from headrace.client import audit_log, rejections
from headrace.client import catalog as catalog_topic
from headrace.client.catalog import Catalog
from headrace.client.join_manifest import JoinManifest
from headrace.client.manifest import Manifest
from headrace.client.workspace import Workspace
from headrace.connectors import store
from headrace.connectors.folder import load_connectors
from headrace.errors import ConfigError
from headrace.ops import layout
from headrace.ops.doctor.findings import Note, Notes
from headrace.ops.joins import LIKE
from headrace.ops.monitor.store import monitor_topics
from headrace.schemas.registry import Registry, UnknownSchema

APPLY = "run `headrace apply`"


class Use(NamedTuple):
    """What a topic is for."""

    role: str
    #: The settings that we would make it with.
    wanted: Mapping[str, str]
    ours: bool = True
    #: The id that `apply` saw.
    id: str | None = None
    #: The max.message.bytes that workers count on.
    least_bytes: int = 0
    #: Whether the contract sets its retention.
    expires: bool = False


class Inventory:
    def __init__(self, workspace: Workspace, catalog: Catalog, names: Collection[str]) -> None:
        self.topics: dict[str, Use] = {}
        self.manifests: dict[str, Manifest | JoinManifest] = {}
        self.notes: list[Note] = []
        self._workspace, self._catalog, self._prefix = workspace, catalog, catalog.cluster.env.prefix
        for add, known in (self._add_stream, workspace.names()), (self._add_join, workspace.join_names()):
            for name in known:
                try:
                    if not names or name in names:
                        add(name)
                except ConfigError as error:
                    self.notes.append(Note("error", str(error).removesuffix(f"; {APPLY}"), APPLY))
        if self.manifests:
            self._add_shared()

    def check_schemas(self) -> Notes:
        registry = Registry(self._catalog.cluster.env.registry)
        for name, manifest in self.manifests.items():
            try:
                registry.schema(manifest.schema_id)
            except UnknownSchema as error:
                fix = "restore the registry's data, or name the registry that was applied to in headrace.toml"
                yield Note("error", f"{name} was applied with a schema that is lost: {error}", fix)

    def _add_stream(self, name: str) -> None:
        manifest = self.manifests[name] = self._catalog.get(name)
        roles = {topic: role for role, topic in manifest.topics.by_role().items()}
        roles |= dict.fromkeys(manifest.served, "validated")
        served = [one for one in manifest.editions.values() if one.validated in manifest.served]
        roles |= {
            one.masked.topic: "masked"
            for one in served
            if one.masked and one.masked.topic in manifest.topic_ids
        }
        for topic, role in roles.items():
            ours, least = topic in manifest.own_topics, getattr(manifest.limits, f"{role}_bytes", 0)
            expires = manifest.retention_ms is not None and role in ("raw", "masked")
            wanted = {**layout.configs(0)[role], **(layout.FOR_EVER if ours and role == "raw" else {})}
            use = Use(role, wanted, ours, manifest.topic_ids.get(topic), least, expires)
            if role != "raw" or topic not in self.topics:  # One stream's raw topic may be another's output.
                self.topics[topic] = use
        self.topics[rejections.topic_of(self._prefix, name)] = Use("rejections", {})
        manifest.require_applied(self._workspace.stream(name), self._prefix)

    def _add_join(self, name: str) -> None:
        manifest = self.manifests[name] = self._catalog.get_join(name)
        for role, topic in manifest.topics.by_role().items():
            like = LIKE.get(role, role)
            self.topics[topic] = Use(like, layout.configs(0)[like], id=manifest.topic_ids.get(topic))

    def _add_shared(self) -> None:
        cluster = self._catalog.cluster
        self.topics[self._catalog.topic] = Use("catalog", catalog_topic.CONFIG)
        self.topics[audit_log.AuditLog(cluster).topic] = Use("audit", audit_log.CONFIG)
        self.topics |= {name: Use("monitor", config) for name, _, config in monitor_topics(cluster)}
        for name, connector in load_connectors(self._workspace).items():
            if connector.stream in self.manifests:
                self.topics[store.CursorStore(cluster, name).partition.topic] = Use("cursor", store.CONFIG)
