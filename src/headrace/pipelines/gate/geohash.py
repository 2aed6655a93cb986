"""Stage: find the geohash cell of each record's position."""

import numpy as np
import polars as pl
import pygeohash

from headrace.client.judging import place_faults
from headrace.contracts.pipeline import Geohash
from headrace.pipelines.gate.verdicts import Verdicts
from headrace.schemas.canonical import field
from headrace.schemas.decoder import Decoded


def locate(geohash: Geohash | None, decoded: Decoded, verdicts: Verdicts) -> None:
    """A position with a null in it has no cell. One that is not on Earth is a violation."""
    if geohash is None:
        return
    lats, lons = decoded.frame.select(lat=field(geohash.lat), lon=field(geohash.lon)).cast(pl.Float64)
    verdicts.note(faults := place_faults(geohash, decoded), {})
    possible = lats.is_not_null() & lons.is_not_null() & pl.Series(~np.isin(decoded.rows, list(faults)))
    encode, precision, cells = pygeohash.encode, geohash.precision, verdicts.cells
    positions = decoded.rows[possible.to_numpy()].tolist()
    for position, lat, lon in zip(
        positions, lats.filter(possible).to_list(), lons.filter(possible).to_list(), strict=True
    ):
        cells[position] = encode(lat, lon, precision)
