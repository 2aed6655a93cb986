"""Stage: choose the slots that must see each record.

A right record goes to the slot of its own cell. A left one goes to the slot of every cell that its circle
touches, once. So each pair meets in exactly one slot.
"""

import numpy as np
from numpy.typing import NDArray

from headrace.pipelines.join.grid import ROWS_TOUCHED, Cells, Grid
from headrace.pipelines.join.parcels import LEFT, Points

#: Cells for routing are this many bits coarser each way, so that most circles lie within one.
_COARSER = 3
#: A circle that touches more columns than this, near a pole, goes to every slot.
_MOST_COLUMNS = 4


def route(points: Points, fine: Grid, slots: int) -> NDArray[np.bool_]:
    """By point and slot: whether it goes there."""
    grid, goes = fine.coarser(_COARSER), np.zeros((len(points), slots), dtype=bool)
    goes[np.arange(len(points)), _slot(grid.row(points["lat"]), grid.column(points["lon"]), slots)] = True
    left = np.flatnonzero(points["side"] == LEFT)
    cover = grid.cover(points["lat"][left], points["lon"][left])
    for up in range(ROWS_TOUCHED):
        for east in range(_MOST_COLUMNS):
            there = (cover.bottom + up <= cover.top) & (east < cover.width)
            columns = (cover.west[there] + east) % grid.columns
            goes[left[there], _slot(cover.bottom[there] + up, columns, slots)] = True
    goes[left[cover.width > _MOST_COLUMNS]] = True
    return goes


def _slot(rows: Cells, columns: Cells, slots: int) -> Cells:
    """Part of the stored format: state lives where this put it."""
    mixed = (rows << 32 | columns).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> np.uint64(40)).astype(np.int64) % slots
