"""What the gate asks of a rate limiter, and the answers. It does not import Redis."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray


class LimitClaims(NamedTuple):
    """Records that would count against the limits if they pass, in order, as parallel lists."""

    #: Each input partition, with an offset below which all is committed. It is not past the first claim's.
    sources: list[tuple[str, int]]
    #: For each record, its index in `sources`.
    owners: NDArray[np.intp]
    offsets: NDArray[np.int64]
    #: For each record, the time that decides its window.
    times: NDArray[np.int64]
    #: For each limit and record, what it is counted under. Null where the limit does not apply.
    buckets: list[pl.Series]


class ChargeOutcome(Enum):
    CHARGED = auto()
    #: Redis is unreachable, and the limits have `onOutage: allow`.
    UNCOUNTED = auto()


class LimitShortage(NamedTuple):
    """The claims did not all fit, so none was charged. A cell is one bucket's count in one window."""

    #: For each limit and claim, its cell. Cell 0 never runs out: it is for claims that cost nothing.
    cells: list[NDArray[np.intp]]
    #: By cell, how many more records it takes.
    room: NDArray[np.int64]


#: Charges the claims that the mask marks, all or none. A claim that was charged before costs nothing.
#: Does I/O, and may raise Unreachable.
Charge = Callable[[LimitClaims, NDArray[np.bool_]], ChargeOutcome | LimitShortage]
