"""Changes to the registry: each is judged, then written to the log."""

import threading

import msgspec

from headrace.local.registry.catalog import Configured, Deleted, Registered, Version
from headrace.local.registry.compatibility import LEVELS, conflicts, rivals, validate
from headrace.local.registry.faults import Code, Fault
from headrace.local.registry.log import Log
from headrace.local.registry.schema import Schema


class Subjects:
    """Thread-safe. Reading `catalog` never waits for a write, so it goes on while Kafka is away."""

    def __init__(self, log: Log) -> None:
        self.catalog = log.catalog
        self._log = log
        self._writing = threading.Lock()

    def look_up(self, subject: str, schema: Schema, *, deleted: bool = False) -> Version:
        self.catalog.versions(subject, deleted=deleted)
        if version := self.catalog.find(subject, self._pinned(schema).guid(), deleted=deleted):
            return version
        raise Fault(Code.NO_SCHEMA, "Schema not found")

    def register(self, subject: str, schema: Schema) -> Version:
        if not subject or not subject.isprintable():
            raise Fault(Code.INVALID_SUBJECT, f"The subject {subject!r} is not valid")
        validate(self.catalog, schema)
        schema = self._pinned(schema)
        with self._writing:
            if not self.catalog.find(subject, schema.guid()):
                self._refuse_conflicts(subject, schema)
                self._log.append(Registered(subject, schema.guid(), schema))
            return self.look_up(subject, schema)

    def delete_subject(self, subject: str, *, permanent: bool) -> list[int]:
        with self._writing:
            versions = self.catalog.versions(subject, deleted=True)
            live = self.catalog.history(subject)
            if permanent and live:
                raise Fault(Code.SUBJECT_NOT_DELETED, f"Subject '{subject}' must be soft-deleted first")
            if not permanent and not live:
                raise Fault(Code.SUBJECT_DELETED, f"Subject '{subject}' was soft-deleted already")
            return self._delete(live or versions, permanent)

    def delete_version(self, subject: str, number: int, *, permanent: bool) -> int:
        with self._writing:
            version = self.catalog.version(subject, number, deleted=permanent or number != -1)
            if permanent and not version.deleted:
                raise Fault(Code.VERSION_NOT_DELETED, f"Version {version.number} must be soft-deleted first")
            if not permanent and version.deleted:
                raise Fault(Code.VERSION_DELETED, f"Version {version.number} was soft-deleted already")
            return self._delete([version], permanent)[0]

    def configure(self, subject: str | None, level: str | None) -> None:
        if level is not None and level not in LEVELS:
            raise Fault(Code.INVALID_LEVEL, f"Invalid compatibility level. Valid are: {', '.join(LEVELS)}")
        with self._writing:
            self._log.append(Configured(subject, level))

    def _pinned(self, schema: Schema) -> Schema:
        """A reference to version -1 means the one that is the latest now."""
        references = [
            msgspec.structs.replace(ref, version=self.catalog.version(ref.subject, -1).number)
            if ref.version == -1
            else ref
            for ref in schema.references or ()
        ]
        return msgspec.structs.replace(schema, references=references)

    def _refuse_conflicts(self, subject: str, schema: Schema) -> None:
        if reasons := conflicts(self.catalog, schema, rivals(self.catalog, subject)):
            level, details = self.catalog.level(subject), "; ".join(reasons)
            raise Fault(
                Code.INCOMPATIBLE, f"Schema is incompatible with subject '{subject}' ({level}) {details}"
            )

    def _delete(self, versions: list[Version], permanent: bool) -> list[int]:
        for version in versions:
            if ids := self.catalog.referrers(version):
                raise Fault(Code.REFERENCED, f"The schemas with ids {ids} refer to version {version.number}")
        numbers = [version.number for version in versions]
        self._log.append(Deleted(versions[0].subject, numbers, permanent))
        return numbers
