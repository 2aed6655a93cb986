"""Whether a schema is valid, and may follow others. Only Avro is judged; other types are kept as given."""

import warnings
from collections.abc import Iterator

import avro.schema
from avro.compatibility import ReaderWriterCompatibilityChecker, SchemaCompatibilityType
from avro.errors import AvroException
from avro.name import Names

from headrace.local.registry.model import (
    TYPES,
    RegisteredVersion,
    RegistryState,
    RestError,
    RestErrorCode,
    SubjectReference,
    SubmittedSchema,
)

LEVELS = ("NONE", *(way + reach for way in ("BACKWARD", "FORWARD", "FULL") for reach in ("", "_TRANSITIVE")))


def validate(catalog: RegistryState, schema: SubmittedSchema) -> None:
    if schema.kind not in TYPES:
        raise RestError(RestErrorCode.INVALID_SCHEMA, f"Invalid schema type {schema.kind}")
    if not schema.schema.strip():
        raise RestError(RestErrorCode.INVALID_SCHEMA, "Empty schema")
    for reference in schema.references or ():
        _referred(catalog, reference, deleted=False)
    if schema.kind == "AVRO":
        _parse(catalog, schema)


def versions_to_check(catalog: RegistryState, subject: str) -> list[RegisteredVersion]:
    """The versions that a new one must agree with."""
    history = catalog.history(subject)
    return history if catalog.level(subject).endswith("TRANSITIVE") else history[-1:]


def conflicts(
    catalog: RegistryState, schema: SubmittedSchema, versions: list[RegisteredVersion]
) -> list[str]:
    """Why `schema` may not follow `versions`, at their subject's level."""
    return [
        f"against version {version.number}: {reason}"
        for version in versions
        for reason in _conflicts(catalog, schema, version.schema, catalog.level(version.subject))
    ]


def _conflicts(
    catalog: RegistryState, new: SubmittedSchema, old: SubmittedSchema, level: str
) -> Iterator[str]:
    if level != "NONE" and new.kind != old.kind:
        yield f"the schema type changes from {old.kind} to {new.kind}"
    elif new.kind == "AVRO":
        if level.startswith(("BACKWARD", "FULL")):
            yield from _unreadable(_parse(catalog, new), _parse(catalog, old))
        if level.startswith(("FORWARD", "FULL")):
            yield from _unreadable(_parse(catalog, old), _parse(catalog, new))


def _unreadable(reader: avro.schema.Schema, writer: avro.schema.Schema) -> Iterator[str]:
    result = ReaderWriterCompatibilityChecker().get_compatibility(reader, writer)  # type: ignore[no-untyped-call]
    if result.compatibility is SchemaCompatibilityType.incompatible:
        kinds = sorted({kind.name for kind in result.incompatibilities})
        yield f"{', '.join(kinds)}: {'; '.join(sorted(result.messages))}"


def _parse(catalog: RegistryState, schema: SubmittedSchema) -> avro.schema.Schema:
    names = Names()
    try:
        with warnings.catch_warnings(action="ignore"):  # of logical types that this library lacks
            for referred in _dependencies(catalog, schema, set()):
                avro.schema.make_avsc_object(referred.json(), names)
            return avro.schema.make_avsc_object(schema.json(), names)
    except (AvroException, AttributeError, TypeError, ValueError, RecursionError) as error:
        raise RestError(RestErrorCode.INVALID_SCHEMA, f"Invalid schema: {error}") from None


def _dependencies(
    catalog: RegistryState, schema: SubmittedSchema, seen: set[int]
) -> Iterator[SubmittedSchema]:
    """Each once, and after those that it needs."""
    for reference in schema.references or ():
        version = _referred(catalog, reference, deleted=True)
        if version.id not in seen:
            seen.add(version.id)
            yield from _dependencies(catalog, version.schema, seen)
            yield version.schema


def _referred(catalog: RegistryState, reference: SubjectReference, *, deleted: bool) -> RegisteredVersion:
    try:
        return catalog.version(reference.subject, reference.version, deleted=deleted)
    except RestError as fault:
        raise RestError(
            RestErrorCode.INVALID_SCHEMA, f"Invalid schema: reference {reference.name}: {fault}"
        ) from None
