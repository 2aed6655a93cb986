"""The local registry's model: a schema, the changes that its log holds, and the state that they add up to."""

import hashlib
import json
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import msgspec

TYPES = ("AVRO", "JSON", "PROTOBUF")
_PRIMITIVES = ("null", "boolean", "int", "long", "float", "double", "bytes", "string")


class RestCode(IntEnum):
    """Confluent's error codes. The first three digits are the HTTP status."""

    BAD_REQUEST = 400
    UNAUTHORIZED = 401
    INCOMPATIBLE = 409
    NO_SUBJECT = 40401
    NO_VERSION = 40402
    NO_SCHEMA = 40403
    SUBJECT_DELETED = 40404
    SUBJECT_NOT_DELETED = 40405
    VERSION_DELETED = 40406
    VERSION_NOT_DELETED = 40407
    NO_LEVEL = 40408
    INVALID_SCHEMA = 42201
    INVALID_VERSION = 42202
    INVALID_LEVEL = 42203
    REFERENCED = 42206
    INVALID_SUBJECT = 42208
    STORE = 50001

    def error(self, message: str) -> "RestError":
        return RestError(self, message)


class RestError(Exception):
    def __init__(self, code: RestCode, message: str) -> None:
        super().__init__(message)
        self.code, self.status = code, int(str(code.value)[:3])


class SubjectReference(msgspec.Struct, frozen=True):
    name: str
    subject: str
    version: int


class SubmittedSchema(msgspec.Struct, frozen=True, rename="camel"):
    schema: str = ""
    schema_type: str | None = None
    references: list[SubjectReference] | None = None
    metadata: dict[str, Any] | None = None
    rule_set: dict[str, Any] | None = None

    @property
    def kind(self) -> str:
        return self.schema_type or "AVRO"

    def fields(self) -> dict[str, Any]:
        """As the REST interface gives them."""
        given = {name: value for name, value in msgspec.to_builtins(self).items() if value}
        return {**given, "schemaType": self.kind}

    def guid(self) -> str:
        """Equal for Avro schemas that differ only in spelling. Docs and defaults do count."""
        text = _normal(self.json()) if self.kind == "AVRO" else self.schema
        identity = json.dumps({**self.fields(), "schema": text}, sort_keys=True)
        return str(uuid.UUID(bytes=hashlib.sha256(identity.encode()).digest()[:16]))

    def json(self) -> Any:
        try:
            return json.loads(self.schema)
        except (ValueError, RecursionError) as error:
            raise RestCode.INVALID_SCHEMA.error(f"Invalid schema: not JSON: {error}") from None


class SchemaRegistered(msgspec.Struct, tag="registered"):
    """Id and version follow from the log's order, so a write that lands late cannot reuse either."""

    subject: str
    guid: str
    schema: SubmittedSchema


class VersionsDeleted(msgspec.Struct, tag="deleted"):
    subject: str
    versions: list[int]
    permanent: bool


class LevelConfigured(msgspec.Struct, tag="configured"):
    """Sets a compatibility level. With no subject it is the registry's, and no level resets it."""

    subject: str | None
    level: str | None


RegistryChange = SchemaRegistered | VersionsDeleted | LevelConfigured


@dataclass
class RegisteredVersion:
    subject: str
    number: int
    id: int
    guid: str
    schema: SubmittedSchema
    deleted: bool = False


