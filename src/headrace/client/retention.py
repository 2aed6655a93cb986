"""Retention of a validated topic, by when its records were written.

Kafka would go by their timestamps, which are their producers': it would delete an old record before anyone
had read it, and keep one from the future for ever. So workers note where the topic ends from time to time,
and delete up to the newest mark that is old enough.
"""

import msgspec

from headrace.client.catalog import Catalog
from headrace.client.manifest import Manifest
from headrace.cluster import Topic
from headrace.formats import load_json

VERSION = 1
_MARKS = 50


class Mark(msgspec.Struct, frozen=True):
    """What lies below `ends` was written before `time`, and what was written after it lies above."""

    time: int
    #: By partition.
    ends: tuple[int, ...]


class _Marks(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    topic_id: str
    marks: tuple[Mark, ...]


def marks_of(catalog: Catalog, topic: Topic) -> tuple[Mark, ...]:
    """Oldest first."""
    record = catalog.record(_key(topic))
    stored = load_json(record, _Marks, VERSION, f"{_key(topic)} in {catalog.topic}") if record else None
    return stored.marks if stored and stored.topic_id == topic.id else ()


def expire(catalog: Catalog, manifest: Manifest, now: int) -> None:
    """Any worker may call it at any time: a mark that is lost in a race only delays a deletion."""
    if manifest.retention_ms is not None:
        names = {manifest.topics.validated, *(one.validated for one in manifest.editions.values())}
        for topic in catalog.cluster.topics(names & manifest.own_topics).values():
            _trim(catalog, topic, manifest.retention_ms, now)


def _trim(catalog: Catalog, topic: Topic, retention: int, now: int) -> None:
    cluster, marks = catalog.cluster, marks_of(catalog, topic)
    if old := [mark for mark in marks if mark.time <= now - retention]:
        cluster.trim(dict(zip(topic.partitions, old[-1].ends, strict=False)))
        marks = marks[len(old) - 1 :]
    if not marks or now - marks[-1].time >= retention / _MARKS:
        ends = cluster.ends(topic.partitions)
        mark = Mark(now, tuple(ends[partition] for partition in topic.partitions))
        catalog.write(_key(topic), _Marks(topic_id=topic.id, marks=(*marks, mark)))


def _key(topic: Topic) -> str:
    return f"marks/{topic.name}"
