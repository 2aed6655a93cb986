"""What the gate asks of a limiter, and what it is told."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Claims(NamedTuple):
    """Records that ask to pass, in order, as parallel lists."""

    #: Each input partition, with an offset before which all is committed, and not past its first record here.
    sources: list[tuple[str, int]]
    #: For each record, its place in `sources`.
    owners: NDArray[np.intp]
    offsets: NDArray[np.int64]
    #: The time whose window it is charged in.
    times: NDArray[np.int64]
    #: For each limit and record, what it is counted under. None where the limit does not apply.
    buckets: list[Sequence[bytes | None]]


#: For each claim, 0 if it passes, or else the number of the limit that refused it, from 1. A throttle's
#: number ends the list: that claim and the rest must wait. None: all pass uncounted, for an outage.
Answers = list[int] | None

#: A claim that has passed before passes again, free. Raises Unreachable when it cannot tell now.
Charge = Callable[[Claims], Answers]
