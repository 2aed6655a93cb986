"""Geohash cells as rows and columns, and the cells that a circle touches.

A geohash of 2n + 1 bits is a row of n bits interleaved with a column of n + 1. Kept apart, a run of
neighbouring cells is a range of numbers, however many the latitude calls for.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from headrace.places import EARTH_METRES

Degrees = NDArray[np.float64]
Cells = NDArray[np.int64]

MOST_BITS = 21
#: A circle touches at most this many rows.
ROWS_TOUCHED = 3
#: The cover reaches a little past the radius, so that rounding never loses a pair.
_SLACK = 1.001


class Cover(NamedTuple):
    """For each position: the rows from `top` to `bottom`, and `width` columns eastwards from `west`."""

    bottom: Cells
    top: Cells
    west: Cells
    width: Cells


@dataclass(frozen=True)
class Grid:
    bits: int
    #: The radius, as an angle in degrees.
    reach: float

    @classmethod
    def for_radius(cls, metres: float) -> Self:
        """The finest grid whose cells are at least as tall as the radius."""
        reach = math.degrees(max(metres, 1) * _SLACK / EARTH_METRES)
        return cls(min(MOST_BITS, math.floor(math.log2(180 / reach / _SLACK))), reach)

    def coarser(self, bits: int) -> "Grid":
        return Grid(max(0, self.bits - bits), self.reach)

    @property
    def columns(self) -> int:
        return 2 << self.bits

    def row(self, lats: Degrees) -> Cells:
        return self._steps(lats + 90).clip(0, (1 << self.bits) - 1)

    def column(self, lons: Degrees) -> Cells:
        return self._steps(lons + 180) % self.columns

    def cover(self, lats: Degrees, lons: Degrees) -> Cover:
        """A circle is widest in longitude where meridians touch it. One around a pole meets them all."""
        sine = math.sin(math.radians(self.reach)) / np.cos(np.radians(lats))
        aside = np.where(np.abs(lats) + self.reach < 90, np.degrees(np.arcsin(sine.clip(0, 1))), 180)
        west, east = self._steps(lons + 180 - aside), self._steps(lons + 180 + aside)
        width = (east - west + 1).clip(max=self.columns)
        return Cover(self.row(lats - self.reach), self.row(lats + self.reach), west % self.columns, width)

    def _steps(self, degrees: Degrees) -> Cells:
        return np.floor(degrees * ((1 << self.bits) / 180)).astype(np.int64)
