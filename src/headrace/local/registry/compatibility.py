"""Whether a schema is valid, and compatible with others. Only Avro is checked; others are just stored."""

import warnings
from collections.abc import Iterator

import avro.schema
from avro.compatibility import ReaderWriterCompatibilityChecker, SchemaCompatibilityType
from avro.errors import AvroException
from avro.name import Names

from headrace.local.registry import model
from headrace.local.registry.model import RegisteredVersion, RegistryState, RestCode, SubmittedSchema

LEVELS = ("NONE", *(way + reach for way in ("BACKWARD", "FORWARD", "FULL") for reach in ("", "_TRANSITIVE")))


def validate(state: RegistryState, schema: SubmittedSchema) -> None:
    if schema.kind not in model.TYPES:
        raise RestCode.INVALID_SCHEMA.error(f"Invalid schema type {schema.kind}")
    if not schema.schema.strip():
        raise RestCode.INVALID_SCHEMA.error("Empty schema")
    for reference in schema.references or ():
        _referred(state, reference, deleted=False)
    if schema.kind == "AVRO":
        _parse(state, schema)


def versions_to_check(state: RegistryState, subject: str) -> list[RegisteredVersion]:
    """The versions that a new one must be compatible with."""
    history = state.history(subject)
    return history if state.level(subject).endswith("TRANSITIVE") else history[-1:]


def conflicts(state: RegistryState, schema: SubmittedSchema, versions: list[RegisteredVersion]) -> list[str]:
    """Why `schema` may not follow `versions`, at their subject's level."""
    return [
        f"against version {version.number}: {reason}"
        for version in versions
        for reason in _conflicts(state, schema, version.schema, state.level(version.subject))
    ]


def _conflicts(state: RegistryState, new: SubmittedSchema, old: SubmittedSchema, level: str) -> Iterator[str]:
    if level != "NONE" and new.kind != old.kind:
        yield f"the schema type changes from {old.kind} to {new.kind}"
    elif new.kind == "AVRO":
        if level.startswith(("BACKWARD", "FULL")):
            yield from _unreadable(_parse(state, new), _parse(state, old))
        if level.startswith(("FORWARD", "FULL")):
            yield from _unreadable(_parse(state, old), _parse(state, new))


def _unreadable(reader: avro.schema.Schema, writer: avro.schema.Schema) -> Iterator[str]:
    result = ReaderWriterCompatibilityChecker().get_compatibility(reader, writer)  # type: ignore[no-untyped-call]
    if result.compatibility is SchemaCompatibilityType.incompatible:
        kinds = sorted({kind.name for kind in result.incompatibilities})
        yield f"{', '.join(kinds)}: {'; '.join(sorted(result.messages))}"


def _parse(state: RegistryState, schema: SubmittedSchema) -> avro.schema.Schema:
    names = Names()
    try:
        with warnings.catch_warnings(action="ignore"):  # of logical types that this library lacks
            for referred in _dependencies(state, schema, set()):
                avro.schema.make_avsc_object(referred.json(), names)
            return avro.schema.make_avsc_object(schema.json(), names)
    except (AvroException, AttributeError, TypeError, ValueError, RecursionError) as error:
        raise RestCode.INVALID_SCHEMA.error(f"Invalid schema: {error}") from None


def _dependencies(state: RegistryState, schema: SubmittedSchema, seen: set[int]) -> Iterator[SubmittedSchema]:
    """Each once, and after those that it needs."""
    for reference in schema.references or ():
        version = _referred(state, reference, deleted=True)
        if version.id not in seen:
            seen.add(version.id)
            yield from _dependencies(state, version.schema, seen)
            yield version.schema


def _referred(state: RegistryState, reference: model.SubjectReference, *, deleted: bool) -> RegisteredVersion:
    try:
        return state.version(reference.subject, reference.version, deleted=deleted)
    except model.RestError as fault:
        raise RestCode.INVALID_SCHEMA.error(f"Invalid schema: reference {reference.name}: {fault}") from None
