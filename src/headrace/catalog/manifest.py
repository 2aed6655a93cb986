"""Manifests: what `apply` fixed about a stream or a join. Field names are stored, so they cannot change."""

import dataclasses
import secrets
from collections.abc import Callable
from datetime import date
from typing import TYPE_CHECKING, NamedTuple, Self

import xxhash
from msgspec import Struct, field
from msgspec.structs import replace

from headrace.config.units import milliseconds
from headrace.core.clock import now_ms
from headrace.core.errors import ConfigError
from headrace.core.stored import StoredJson

if TYPE_CHECKING:
    from headrace.contracts.join import Join
    from headrace.contracts.stream import Stream
    from headrace.schemas.format import RecordSchema

#: As the offset in an OffsetMove: the oldest record that the partition holds when the gate first reads it.
OLDEST = -2

#: A worker validates no batch with a manifest that it read longer ago than this.
MANIFEST_MAX_AGE_SECONDS = 1.0

#: A key of a join's `LedgerTotals.newest`: the grace, in milliseconds, under which no record was late.
NEEDED_GRACE = "needed_grace"


class ProcessorTopics(Struct, frozen=True, kw_only=True):
    """The internal topics of a stream processor, whether it runs a gate or a join."""

    inbox: str
    journal: str
    ledger: str

    @property
    def internal(self) -> tuple[str, str, str]:
        return self.inbox, self.journal, self.ledger

    def by_role(self) -> dict[str, str]:
        return {role: getattr(self, role) for role in self.__struct_fields__}


class StreamTopics(ProcessorTopics, frozen=True):
    raw: str
    validated: str
    quarantine: str
    open: str

    @classmethod
    def of(cls, stream: "Stream", prefix: str, since: int = 0) -> Self:
        """`since` is that of a MajorVersionOutput."""
        named = stream.pipeline.topics.model_dump(exclude_none=True)
        named |= {"validated": f"{prefix}{stream.name}.v{since}.validated"} if since else {}
        return cls(**{one: named.get(one, f"{prefix}{stream.name}.{one}") for one in cls.__struct_fields__})


class StreamKeys(Struct, frozen=True):
    """What decides a record's partition and identity. `encoding` is the version of the home key's rules."""

    #: The home key's fields. Empty where the Kafka key is the home key.
    partitioned: tuple[str, ...]
    primary: tuple[str, ...]
    encoding: int = 1
    keeps_state: bool = False
    #: No file names the home, so the gate checks that Kafka keys are made from the records.
    infers_home: bool = False
    #: When `home` was set for a stream that had inferred it until then; else 0.
    inferred_until: int = 0

    @classmethod
    def of(cls, stream: "Stream") -> Self:
        """For a stream that has not been applied."""
        primary = stream.contract.primary_key
        infers = bool(primary) and not (stream.pipeline.home or stream.home)
        return cls(stream.home, primary, keeps_state=stream.keeps_state, infers_home=infers)

    def updated(self, stream: "Stream") -> Self:
        """The keys after the stream's current files are applied over these."""
        keys, explicit = self.of(stream), stream.pipeline.home
        if keys.keeps_state and not self.keeps_state:
            return keys
        if not explicit and self.partitioned == stream.contract.partitioned:
            keys = replace(keys, partitioned=self.partitioned)  # Even a date: the state is keyed by it.
        return replace(
            keys,
            infers_home=self.infers_home and keys.infers_home,
            inferred_until=now_ms() if self.infers_home and explicit else self.inferred_until,
        )


class TopicLimits(Struct, frozen=True):
    """The sizes, timestamps and keys that the output topics accept."""

    validated_bytes: int = 0
    inbox_bytes: int = 0
    quarantine_bytes: int = 0
    ahead_ms: int = 0
    behind_ms: int = 0
    needs_key: bool = False


class MaskedTopic(Struct, frozen=True):
    topic: str
    schema_id: int
    schema_digest: str
    #: The paths that it masks. Empty where that was not recorded.
    personal: frozenset[str] = frozenset()


class MajorVersionOutput(Struct, frozen=True):
    """The output topics of one major version. One applied with no `previous` keeps its predecessor's."""

    #: The major version that began its topics; 0 for the stream's first.
    since: int
    validated: str
    schema_id: int = 0
    schema_digest: str = ""
    masked: MaskedTopic | None = None
    #: Of every schema that was applied as this version.
    schema_ids: frozenset[int] = frozenset()
    #: From when its topics hold every record, if they began later than the stream.
    began: int = 0


