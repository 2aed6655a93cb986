"""Which topics each major version of a stream has, once its files are applied."""

from collections.abc import Iterator

from msgspec.structs import replace

from headrace.client.manifest import Edition, Manifest, Topics
from headrace.contracts.stream import Stream
from headrace.errors import ConfigError


def planned_editions(stream: Stream, applied: Manifest | None, prefix: str) -> dict[int, Edition]:
    """A major version gets topics of its own only when it comes beside a previous one."""
    editions, oldest = dict(applied.editions if applied else {}), stream.versions[-1]
    if not (applied and editions):
        editions[oldest.major] = Edition(0, Topics.of(stream, prefix).validated)
    elif not stream.previous:
        editions.setdefault(stream.major, editions[applied.major])
    elif oldest.major not in editions:
        raise ConfigError(
            f"{stream.name}: `previous` names version {oldest.major}, and version {applied.major} is "
            f"applied. Apply version {oldest.major} first, or name version {applied.major} there"
        )
    if stream.previous:
        own = Edition(stream.major, Topics.of(stream, prefix, stream.major).validated)
        if editions.setdefault(stream.major, own).validated == editions[oldest.major].validated:
            raise ConfigError(
                f"{stream.name}: version {stream.major} was applied with no `previous`, and so took over the "
                f"topic of version {oldest.major}. Migrate to a later major version instead"
            )
    return editions


def with_editions(manifest: Manifest, stream: Stream, editions: dict[int, Edition]) -> Manifest:
    return replace(manifest, editions=editions).at(stream.major)


def edition_notes(stream: Stream, applied: Manifest, planned: Manifest) -> Iterator[str]:
    served = {planned.of(one).topics.validated for one in stream.versions}
    for topic in sorted(applied.served - served):
        yield f"{topic} gets no more records, and keeps those that it has"
    for topic in sorted(served - applied.served):
        yield f"{topic} gets records from now on, and none that were judged before"
        yield "workers that run other files stop judging this stream until they are restarted"
