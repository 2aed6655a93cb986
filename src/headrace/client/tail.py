"""Reading a stream's newest validated records."""

import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from confluent_kafka import Message

from headrace.client import headers as h
from headrace.client.catalog import Catalog
from headrace.client.display import Display
from headrace.contracts.stream import Stream
from headrace.scans import Scanner, offset_of, partition_of
from headrace.schemas.decoder import Decoder
from headrace.schemas.registry import Registry


def tail(
    stream: Stream,
    catalog: Catalog,
    count: int | None = 10,
    *,
    follow: bool = False,
    display: Display | None = None,
) -> Iterator[dict[str, Any]]:
    """The last `count` committed records, or all with None; then, with `follow`, each new one for ever."""
    display = display or Display(stream)
    manifest, cluster = catalog.reading(stream), catalog.cluster
    decoder = stream.decoder(manifest.schema_id, Registry(cluster.env.registry).schema, raw=False)
    spans = cluster.spans(cluster.topic(manifest.topics.validated).partitions)
    with closing(Scanner(cluster.env)) as scanner:
        if count is None:
            yield from _shown(display, decoder, scanner.read(spans))
        elif count:
            last = [message for messages in scanner.last(spans, count).values() for message in messages]
            yield from _shown(display, decoder, iter(sorted(last, key=Message.timestamp)[-count:]))
        while follow:
            time.sleep(0.2)
            spans = {p: range(spans[p].stop, end) for p, end in cluster.ends(spans).items()}
            yield from _shown(display, decoder, scanner.read(spans))


def _shown(display: Display, decoder: Decoder, messages: Iterator[Message]) -> Iterator[dict[str, Any]]:
    while chunk := list(islice(messages, 500)):
        headers, _ = h.read_headers(chunk)
        decoded = decoder.decode([message.value() or b"" for message in chunk], headers)
        values = dict(zip(decoded.rows.tolist(), display.rows(decoded.frame), strict=True))
        for position, message in enumerate(chunk):
            shown = {
                "partition": partition_of(message).number,
                "offset": offset_of(message),
                "timestamp": message.timestamp()[1],
                "key": display.key(message.key()),
                "headers": display.headers(
                    [pair for pair in headers[position] or () if pair[0].startswith(h.OURS)]
                ),
                "value": values.get(position),
            }
            if message.value() is not None and position in decoded.violations:
                shown["unreadable"] = decoded.violations[position][0].message
            yield shown
