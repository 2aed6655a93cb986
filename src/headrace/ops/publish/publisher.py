"""Sending a file to a stream's raw topic."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from headrace.catalog.catalog import Catalog
from headrace.catalog.partitioner import JSON_HEADER, HomePartitioner
from headrace.contracts.stream import Stream
from headrace.kafka import headers as h
from headrace.kafka.records import record_bytes, usable_bytes
from headrace.kafka.sender import Sender
from headrace.ops.publish import FileOptions, FileRow, read_rows
from headrace.schemas.model.types import NO_DEFAULT

_MOST_ROWS, _MOST_BYTES = 2_000, 4 * 2**20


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
    """Sends each row as JSON, for the gate to judge. An ambiguous file raises ConfigError, and sends nothing.

    `progress` hears the work done so far, out of twice the file's size in bytes.
    """
    partitioner = HomePartitioner(stream, catalog)
    needed = [
        one.name for one in stream.schema.root.fields if one.default is NO_DEFAULT and not one.type.nullable
    ]
    aliases = {alias: one.name for one in stream.schema.root.fields for alias in one.aliases}
    columns, options = stream.schema.columns, options or FileOptions()
    rows = read_rows(path, columns, options, progress, required=needed, aliases=aliases, notice=notice)
    published, version = PublishResult(partitioner.topic.name), h.version_header(stream.major)
    settings = {"message.max.bytes": partitioner.limit, "batch.size": min(1_000_000, partitioner.limit // 2)}
    with Sender(catalog.cluster.env, settings) as sender:
        for chunk in _chunks(rows):
            for row, (key, partition) in zip(
                chunk, partitioner.address([row.value for row in chunk]), strict=True
            ):
                origin = f"{path.name}, line {row.line}".encode(errors="replace")
                headers: h.Headers = [
                    JSON_HEADER,
                    (h.PRODUCER, producer.encode()),
                    (h.ORIGIN, origin),
                    version,
                ]
                if record_bytes(key, row.value, headers) > usable_bytes(partitioner.limit):
                    published.too_big.append(row.line)
                else:
                    sender.send(partitioner.topic.name, partition, key, row.value, headers)
                    published.sent += 1
    return published


def _chunks(rows: Iterator[FileRow]) -> Iterator[list[FileRow]]:
    for first in rows:
        chunk, size = [], 0
        for row in chain([first], rows):
            chunk.append(row)
            size += len(row.value)
            if len(chunk) == _MOST_ROWS or size > _MOST_BYTES:
                break
        yield chunk
