"""A join reads the topics that it first read, and so keeps the versions that its sides had then."""

from collections.abc import Callable
from dataclasses import replace

from headrace.client.join_manifest import JoinManifest
from headrace.contracts.join import Join
from headrace.contracts.stream import Stream
from headrace.errors import ConfigError


def as_first_applied(join: Join, manifest: JoinManifest, topic_of: Callable[[Stream, int], str]) -> Join:
    """`topic_of` gives the validated topic of a stream's major version."""

    def version(side: Stream) -> Stream:
        for one in side.versions:
            if (
                topic_of(side, one.major) in manifest.sources
                and one.pipeline.geohash
                and one.pipeline.event_time
            ):
                return one
        raise ConfigError(
            f"{join.name} reads a major version of {side.name} that its pipeline no longer has, or whose "
            "position or time it no longer names. Start a join under a new name, and remove this one"
        )

    manifest.require_fixed_parts(join)
    return replace(join, sides=(version(join.sides[0]), version(join.sides[1])))
