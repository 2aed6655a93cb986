"""Whether a schema is valid, and compatible with others."""

from collections.abc import Iterator

from headrace.local.registry import model
from headrace.local.registry.model import RegisteredVersion, RegistryState, RestCode, SubmittedSchema
from headrace.local.registry.schema_types import parse, parse_stored, unreadable

LEVELS = ("NONE", *(way + reach for way in ("BACKWARD", "FORWARD", "FULL") for reach in ("", "_TRANSITIVE")))


def validate(state: RegistryState, schema: SubmittedSchema) -> None:
    if schema.kind not in model.TYPES:
        raise RestCode.INVALID_SCHEMA.error(f"Invalid schema type {schema.kind}")
    if not schema.schema.strip():
        raise RestCode.INVALID_SCHEMA.error("Empty schema")
    for reference in schema.references or ():
        state.referred(reference, deleted=False)
    parse(state, schema)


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
    if level == "NONE":
        return
    if new.kind != old.kind:
        yield f"the schema type changes from {old.kind} to {new.kind}"
    elif (earlier := parse_stored(state, old)) is not None:
        if level.startswith(("BACKWARD", "FULL")):
            yield from unreadable(new.kind, parse(state, new), earlier)
        if level.startswith(("FORWARD", "FULL")):
            yield from unreadable(new.kind, earlier, parse(state, new))
