"""Sending a file to a stream's raw topic."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from headrace.catalog.catalog import Catalog
from headrace.catalog.partitioner import HomePartitioner
from headrace.contracts.stream import Stream
from headrace.contracts.validation import JSON_HEADER
from headrace.kafka import headers as h
from headrace.kafka.clients import Sender
from headrace.kafka.records import record_bytes, usable_bytes
from headrace.ops.publish import FileOptions, read_rows
from headrace.ops.publish.source import chunks
from headrace.schemas.model.types import NO_DEFAULT


@dataclass
class PublishResult:
    topic: str
    sent: int = 0
    #: The lines of rows that are bigger than the topic takes, and so were not sent.
    too_big: list[int] = field(default_factory=list)


def publish(
    stream: Stream,
    catalog: Catalog,
    path: Path,
    options: FileOptions | None = None,
    *,
    producer: str = "headrace-publish",
    progress: Callable[[int], None] = lambda done: None,
    notice: Callable[[str], None] = lambda message: None,
) -> PublishResult:
    """Sends each row. An ambiguous file raises ConfigError, and sends nothing. See `read_rows`."""
    partitioner, fields = HomePartitioner(stream, catalog), stream.schema.root.fields
    required = [one.name for one in fields if one.default is NO_DEFAULT and not one.type.nullable]
    aliases = {alias: one.name for one in fields for alias in one.aliases}
    columns, options = stream.schema.columns, options or FileOptions()
    rows = read_rows(path, columns, options, progress, required=required, aliases=aliases, notice=notice)
    result, limit = PublishResult(partitioner.topic.name), partitioner.limit
    sent_by, version = (h.PRODUCER, producer.encode()), h.version_header(stream.major)
    settings = {"message.max.bytes": limit, "batch.size": min(1_000_000, limit // 2), "linger.ms": 100}
    room = usable_bytes(limit) - record_bytes(None, None, [JSON_HEADER, sent_by, (h.ORIGIN, b""), version])
    place = f"{path.name}, line ".encode(errors="replace")
    with Sender(catalog.cluster.env, settings) as sender:
        for chunk in chunks(rows):
            places, records = partitioner.assign([value for _, value in chunk]), []
            for (line, value), (key, partition) in zip(chunk, places, strict=True):
                origin = b"%b%d" % (place, line)
                if len(key or b"") + len(value) + len(origin) > room:
                    result.too_big.append(line)
                else:
                    headers = [JSON_HEADER, sent_by, (h.ORIGIN, origin), version]
                    records.append((partition, key, value, headers))
            sender.send_all(result.topic, records)
            result.sent += len(records)
    return result