class RetiringVersion(Struct, frozen=True):
    major: int
    retires: date


class TopicOffset(NamedTuple):
    topic: str
    partition: int
    offset: int


class OffsetMove(Struct, frozen=True):
    """A seek: the processor is to read on from these offsets. The first move is where the stream began."""

    time: int
    by: str
    reason: str
    places: tuple[TopicOffset, ...]


class Manifest(StoredJson, frozen=True, kw_only=True):
    stream: str
    partitions: int
    topics: StreamTopics
    keys: StreamKeys
    #: Recorded before they are created, so that an interrupted `apply` still knows them as its own.
    own_topics: frozenset[str] = frozenset()
    own_subjects: frozenset[str] = frozenset()
    topic_ids: dict[str, str] = field(default_factory=dict)
    moves: tuple[OffsetMove, ...] = ()
    schema_id: int = 0
    schema_digest: str = ""
    limits: TopicLimits = TopicLimits()
    masked: MaskedTopic | None = None
    #: By major version, all that were applied. The validated topic, schema and mask above are `major`'s.
    editions: dict[int, MajorVersionOutput] = field(default_factory=dict)
    major: int = 0
    previous: RetiringVersion | None = None
    #: While `apply` has the raw subject's compatibility check turned off, the level to put back.
    raw_level: str | None = None
    #: The contract's, for those of the raw, validated and masked topics that are ours.
    retention_ms: int | None = None
    #: Without that, how long our raw topic keeps a record once it has been read. None is for ever.
    read_retention_ms: int | None = None
    #: Goes into the hashes that Redis holds, so that no one who reads Redis can try values against them.
    secret: str = field(default_factory=lambda: secrets.token_hex(16))

    @property
    def applied(self) -> bool:
        """False until the first `apply` has finished."""
        return bool(self.moves)

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.topics.raw,)

    @property
    def group(self) -> str:
        return f"headrace.{self.stream}"

    @property
    def since(self) -> int:
        return self.editions[self.major].since if self.editions else 0

    @property
    def began(self) -> int:
        """From when the validated topic holds every accepted record."""
        return max(self.moves[0].time, self.editions[self.major].began if self.editions else 0)

    @property
    def has_migrated(self) -> bool:
        """Whether it has, or once had, two major versions at once."""
        return any(output.since for output in self.editions.values())

    @property
    def served(self) -> set[str]:
        """The validated topics that the gate must write."""
        old = [self.editions[self.previous.major].validated] if self.previous else []
        return {self.topics.validated, *old}

    def at(self, major: int) -> Self:
        """This manifest with the validated topic, schema and mask of a major version that was applied."""
        output = self.editions[major]
        return replace(
            self,
            major=major,
            topics=replace(self.topics, validated=output.validated),
            schema_id=output.schema_id,
            schema_digest=output.schema_digest,
            masked=output.masked,
        )

    def of(self, stream: "Stream") -> Self:
        """As `at`, for the stream's major version. Raises ConfigError if that has no topic yet."""
        if stream.major in self.editions:
            return self.at(stream.major)
        if stream.previous:
            raise ConfigError(f"{stream.name}: version {stream.major} is new; run `headrace apply`")
        return self

    def require_fixed_parts(self, stream: "Stream", prefix: str) -> None:
        """Raises ConfigError if the stream's files change what cannot change."""
        keys = self.keys.updated(stream)
        first = next((self.at(major) for major, one in self.editions.items() if not one.since), self)
        for what, applied, wanted in (
            ("partitions", self.partitions, stream.pipeline.partitions or self.partitions),
            ("topics", first.topics.by_role(), StreamTopics.of(stream, prefix).by_role()),
            ("primary key", self.keys.primary or keys.primary, keys.primary),
        ):
            if applied != wanted:
                raise ConfigError(
                    f"{stream.name}: the first apply fixed the {what} as {_show(applied)}, and the files now "
                    f"say {_show(wanted)}. Undo the change, or start a stream under a new name"
                )
        # Whether a stream that infers its home may take this one is for `require_usable_home` to say.
        replaces_inferred = self.keys.infers_home and stream.pipeline.home
        if self.keys.keeps_state and self.keys.partitioned != keys.partitioned and not replaces_inferred:
            raise home_is_fixed(stream, self.keys.partitioned)

    def require_applied(self, stream: "Stream", prefix: str) -> None:
        """Raises ConfigError if the stream's files differ from what was applied."""
        self.require_fixed_parts(stream, prefix)
        other_keys = self.of(stream).major == self.major and self.keys != self.keys.updated(stream)
        for version in stream.versions:
            own, mask = self.of(version), version.mask
            if own.schema_digest != digest_of(version.schema) or other_keys:
                raise ConfigError(f"{stream.name}: its schema or keys have changed; run `headrace apply`")
            if (own.masked and own.masked.schema_digest) != (mask and digest_of(mask.schema)):
                raise ConfigError(f"{stream.name}: what it masks has changed; run `headrace apply`")


