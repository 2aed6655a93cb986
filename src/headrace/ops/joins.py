"""Applying a join, and saying how it stands."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from headrace.client.catalog import Catalog
from headrace.client.join_manifest import JoinManifest, JoinTopics, Shape
from headrace.client.join_sides import as_first_applied
from headrace.client.manifest import OLDEST, Move, Place, digest_of
from headrace.cluster import Topic
from headrace.contracts.join import Join
from headrace.contracts.stream import Stream
from headrace.errors import ConfigError, Refused
from headrace.ops import layout
from headrace.ops.editions import planned_editions
from headrace.ops.seek import move_of
from headrace.ops.status import standing
from headrace.pipelines.join.outbound import NEEDED_GRACE
from headrace.schemas.registry import Registry

_COUNTS = ("received", "joined", "late", "set_aside", "matches", "held")
#: Which of a stream's topics each of a join's is made like.
LIKE = {"matches": "validated", "late": "quarantine"}


class JoinSurvey:
    """A join's file beside what the environment has. Making one writes nothing."""

    def __init__(self, join: Join, catalog: Catalog, registry: Registry) -> None:
        self.name, current = join.name, join.sides
        self._catalog, self._registry = catalog, registry
        prefix = catalog.cluster.env.prefix

        def topic_of(side: Stream, major: int) -> str:
            return planned_editions(side, catalog.find(side.name), prefix)[major].validated

        topics = JoinTopics.of(join.name, prefix)
        sources = tuple(dict.fromkeys(topic_of(side, side.major) for side in join.sides))
        self._old = catalog.find_join(join.name)
        self._manifest = self._old or JoinManifest(
            join=join.name, shape=Shape.of(join), topics=topics, sources=sources
        )
        self._join = join = as_first_applied(join, self._manifest, topic_of)
        self._behind = {one.name for one, now in zip(join.sides, current, strict=True) if one is not now}
        found = catalog.cluster.topics(topics.by_role().values())
        self._missing = {role: name for role, name in topics.by_role().items() if name not in found}
        self._subject = f"{topics.matches}-value"
        exists = registry.latest(self._subject) is not None
        if self._old is None and (taken := [*found, *[self._subject] * exists]):
            raise ConfigError(
                f"{taken[0]} exists, and the catalog does not know it as this join's; rename the join"
            )
        self._lacking = not exists or registry.find(self._subject, join.schema) is None
        if self._lacking and exists and not registry.compatible(self._subject, join.schema):
            raise Refused(
                f"the registry finds the sides' new schemas incompatible with the subject {self._subject}"
            )

    def changes(self) -> Iterator[str]:
        yield from (f"create topic {name}" for name in self._missing.values())
        if self._lacking:
            yield f"register the schema of its matches under {self._subject}"

    def notes(self) -> Iterator[str]:
        for name in sorted(self._behind):
            yield (
                f"it reads the previous version of {name}, and gets nothing once that retires; before then, "
                "copy its file to a new name, apply, move its readers, and remove this one"
            )

    def carry_out(self) -> None:
        """After the streams that it reads."""
        self._catalog.swap(self._old, self._manifest)
        done = replace(
            self._with_topics(),
            schema_id=self._registry.register(self._subject, self._join.schema),
            schema_digest=digest_of(self._join.schema),
        )
        self._catalog.swap(self._manifest, done)

    def repairs(self) -> Iterator[str]:
        """What `repair` does. A side's topic that is missing is for that stream to make."""
        known = self._manifest.topic_ids
        yield from (f"create topic {name}" for name in self._missing.values() if name in known)
        for name, topic in self._catalog.cluster.topics(known).items():
            if topic.id != known[name]:
                yield f"take on topic {name}, which was deleted with all that it held and made again"

    def repair(self) -> None:
        self._catalog.swap(self._old, self._with_topics())

    def _with_topics(self) -> JoinManifest:
        """Makes those that are missing."""
        manifest, cluster, configs = self._manifest, self._catalog.cluster, layout.configs(0)
        wanted = [
            (name, manifest.partitions, configs[LIKE.get(role, role)]) for role, name in self._missing.items()
        ]
        cluster.ensure(wanted)
        topics = {
            name: cluster.topic(name) for name in (*manifest.topics.by_role().values(), *manifest.sources)
        }
        return replace(
            manifest,
            topic_ids={name: topic.id for name, topic in topics.items()},
            moves=manifest.moves + tuple(self._moves(topics)),
        )

    def _moves(self, topics: dict[str, Topic]) -> Iterator[Move]:
        manifest = self._manifest
        for topic in map(topics.__getitem__, (*manifest.sources, manifest.topics.inbox)):
            if topic.id != manifest.topic_ids.get(topic.name):
                yield move_of(
                    f"start of {topic.name}", [Place(*partition, OLDEST) for partition in topic.partitions]
                )


def join_status(catalog: Catalog, name: str) -> dict[str, Any]:
    """Ready for JSON."""
    totals, state = standing(catalog.cluster, catalog.get_join(name))
    return {
        **{count: totals.counts.get(count, 0) for count in _COUNTS},
        "health": state.pop("gate"),
        **state,
        "needed_grace_seconds": -(-totals.newest.get(NEEDED_GRACE, 0) // 1000),
        "streams": totals.by.get("stream", {}),
    }
