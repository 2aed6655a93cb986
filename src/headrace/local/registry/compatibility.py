"""Whether a schema is valid, and may follow others. Only Avro is judged; other types are kept as given."""

import warnings
from collections.abc import Iterator

import avro.schema
from avro.compatibility import ReaderWriterCompatibilityChecker, SchemaCompatibilityType
from avro.errors import AvroException
from avro.name import Names

from headrace.local.registry.catalog import Catalog, Version
from headrace.local.registry.faults import Code, Fault
from headrace.local.registry.schema import TYPES, Reference, Schema

LEVELS = ("NONE", *(way + reach for way in ("BACKWARD", "FORWARD", "FULL") for reach in ("", "_TRANSITIVE")))


def validate(catalog: Catalog, schema: Schema) -> None:
    if schema.kind not in TYPES:
        raise Fault(Code.INVALID_SCHEMA, f"Invalid schema type {schema.kind}")
    if not schema.schema.strip():
        raise Fault(Code.INVALID_SCHEMA, "Empty schema")
    for reference in schema.references or ():
        _referred(catalog, reference, deleted=False)
    if schema.kind == "AVRO":
        _parse(catalog, schema)


def rivals(catalog: Catalog, subject: str) -> list[Version]:
    """The versions that a new one must agree with."""
    history = catalog.history(subject)
    return history if catalog.level(subject).endswith("TRANSITIVE") else history[-1:]


def conflicts(catalog: Catalog, schema: Schema, versions: list[Version]) -> list[str]:
    """Why `schema` may not follow `versions`, at their subject's level."""
    return [
        f"against version {version.number}: {reason}"
        for version in versions
        for reason in _conflicts(catalog, schema, version.schema, catalog.level(version.subject))
    ]


def _conflicts(catalog: Catalog, new: Schema, old: Schema, level: str) -> Iterator[str]:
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


def _parse(catalog: Catalog, schema: Schema) -> avro.schema.Schema:
    names = Names()
    try:
        with warnings.catch_warnings(action="ignore"):  # of logical types that this library lacks
            for referred in _dependencies(catalog, schema, set()):
                avro.schema.make_avsc_object(referred.json(), names)
            return avro.schema.make_avsc_object(schema.json(), names)
    except (AvroException, AttributeError, TypeError, ValueError, RecursionError) as error:
        raise Fault(Code.INVALID_SCHEMA, f"Invalid schema: {error}") from None


def _dependencies(catalog: Catalog, schema: Schema, seen: set[int]) -> Iterator[Schema]:
    """Each once, and after those that it needs."""
    for reference in schema.references or ():
        version = _referred(catalog, reference, deleted=True)
        if version.id not in seen:
            seen.add(version.id)
            yield from _dependencies(catalog, version.schema, seen)
            yield version.schema


def _referred(catalog: Catalog, reference: Reference, *, deleted: bool) -> Version:
    try:
        return catalog.version(reference.subject, reference.version, deleted=deleted)
    except Fault as fault:
        raise Fault(Code.INVALID_SCHEMA, f"Invalid schema: reference {reference.name}: {fault}") from None
