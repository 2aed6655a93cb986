"""A city of 15 by 15 km, with four orders and four drivers' positions a second."""

import struct
from typing import NamedTuple

import numpy as np

from headrace.catalog.catalog import Catalog
from headrace.kafka.clients import Sender
from headrace.schemas.avro.encoding import sized, varint
from headrace.schemas.envelope import frame

_EVERY_MS = 250
_START_MS = 1_700_000_000_000
_WITHIN_MS, _RADIUS, _EARTH = 120_000, 500, 6_371_008.8
_NOTE = sized(b"Leave it with the neighbour on the second floor if nobody answers.")


class Side(NamedTuple):
    lats: np.ndarray
    lons: np.ndarray


def side(count: int, seed: int) -> Side:
    chance = np.random.default_rng(seed)
    return Side(chance.uniform(40.68, 40.815, count), chance.uniform(-74.05, -73.872, count))


def send(catalog: Catalog, stream: str, places: Side, *, astray: bool = False) -> None:
    """`astray` spreads the records over the partitions whatever their keys."""
    manifest = catalog.get(stream)
    prefix = frame(manifest.schema_id, b"")
    with Sender(catalog.cluster.env) as sender:
        for number, place in enumerate(zip(places.lats.tolist(), places.lons.tolist(), strict=True)):
            key, time = b"%032x" % number, varint(_START_MS + number * _EVERY_MS)
            partition = number % manifest.partitions if astray else -1
            sender.send(
                manifest.topics.raw,
                partition,
                key,
                prefix + sized(key) + _NOTE + time + struct.pack("<dd", *place),
            )


def distances(left: Side, right: Side) -> np.ndarray:
    """Of every pair, by trying each record against all that are near it in time."""
    found, count, reach = [], len(left.lats), _WITHIN_MS // _EVERY_MS
    for shift in range(-reach, reach + 1):
        ours, theirs = (
            slice(max(0, -shift), count - max(0, shift)),
            slice(max(0, shift), count - max(0, -shift)),
        )
        close = np.flatnonzero(np.abs(left.lats[ours] - right.lats[theirs]) < 0.005)
        a, b = (
            _vectors(one.lats[part][close], one.lons[part][close])
            for one, part in ((left, ours), (right, theirs))
        )
        metres = 2 * _EARTH * np.arcsin(np.linalg.norm(a - b, axis=0) / 2)
        found.append(metres[metres <= _RADIUS])
    return np.concatenate(found)


def _vectors(lats: np.ndarray, lons: np.ndarray) -> np.ndarray:
    lats, lons = np.radians(lats), np.radians(lons)
    return np.array([np.cos(lats) * np.cos(lons), np.cos(lats) * np.sin(lons), np.sin(lats)])
