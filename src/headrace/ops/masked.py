"""A stream's personal fields, and the registry subject of its masked topic."""

from dataclasses import dataclass

from headrace.client.manifest import Manifest, Masked, digest_of
from headrace.contracts.personal import outermost
from headrace.contracts.stream import Stream
from headrace.errors import Refused
from headrace.schemas.avro import AvroSchema
from headrace.schemas.registry import Registry


def personal_fields(stream: Stream) -> list[str]:
    """Of all its versions."""
    return outermost({path for one in stream.versions for path in one.contract.personal})


def masked_topic(stream: Stream, prefix: str, since: int = 0) -> str | None:
    """`since` is that of an edition."""
    return f"{prefix}{stream.name}{f'.v{since}' if since else ''}.masked" if stream.mask else None


@dataclass(frozen=True)
class MaskedSubject:
    registry: Registry
    topic: str
    schema: AvroSchema
    personal: frozenset[str]

    @property
    def name(self) -> str:
        return f"{self.topic}-value"

    def lacks_schema(self, manifest: Manifest) -> bool:
        if self.name not in manifest.own_subjects and self.registry.latest(self.name):
            raise Refused(f"the subject {self.name} is not ours to alter; delete it, or rename the stream")
        return self.registry.find(self.name, self.schema) is None

    def newly_masked(self, applied: Masked | None) -> list[str]:
        """The fields that the topic is not known to have masked so far."""
        return outermost(self.personal - applied.personal) if applied else []

    def register(self) -> Masked:
        """A newly tagged field changes its type, and no compatibility level may hold that up."""
        if (schema_id := self.registry.find(self.name, self.schema)) is None:
            self.registry.accept_any(self.name)
            schema_id = self.registry.register(self.name, self.schema)
        return Masked(self.topic, schema_id, digest_of(self.schema), self.personal)
