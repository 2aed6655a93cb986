"""A batch on its way through the gate's stages. A *position* is a record's index in it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import lru_cache
from operator import length_hint
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from headrace.catalog.manifest import Manifest
from headrace.catalog.quarantine import HEADERS_VERSION, InboxCommand, ReplayStage
from headrace.contracts.rules.rule import merge_violations
from headrace.contracts.stream import Stream
from headrace.contracts.validation import ViolationsByPosition
from headrace.core.stored import require_version
from headrace.kafka import headers as h
from headrace.kafka.header_table import HeaderTable
from headrace.kafka.records import OFFSET_BITS
from headrace.pipelines.gate.quarantine_commands import OpenSet
from headrace.pipelines.processor.api import ProcessorResult
from headrace.pipelines.processor.batch import RecordBatch
from headrace.pipelines.state.changes import StateTransaction
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.model.column_resolution import resolved
from headrace.schemas.model.columns import BINARY, TEXT, Array, build, struct_of
from headrace.schemas.model.resolution import widened
from headrace.schemas.model.violations import Violation

#: Those below FORWARDED are final. A forwarded record gets one at its home slot, and a deferred one later.
ACCEPTED, QUARANTINED, DUPLICATE, FORWARDED, DEFERRED = range(5)

SlotStates = Mapping[int, StateTransaction]
#: Overridden rules, each with its field, or with None for every field.
Waivers = frozenset[tuple[str, str | None]]
#: The last check on the record at a position. If it gives False, it has rejected the record.
Admit = Callable[[int], bool]

#: The only `headrace.` headers that a producer may set.
_PRODUCER_HEADERS = (h.PRODUCER, h.BUILD, h.UNKNOWN_FIELDS)
#: Set in an origin that is in the inbox, whose partitions are not those of the raw topic.
_INBOX_ORIGIN = 1 << 62
#: An inbox record's format, arrival time and source, joined by `::`. The numbers fit an origin.
_ARRIVAL = r"^\d+::-?\d{1,18}::[ -9;-~]{1,249}:\d{1,5}:\d{1,18}$"
_widened = lru_cache(maxsize=256)(widened)
_ADMITTED = ReplayStage.ADMITTED  # Looking up a member of an enum is slow.


@dataclass
class VersionRecords:
    """The batch's records in one major version, and where that version's outputs go."""

    stream: Stream
    manifest: Manifest
    #: Records converted from the other version are in `decoded.encoded`.
    decoded: DecodedBatch
    #: By position: the headers that label a conversion.
    converted: dict[int, h.Headers] = field(default_factory=dict)
    #: The positions of the records that were converted from the other version.
    conversions: NDArray[np.intp] = field(default_factory=lambda: np.empty(0, np.intp))
    #: By position: the fields that a conversion lost, as the header names them.
    lossy: dict[int, bytes] = field(default_factory=dict)
    #: The positions that do not go to this version's topics, because it had retired when they arrived.
    absent: frozenset[int] = frozenset()
    #: By position: the value for the masked topic.
    masked: dict[int, bytes] = field(default_factory=dict)


class BatchVerdicts:
    """What has been decided so far, by position. A record is accepted unless a stage says otherwise."""

    def __init__(self, slots: NDArray[np.intp], observing: bool, waivers: Waivers = frozenset()) -> None:
        self.observing, self.waivers = observing, waivers
        #: Whether a record can pass with a rule broken, and so with a null key.
        self.lenient = observing or bool(waivers)
        self.outcomes = np.full(len(slots), ACCEPTED, dtype=np.uint8)
        #: The partition on which each record leaves.
        self.partitions = slots.copy()
        self.violations: ViolationsByPosition = defaultdict(list)
        self.warnings: ViolationsByPosition = defaultdict(list)
        #: Errors that were let through, by `mode: observe` and by an override.
        self.observed: ViolationsByPosition = defaultdict(list)
        self.overridden: ViolationsByPosition = defaultdict(list)
        #: In a canary, where only one version rejected the record: which, and the proposal.
        self.rejected_by: dict[int, tuple[str, str]] = {}

    def having(self, outcome: int) -> NDArray[np.intp]:
        return np.flatnonzero(self.outcomes == outcome)

    def reject(self, position: int, violations: Iterable[Violation]) -> None:
        """Quarantines the record, whatever the stream's mode and overrides."""
        self.outcomes[position] = QUARANTINED
        self.violations[position] += violations

    def reject_each(self, positions: Iterable[int], violation: Violation) -> None:
        for position in positions:
            self.reject(position, (violation,))

    def break_rules(self, position: int, violations: list[Violation]) -> bool:
        """As `reject`, but an override or `mode: observe` only marks the record. True if it passes so."""
        if self.waivers:
            waived = [one for one in violations if not self.waivers.isdisjoint([one[:2], (one.rule, None)])]
            if waived:
                self.overridden[position] += waived
            if not (violations := [one for one in violations if one not in waived]):
                return True
        if self.observing:
            self.observed[position] += violations
        else:
            self.reject(position, violations)
        return self.observing

    def add(self, errors: ViolationsByPosition, warnings: ViolationsByPosition) -> None:
        """Takes the result of a check in `contracts.validation`, and keeps its lists."""
        if self.lenient:
            for position, violations in errors.items():
                self.break_rules(position, violations)
        elif errors:
            self.outcomes[list(errors)] = QUARANTINED
            merge_violations(self.violations, errors)
        merge_violations(self.warnings, warnings)

    def defer_from(self, first: int) -> None:
        """Leaves this record and all after it for a later batch, as if they had not been seen."""
        self.outcomes[first:] = DEFERRED
        for position in [position for position in self.violations if position >= first]:
            del self.violations[position]

    @property
    def first_deferred(self) -> int | None:
        return deferred.item(0) if len(deferred := self.having(DEFERRED)) else None

    def checkpoint(self) -> Callable[[], None]:
        """Gives a function, to be called once at most, that undoes the verdicts made since."""
        outcomes = self.outcomes.copy()
        marks = [
            defaultdict(list, {position: list(violations) for position, violations in one.items()})
            for one in (self.violations, self.warnings, self.observed, self.overridden)
        ]

        def restore() -> None:
            self.outcomes = outcomes
            self.violations, self.warnings, self.observed, self.overridden = marks

        return restore


