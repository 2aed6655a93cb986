"""`nearby`: a stream's recent validated records, ranked by their distance from a position."""

import heapq
from collections.abc import Iterable
from datetime import timedelta
from operator import itemgetter
from typing import Any

import numpy as np
import polars as pl
from confluent_kafka import Message

from headrace.catalog.catalog import Catalog
from headrace.catalog.validated import ValidatedTopic, decode_present, location_of
from headrace.config.units import milliseconds
from headrace.contracts.display import RecordDisplay
from headrace.contracts.home_key import key_of
from headrace.contracts.pipeline import Geohash
from headrace.contracts.stream import Stream
from headrace.core.clock import now_ms
from headrace.core.errors import ConfigError, Refused
from headrace.core.geo import haversine
from headrace.kafka import headers as h
from headrace.kafka.records import message_batches
from headrace.schemas.model.keys import column_at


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
    Of a table it gives each row as it is now.
    """
    display = display or RecordDisplay(stream)
    place, topic = _position_fields(display, lat, lon), ValidatedTopic(stream, catalog)
    start = since if isinstance(since, int) else max(0, now_ms() - milliseconds(since))
    read = catalog.cluster.read(spans := topic.spans(start))
    if topic.manifest.table or stream.pipeline.is_table:
        current = _current_rows(topic, catalog.cluster.read(spans))
        read = (one for one in read if (one.partition(), one.offset()) in current)
    messages = (one for one in read if one.timestamp()[1] >= start and one.value() is not None)
    nearest: list[dict[str, Any]] = []
    for batch in message_batches(messages):
        for own, part in zip(stream.types, topic.decode(batch).types, strict=True):
            if not own.pipeline.geohash:
                continue
            lats, lons = part.frame.select(lat=column_at(place.lat), lon=column_at(place.lon)).cast(
                pl.Float64
            )
            metres = haversine(lat, lon, lats.to_numpy(), lons.to_numpy())
            rows = np.argsort(metres, kind="stable")[: min(limit, int((metres <= radius).sum()))]
            named = {"type": own.type_name} if own.is_member else {}
            nearest += [
                {
                    "distance_m": metres.item(row),
                    **location_of(batch[part.rows[row]]),
                    **named,
                    "value": value,
                }
                for row, value in zip(rows, display.rows(part.frame[rows]), strict=True)
            ]
        nearest = heapq.nsmallest(limit, nearest, key=itemgetter("distance_m"))
    return nearest


def _current_rows(topic: ValidatedTopic, messages: Iterable[Message]) -> set[tuple[Any, Any]]:
    """The partition and offset of each row's last record, unless a truncate has followed it."""
    last, truncates, key = dict[Any, Any](), [], topic.stream.contract.primary_key
    for batch in message_batches(messages):
        keys = list(map(Message.key, batch))
        events: Iterable[Any] = ((at, name, None, None, None) for at, name in enumerate(keys))
        if topic.stream.pipeline.cdc:
            decoded = decode_present(
                topic.decoder, [one.value() for one in batch], h.read_headers(batch)[0], keys=keys
            )
            assert decoded.changes is not None
            names = key_of(decoded.columns(key), key) if key else map(keys.__getitem__, decoded.rows)
            events = zip(
                decoded.rows.tolist(), names, *decoded.changes["kind", "position", "time"], strict=True
            )
        for at, name, kind, position, time in events:
            place = batch[at].partition(), batch[at].offset()
            last[place if name is None else name] = place, position, time
            truncates += [(position, time)] * (kind == "truncate")

    def is_gone(position: int | None, time: int | None) -> bool:
        return any(
            position < end if position and end else (time or 0) < (then or 0) for end, then in truncates
        )

    return {place for place, position, time in last.values() if not is_gone(position, time)}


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
