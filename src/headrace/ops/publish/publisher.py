"""Sending a file to a stream's raw topic."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from headrace.catalog.catalog import Catalog
from headrace.catalog.partitioner import HomePartitioner
from headrace.contracts.stream import Stream
from headrace.contracts.validation import JSON_HEADER
from headrace.kafka import headers as h
from headrace.kafka.clients import Sender
from headrace.kafka.records import record_bytes, usable_bytes
from headrace.ops.publish import FileOptions, FileRow, read_rows
from headrace.schemas.model.types import NO_DEFAULT

_CHUNK_ROWS, _CHUNK_BYTES = 2_000, 4 * 2**20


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
    settings = {"message.max.bytes": limit, "batch.size": min(1_000_000, limit // 2)}
    with Sender(catalog.cluster.env, settings) as sender:
        for chunk in _chunks(rows):
            places = partitioner.assign([row.value for row in chunk])
            for (line, value), (key, partition) in zip(chunk, places, strict=True):
                origin = f"{path.name}, line {line}".encode(errors="replace")
                headers: h.Headers = [JSON_HEADER, sent_by, (h.ORIGIN, origin), version]
                if record_bytes(key, value, headers) > usable_bytes(limit):
                    result.too_big.append(line)
                else:
                    sender.send(result.topic, partition, key, value, headers)
                    result.sent += 1
    return result


def _chunks(rows: Iterator[FileRow]) -> Iterator[list[FileRow]]:
    for first in rows:
        chunk, size = [], 0
        for row in chain([first], rows):
            chunk.append(row)
            size += len(row.value)
            if len(chunk) == _CHUNK_ROWS or size > _CHUNK_BYTES:
                break
        yield chunk