class RegistryState:
    def __init__(self) -> None:
        self.levels: dict[str | None, str] = {}
        self._subjects: dict[str, list[RegisteredVersion]] = {}
        #: By GUID: the id, and the spelling that was registered first.
        self._first: dict[str, tuple[int, SubmittedSchema]] = {}

    def apply(self, change: RegistryChange) -> None:
        match change:
            case SchemaRegistered():
                self._register(change)
            case VersionsDeleted():
                self._delete(change)
            case LevelConfigured(subject, None):
                self.levels.pop(subject, None)
            case LevelConfigured(subject, str(level)):
                self.levels[subject] = level

    @property
    def highest_id(self) -> int:
        return len(self._first)

    def level(self, subject: str | None) -> str:
        return self.levels.get(subject) or self.levels.get(None, "BACKWARD")

    def everything(self, *, deleted: bool = False) -> list[RegisteredVersion]:
        return [version for name in sorted(self._subjects) for version in self.history(name, deleted=deleted)]

    def history(self, subject: str, *, deleted: bool = False) -> list[RegisteredVersion]:
        """Oldest first, and empty for an unknown subject."""
        return [version for version in self._subjects.get(subject, ()) if deleted or not version.deleted]

    def versions(self, subject: str, *, deleted: bool = False) -> list[RegisteredVersion]:
        if versions := self.history(subject, deleted=deleted):
            return versions
        raise RestCode.NO_SUBJECT.error(f"Subject '{subject}' not found.")

    def version(self, subject: str, number: int, *, deleted: bool = False) -> RegisteredVersion:
        """Number -1 is the latest."""
        for version in reversed(self.versions(subject, deleted=deleted)):
            if number in (-1, version.number):
                return version
        raise RestCode.NO_VERSION.error(f"Version {number} not found.")

    def find(self, subject: str, guid: str, *, deleted: bool = False) -> RegisteredVersion | None:
        history = reversed(self.history(subject, deleted=deleted))
        return next((version for version in history if version.guid == guid), None)

    def uses(self, ref: int | str) -> list[RegisteredVersion]:
        """The versions, deleted ones too, with this id or GUID."""
        if uses := [one for one in self.everything(deleted=True) if ref in (one.id, one.guid)]:
            return uses
        raise RestCode.NO_SCHEMA.error(f"Schema {ref} not found")

    def referred(self, reference: SubjectReference, *, deleted: bool) -> RegisteredVersion:
        try:
            return self.version(reference.subject, reference.version, deleted=deleted)
        except RestError as fault:
            message = f"Invalid schema: reference {reference.name}: {fault}"
            raise RestCode.INVALID_SCHEMA.error(message) from None

    def dependencies(
        self, schema: SubmittedSchema, seen: set[tuple[str, int]]
    ) -> Iterator[tuple[str, SubmittedSchema]]:
        """Each once under each name, and after those that it needs."""
        for reference in schema.references or ():
            version = self.referred(reference, deleted=True)
            if (reference.name, version.id) not in seen:
                seen.add((reference.name, version.id))
                yield from self.dependencies(version.schema, seen)
                yield reference.name, version.schema

    def has(self, guid: str) -> bool:
        return guid in self._first

    def referrers(self, target: RegisteredVersion) -> list[int]:
        ids = {
            version.id
            for version in self.everything()
            for reference in version.schema.references or ()
            if (reference.subject, reference.version) == (target.subject, target.number)
        }
        return sorted(ids)

    def _register(self, change: SchemaRegistered) -> None:
        if self.find(change.subject, change.guid):
            return
        schema_id, schema = self._first.setdefault(change.guid, (len(self._first) + 1, change.schema))
        versions = self._subjects.setdefault(change.subject, [])
        number = versions[-1].number + 1 if versions else 1
        versions.append(RegisteredVersion(change.subject, number, schema_id, change.guid, schema))

    def _delete(self, change: VersionsDeleted) -> None:
        for version in self.history(change.subject, deleted=True):
            if version.number in change.versions:
                version.deleted = True
                if change.permanent:
                    self._subjects[change.subject].remove(version)
        if not self.history(change.subject):
            self.levels.pop(change.subject, None)


def _normal(node: Any, namespace: str = "") -> Any:
    """Full names throughout, and `"string"` for `{"type": "string"}`."""
    if isinstance(node, str):
        return node if node in _PRIMITIVES else _full_name(node, namespace)
    if isinstance(node, list):
        return [_normal(branch, namespace) for branch in node]
    if not isinstance(node, dict):
        return node
    if node.keys() == {"type"}:
        return _normal(node["type"], namespace)
    if node.get("type") in ("record", "error", "enum", "fixed"):
        return _normal_named(node, namespace)
    return node | {key: _normal(node[key], namespace) for key in ("items", "values") if key in node}


def _normal_named(node: dict[str, Any], namespace: str) -> dict[str, Any]:
    name = _full_name(str(node.get("name")), node.get("namespace", namespace))
    named = {**node, "name": name, "namespace": None}
    if isinstance(node.get("fields"), list):
        named["fields"] = [_normal_field(field, name.rpartition(".")[0]) for field in node["fields"]]
    return named


def _normal_field(field: Any, namespace: str) -> Any:
    return {**field, "type": _normal(field.get("type"), namespace)} if isinstance(field, dict) else field


def _full_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace and "." not in name else name
