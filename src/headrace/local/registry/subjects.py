"""Changes to the registry: each is checked, written to one Kafka topic, and applied as it is read back."""

import threading
import time

import msgspec
from confluent_kafka import Message, TopicPartition
from msgspec.structs import replace

from headrace.config.settings import Environment
from headrace.core.retry import RetryPolicy
from headrace.kafka import clients
from headrace.kafka.cluster import Cluster
from headrace.kafka.records import offset_of
from headrace.local.registry import model
from headrace.local.registry.compatibility import LEVELS, conflicts, validate, versions_to_check
from headrace.local.registry.model import RegisteredVersion, RegistryChange, RestCode, SubmittedSchema
from headrace.local.registry.schema_types import guid_of

TOPIC = "_headrace_schemas"

_FORMAT = 1
_MAX_BYTES = 8 << 20
_WRITE_SECONDS = 5


class _SchemaLogEntry(msgspec.Struct):
    format: int
    change: msgspec.Raw


class SchemaLog:
    """Feeds `state`, which changes only by what is read back from Kafka. For one thread at a time."""

    def __init__(self, env: Environment) -> None:
        self.state = model.RegistryState()
        cluster = Cluster(env)
        config = {"retention.ms": "-1", "max.message.bytes": str(_MAX_BYTES), "flush.messages": "1"}
        topics = RetryPolicy(0.1, timeout=30).call(lambda: cluster.ensure([(TOPIC, 1, config)]))
        partition = topics[TOPIC].partitions[0]
        eager = {"reconnect.backoff.max.ms": 200, "message.max.bytes": _MAX_BYTES}
        self._producer = clients.producer(env, {**eager, "message.timeout.ms": _WRITE_SECONDS * 1000})
        self._consumer = clients.consumer(env, TOPIC, {**eager, "fetch.wait.max.ms": 500})
        self._consumer.assign([TopicPartition(TOPIC, 0, 0)])
        self._position = 0
        self._read_to(cluster.ends([partition])[partition], seconds=60)

    def append(self, change: RegistryChange) -> None:
        """Returns once Kafka has the change and `state` shows it."""
        self._read_to(self._write(change) + 1, seconds=clients.TIMEOUT)

    def _write(self, change: RegistryChange) -> int:
        reports: list[Message] = []
        entry = msgspec.json.encode({"format": _FORMAT, "change": change})
        if len(entry) > _MAX_BYTES // 2:
            raise RestCode.INVALID_SCHEMA.error(f"Invalid schema: larger than {_MAX_BYTES >> 21} MiB")
        self._producer.produce(TOPIC, entry, partition=0, on_delivery=lambda _, sent: reports.append(sent))
        self._producer.flush(_WRITE_SECONDS + 2)
        if not reports or reports[0].error():
            raise RestCode.STORE.error("Kafka, which keeps the schemas, did not confirm the write")
        return offset_of(reports[0])

    def _read_to(self, end: int, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._position < end:
            if time.monotonic() > deadline:
                raise RestCode.STORE.error("Kafka, which keeps the schemas, does not answer")
            message = self._consumer.poll(0.1)
            if message is not None and not message.error():
                self.state.apply(_decode(message.value() or b""))
                self._position = offset_of(message) + 1


def _decode(value: bytes) -> RegistryChange:
    entry = msgspec.json.decode(value, type=_SchemaLogEntry)
    if entry.format != _FORMAT:
        raise RestCode.STORE.error(f"{TOPIC} was written by a newer Headrace; upgrade this one")
    change: RegistryChange = msgspec.json.decode(entry.change, type=RegistryChange)
    return change


class SubjectStore:
    """Thread-safe. Reading `state` never waits for a write, so it goes on while Kafka is away."""

    def __init__(self, log: SchemaLog) -> None:
        self.state = log.state
        self._log = log
        self._writing = threading.Lock()

    def look_up(
        self, subject: str, schema: SubmittedSchema, *, deleted: bool = False, normalize: bool = False
    ) -> RegisteredVersion:
        self.state.versions(subject, deleted=deleted)
        if version := self._find(subject, self._pinned(schema), deleted, normalize):
            return version
        raise RestCode.NO_SCHEMA.error("Schema not found")

    def register(
        self, subject: str, schema: SubmittedSchema, *, normalize: bool = False
    ) -> RegisteredVersion:
        if not subject or not subject.isprintable():
            raise RestCode.INVALID_SUBJECT.error(f"The subject {subject!r} is not valid")
        schema = schema if schema.schema else self._inherited(subject, schema)
        validate(self.state, schema)
        schema = self._pinned(schema)
        with self._writing:
            if version := self._find(subject, schema, False, normalize):
                return version
            schema = self._inherited(subject, schema)
            self._require_compatible(subject, schema)
            # Earlier releases made a GUID of the text as it came, and such a schema keeps its id.
            guid = schema.guid() if self.state.has(schema.guid()) else guid_of(self.state, schema)
            self._log.append(model.SchemaRegistered(subject, guid, schema))
            return self.look_up(subject, schema)

    def delete_subject(self, subject: str, *, permanent: bool) -> list[int]:
        with self._writing:
            versions = self.state.versions(subject, deleted=True)
            live = self.state.history(subject)
            if permanent and live:
                raise RestCode.SUBJECT_NOT_DELETED.error(f"Subject '{subject}' must be soft-deleted first")
            if not permanent and not live:
                raise RestCode.SUBJECT_DELETED.error(f"Subject '{subject}' was soft-deleted already")
            return self._delete(live or versions, permanent)

    def delete_version(self, subject: str, number: int, *, permanent: bool) -> int:
        with self._writing:
            version = self.state.version(subject, number, deleted=permanent or number != -1)
            if permanent and not version.deleted:
                raise RestCode.VERSION_NOT_DELETED.error(
                    f"Version {version.number} must be soft-deleted first"
                )
            if not permanent and version.deleted:
                raise RestCode.VERSION_DELETED.error(f"Version {version.number} was soft-deleted already")
            return self._delete([version], permanent)[0]

    def configure(self, subject: str | None, level: str | None) -> None:
        if level is not None and level not in LEVELS:
            raise RestCode.INVALID_LEVEL.error(f"Invalid compatibility level. Valid are: {', '.join(LEVELS)}")
        with self._writing:
            self._log.append(model.LevelConfigured(subject, level))

    def _find(
        self, subject: str, sent: SubmittedSchema, deleted: bool, normalize: bool
    ) -> RegisteredVersion | None:
        history = self.state.history(subject, deleted=deleted)[::-1]
        for schema in (sent, self._inherited(subject, sent)):
            if found := self.state.find(subject, guid_of(self.state, schema), deleted=deleted):
                return found
            guid = guid_of(self.state, schema, normalize=normalize)
            for version in (one for one in history if one.schema.kind == schema.kind):
                if guid_of(self.state, version.schema, normalize=normalize) == guid:
                    return version
        return None

    def _inherited(self, subject: str, schema: SubmittedSchema) -> SubmittedSchema:
        """With the latest version's metadata, rule set and schema, where it leaves those out."""
        if not (history := self.state.history(subject)):
            return schema
        latest = history[-1].schema
        metadata = latest.metadata if schema.metadata is None else schema.metadata
        rule_set = latest.rule_set if schema.rule_set is None else schema.rule_set
        return replace(schema if schema.schema else latest, metadata=metadata, rule_set=rule_set)

    def _pinned(self, schema: SubmittedSchema) -> SubmittedSchema:
        """A reference to version -1 means the one that is the latest now."""
        references = [
            replace(ref, version=self.state.version(ref.subject, -1).number) if ref.version == -1 else ref
            for ref in schema.references or ()
        ]
        return replace(schema, references=references)

    def _require_compatible(self, subject: str, schema: SubmittedSchema) -> None:
        if reasons := conflicts(self.state, schema, versions_to_check(self.state, subject)):
            what = f"subject '{subject}' ({self.state.level(subject)})"
            raise RestCode.INCOMPATIBLE.error(f"Schema is incompatible with {what} {'; '.join(reasons)}")

    def _delete(self, versions: list[RegisteredVersion], permanent: bool) -> list[int]:
        for version in versions:
            if ids := self.state.referrers(version):
                raise RestCode.REFERENCED.error(
                    f"The schemas with ids {ids} refer to version {version.number}"
                )
        numbers = [version.number for version in versions]
        self._log.append(model.VersionsDeleted(versions[0].subject, numbers, permanent))
        return numbers
