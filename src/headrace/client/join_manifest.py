"""What `apply` fixed about a join, as the catalog keeps it."""

from typing import TYPE_CHECKING, Self

from msgspec import Struct

from headrace.client.manifest import VERSION, LoopTopics, Move, digest_of
from headrace.durations import milliseconds
from headrace.errors import ConfigError

if TYPE_CHECKING:
    from headrace.contracts.join import Join


class JoinTopics(LoopTopics, frozen=True):
    matches: str
    late: str

    @classmethod
    def of(cls, name: str, prefix: str) -> Self:
        return cls(**{role: f"{prefix}{name}.{role}" for role in cls.__struct_fields__})


class Shape(Struct, frozen=True):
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


class JoinManifest(Struct, frozen=True, kw_only=True):
    version: int = VERSION
    join: str
    shape: Shape
    topics: JoinTopics
    #: The validated topics that it reads.
    sources: tuple[str, ...]
    topic_ids: dict[str, str] = {}
    moves: tuple[Move, ...] = ()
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
        wanted = Shape.of(join)
        for part in Shape.__struct_fields__:
            if getattr(self.shape, part) != getattr(wanted, part):
                raise ConfigError(
                    f"{join.name}: the first apply fixed `{part}`, and the file now says otherwise. "
                    "Undo the change, or start a join under a new name"
                )

    def require_applied(self, join: "Join") -> None:
        self.require_fixed_parts(join)
        if self.schema_digest != digest_of(join.schema):
            raise ConfigError(f"{join.name}: the schema of a side has changed; run `headrace apply`")
