"""Reading a stream's validated topic outside any consumer group, and the `tail` and `nearby` queries."""

import heapq
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from datetime import timedelta
from functools import cached_property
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
from headrace.kafka.records import Partition, message_batches, offset_of, partition_of
from headrace.kafka.scanner import Scanner
from headrace.ops.records.display import RecordDisplay
from headrace.schemas.decoder import DecodedBatch, Decoder
from headrace.schemas.model.keys import column_at
from headrace.schemas.registry import Registry


class ValidatedTopic:
    """The validated topic of one major version of a stream. Every method may raise Unreachable."""

    def __init__(self, stream: Stream, catalog: Catalog, registry: Registry | None = None) -> None:
        """Pass a `registry` that is at hand, since it caches schemas."""
        self.stream, self.cluster, self._registry = stream, catalog.cluster, registry
        self.manifest = catalog.version_manifest(stream)
        self.topic = self.cluster.topic(self.manifest.topics.validated)

    def spans(self, since: int = 0) -> dict[Partition, range]:
        """The offsets that it holds now; with `since`, from the first record stamped then or later."""
        partitions = self.topic.partitions
        return self.cluster.spans_since(partitions, since) if since else self.cluster.spans(partitions)

    def decode(self, messages: Sequence[Message]) -> DecodedBatch:
        return self.decoder.decode([one.value() or b"" for one in messages], h.read_headers(messages)[0])

    @cached_property
    def decoder(self) -> Decoder:
        registry = self._registry or Registry(self.cluster.env.registry)
        return self.stream.decoder(self.manifest.schema_id, registry.schema, raw=False)


def tail(
    stream: Stream,
    catalog: Catalog,
    count: int | None = 10,
    *,
    follow: bool = False,
    display: RecordDisplay | None = None,
) -> Iterator[dict[str, Any]]:
    """The last `count` committed records, or all with None; then, with `follow`, each new one for ever."""
    display, topic = display or RecordDisplay(stream), ValidatedTopic(stream, catalog)
    spans = topic.spans()
    with closing(Scanner(catalog.cluster.env)) as scanner:
        if count is None:
            yield from _shown(display, topic, scanner.read(spans))
        elif count:
            last = [message for messages in scanner.last(spans, count).values() for message in messages]
            yield from _shown(display, topic, sorted(last, key=Message.timestamp)[-count:])
        while follow:
            time.sleep(0.2)
            spans = {p: range(spans[p].stop, end) for p, end in catalog.cluster.ends(spans).items()}
            yield from _shown(display, topic, scanner.read(spans))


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
    place, topic = _position_fields(display, lat, lon), ValidatedTopic(stream, catalog)
    start = since if isinstance(since, int) else max(0, now_ms() - milliseconds(since))
    messages = (one for one in catalog.cluster.read(topic.spans(start)) if one.timestamp()[1] >= start)
    nearest: list[dict[str, Any]] = []
    for batch in message_batches(messages):
        decoded = topic.decode(batch)
        lats, lons = decoded.frame.select(lat=column_at(place.lat), lon=column_at(place.lon)).cast(pl.Float64)
        metres = haversine(lat, lon, lats.to_numpy(), lons.to_numpy())
        rows = np.argsort(metres, kind="stable")[: min(limit, int((metres <= radius).sum()))]
        nearest += [
            {"distance_m": metres.item(row), **_coordinates(batch[decoded.rows[row]]), "value": value}
            for row, value in zip(rows, display.rows(decoded.frame[rows]), strict=True)
        ]
        nearest = heapq.nsmallest(limit, nearest, key=itemgetter("distance_m"))
    return nearest


def _shown(
    display: RecordDisplay, topic: ValidatedTopic, messages: Iterable[Message]
) -> Iterator[dict[str, Any]]:
    for batch in message_batches(messages, 500):
        headers = h.read_headers(batch)[0]
        decoded = topic.decoder.decode([one.value() or b"" for one in batch], headers)
        values = display.rows_by_position(decoded)
        for at, message in enumerate(batch):
            ours = display.headers([pair for pair in headers[at] or () if pair[0].startswith(h.PREFIX)])
            shown = {"key": display.key(message.key()), "headers": ours, "value": values.get(at)}
            if message.value() is not None and at in decoded.violations:
                shown["unreadable"] = decoded.violations[at][0].message
            yield _coordinates(message) | shown


def _coordinates(message: Message) -> dict[str, Any]:
    partition = partition_of(message).number
    return {"partition": partition, "offset": offset_of(message), "timestamp": message.timestamp()[1]}


def _position_fields(display: RecordDisplay, lat: float, lon: float) -> Geohash:
    """Raises unless the stream may be searched around this point."""
    name, place = display.stream.name, display.stream.pipeline.geohash
    if place is None:
        raise ConfigError(f"{name} has no position: set `geohash` in its pipeline")
    if not (abs(lat) <= 90 and abs(lon) <= 180):
        raise ConfigError("a latitude lies between -90 and 90, and a longitude between -180 and 180")
    if {place.lat, place.lon} & display.personal:
        raise Refused(
            f"the positions of {name} are personal, and distances would give them away; pass --reveal"
        )
    return place
