"""Stage: turn a side's validated records into points, and set aside those that cannot be joined."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from headrace.client.sizes import record_bytes
from headrace.contracts.stream import Stream
from headrace.pipelines.engine.batch import Batch
from headrace.pipelines.join.parcels import POINT, Points, stow
from headrace.scans import Partition
from headrace.schemas.canonical import field
from headrace.schemas.decoder import Decoder
from headrace.schemas.transcoding import Transcoder

#: Two records must fit in one match.
LARGEST_BYTES = 3 * 2**20


class Placed(NamedTuple):
    """The records of a batch that have a time and a place."""

    positions: list[int]
    points: Points
    payloads: list[bytes]
    #: By position: why a record is kept on the late topic.
    aside: dict[int, str]


@dataclass(frozen=True)
class Source:
    """A validated topic. In a join of a stream with itself, one source is both sides."""

    topic: str
    size: int
    sides: tuple[int, ...]
    stream: Stream
    decoder: Decoder
    transcoder: Transcoder

    def partitions(self, slot: int, slots: int) -> list[Partition]:
        return [Partition(self.topic, number) for number in range(slot, self.size, slots)]

    def place(self, batch: Batch) -> Placed:
        """A tombstone, or a record with a null time or position, is near nothing and is left out."""
        values = [value or b"" for value in batch.values]
        decoded = self.decoder.decode(values, batch.headers)
        aside = {at: "unreadable" for at in decoded.violations if batch.values[at] is not None}
        sizes = np.fromiter(map(record_bytes, batch.keys, values, batch.headers), np.int64, len(batch))
        aside |= dict.fromkeys(np.flatnonzero(sizes > LARGEST_BYTES).tolist(), "size")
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
        return Placed(positions, points, stow([batch.keys[at] for at in positions], written), aside)

    def _located(self, frame: pl.DataFrame, rows: Points) -> pl.DataFrame:
        pipeline = self.stream.pipeline
        assert pipeline.geohash, "checked when the join was loaded"
        columns = frame.select(
            at=pl.Series(rows, dtype=pl.Int64),
            time=self.stream.event_ms,
            lat=field(pipeline.geohash.lat).cast(pl.Float64),
            lon=field(pipeline.geohash.lon).cast(pl.Float64),
        )
        return columns.drop_nulls().filter(pl.col("lat").abs() <= 90, pl.col("lon").abs() <= 180)
