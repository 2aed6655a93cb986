"""Distances on Earth, taken as a sphere."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

#: The mean radius.
EARTH_METRES = 6_371_008.8


def haversine(lat1: Any, lon1: Any, lat2: Any, lon2: Any) -> NDArray[np.float64]:
    """Metres between positions in degrees, each a number or an array."""
    across = np.sin(np.radians(lon2 - lon1) / 2) ** 2 * np.cos(np.radians(lat1)) * np.cos(np.radians(lat2))
    half_chord = np.sqrt(np.minimum(1, np.sin(np.radians(lat2 - lat1) / 2) ** 2 + across))
    return np.asarray(2 * EARTH_METRES * np.arcsin(half_chord))
