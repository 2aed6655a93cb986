"""What has been decided so far about each record of a batch.

Stage: see raw and inbox records alike, as their producers sent them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from operator import itemgetter

import numpy as np
import xxhash
from numpy.typing import NDArray

from headrace.catalog.manifest import Manifest
from headrace.catalog.quarantine import HEADERS_VERSION, InboxCommand, ReplayStage
from headrace.core.stored import require_version
from headrace.kafka import headers as h
from headrace.kafka.records import OFFSET_BITS
from headrace.pipelines.processor.batch import RecordBatch
from headrace.schemas.model.violations import Violation

ACCEPTED, QUARANTINED, DUPLICATE, FORWARDED, DEFERRED = range(5)

#: The ledger's name for each outcome. A forwarded record gets its final one at home.
OUTCOMES = ("accepted", "quarantined", "duplicates", "forwarded")

#: Rules that are overridden, each with its field, or with None for every field.
Waivers = frozenset[tuple[str, str | None]]

#: The last check of a record that would be accepted, by position. It refuses the record if it gives False.
Admit = Callable[[int], bool]


class BatchVerdicts:
    """By position in the batch. A record is accepted unless a stage says otherwise."""

    def __init__(
        self, slots: NDArray[np.intp], *, observing: bool = False, waivers: Waivers = frozenset()
    ) -> None:
        self.observing, self.waivers = observing, waivers
        #: Whether a record can pass with a rule broken, and so with a null key.
        self.lenient = observing or bool(waivers)
        self.outcomes = np.full(len(slots), ACCEPTED, dtype=np.uint8)
        #: The partition on which each record leaves.
        self.partitions = slots.copy()
        self.violations: defaultdict[int, list[Violation]] = defaultdict(list)
        self.warnings: defaultdict[int, list[Violation]] = defaultdict(list)
        #: What a record would have been refused for, had the stream not been observing.
        self.observed: defaultdict[int, list[Violation]] = defaultdict(list)
        self.overridden: defaultdict[int, list[Violation]] = defaultdict(list)
        #: On trial, the side that alone refused a record, and the proposal.
        self.alone: dict[int, tuple[str, str]] = {}
        #: Under two versions, the contract that each record was written for.
        self.labels: dict[int, str] = {}
        self.cells: list[bytes | None] = [None] * len(slots)

    def reject(self, position: int, violations: Iterable[Violation]) -> None:
        self.outcomes[position] = QUARANTINED
        self.violations[position] += violations

    def reject_all(self, violations: Mapping[int, Iterable[Violation]]) -> None:
        for position, broken in violations.items():
            self.reject(position, broken)

    def breach(self, position: int, violations: list[Violation]) -> bool:
        """For a rule of the contract, which an override or an observing stream only marks. True if so."""
        if self.waivers and not (violations := self._unwaived(position, violations)):
            return True
        if self.observing:
            self.observed[position] += violations
        else:
            self.reject(position, violations)
        return self.observing

    def note(self, errors: Mapping[int, list[Violation]], warnings: Mapping[int, list[Violation]]) -> None:
        for position, broken in errors.items():
            self.breach(position, broken)
        for position, broken in warnings.items():
            self.warnings[position] += broken

    def defer_from(self, first: int) -> None:
        """Leaves this record and all after it for a later batch, as if they had not been seen."""
        self.outcomes[first:] = DEFERRED
        for position in [position for position in self.violations if position >= first]:
            del self.violations[position]

    def checkpoint(self) -> Callable[[], None]:
        """Gives a function, to be called once at most, that undoes the verdicts made since."""
        outcomes = self.outcomes.copy()
        marks = [
            defaultdict(list, {position: list(broken) for position, broken in one.items()})
            for one in (self.violations, self.warnings, self.observed, self.overridden)
        ]

        def restore() -> None:
            self.outcomes = outcomes
            self.violations, self.warnings, self.observed, self.overridden = marks

        return restore

    def having(self, outcome: int) -> NDArray[np.intp]:
        return np.flatnonzero(self.outcomes == outcome)

    def _unwaived(self, position: int, violations: list[Violation]) -> list[Violation]:
        standing = [one for one in violations if self.waivers.isdisjoint([one[:2], (one.rule, None)])]
        if len(standing) < len(violations):
            self.overridden[position] += [one for one in violations if one not in standing]
        return standing


_FORMAT_HEADER = h.FORMAT, b"%d" % HEADERS_VERSION
_TRACKED = [(h.TRACKED, b"true")]
_KEPT = (h.PRODUCER, h.BUILD, h.UNKNOWN_FIELDS)
_ADMITTED = ReplayStage.ADMITTED


@dataclass
class Arrivals:
    batch: RecordBatch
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
    replays: Mapping[int, InboxCommand]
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


def receive(batch: RecordBatch, manifest: Manifest, replays: Mapping[int, InboxCommand]) -> Arrivals:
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
    if ours := {name for name in names if name.startswith(h.PREFIX) and name not in _KEPT}:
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


def replay_marks(command: InboxCommand) -> h.Headers:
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
        require_version(int(ours[h.FORMAT] or b""), HEADERS_VERSION, "a record of the inbox")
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
