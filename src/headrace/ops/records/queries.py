"""Reading a stream's newest validated records.

The recent records of a stream that lie near a position.
"""

import heapq
import time
from collections.abc import Iterator
from contextlib import closing
from datetime import timedelta
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np
import polars as pl
from confluent_kafka import Message

from headrace.catalog.catalog import Catalog
from headrace.config.units import milliseconds
from headrace.contracts.pipeline import Geohash
from headrace.contracts.stream import Stream
from headrace.core.clock import now_ms
from headrace.core.errors import ConfigError, Refused
from headrace.core.geo import haversine
from headrace.kafka import headers as h
from headrace.kafka.headers import read_headers
from headrace.kafka.records import offset_of, partition_of
from headrace.kafka.scanner import Scanner
from headrace.ops.records.display import RecordDisplay
from headrace.schemas.decoder import Decoder
from headrace.schemas.model.keys import column_at
from headrace.schemas.registry import Registry


def tail(
    stream: Stream,
    catalog: Catalog,
    count: int | None = 10,
    *,
    follow: bool = False,
    display: RecordDisplay | None = None,
) -> Iterator[dict[str, Any]]:
    """The last `count` committed records, or all with None; then, with `follow`, each new one for ever."""
    display = display or RecordDisplay(stream)
    manifest, cluster = catalog.version_manifest(stream), catalog.cluster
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


def _shown(display: RecordDisplay, decoder: Decoder, messages: Iterator[Message]) -> Iterator[dict[str, Any]]:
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
                    [pair for pair in headers[position] or () if pair[0].startswith(h.PREFIX)]
                ),
                "value": values.get(position),
            }
            if message.value() is not None and position in decoded.violations:
                shown["unreadable"] = decoded.violations[position][0].message
            yield shown


def nearby(
    stream: Stream,
    catalog: Catalog,
    lat: float,
    lon: float,
    radius: float,
    *,
    since: timedelta | int = timedelta(hours=1),
    limit: int = 10,
    display: RecordDisplay | None = None,
) -> list[dict[str, Any]]:
    """Validated records within `radius` metres, nearest first, with personal fields masked.

    `since` is how far back to look by the records' timestamps, or a time in milliseconds.
    """
    display = display or RecordDisplay(stream)
    place = _place_of(display, lat, lon)
    manifest, cluster = catalog.version_manifest(stream), catalog.cluster
    decoder = stream.decoder(manifest.schema_id, Registry(cluster.env.registry).schema, raw=False)
    start = since if isinstance(since, int) else max(0, now_ms() - milliseconds(since))
    nearest: list[dict[str, Any]] = []
    messages = _since(catalog, manifest.topics.validated, start)
    while chunk := list(islice(messages, 5_000)):
        decoded = decoder.decode([message.value() or b"" for message in chunk], read_headers(chunk)[0])
        lats, lons = decoded.frame.select(lat=column_at(place.lat), lon=column_at(place.lon)).cast(pl.Float64)
        metres = haversine(lat, lon, lats.to_numpy(), lons.to_numpy())
        rows = np.argsort(metres, kind="stable")[: min(limit, int((metres <= radius).sum()))]
        values = display.rows(decoded.frame[rows])
        found = map(_found, metres[rows].tolist(), (chunk[at] for at in decoded.rows[rows]), values)
        nearest = heapq.nsmallest(limit, [*nearest, *found], key=itemgetter("distance_m"))
    return nearest


def _place_of(display: RecordDisplay, lat: float, lon: float) -> Geohash:
    stream = display.stream
    place = stream.pipeline.geohash
    if place is None:
        raise ConfigError(f"{stream.name} has no position: set `geohash` in its pipeline")
    if not (abs(lat) <= 90 and abs(lon) <= 180):
        raise ConfigError("a latitude lies between -90 and 90, and a longitude between -180 and 180")
    if {place.lat, place.lon} & display.personal:
        raise Refused(
            f"the positions of {stream.name} are personal, and distances would give them away; pass --reveal"
        )
    return place


def _since(catalog: Catalog, topic: str, start: int) -> Iterator[Message]:
    cluster = catalog.cluster
    firsts = cluster.offsets_at(cluster.topic(topic).partitions, start)
    spans = {partition: range(firsts[partition], end) for partition, end in cluster.ends(firsts).items()}
    return (message for message in cluster.read(spans) if message.timestamp()[1] >= start)


def _found(metres: float, message: Message, value: dict[str, Any]) -> dict[str, Any]:
    return {
        "distance_m": metres,
        "partition": partition_of(message).number,
        "offset": offset_of(message),
        "timestamp": message.timestamp()[1],
        "value": value,
    }
