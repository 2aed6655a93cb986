import numpy as np
import pygeohash

from headrace.pipelines.gate.stages.geohash import cells_of


def degrees(chance, bound):
    """Edges of cells of every size, the numbers on either side of each, and others anywhere."""
    cells = 2.0 ** chance.integers(0, 31, 2_000)
    edges = np.floor(chance.uniform(0, cells + 1)) * (2 * bound / cells) - bound
    near = [np.nextafter(edges, -999), edges, np.nextafter(edges, 999), chance.uniform(-bound, bound, 2_000)]
    return chance.permutation(np.concatenate(near).clip(-bound, bound))


def test_cells_are_those_of_pygeohash_even_on_their_edges():
    chance = np.random.default_rng(1)
    lats, lons = degrees(chance, 90), degrees(chance, 180)
    for precision in 1, 7, 12:
        places = zip(lats.tolist(), lons.tolist(), strict=True)
        expected = [pygeohash.encode(lat, lon, precision).encode() for lat, lon in places]
        assert cells_of(lats, lons, precision).tolist() == expected
