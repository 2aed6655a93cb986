"""Stage: see raw and inbox records alike, as their producers sent them."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from headrace.client import headers as h
from headrace.client.manifest import Manifest
from headrace.formats import require_version
from headrace.pipelines.engine.batch import OFFSET_BITS, Batch

#: Of the headers that we add in the inbox and in quarantine.
FORMAT = 1

_KEPT = (h.PRODUCER, h.BUILD)


@dataclass
class Arrivals:
    batch: Batch
    slots: NDArray[np.intp]
    from_inbox: NDArray[np.bool_]
    #: When each record reached the raw topic, as far as can be known.
    times: NDArray[np.int64]
    #: When it came in by the way it has now come. Rate limits go by this, and all else by `times`.
    entered: NDArray[np.int64]
    #: The partition and offset at which it first came in, as one number.
    origins: NDArray[np.int64]
    #: Without those of ours that a producer may not set.
    headers: list[h.Headers | None]
    forwarded_from: dict[int, str] = field(default_factory=dict)
    #: The positions that passed the rate limits during an outage, here or on their way here.
    uncounted: set[int] = field(default_factory=set)

    def source(self, position: int) -> str:
        return self.forwarded_from.get(position) or self.batch.source(position)


def receive(batch: Batch, manifest: Manifest) -> Arrivals:
    inbox, entered = manifest.topics.inbox, batch.arrivals
    arrivals = Arrivals(
        batch,
        slots=np.array(batch.partitions, dtype=np.intp) % manifest.partitions,
        from_inbox=np.array([topic == inbox for topic in batch.topics], dtype=bool),
        times=entered.copy(),
        entered=entered,
        origins=batch.origins,
        headers=list(batch.headers),
    )
    for position in np.flatnonzero(arrivals.from_inbox).tolist():
        _unwrap(arrivals, position, inbox)
    for position, headers in enumerate(batch.headers):
        if headers:
            arrivals.headers[position] = [
                pair for pair in headers if not pair[0].startswith(h.OURS) or pair[0] in _KEPT
            ]
    return arrivals


def envelope(arrivals: Arrivals, position: int) -> h.Headers:
    """The headers with which a record remembers, on another topic, where and when it first arrived."""
    return [
        (h.FORMAT, b"%d" % FORMAT),
        (h.SOURCE, arrivals.source(position).encode()),
        (h.ARRIVED, b"%d" % arrivals.times[position]),
    ]


def _unwrap(arrivals: Arrivals, position: int, inbox: str) -> None:
    """A record with no envelope was written straight to the inbox, and is a raw record like any other."""
    ours = dict(arrivals.batch.headers[position] or ())
    try:
        require_version(int(ours[h.FORMAT] or b""), FORMAT, "a record of the inbox")
        topic, partition, offset = (source := (ours[h.SOURCE] or b"").decode()).split(":")
        origin, arrivals.times[position] = (
            int(partition) << OFFSET_BITS | int(offset),
            int(ours[h.ARRIVED] or b""),
        )
        arrivals.origins[position], arrivals.forwarded_from[position] = origin, source
    except (KeyError, ValueError, OverflowError):
        arrivals.from_inbox[position], topic = False, inbox
    if topic == inbox:  # Its partitions are not those of the raw topic.
        arrivals.origins[position] |= 1 << 62
    if h.UNCOUNTED in ours:
        arrivals.uncounted.add(position)
