"""Reading a stream's newest validated records."""

import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from confluent_kafka import Message

from headrace.client import headers as h
from headrace.client.catalog import Catalog
from headrace.client.display import MASK, plain_rows
from headrace.contracts.stream import Stream
from headrace.scans import Scanner, offset_of, partition_of
from headrace.schemas.decoder import Decoder
from headrace.schemas.registry import Registry


def tail(
    stream: Stream, catalog: Catalog, count: int | None = 10, *, follow: bool = False
) -> Iterator[dict[str, Any]]:
    """The last `count` committed records, or all with None; then, with `follow`, each new one for ever."""
    manifest, cluster = catalog.get(stream.name), catalog.cluster
    decoder = stream.decoder(manifest.schema_id, Registry(cluster.env.registry).schema, raw=False)
    spans = cluster.spans(cluster.topic(manifest.topics.validated).partitions)
    with closing(Scanner(cluster.env)) as scanner:
        if count is None:
            yield from _shown(stream, decoder, scanner.read(spans))
        elif count:
            last = [message for messages in scanner.last(spans, count).values() for message in messages]
            yield from _shown(stream, decoder, iter(sorted(last, key=Message.timestamp)[-count:]))
        while follow:
            time.sleep(0.2)
            spans = {p: range(spans[p].stop, end) for p, end in cluster.ends(spans).items()}
            yield from _shown(stream, decoder, scanner.read(spans))


def _shown(stream: Stream, decoder: Decoder, messages: Iterator[Message]) -> Iterator[dict[str, Any]]:
    while chunk := list(islice(messages, 500)):
        headers: list[Any] = [message.headers() for message in chunk]
        decoded = decoder.decode([message.value() or b"" for message in chunk], headers)
        values = dict(
            zip(decoded.rows.tolist(), plain_rows(decoded.frame, stream.contract.personal), strict=True)
        )
        for position, message in enumerate(chunk):
            shown = {
                "partition": partition_of(message).number,
                "offset": offset_of(message),
                "timestamp": message.timestamp()[1],
                "key": _key(stream, message.key()),
                "headers": _our_headers(stream, headers[position]),
                "value": values.get(position),
            }
            if message.value() is not None and position in decoded.violations:
                shown["unreadable"] = decoded.violations[position][0].message
            yield shown


def _key(stream: Stream, key: bytes | None) -> str | None:
    """A key can be anything, so where a record has personal fields it may be one of them."""
    if key is None:
        return None
    return MASK if stream.contract.personal else key.decode(errors="backslashreplace")


def _our_headers(stream: Stream, headers: h.Headers | None) -> dict[str, str | None]:
    ours = {name: h.text_of(headers, name) for name, _ in headers or () if name.startswith(h.OURS)}
    place = stream.pipeline.geohash
    if place and h.GEOHASH in ours and {place.lat, place.lon} & stream.contract.personal:
        ours[h.GEOHASH] = MASK
    return ours