@dataclass
class GateBatch:
    """Records from the raw topic and the inbox, seen alike: as their producers sent them."""

    stream: Stream
    manifest: Manifest
    records: RecordBatch
    verdicts: BatchVerdicts
    slots: NDArray[np.intp]
    from_inbox: NDArray[np.bool_]
    #: When each record reached the raw topic, as far as can be known. Rules go by this.
    times: NDArray[np.int64]
    #: Its time for dedupe windows, rate limits and transitions. For a replay that is the time of the replay:
    #: it leaves then, and the state from its first arrival may have expired.
    window_times: NDArray[np.int64]
    #: Whether it has been charged to the rate limits already.
    paid: NDArray[np.bool_]
    #: The partition and offset at which it first arrived, as one number.
    origins: NDArray[np.int64]
    #: Without the `headrace.` headers that a producer may not set.
    headers: HeaderTable
    replays: Mapping[int, InboxCommand]
    #: `topic:partition:offset` of the first arrival, for records from the inbox.
    forwarded_from: dict[int, str] = field(default_factory=dict)
    #: The positions that are to be charged to the rate limits at their home slot.
    uncounted: set[int] = field(default_factory=set)
    #: Empty when only the stateless stages run.
    states: SlotStates = field(default_factory=dict)
    open_sets: Mapping[int, OpenSet] = field(default_factory=dict)

    # The stages fill in the rest.
    #: The current major version first. After `convert`, every valid record has a row in that one.
    versions: list[VersionRecords] = field(default_factory=list, init=False)
    #: Whether it was written for the previous version; and with two, its major if it decoded, or else -1.
    of_old: NDArray[np.bool_] = field(init=False)
    majors: NDArray[np.int64] = field(init=False)
    #: Empty if the stream has no geohash.
    geohashes: list[bytes | None] = field(default_factory=list, init=False)
    homes: list[bytes | None] = field(default_factory=list, init=False)
    #: The positions that are only checked here, at an earlier home, and then go on to the present one.
    in_transit: set[int] = field(default_factory=set, init=False)
    result: ProcessorResult = field(default_factory=ProcessorResult, init=False)

    def __post_init__(self) -> None:
        self.of_old, self.majors = np.zeros(len(self), bool), np.full(len(self), -1)

    @classmethod
    def receive(
        cls,
        stream: Stream,
        manifest: Manifest,
        records: RecordBatch,
        replays: Mapping[int, InboxCommand] = {},
        waivers: Waivers = frozenset(),
    ) -> Self:
        """Restores where and when each record from the inbox first arrived."""
        inbox, slots, times = manifest.topics.inbox, records.numbers % manifest.partitions, records.arrivals
        from_inbox = np.zeros(len(records), bool)
        if inbox in records.topics:
            from_inbox = np.fromiter(map(inbox.__eq__, records.topics), bool)
        sent = records.headers = HeaderTable.of(records.headers)
        reserved = {name for name in sent.names if name.startswith(h.PREFIX)}.difference(_PRODUCER_HEADERS)
        batch = cls(
            stream=stream,
            manifest=manifest,
            records=records,
            verdicts=BatchVerdicts(slots, stream.observes, waivers),
            slots=slots,
            from_inbox=from_inbox,
            times=times,
            window_times=times,
            paid=from_inbox,
            origins=records.origins,
            headers=sent.without(reserved),
            replays=replays,
        )
        if len(forwarded := np.flatnonzero(from_inbox & ~batch._restore_replays())):
            batch._restore_forwarded(forwarded)
        batch.window_times, batch.paid = times.copy(), from_inbox.copy()
        if positions := list(replays):
            batch.window_times[positions] = np.minimum([one.time for one in replays.values()], records.time)
            batch.paid[positions] = [one.stage is _ADMITTED for one in replays.values()]
        batch.paid[list(batch.uncounted)] = False
        return batch

    def for_candidate(self, stream: Stream, manifest: Manifest) -> Self:
        """The same records, not yet validated and charged to no limit, for a canary's version to validate."""
        verdicts = BatchVerdicts(self.slots, stream.observes, self.verdicts.waivers)
        unpaid = np.zeros_like(self.paid)
        return replace(
            self, stream=stream, manifest=manifest, verdicts=verdicts, paid=unpaid, uncounted=set()
        )

    def __len__(self) -> int:
        return len(self.slots)

    @property
    def decoded(self) -> DecodedBatch:
        """In the current major version."""
        return self.versions[0].decoded

    @property
    def rejected(self) -> NDArray[np.bool_]:
        return np.equal(self.verdicts.outcomes, QUARANTINED)

    @property
    def sent_headers(self) -> HeaderTable:
        """With every `headrace.` header."""
        return HeaderTable.of(self.records.headers)

    def source(self, position: int) -> str:
        """`topic:partition:offset` of the record's first arrival."""
        return self.forwarded_from.get(position) or self.records.source(position)

    def sources(self, positions: Sequence[int]) -> list[bytes]:
        """`source` for each of those records, encoded."""
        topics, partitions, offsets = self.records.topics, self.records.partitions, self.records.offsets
        first = self.forwarded_from.get
        return [(first(at) or f"{topics[at]}:{partitions[at]}:{offsets[at]}").encode() for at in positions]

    def replay_key(self, position: int, source: bytes | None = None) -> bytes:
        """An id for the record's first arrival, which every replay of it keeps."""
        arrival = b"%s@%d" % (source or self.source(position).encode(), self.times.item(position))
        return xxhash.xxh3_128_hexdigest(arrival).encode()

    def _restore_replays(self) -> NDArray[np.bool_]:
        """Until a replay is forwarded, its command holds its origin and no header does. Marks those."""
        restored, inbox = np.zeros(len(self), dtype=bool), self.manifest.topics.inbox
        if replays := {at: one for at, one in self.replays.items() if one.stage is not _ADMITTED}:
            positions, sources = np.array(list(replays)), [one.source for one in replays.values()]
            restored[positions], self.times[positions] = True, [one.arrived for one in replays.values()]
            self.origins[positions] = [
                (topic == inbox) * _INBOX_ORIGIN | partition << OFFSET_BITS | offset
                for topic, partition, offset in sources
            ]
            self.forwarded_from.update(zip(replays, map("%s:%d:%d".__mod__, sources), strict=True))
        return restored

    def _restore_forwarded(self, positions: NDArray[np.intp]) -> None:
        """A record without the origin headers was produced straight to the inbox, and counts as raw."""
        names = h.FORMAT, h.ARRIVED, h.SOURCE
        formats, times, sources = (self.sent_headers.last(name).take(positions) for name in names)
        for version in filter(bytes.isdigit, formats.unique().drop_null().to_pylist()):
            require_version(int(version[:18]), HEADERS_VERSION, "a record of the inbox")
        arrivals = pc.binary_join_element_wise(formats, times, sources, pa.scalar(b"::", BINARY))
        valid = np.asarray(pc.match_substring_regex(arrivals, _ARRIVAL).fill_null(False))
        parts = pc.split_pattern(arrivals.filter(valid), ":")
        time, partition, offset = (np.asarray(pc.list_element(parts, at).cast("int64")) for at in (2, 5, 6))
        in_inbox = np.asarray(pc.equal(pc.list_element(parts, 4), self.manifest.topics.inbox.encode()))
        restored, raw = positions[valid], positions[~valid]
        self.times[restored], self.from_inbox[raw] = time, False
        self.origins[restored] = in_inbox * _INBOX_ORIGIN | partition << OFFSET_BITS | offset
        self.origins[raw] |= _INBOX_ORIGIN
        texts = sources.filter(valid).view(TEXT).to_pylist()
        self.forwarded_from.update(zip(restored.tolist(), texts, strict=True))
        self.uncounted.update(positions[self.sent_headers.has(h.UNCOUNTED)[positions]].tolist())


def stored_records(decoded: DecodedBatch, wanted: NDArray[np.bool_]) -> tuple[NDArray[np.intp], Array]:
    """The valid records at the `wanted` positions, as the reader's type has them, and those positions."""
    reader = _widened(decoded.reader.root, decoded.reader.root)  # A copy, so JSON's unknown keys go too.
    positions, columns = [decoded.rows[:0]], [build(reader, [])]
    for part in decoded.parts:
        positions.append(part.positions[own := wanted[part.positions]])
        fields = zip(reader.fields, part.type.fields, part.records.filter(own).flatten(), strict=False)
        children = {one.name: resolved(wide.type, one.type, child)[0] for one, wide, child in fields}
        columns.append(struct_of(children, len(positions[-1])))
    order = np.argsort(found := np.concatenate(positions), kind="stable")
    return found[order], pa.concat_arrays(columns).take(order)


def lengths(parts: Collection[Sized | None]) -> NDArray[np.int64]:
    """`length_hint` is `len`, but gives 0 for None."""
    return np.fromiter(map(length_hint, parts), np.int64, len(parts))
