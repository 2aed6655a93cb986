"""Sending a file to a stream's raw topic."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from headrace.client import headers as h
from headrace.client.catalog import Catalog
from headrace.client.files import FileOptions, Row, read_rows
from headrace.client.inlet import JSON, Inlet
from headrace.client.sending import Sender
from headrace.client.sizes import record_bytes, room
from headrace.contracts.stream import Stream
from headrace.schemas.types import NO_DEFAULT

_MOST_ROWS, _MOST_BYTES = 2_000, 4 * 2**20


@dataclass
class Published:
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
) -> Published:
    """Sends each row as JSON, for the gate to judge. An ambiguous file raises ConfigError, and sends nothing.

    `progress` hears the work done so far, out of twice the file's size in bytes.
    """
    inlet = Inlet(stream, catalog)
    needed = [
        one.name for one in stream.schema.root.fields if one.default is NO_DEFAULT and not one.type.nullable
    ]
    aliases = {alias: one.name for one in stream.schema.root.fields for alias in one.aliases}
    columns, options = stream.schema.columns, options or FileOptions()
    rows = read_rows(path, columns, options, progress, required=needed, aliases=aliases, notice=notice)
    published, version = Published(inlet.topic.name), h.version_header(stream.major)
    settings = {"message.max.bytes": inlet.limit, "batch.size": min(1_000_000, inlet.limit // 2)}
    with Sender(catalog.cluster.env, settings) as sender:
        for chunk in _chunks(rows):
            for row, (key, partition) in zip(chunk, inlet.address([row.value for row in chunk]), strict=True):
                origin = f"{path.name}, line {row.line}".encode(errors="replace")
                headers: h.Headers = [JSON, (h.PRODUCER, producer.encode()), (h.ORIGIN, origin), version]
                if record_bytes(key, row.value, headers) > room(inlet.limit):
                    published.too_big.append(row.line)
                else:
                    sender.send(inlet.topic.name, partition, key, row.value, headers)
                    published.sent += 1
    return published


def _chunks(rows: Iterator[Row]) -> Iterator[list[Row]]:
    for first in rows:
        chunk, size = [], 0
        for row in chain([first], rows):
            chunk.append(row)
            size += len(row.value)
            if len(chunk) == _MOST_ROWS or size > _MOST_BYTES:
                break
        yield chunk
