"""Stage: find the geohash cell of each record's position."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from headrace.contracts.validation import check_coordinates
from headrace.core.kernels import Bytes, ReadOnlyBytes, kernel, subroutine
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
    """Fills `batch.geohashes`. A null gives an empty cell, and a position out of range a violation."""
    if (geohash := batch.stream.pipeline.geohash) is None:
        return
    paths, rows = (geohash.lat, geohash.lon), batch.decoded.rows
    lat, lon = (column_at(path).cast(pl.Float64) for path in paths)
    lats, lons = (column.to_numpy() for column in batch.decoded.columns(paths).select(lat=lat, lon=lon))
    in_range = (np.abs(lats) <= 90) & (np.abs(lons) <= 180)  # A null has become NaN.
    if not in_range.all():
        batch.verdicts.add(batch.stream.typed(batch.decoded, check_coordinates(geohash, batch.decoded)), {})
    cells, rows = np.zeros(len(batch), f"S{geohash.precision}"), rows[in_range]
    cells[rows] = cells_of(lats[in_range], lons[in_range], geohash.precision)
    batch.geohashes = cells.tolist()


def cells_of(lats: NDArray[np.float64], lons: NDArray[np.float64], precision: int) -> NDArray[np.bytes_]:
    """As pygeohash gives them, a column at a time."""
    cells = np.empty(len(lats), f"S{precision}")
    _encode(lats, lons, precision, _ALPHABET, cells.view(np.uint8))
    return cells


@subroutine
def _spread_steps(degrees: float, bound: int) -> int:
    """The number of the finest cell, with a zero inserted before each bit."""
    width = 2 * bound / 2**_BITS
    steps = np.floor((degrees + bound) / width)
    # Division may round up across a cell's edge. Edges are exact, so a comparison corrects that.
    bits = min(int(steps) - (degrees < steps * width - bound), 2**_BITS - 1)
    for shift, mask in _SPREADS:
        bits = (bits | bits << shift) & mask
    return bits  # type: ignore[no-any-return]


@kernel
def _encode(
    lats: NDArray[np.float64], lons: NDArray[np.float64], precision: int, alphabet: ReadOnlyBytes, out: Bytes
) -> None:
    """The bits of the two coordinates alternate, longitude first."""
    for row in range(len(lats)):
        bits = _spread_steps(lons[row], 180) << 1 | _spread_steps(lats[row], 90)
        for digit in range(precision):
            out[row * precision + digit] = alphabet[bits >> 2 * _BITS - 5 * (digit + 1) & 31]
