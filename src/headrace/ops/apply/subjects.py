"""The registry subjects of a stream's raw, validated and masked topics."""

from collections.abc import Iterator
from dataclasses import dataclass

from headrace.catalog.manifest import Manifest, MaskedTopic, digest_of
from headrace.contracts.odcs.personal import outermost
from headrace.contracts.stream import Stream
from headrace.core.errors import ConfigError, Refused
from headrace.schemas.format import RecordSchema
from headrace.schemas.model.resolution import resolver
from headrace.schemas.model.types import FieldError
from headrace.schemas.model.violations import UnknownSchema
from headrace.schemas.registry import Registry
from headrace.schemas.supported import format_in_registry, format_names

_KINDS = {"PROTOBUF": "Protobuf", "JSON": "JSON Schema"}


class SubjectsPlan:
    """Creating one writes nothing. Only subjects that `apply` created are ours, and ever altered."""

    def __init__(self, stream: Stream, registry: Registry, manifest: Manifest) -> None:
        self._stream, self._registry, self._manifest = stream, registry, manifest
        self._raw = f"{manifest.topics.raw}-value"
        self.own = manifest.own_subjects
        #: Each of `own` that lacks a version's schema, the older version first.
        self.lacking: list[tuple[str, Stream]] = []
        #: The major versions whose schemas the raw subject takes only with its check turned off.
        self._forced: set[int] = set()
        #: By major version: the id of its JSON and converted records. Complete after `register`.
        self.ids: dict[int, int] = {}
        for version in reversed(stream.versions):
            self._plan(version)
        #: The raw subject's level, if `register` must put it back. Store it before that is called.
        self.raw_level = manifest.raw_level
        if self._forced and self.raw_level is None:
            self.raw_level = registry.level(self._raw)

    def notes(self) -> Iterator[str]:
        stream, raw = self._stream, self._raw
        if stream.previous and raw not in self.own and self._registry.find(raw, stream.schema) is None:
            yield (
                f"the subject {raw} is not ours, and lacks {stream.pipeline.schema_file}. If it refuses "
                "that, have its owner set its compatibility to NONE, register it and set the level back; "
                "or let new producers use another subject"
            )

    def register(self) -> None:
        try:
            for subject, version in self.lacking:
                # A validated subject collects whatever producers use, in any order; raw guards evolution.
                if subject != self._raw or version.major in self._forced:
                    self._registry.accept_any(subject)
                schema_id = self._registry.register(subject, version.schema)
                if subject != self._raw:
                    self.ids[version.major] = schema_id
        finally:
            if self.raw_level is not None:
                self._registry.set_level(self._raw, self.raw_level)

    def _plan(self, version: Stream) -> None:
        registry, topic, schema = self._registry, self._manifest.topics.raw, version.schema
        raw, validated = self._raw, f"{self._manifest.of(version).topics.validated}-value"
        existing = _existing_subjects(registry, raw, validated, schema.name, f"{topic}-{schema.name}")
        if raw in existing and raw not in self.own and version.pipeline.input != "json":
            self._require_readable()
        wanted = [raw, validated] if topic in self._manifest.own_topics else [validated]
        self.own |= set(wanted) - existing
        ids = {one: registry.find(one, schema) if one in existing else None for one in wanted}
        lacking = [one for one in wanted if ids[one] is None]
        if (schema_id := ids[validated]) is not None:
            self.ids[version.major] = schema_id
        if validated in lacking and validated not in self.own:
            raise Refused(
                f"the subject {validated} is not ours to alter, and lacks {version.pipeline.schema_file}; "
                "register it there"
            )
        if raw in lacking and raw in self.own:
            self._check_evolution(version, raw in existing)
        self.lacking += [(subject, version) for subject in lacking if subject in self.own]

    def _check_evolution(self, version: Stream, exists: bool) -> None:
        """The registry cannot check several major versions in a subject: each must read its own last."""
        last, file = self._manifest.editions[version.major], version.pipeline.schema_file
        if version.previous and not last.schema_digest:
            self._forced.add(version.major)
        elif last.schema_digest and self._manifest.has_migrated:
            if why := self._unreadable(last.schema_id, version):
                raise Refused(f"{file} cannot read the last schema of version {version.major}: {why}")
            self._forced.add(version.major)
        elif exists and not self._registry.compatible(self._raw, version.schema):
            raise Refused(
                f"the registry finds {file} incompatible with the subject {self._raw}; "
                "a breaking change needs a new major version, with the old one under `previous`"
            )

    def _require_readable(self) -> None:
        """Otherwise every record that the raw subject's producers write would be quarantined."""
        if latest := self._registry.latest(self._raw):
            reasons = [self._unreadable(latest.id, version) for version in self._stream.versions]
            if all(reasons):
                raise Refused(
                    f"{self._stream.pipeline.schema_file} cannot read the latest schema of the subject "
                    f"{self._raw}: {reasons[0]}"
                )

    def _unreadable(self, schema_id: int, version: Stream) -> str | None:
        try:
            resolver(self._registry.schema(schema_id).root, version.schema.root)
        except FieldError as error:
            return f"the field {error.path} {error}" if error.path else str(error)
        except UnknownSchema as error:
            return str(error)
        return None


def _existing_subjects(registry: Registry, *subjects: str) -> set[str]:
    latest = {subject: found for subject in subjects if (found := registry.latest(subject))}
    for subject, found in latest.items():
        if not format_in_registry(found.kind):
            kind, known = _KINDS.get(found.kind, found.kind), format_names()
            raise ConfigError(f"the subject {subject} is {kind}, which is not supported yet; only {known} is")
    return set(latest)


@dataclass(frozen=True)
class MaskedSubject:
    registry: Registry
    topic: str
    schema: RecordSchema
    personal: frozenset[str]

    @property
    def name(self) -> str:
        return f"{self.topic}-value"

    def lacks_schema(self, manifest: Manifest) -> bool:
        if self.name not in manifest.own_subjects and self.registry.latest(self.name):
            raise Refused(f"the subject {self.name} is not ours to alter; delete it, or rename the stream")
        return self.registry.find(self.name, self.schema) is None

    def newly_masked(self, applied: MaskedTopic | None) -> list[str]:
        """The fields that the topic is not known to have masked so far."""
        return outermost(self.personal - applied.personal) if applied else []

    def register(self) -> MaskedTopic:
        """A newly tagged field changes its type, and no compatibility level may hold that up."""
        if (schema_id := self.registry.find(self.name, self.schema)) is None:
            self.registry.accept_any(self.name)
            schema_id = self.registry.register(self.name, self.schema)
        return MaskedTopic(self.topic, schema_id, digest_of(self.schema), self.personal)