def home_is_fixed(stream: "Stream", applied: tuple[str, ...]) -> ConfigError:
    was, now = (", ".join(fields) or "the Kafka key" for fields in (applied, stream.home))
    what = "home" if stream.pipeline.home else "partitioned field"
    return ConfigError(
        f"{stream.name}: the first apply fixed the {what} as {was}, and the files now say {now}. Its state "
        f"is kept by that home, so set `home: {f'[{was}]' if applied else 'key'}` in the pipeline, "
        "or start a stream under a new name"
    )


def retiring_version(stream: "Stream") -> RetiringVersion | None:
    old, settings = stream.previous, stream.pipeline.previous
    return RetiringVersion(old.major, settings.retires) if old and settings else None


def digest_of(schema: "RecordSchema") -> str:
    return xxhash.xxh3_128_hexdigest(schema.text.encode())


def _show(value: object) -> str:
    if isinstance(value, dict):
        value = tuple(value.values())[:3]
    return (", ".join(value) or "none") if isinstance(value, tuple) else str(value)


class JoinTopics(ProcessorTopics, frozen=True):
    matches: str
    late: str

    @classmethod
    def of(cls, name: str, prefix: str) -> Self:
        return cls(**{role: f"{prefix}{name}.{role}" for role in cls.__struct_fields__})


class JoinShape(Struct, frozen=True):
    """What decides where a record is kept, and for how long."""

    left: str
    right: str
    radius: float
    within: int
    partitions: int

    @classmethod
    def of(cls, join: "Join") -> Self:
        near = join.pipeline.join
        return cls(near.left, near.right, near.radius, milliseconds(near.within), join.pipeline.partitions)


class JoinManifest(StoredJson, frozen=True, kw_only=True):
    join: str
    shape: JoinShape
    topics: JoinTopics
    #: The validated topics that it reads.
    sources: tuple[str, ...]
    topic_ids: dict[str, str] = field(default_factory=dict)
    moves: tuple[OffsetMove, ...] = ()
    schema_id: int = 0
    schema_digest: str = ""

    @property
    def applied(self) -> bool:
        return bool(self.moves)

    @property
    def partitions(self) -> int:
        return self.shape.partitions

    @property
    def group(self) -> str:
        return f"headrace.{self.join}"

    def require_fixed_parts(self, join: "Join") -> None:
        wanted = JoinShape.of(join)
        for part in JoinShape.__struct_fields__:
            if getattr(self.shape, part) != getattr(wanted, part):
                raise ConfigError(
                    f"{join.name}: the first apply fixed `{part}`, and the file now says otherwise. "
                    "Undo the change, or start a join under a new name"
                )

    def require_applied(self, join: "Join") -> None:
        self.require_fixed_parts(join)
        if self.schema_digest != digest_of(join.schema):
            raise ConfigError(f"{join.name}: the schema of a side has changed; run `headrace apply`")


def as_first_applied(join: "Join", applied: JoinManifest, topic_of: Callable[["Stream", int], str]) -> "Join":
    """The join with the major versions that its sides had when it was first applied, whose topics it reads.

    `topic_of` gives the validated topic of a stream's major version. Raises ConfigError.
    """

    def version(side: "Stream") -> "Stream":
        for one in side.versions:
            is_read = topic_of(side, one.major) in applied.sources
            if is_read and one.pipeline.geohash and one.pipeline.event_time:
                return one
        raise ConfigError(
            f"{join.name} reads a major version of {side.name} that its pipeline no longer has, or whose "
            "position or time it no longer names. Start a join under a new name by renaming its file in "
            f"pipelines/, and move the readers of {applied.topics.matches} to the new join's topic. To "
            "run both for a while, put `previous` back and copy the file instead"
        )

    applied.require_fixed_parts(join)
    return dataclasses.replace(join, sides=(version(join.sides[0]), version(join.sides[1])))
