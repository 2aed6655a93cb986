"""The registry subjects that a stream needs."""

from dataclasses import dataclass

from headrace.client.manifest import Manifest
from headrace.contracts.stream import Stream
from headrace.errors import ConfigError, Refused
from headrace.schemas.registry import Registry
from headrace.schemas.resolution import resolver
from headrace.schemas.types import Misfit
from headrace.schemas.violation import UnknownSchema

_KINDS = {"PROTOBUF": "Protobuf", "JSON": "JSON Schema"}


@dataclass(frozen=True)
class Subjects:
    stream: Stream
    registry: Registry
    validated: str
    own: frozenset[str]
    #: Those of `own` that lack the stream's schema.
    lacking: tuple[str, ...]

    def register(self) -> int:
        """Gives the id under which JSON records leave as Avro."""
        for subject in self.lacking:
            if subject == self.validated:
                # It collects whatever versions producers use, in any order; the raw subject guards evolution.
                self.registry.accept_any(subject)
            self.registry.register(subject, self.stream.schema)
        return self.registry.find(self.validated, self.stream.schema) or 0


def survey_subjects(stream: Stream, registry: Registry, manifest: Manifest) -> Subjects:
    """Writes nothing. A subject is ours if we made it; one for someone else's raw topic is theirs to make."""
    topics, schema = manifest.topics, stream.schema
    raw, validated = f"{topics.raw}-value", f"{topics.validated}-value"
    existing = _avro_subjects(registry, raw, validated, schema.name, f"{topics.raw}-{schema.name}")
    if raw in existing and raw not in manifest.own_subjects and stream.pipeline.input == "avro":
        _require_readable(stream, registry, raw)
    wanted = [raw, validated] if topics.raw in manifest.own_topics else [validated]
    own = manifest.own_subjects | (set(wanted) - existing)
    lacking = [
        subject for subject in wanted if subject not in existing or registry.find(subject, schema) is None
    ]
    if validated in lacking and validated not in own:
        raise Refused(
            f"the subject {validated} is not ours to alter, and lacks {stream.pipeline.schema_file}; "
            "register it there"
        )
    if raw in lacking and raw in own and raw in existing and not registry.compatible(raw, schema):
        raise Refused(f"the registry finds {stream.pipeline.schema_file} incompatible with the subject {raw}")
    return Subjects(stream, registry, validated, own, tuple(subject for subject in lacking if subject in own))


def _require_readable(stream: Stream, registry: Registry, subject: str) -> None:
    """Or every record that its producers write would be quarantined."""
    try:
        if latest := registry.latest(subject):
            resolver(registry.schema(latest.id).root, stream.schema.root)
    except (Misfit, UnknownSchema) as error:
        where = f"the field {error.path} " if isinstance(error, Misfit) and error.path else ""
        raise Refused(
            f"{stream.pipeline.schema_file} cannot read the latest schema of the subject {subject}: "
            f"{where}{error}"
        ) from None


def _avro_subjects(registry: Registry, *subjects: str) -> set[str]:
    latest = {subject: found for subject in subjects if (found := registry.latest(subject))}
    for subject, found in latest.items():
        if found.kind != "AVRO":
            kind = _KINDS.get(found.kind, found.kind)
            raise ConfigError(f"the subject {subject} is {kind}, which is not supported yet; only Avro is")
    return set(latest)
