"""The topic that holds every change to the registry, in order.

Changes to the registry: each is judged, then written to the log.
"""

import threading
import time

import msgspec
from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition
from confluent_kafka.cimpl import NewTopic

from headrace.config.settings import Environment
from headrace.kafka import clients
from headrace.local.registry.compatibility import LEVELS, conflicts, validate, versions_to_check
from headrace.local.registry.model import (
    LevelConfigured,
    RegisteredVersion,
    RegistryChange,
    RegistryState,
    RestError,
    RestErrorCode,
    SchemaRegistered,
    SubmittedSchema,
    VersionsDeleted,
)

TOPIC = "_headrace_schemas"

_FORMAT = 1
_MAX_BYTES = 8 << 20
_WRITE_SECONDS = 5


class _SchemaLogEntry(msgspec.Struct):
    format: int
    change: msgspec.Raw


class SchemaLog:
    """Feeds `catalog`, which changes only by what is read back from Kafka. For one thread at a time."""

    def __init__(self, env: Environment) -> None:
        self.catalog = RegistryState()
        _create_topic(env)
        eager = {"reconnect.backoff.max.ms": 200, "message.max.bytes": _MAX_BYTES}
        self._producer = clients.producer(env, {**eager, "message.timeout.ms": _WRITE_SECONDS * 1000})
        self._consumer = clients.consumer(env, TOPIC, {**eager, "fetch.wait.max.ms": 500})
        self._consumer.assign([TopicPartition(TOPIC, 0, 0)])
        self._position = 0
        self._read_to(self._end(), seconds=60)

    def append(self, change: RegistryChange) -> None:
        """Returns once Kafka has the change and the catalog shows it."""
        self._read_to(self._write(change) + 1, seconds=clients.TIMEOUT)

    def _write(self, change: RegistryChange) -> int:
        reports: list[Message] = []
        entry = msgspec.json.encode({"format": _FORMAT, "change": change})
        if len(entry) > _MAX_BYTES // 2:
            raise RestError(
                RestErrorCode.INVALID_SCHEMA, f"Invalid schema: larger than {_MAX_BYTES >> 21} MiB"
            )
        self._producer.produce(TOPIC, entry, partition=0, on_delivery=lambda _, sent: reports.append(sent))
        self._producer.flush(_WRITE_SECONDS + 2)
        if not reports or reports[0].error():
            raise RestError(RestErrorCode.STORE, "Kafka, which keeps the schemas, did not confirm the write")
        return reports[0].offset() or 0

    def _end(self) -> int:
        """A new topic has no leader for a moment."""
        for _ in range(100):
            try:
                return self._consumer.get_watermark_offsets(TopicPartition(TOPIC, 0), clients.TIMEOUT)[1]
            except KafkaException:
                time.sleep(0.1)
        raise RestError(RestErrorCode.STORE, f"Kafka does not serve {TOPIC}")

    def _read_to(self, end: int, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._position < end:
            if time.monotonic() > deadline:
                raise RestError(RestErrorCode.STORE, "Kafka, which keeps the schemas, does not answer")
            message = self._consumer.poll(0.1)
            if message is not None and not message.error():
                self.catalog.apply(_decode(message.value() or b""))
                self._position = (message.offset() or 0) + 1


def _decode(value: bytes) -> RegistryChange:
    entry = msgspec.json.decode(value, type=_SchemaLogEntry)
    if entry.format != _FORMAT:
        raise RestError(RestErrorCode.STORE, f"{TOPIC} was written by a newer Headrace; upgrade this one")
    change: RegistryChange = msgspec.json.decode(entry.change, type=RegistryChange)
    return change


def _create_topic(env: Environment) -> None:
    config = {"retention.ms": "-1", "max.message.bytes": str(_MAX_BYTES), "flush.messages": "1"}
    admin = clients.admin_client(env)
    try:
        admin.create_topics([NewTopic(TOPIC, 1, 1, config=config)], request_timeout=30)[TOPIC].result()
    except KafkaException as error:
        if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
            raise


class SubjectStore:
    """Thread-safe. Reading `catalog` never waits for a write, so it goes on while Kafka is away."""

    def __init__(self, log: SchemaLog) -> None:
        self.catalog = log.catalog
        self._log = log
        self._writing = threading.Lock()

    def look_up(self, subject: str, schema: SubmittedSchema, *, deleted: bool = False) -> RegisteredVersion:
        self.catalog.versions(subject, deleted=deleted)
        if version := self.catalog.find(subject, self._pinned(schema).guid(), deleted=deleted):
            return version
        raise RestError(RestErrorCode.NO_SCHEMA, "Schema not found")

    def register(self, subject: str, schema: SubmittedSchema) -> RegisteredVersion:
        if not subject or not subject.isprintable():
            raise RestError(RestErrorCode.INVALID_SUBJECT, f"The subject {subject!r} is not valid")
        validate(self.catalog, schema)
        schema = self._pinned(schema)
        with self._writing:
            if not self.catalog.find(subject, schema.guid()):
                self._refuse_conflicts(subject, schema)
                self._log.append(SchemaRegistered(subject, schema.guid(), schema))
            return self.look_up(subject, schema)

    def delete_subject(self, subject: str, *, permanent: bool) -> list[int]:
        with self._writing:
            versions = self.catalog.versions(subject, deleted=True)
            live = self.catalog.history(subject)
            if permanent and live:
                raise RestError(
                    RestErrorCode.SUBJECT_NOT_DELETED, f"Subject '{subject}' must be soft-deleted first"
                )
            if not permanent and not live:
                raise RestError(
                    RestErrorCode.SUBJECT_DELETED, f"Subject '{subject}' was soft-deleted already"
                )
            return self._delete(live or versions, permanent)

    def delete_version(self, subject: str, number: int, *, permanent: bool) -> int:
        with self._writing:
            version = self.catalog.version(subject, number, deleted=permanent or number != -1)
            if permanent and not version.deleted:
                raise RestError(
                    RestErrorCode.VERSION_NOT_DELETED, f"Version {version.number} must be soft-deleted first"
                )
            if not permanent and version.deleted:
                raise RestError(
                    RestErrorCode.VERSION_DELETED, f"Version {version.number} was soft-deleted already"
                )
            return self._delete([version], permanent)[0]

    def configure(self, subject: str | None, level: str | None) -> None:
        if level is not None and level not in LEVELS:
            raise RestError(
                RestErrorCode.INVALID_LEVEL, f"Invalid compatibility level. Valid are: {', '.join(LEVELS)}"
            )
        with self._writing:
            self._log.append(LevelConfigured(subject, level))

    def _pinned(self, schema: SubmittedSchema) -> SubmittedSchema:
        """A reference to version -1 means the one that is the latest now."""
        references = [
            msgspec.structs.replace(ref, version=self.catalog.version(ref.subject, -1).number)
            if ref.version == -1
            else ref
            for ref in schema.references or ()
        ]
        return msgspec.structs.replace(schema, references=references)

    def _refuse_conflicts(self, subject: str, schema: SubmittedSchema) -> None:
        if reasons := conflicts(self.catalog, schema, versions_to_check(self.catalog, subject)):
            level, details = self.catalog.level(subject), "; ".join(reasons)
            raise RestError(
                RestErrorCode.INCOMPATIBLE,
                f"Schema is incompatible with subject '{subject}' ({level}) {details}",
            )

    def _delete(self, versions: list[RegisteredVersion], permanent: bool) -> list[int]:
        for version in versions:
            if ids := self.catalog.referrers(version):
                raise RestError(
                    RestErrorCode.REFERENCED, f"The schemas with ids {ids} refer to version {version.number}"
                )
        numbers = [version.number for version in versions]
        self._log.append(VersionsDeleted(versions[0].subject, numbers, permanent))
        return numbers
