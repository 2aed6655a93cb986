"""What the slots of a join send one another through the inbox: records in bulk, and news of their clocks.

Stage: turn a side's validated records into points, and set aside those that cannot be joined.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from headrace.contracts.stream import Stream
from headrace.core.stored import require_version
from headrace.kafka.records import Partition, record_bytes
from headrace.pipelines.processor.batch import RecordBatch
from headrace.schemas.decoder import Decoder
from headrace.schemas.model.keys import column_at
from headrace.schemas.records import Transcoder

VERSION = 1

LEFT, RIGHT = 0, 1
NEVER, FOREVER = -(2**62), 2**62

#: A record, less its bytes. `origin` is its partition and offset, which tell two records of a stream apart.
POINT = np.dtype([("side", "u1"), ("time", "<i8"), ("lat", "<f8"), ("lon", "<f8"), ("origin", "<i8")])
Points = NDArray[Any]

_PARCEL_BYTES = 512 * 1024


class Watermarks(msgspec.Struct, frozen=True, array_like=True):
    #: By side: the sender will pass on no record from before this event time.
    marks: tuple[int, int] = (NEVER, NEVER)
    #: By side: the newest event time that it has seen.
    newest: tuple[int, int] = (NEVER, NEVER)
    #: The event time of its slowest partition that has more to read.
    pace: int = FOREVER


class PointMessage(msgspec.Struct, frozen=True, array_like=True):
    sender: int
    #: Holds from the end of this parcel on.
    beat: Watermarks | None
    packed: bytes
    #: Each record's key and value; see `stow`.
    payloads: list[bytes]

    @property
    def points(self) -> Points:
        return np.frombuffer(self.packed, POINT)

    @classmethod
    def unpack(cls, record: bytes, source: str) -> Self:
        require_version(record[0], VERSION, source)
        return msgspec.msgpack.decode(record[1:], type=cls)


def pack_messages(sender: int, beat: Watermarks, points: Points, payloads: list[bytes]) -> Iterator[bytes]:
    """At least one parcel, and as many as the records need."""
    sizes = np.cumsum(np.fromiter(map(len, payloads), np.int64, len(payloads)) + POINT.itemsize)
    cuts = [0, *(np.flatnonzero(np.diff(sizes // _PARCEL_BYTES)) + 1).tolist(), len(payloads)]
    for start, stop in pairwise(cuts):
        news = beat if stop == len(payloads) else None
        parcel = PointMessage(sender, news, points[start:stop].tobytes(), payloads[start:stop])
        yield bytes([VERSION]) + msgspec.msgpack.encode(parcel)


def pack_payloads(keys: Sequence[bytes | None], values: Sequence[bytes]) -> list[bytes]:
    return list(map(msgspec.msgpack.Encoder().encode, zip(keys, values, strict=True)))


unpack_payload = msgspec.msgpack.Decoder(tuple[bytes | None, bytes]).decode

#: Two records must fit in one match.
LARGEST_SIDE_BYTES = 3 * 2**20


class LocatedRecords(NamedTuple):
    """The records of a batch that have a time and a place."""

    positions: list[int]
    points: Points
    payloads: list[bytes]
    #: By position: why a record is kept on the late topic.
    aside: dict[int, str]


@dataclass(frozen=True)
class JoinSource:
    """A validated topic. In a join of a stream with itself, one source is both sides."""

    topic: str
    size: int
    sides: tuple[int, ...]
    stream: Stream
    decoder: Decoder
    transcoder: Transcoder

    def partitions(self, slot: int, slots: int) -> list[Partition]:
        return [Partition(self.topic, number) for number in range(slot, self.size, slots)]

    def place(self, batch: RecordBatch) -> LocatedRecords:
        """A tombstone, or a record with a null time or position, is near nothing and is left out."""
        values = [value or b"" for value in batch.values]
        decoded = self.decoder.decode(values, batch.headers)
        aside = {at: "unreadable" for at in decoded.violations if batch.values[at] is not None}
        sizes = np.fromiter(map(record_bytes, batch.keys, values, batch.headers), np.int64, len(batch))
        aside |= dict.fromkeys(np.flatnonzero(sizes > LARGEST_SIDE_BYTES).tolist(), "size")
        located = self._located(decoded.frame, decoded.rows).filter(
            ~pl.col("at").is_in([*aside, *decoded.encoded])
        )
        positions = located["at"].to_list()
        points = np.zeros(len(positions), POINT)
        for name in "time", "lat", "lon":
            points[name] = located[name].to_numpy()
        points["origin"] = batch.origins[positions]
        written = self.transcoder.transcode(
            [values[at] for at in positions], [batch.headers[at] for at in positions]
        )
        return LocatedRecords(
            positions, points, pack_payloads([batch.keys[at] for at in positions], written), aside
        )

    def _located(self, frame: pl.DataFrame, rows: Points) -> pl.DataFrame:
        pipeline = self.stream.pipeline
        assert pipeline.geohash, "checked when the join was loaded"
        columns = frame.select(
            at=pl.Series(rows, dtype=pl.Int64),
            time=self.stream.event_ms,
            lat=column_at(pipeline.geohash.lat).cast(pl.Float64),
            lon=column_at(pipeline.geohash.lon).cast(pl.Float64),
        )
        return columns.drop_nulls().filter(pl.col("lat").abs() <= 90, pl.col("lon").abs() <= 180)
