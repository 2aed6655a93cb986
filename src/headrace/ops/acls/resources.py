"""A workspace's topics, groups and transactional ids, by kind. From its files alone: rights come first."""

from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from headrace.client import rejections
from headrace.client.join_manifest import JoinTopics
from headrace.client.manifest import Topics
from headrace.client.workspace import Workspace
from headrace.connectors.folder import load_connectors
from headrace.contracts.stream import Stream
from headrace.ops.masked import masked_topic

#: Nothing is ever written under it. See ops/doctor/transactions.py.
PROBE_ID = "headrace.doctor"
SHARED_TOPICS = ("catalog", "audit", "health", "monitor", "acks")
#: The files do not say which earlier major version began the topic that a stream writes.
_MAJORS_BACK = 10
_WRITTEN = ("validated", "masked", "quarantine")


class Resource(NamedTuple):
    #: As kafka-acls names it.
    type: Literal["topic", "group", "transactional-id"]
    name: str
    pattern: Literal["literal", "prefixed"] = "literal"


Kinds = Iterator[tuple[str, Resource]]


def resources(workspace: Workspace, prefix: str, names: Collection[str] = (), *, ahead: bool = True) -> Kinds:
    """With `names`, only of those streams and joins, and what all share.

    With `ahead`, also the topics of each next major version, so that a migration finds its rights there.
    """
    yield from ((kind, Resource("topic", f"{prefix}headrace.{kind}")) for kind in SHARED_TOPICS)
    yield "reader-group", Resource("group", f"{prefix}headrace.reader")
    yield "monitor-group", Resource("group", f"{prefix}headrace-monitor")
    yield "every-group", Resource("group", "*")
    yield "audit-id", Resource("transactional-id", f"{prefix}headrace.audit")
    yield "probe-id", Resource("transactional-id", prefix + PROBE_ID)
    every = workspace.streams()
    kinds = {one.name: list(_of_stream(one, prefix, ahead)) for one in every}
    written = {topic for own in kinds.values() for kind, topic in own if kind in _WRITTEN}
    streams = {one.name: one for one in every if not names or one.name in names}
    for name, stream in streams.items():
        yield from kinds[name]
        # What one stream writes and another reads is no producer's to write.
        if (raw := Resource("topic", Topics.of(stream, prefix).raw)) not in written:
            yield "open-raw", raw
    for name in workspace.join_names():
        if not names or name in names:
            yield from _of_loop(name, JoinTopics.of(name, prefix).by_role(), prefix)
    for name, connector in load_connectors(workspace).items():
        if connector.stream in streams:
            yield "fed-raw", Resource("topic", Topics.of(streams[connector.stream], prefix).raw)
            yield "cursor", Resource("topic", f"{prefix}headrace.cursor.{name}")
            yield from _group_and_id("connector", f"{prefix}headrace-connector.{name}")


def _of_stream(stream: Stream, prefix: str, ahead: bool) -> Kinds:
    topics = Topics.of(stream, prefix)
    yield from _of_loop(stream.name, topics.by_role(), prefix)
    if not stream.pipeline.topics.raw:
        yield "own-raw", Resource("topic", topics.raw)
    for since in {0, *range(max(0, stream.major - _MAJORS_BACK), stream.major + 1 + ahead)}:
        yield "validated", Resource("topic", Topics.of(stream, prefix, since).validated)
        for masked in filter(None, (masked_topic(one, prefix, since) for one in stream.versions)):
            yield "masked", Resource("topic", masked)
    yield "rejections", Resource("topic", rejections.topic_of(prefix, stream.name))
    yield "monitor-id", Resource("transactional-id", f"{prefix}headrace.monitor.{stream.name}")
    yield from _group_and_id("erase", f"{prefix}headrace.{stream.name}:erase")


def _of_loop(name: str, topics: dict[str, str], prefix: str) -> Kinds:
    yield from ((kind, Resource("topic", topic)) for kind, topic in topics.items())
    yield "loop-group", Resource("group", f"{prefix}headrace.{name}")
    yield "loop-id", Resource("transactional-id", f"{prefix}headrace.{name}.", "prefixed")


def _group_and_id(kind: str, name: str) -> Kinds:
    yield f"{kind}-group", Resource("group", name)
    yield f"{kind}-id", Resource("transactional-id", name)
