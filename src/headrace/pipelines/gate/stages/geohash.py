"""Stage: find the geohash cell of each record's position."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from headrace.contracts.pipeline import Geohash
from headrace.contracts.validation import check_position
from headrace.pipelines.gate.batch import BatchVerdicts
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.model.keys import column_at

_ALPHABET = np.frombuffer(b"0123456789bcdefghjkmnpqrstuvwxyz", np.uint8)
#: Of each coordinate, in the longest geohash.
_BITS = 30
_SPREADS = (
    (16, 0x0000FFFF0000FFFF),
    (8, 0x00FF00FF00FF00FF),
    (4, 0x0F0F0F0F0F0F0F0F),
    (2, 0x3333333333333333),
    (1, 0x5555555555555555),
)


def locate(geohash: Geohash | None, decoded: DecodedBatch, verdicts: BatchVerdicts) -> None:
    """A position with a null in it has no cell. One that is not on Earth is a violation."""
    if geohash is None:
        return
    degrees = decoded.frame.select(
        lat=column_at(geohash.lat).cast(pl.Float64), lon=column_at(geohash.lon).cast(pl.Float64)
    )
    lats, lons = (column.to_numpy() for column in degrees)
    possible = (np.abs(lats) <= 90) & (np.abs(lons) <= 180)  # A null has become NaN.
    if not possible.all():
        verdicts.note(check_position(geohash, decoded), {})
    cells = np.full(len(verdicts.cells), None, dtype=object)
    cells[decoded.rows[possible]] = cells_of(lats[possible], lons[possible], geohash.precision)
    verdicts.cells = cells.tolist()


def cells_of(lats: NDArray[np.float64], lons: NDArray[np.float64], precision: int) -> NDArray[np.bytes_]:
    """As pygeohash gives them, a column at a time. The bits of the two alternate, longitude first."""
    bits = _spread(_steps(lons, 180)) << 1 | _spread(_steps(lats, 90))
    digits = bits[:, None] >> 2 * _BITS - 5 * np.arange(1, precision + 1) & 31
    return np.frombuffer(_ALPHABET[digits].tobytes(), f"S{precision}")


def _steps(degrees: NDArray[np.float64], bound: int) -> NDArray[np.int64]:
    """Division may round up across an edge. The edges themselves are exact, so comparing sets it right."""
    width = 2 * bound / 2**_BITS
    steps = np.floor((degrees + bound) / width)
    steps -= degrees < steps * width - bound
    return np.asarray(np.minimum(steps, 2**_BITS - 1), dtype=np.int64)


def _spread(numbers: NDArray[np.int64]) -> NDArray[np.int64]:
    """With a zero before each bit."""
    for shift, mask in _SPREADS:
        numbers = (numbers | numbers << shift) & mask
    return numbers
