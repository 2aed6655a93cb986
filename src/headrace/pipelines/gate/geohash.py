"""Stage: find the geohash cell of each record's position."""

import polars as pl
import pygeohash

from headrace.contracts.pipeline import Geohash
from headrace.pipelines.gate.verdicts import Verdicts
from headrace.schemas.canonical import field
from headrace.schemas.decoder import Decoded
from headrace.schemas.violation import Violation


def locate(geohash: Geohash | None, decoded: Decoded, verdicts: Verdicts) -> None:
    """A position with a null in it has no cell. One that is not on Earth is a violation."""
    if geohash is None:
        return
    lats, lons = decoded.frame.select(lat=field(geohash.lat), lon=field(geohash.lon)).cast(pl.Float64)
    possible = lats.is_not_null() & lons.is_not_null()
    for degrees, path, name, bound in (
        (lats, geohash.lat, "latitude", 90),
        (lons, geohash.lon, "longitude", 180),
    ):
        outside = ~degrees.is_between(-bound, bound).fill_null(True)
        violation = Violation("geohash", path, f"a {name} lies between -{bound} and {bound}")
        verdicts.refuse_all(dict.fromkeys(decoded.rows[outside.to_numpy()].tolist(), (violation,)))
        possible &= ~outside
    encode, precision, cells = pygeohash.encode, geohash.precision, verdicts.cells
    positions = decoded.rows[possible.to_numpy()].tolist()
    for position, lat, lon in zip(
        positions, lats.filter(possible).to_list(), lons.filter(possible).to_list(), strict=True
    ):
        cells[position] = encode(lat, lon, precision)
