"""Stage: find the geohash cell of each record's position."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from headrace.contracts.validation import check_coordinates
from headrace.pipelines.gate.batch import GateBatch
from headrace.schemas.model.keys import column_at

_ALPHABET = np.frombuffer(b"0123456789bcdefghjkmnpqrstuvwxyz", np.uint8)
#: The bits of each coordinate, in the longest geohash.
_BITS = 30
_SPREADS = (
    (16, 0x0000FFFF0000FFFF),
    (8, 0x00FF00FF00FF00FF),
    (4, 0x0F0F0F0F0F0F0F0F),
    (2, 0x3333333333333333),
    (1, 0x5555555555555555),
)


def locate(batch: GateBatch) -> None:
    """Fills `batch.geohashes`. A position with a null has no cell, and one out of range is a violation."""
    if (geohash := batch.stream.pipeline.geohash) is None:
        return
    lat, lon = (column_at(path).cast(pl.Float64) for path in (geohash.lat, geohash.lon))
    lats, lons = (column.to_numpy() for column in batch.decoded.frame.select(lat=lat, lon=lon))
    in_range = (np.abs(lats) <= 90) & (np.abs(lons) <= 180)  # A null has become NaN.
    if not in_range.all():
        batch.verdicts.add(check_coordinates(geohash, batch.decoded), {})
    cells = np.full(len(batch), None, dtype=object)
    cells[batch.decoded.rows[in_range]] = cells_of(lats[in_range], lons[in_range], geohash.precision)
    batch.geohashes = cells.tolist()


def cells_of(lats: NDArray[np.float64], lons: NDArray[np.float64], precision: int) -> NDArray[np.bytes_]:
    """As pygeohash gives them, a column at a time. The bits of the two alternate, longitude first."""
    bits = _spread(_steps(lons, 180)) << 1 | _spread(_steps(lats, 90))
    digits = bits[:, None] >> 2 * _BITS - 5 * np.arange(1, precision + 1) & 31
    return np.frombuffer(_ALPHABET[digits].tobytes(), f"S{precision}")


def _steps(degrees: NDArray[np.float64], bound: int) -> NDArray[np.int64]:
    """Division may round up across a cell's edge. Edges are exact, so a comparison corrects that."""
    width = 2 * bound / 2**_BITS
    steps = np.floor((degrees + bound) / width)
    steps -= degrees < steps * width - bound
    return np.asarray(np.minimum(steps, 2**_BITS - 1), dtype=np.int64)


def _spread(numbers: NDArray[np.int64]) -> NDArray[np.int64]:
    """Inserts a zero before each bit."""
    for shift, mask in _SPREADS:
        numbers = (numbers | numbers << shift) & mask
    return numbers
