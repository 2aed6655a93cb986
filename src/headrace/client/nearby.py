"""The recent records of a stream that lie near a position."""

import heapq
from collections.abc import Iterator
from datetime import timedelta
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np
import polars as pl
from confluent_kafka import Message

from headrace.client.catalog import Catalog
from headrace.client.display import Display
from headrace.client.headers import read_headers
from headrace.clock import now_ms
from headrace.contracts.pipeline import Geohash
from headrace.contracts.stream import Stream
from headrace.durations import milliseconds
from headrace.errors import ConfigError, Refused
from headrace.places import haversine
from headrace.scans import offset_of, partition_of
from headrace.schemas.canonical import field
from headrace.schemas.registry import Registry


def nearby(
    stream: Stream,
    catalog: Catalog,
    lat: float,
    lon: float,
    radius: float,
    *,
    since: timedelta | int = timedelta(hours=1),
    limit: int = 10,
    display: Display | None = None,
) -> list[dict[str, Any]]:
    """Validated records within `radius` metres, nearest first, with personal fields masked.

    `since` is how far back to look by the records' timestamps, or a time in milliseconds.
    """
    display = display or Display(stream)
    place = _place_of(display, lat, lon)
    manifest, cluster = catalog.reading(stream), catalog.cluster
    decoder = stream.decoder(manifest.schema_id, Registry(cluster.env.registry).schema, raw=False)
    start = since if isinstance(since, int) else max(0, now_ms() - milliseconds(since))
    nearest: list[dict[str, Any]] = []
    messages = _since(catalog, manifest.topics.validated, start)
    while chunk := list(islice(messages, 5_000)):
        decoded = decoder.decode([message.value() or b"" for message in chunk], read_headers(chunk)[0])
        lats, lons = decoded.frame.select(lat=field(place.lat), lon=field(place.lon)).cast(pl.Float64)
        metres = haversine(lat, lon, lats.to_numpy(), lons.to_numpy())
        rows = np.argsort(metres, kind="stable")[: min(limit, int((metres <= radius).sum()))]
        values = display.rows(decoded.frame[rows])
        found = map(_found, metres[rows].tolist(), (chunk[at] for at in decoded.rows[rows]), values)
        nearest = heapq.nsmallest(limit, [*nearest, *found], key=itemgetter("distance_m"))
    return nearest


def _place_of(display: Display, lat: float, lon: float) -> Geohash:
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
