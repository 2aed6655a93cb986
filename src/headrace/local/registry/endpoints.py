"""Confluent's REST interface: one function a route, each returning what is sent as JSON."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import unquote

import msgspec
from starlette.datastructures import QueryParams

from headrace.local.registry.compatibility import conflicts, validate, versions_to_check
from headrace.local.registry.model import TYPES, RegisteredVersion, RegistryState, RestCode, SubmittedSchema
from headrace.local.registry.schema_types import is_serialized, spelt
from headrace.local.registry.subjects import SubjectStore

T = TypeVar("T")


@dataclass(frozen=True)
class RestCall:
    subjects: SubjectStore
    path: Mapping[str, str]
    query: QueryParams
    body: bytes

    @property
    def state(self) -> RegistryState:
        return self.subjects.state

    @property
    def subject(self) -> str:
        return self.path["subject"]

    def flag(self, name: str) -> bool:
        """Clients spell these `true` and `True`."""
        return self.query.get(name, "").lower() == "true"

    def sent(self, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(self.body, type=kind)
        except ValueError as error:
            misfit = isinstance(error, msgspec.ValidationError) and kind is SubmittedSchema
            raise (RestCode.INVALID_SCHEMA if misfit else RestCode.BAD_REQUEST).error(str(error)) from None

    def number(self) -> int:
        text = self.path["version"]
        if text in ("latest", "-1"):
            return -1
        if not _is_number(text) or int(text) == 0:
            message = f"The version '{text}' is neither a positive number nor 'latest'"
            raise RestCode.INVALID_VERSION.error(message)
        return int(text)

    def version(self) -> RegisteredVersion:
        return self.state.version(self.subject, self.number(), deleted=self.flag("deleted"))

    def uses(self) -> list[RegisteredVersion]:
        ref = self.path["ref"]
        return self.state.uses(int(ref) if _is_number(ref) else ref.lower())

    def schema_of(self, version: RegisteredVersion, sent: SubmittedSchema | None = None) -> SubmittedSchema:
        """In the spelling that was asked for, or sent: a client caches the answer for its deserializer."""
        serialized = self.query.get("format") == "serialized" or (sent is not None and is_serialized(sent))
        return spelt(self.state, version.schema, serialized=serialized)

    def listed(self, versions: list[RegisteredVersion]) -> list[RegisteredVersion]:
        if self.flag("deletedOnly") or self.flag("deleted_only"):
            return [version for version in versions if version.deleted]
        return [version for version in versions if self.flag("deleted") or not version.deleted]

    def page(self, items: list[T]) -> list[T]:
        offset, limit = self.query.get("offset", ""), self.query.get("limit", "")
        return items[int(offset) if _is_number(offset) else 0 :][: int(limit) if _is_number(limit) else None]


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 20


def _described(
    call: RestCall, version: RegisteredVersion, sent: SubmittedSchema | None = None
) -> dict[str, Any]:
    place = {"subject": version.subject, "version": version.number, "id": version.id, "guid": version.guid}
    return {**place, **call.schema_of(version, sent).fields()}


def _schema(call: RestCall) -> dict[str, Any]:
    version = call.uses()[0]
    highest = {"maxId": call.state.highest_id} if call.flag("fetchMaxId") else {}
    return {"id": version.id, "guid": version.guid, **call.schema_of(version).fields(), **highest}


def _names(call: RestCall, versions: list[RegisteredVersion]) -> list[str]:
    prefix = call.query.get("subjectPrefix", "")
    return call.page(sorted({use.subject for use in call.listed(versions) if use.subject.startswith(prefix)}))


def _subject_versions(call: RestCall) -> list[dict[str, Any]]:
    return call.page([{"subject": use.subject, "version": use.number} for use in call.listed(call.uses())])


def _numbers(call: RestCall) -> list[int]:
    listed = call.listed(call.state.history(call.subject, deleted=True))
    return call.page([version.number for version in listed or call.listed(call.state.versions(call.subject))])


def _look_up(call: RestCall) -> dict[str, Any]:
    schema = call.sent(SubmittedSchema)
    deleted, normalize = call.flag("deleted"), call.flag("normalize")
    return _described(
        call, call.subjects.look_up(call.subject, schema, deleted=deleted, normalize=normalize), schema
    )


def _register(call: RestCall) -> dict[str, Any]:
    schema = call.sent(SubmittedSchema)
    return _described(
        call, call.subjects.register(call.subject, schema, normalize=call.flag("normalize")), schema
    )


def _latest_with_metadata(call: RestCall) -> dict[str, Any]:
    """The stock Python client quotes each key and value twice."""
    wanted = list(zip(call.query.getlist("key"), call.query.getlist("value"), strict=False))
    for version in reversed(call.state.versions(call.subject, deleted=call.flag("deleted"))):
        stated = (version.schema.metadata or {}).get("properties")
        if isinstance(stated, dict) and all(
            (key, value) in stated.items() or (unquote(key), unquote(value)) in stated.items()
            for key, value in wanted
        ):
            return _described(call, version)
    raise RestCode.NO_SCHEMA.error("Schema not found")


def _compatibility(call: RestCall) -> dict[str, Any]:
    schema = call.sent(SubmittedSchema)
    validate(call.state, schema)
    if "version" not in call.path:
        versions = versions_to_check(call.state, call.subject)
    else:
        versions = call.state.history(call.subject)[-1:] if call.number() == -1 else [call.version()]
    reasons = conflicts(call.state, schema, versions)
    return {"is_compatible": not reasons, **({"messages": reasons} if call.flag("verbose") else {})}


def _level(call: RestCall) -> dict[str, str]:
    subject = call.path.get("subject")
    if subject is not None and subject not in call.state.levels and not call.flag("defaultToGlobal"):
        raise RestCode.NO_LEVEL.error(f"Subject '{subject}' has no compatibility level of its own")
    return {"compatibilityLevel": call.state.level(subject)}


def _set_level(call: RestCall) -> dict[str, str]:
    config = call.sent(dict[str, Any])
    level = str(config.get("compatibility") or config.get("compatibilityLevel")).upper()
    call.subjects.configure(call.path.get("subject"), level)
    return {"compatibility": level}


def _reset_level(call: RestCall) -> dict[str, str]:
    former = _level(call)
    call.subjects.configure(call.path.get("subject"), None)
    return former


ROUTES: Mapping[str, Callable[[RestCall], object]] = {
    "GET /": lambda call: {},
    "GET /contexts": lambda call: ["."],
    "GET /mode": lambda call: {"mode": "READWRITE"},
    "GET /schemas/types": lambda call: TYPES,
    "GET /schemas/ids/{ref}": _schema,
    "GET /schemas/guids/{ref}": _schema,
    "GET /schemas/ids/{ref}/schema": lambda call: call.schema_of(call.uses()[0]).schema.encode(),
    "GET /schemas/ids/{ref}/subjects": lambda call: _names(call, call.uses()),
    "GET /schemas/ids/{ref}/versions": _subject_versions,
    "GET /subjects": lambda call: _names(call, call.state.everything(deleted=True)),
    "POST /subjects/{subject}": _look_up,
    "DELETE /subjects/{subject}": lambda call: call.subjects.delete_subject(
        call.subject, permanent=call.flag("permanent")
    ),
    "GET /subjects/{subject}/versions": _numbers,
    "POST /subjects/{subject}/versions": _register,
    "GET /subjects/{subject}/metadata": _latest_with_metadata,
    "GET /subjects/{subject}/versions/{version}": lambda call: _described(call, call.version()),
    "DELETE /subjects/{subject}/versions/{version}": lambda call: call.subjects.delete_version(
        call.subject, call.number(), permanent=call.flag("permanent")
    ),
    "GET /subjects/{subject}/versions/{version}/schema": lambda call: call.schema_of(
        call.version()
    ).schema.encode(),
    "GET /subjects/{subject}/versions/{version}/referencedby": lambda call: call.page(
        call.state.referrers(call.version())
    ),
    "POST /compatibility/subjects/{subject}/versions": _compatibility,
    "POST /compatibility/subjects/{subject}/versions/{version}": _compatibility,
    "GET /config": _level,
    "PUT /config": _set_level,
    "DELETE /config": _reset_level,
    "GET /config/{subject}": _level,
    "PUT /config/{subject}": _set_level,
    "DELETE /config/{subject}": _reset_level,
}
