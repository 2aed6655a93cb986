"""Distances on Earth, taken as a sphere."""

import re
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator

#: The mean radius.
EARTH_METRES = 6_371_008.8

_METRES = {"m": 1.0, "km": 1_000.0, "mi": 1_609.344}
_DISTANCE = re.compile(r"(\d{1,9}(?:\.\d+)?) ?(m|km|mi)?")


def parse_distance(text: object) -> float:
    """In metres, which a bare number is taken to be. Raises ValueError."""
    match = _DISTANCE.fullmatch(str(text).strip())
    if not match or not float(match[1]):
        raise ValueError(f"{text!r} is not a distance; write one like 500m, 2.5km or 3mi")
    return float(match[1]) * _METRES[match[2] or "m"]


def haversine(lat1: Any, lon1: Any, lat2: Any, lon2: Any) -> NDArray[np.float64]:
    """Metres between positions in degrees, each a number or an array."""
    across = np.sin(np.radians(lon2 - lon1) / 2) ** 2 * np.cos(np.radians(lat1)) * np.cos(np.radians(lat2))
    half_chord = np.sqrt(np.minimum(1, np.sin(np.radians(lat2 - lat1) / 2) ** 2 + across))
    return np.asarray(2 * EARTH_METRES * np.arcsin(half_chord))


Distance = Annotated[float, BeforeValidator(parse_distance)]
