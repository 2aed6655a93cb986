"""What only an environment can say: its registry's verdict, and who reads a stream. Writes nothing."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from headrace.client.catalog import Catalog
from headrace.client.manifest import Topics
from headrace.contracts.stream import Stream
from headrace.errors import Refused
from headrace.ops.check.report import Remark
from headrace.schemas.registry import Registry


def live_remarks(stream: Stream, catalog: Catalog, registry: Registry) -> Iterator[Remark]:
    env, manifest = catalog.cluster.env, catalog.find(stream.name)
    topics, applied = Topics.of(stream, env.prefix), manifest.editions if manifest else {}
    # A new major version is expected not to fit, and `apply` makes room for it.
    if not stream.previous or stream.major in applied:
        yield from _verdict(stream, registry, f"{topics.raw}-value", env.name)
    for version in stream.versions:
        if edition := applied.get(version.major):
            yield from _undeclared(version, catalog, edition.validated)
        elif version is stream.versions[-1]:
            yield from _undeclared(version, catalog, topics.validated)


def _verdict(stream: Stream, registry: Registry, subject: str, env: str) -> Iterator[Remark]:
    try:
        fits = registry.find(subject, stream.schema) is not None or registry.compatible(
            subject, stream.schema
        )
    except Refused:
        fits = False
    if not fits:
        message = f"the registry of {env} finds the schema incompatible with the subject {subject}"
        fix = "make the change compatible, or make it a new major version"
        yield Remark(stream.pipeline.schema_file, 1, "error", "registry", message, fix, breaks=("producers",))


def _undeclared(stream: Stream, catalog: Catalog, name: str) -> Iterator[Remark]:
    cluster, prefix = catalog.cluster, catalog.cluster.env.prefix
    known = ["headrace.*", *(group for one in stream.contract.consumers for group in one.groups)]
    place, topic = stream.contract.source["customProperties"].place, cluster.topics([name]).get(name)
    for group in sorted(cluster.readers(topic)) if topic else ():
        if not any(fnmatchcase(spelt, one) for one in known for spelt in (group, group.removeprefix(prefix))):
            message = f"the consumer group {group} reads {name}, and nobody has declared it"
            yield Remark(place.file, place.line, "warning", "consumer", message, "add it to consumers")
