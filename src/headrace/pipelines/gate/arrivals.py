"""Stage: see raw and inbox records alike, as their producers sent them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from operator import itemgetter

import numpy as np
import xxhash
from numpy.typing import NDArray

from headrace.client import headers as h
from headrace.client.manifest import Manifest
from headrace.formats import require_version
from headrace.pipelines.engine.batch import OFFSET_BITS, Batch
from headrace.pipelines.gate.commands import Command, Stage

#: Of the headers that we add in the inbox and in quarantine.
FORMAT = 1

_FORMAT_HEADER = h.FORMAT, b"%d" % FORMAT
_TRACKED = [(h.TRACKED, b"true")]
_KEPT = (h.PRODUCER, h.BUILD, h.UNKNOWN_FIELDS)
_ADMITTED = Stage.ADMITTED


@dataclass
class Arrivals:
    batch: Batch
    slots: NDArray[np.intp]
    from_inbox: NDArray[np.bool_]
    #: When each record reached the raw topic, as far as can be known.
    times: NDArray[np.int64]
    #: Its time in dedupe windows, rate limits and transitions' lifetimes; rules go by `times`. For a replay
    #: that is the time of the replay: it leaves then, and the state of its first arrival may be gone.
    placed: NDArray[np.int64]
    #: Whether it owes the rate limits nothing: it was sent home with no mark that says it does.
    paid: NDArray[np.bool_]
    #: The partition and offset at which it first came in, as one number.
    origins: NDArray[np.int64]
    #: Without those of ours that a producer may not set.
    headers: list[h.Headers | None]
    replays: Mapping[int, Command]
    forwarded_from: dict[int, str] = field(default_factory=dict)
    #: The positions that have yet to be charged to the rate limits, when they get home.
    uncounted: set[int] = field(default_factory=set)
    #: The positions that are checked here at an earlier home, and get their verdict at the present one.
    in_transit: set[int] = field(default_factory=set)
    #: Under two versions, the major version of each record that decoded.
    majors: dict[int, int] = field(default_factory=dict)
    #: Whether the records are versions of rows.
    rows_change: bool = False

    def source(self, position: int) -> str:
        return self.forwarded_from.get(position) or self.batch.source(position)

    def sources(self) -> list[bytes]:
        """`source` for every record, encoded."""
        batch = self.batch
        own = map("%s:%d:%d".__mod__, zip(batch.topics, batch.partitions, batch.offsets, strict=True))
        return list(map(str.encode, map(self.forwarded_from.get, range(len(batch)), own)))

    def replay_key(self, position: int) -> bytes:
        """A name for the first arrival, which every replay keeps."""
        arrival = f"{self.source(position)}@{self.times.item(position)}"
        return xxhash.xxh3_128_hexdigest(arrival.encode()).encode()


def receive(batch: Batch, manifest: Manifest, replays: Mapping[int, Command]) -> Arrivals:
    inbox, times = manifest.topics.inbox, batch.arrivals
    arrivals = Arrivals(
        batch,
        slots=batch.numbers % manifest.partitions,
        from_inbox=np.fromiter(map(inbox.__eq__, batch.topics), bool)
        if inbox in batch.topics
        else np.zeros(len(batch), bool),
        times=times,
        placed=times.copy(),
        paid=np.zeros(len(batch), dtype=bool),
        origins=batch.origins,
        headers=_theirs(batch.headers),
        replays=replays,
    )
    for position in np.flatnonzero(arrivals.from_inbox & ~_recall(arrivals, inbox)).tolist():
        _unwrap(arrivals, position, inbox)
    arrivals.placed[:], arrivals.paid[:] = arrivals.times, arrivals.from_inbox
    if places := list(replays):
        given = np.minimum([command.time for command in replays.values()], batch.time)
        arrivals.placed[places] = given
        arrivals.paid[places] = [command.stage is _ADMITTED for command in replays.values()]
    arrivals.paid[list(arrivals.uncounted)] = False
    return arrivals


def _theirs(headers: list[h.Headers | None]) -> list[h.Headers | None]:
    """A batch has few names, so each is judged once."""
    names = set(map(itemgetter(0), chain.from_iterable(filter(None, headers))))
    if ours := {name for name in names if name.startswith(h.OURS) and name not in _KEPT}:
        return [own and [pair for pair in own if pair[0] not in ours] for own in headers]
    return list(headers)


def envelope(arrivals: Arrivals, position: int) -> h.Headers:
    """The headers with which a record remembers, on another topic, where and when it first arrived."""
    return [
        _FORMAT_HEADER,
        (h.SOURCE, arrivals.source(position).encode()),
        (h.ARRIVED, b"%d" % arrivals.times.item(position)),
        *_version(arrivals, position),
        *(_TRACKED if arrivals.rows_change else ()),
    ]


def _version(arrivals: Arrivals, position: int) -> h.Headers:
    if position in arrivals.majors:
        return [h.version_header(arrivals.majors[position])]
    named = h.text_of(headers, h.VERSION) if (headers := arrivals.batch.headers[position]) else None
    return [] if named is None else [(h.VERSION, named[:32].encode())]


def replay_marks(command: Command) -> h.Headers:
    attempts = h.REPLAYED, b"%d" % command.attempts
    return [attempts, (h.REPAIRED, b"true")] if command.repaired else [attempts]


def _recall(arrivals: Arrivals, inbox: str) -> NDArray[np.bool_]:
    """A replay has no envelope until it is sent home, and its command says as much. Marks those."""
    recalled = np.zeros(len(arrivals.batch), dtype=bool)
    if replays := {at: one for at, one in arrivals.replays.items() if one.stage is not _ADMITTED}:
        places, sources = np.array(list(replays)), [one.source for one in replays.values()]
        recalled[places], arrivals.times[places] = True, [one.arrived for one in replays.values()]
        arrivals.origins[places] = [
            (topic == inbox) << 62 | partition << OFFSET_BITS | offset for topic, partition, offset in sources
        ]
        arrivals.forwarded_from.update(zip(replays, map("%s:%d:%d".__mod__, sources), strict=True))
    return recalled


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
