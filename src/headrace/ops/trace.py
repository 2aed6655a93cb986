"""Finding a key's records in the raw topic.

What the gate's topics say about some raw records.

Each record's outcome. A duplicate leaves no trace, so it is named only when all else is ruled out.

What became of a key's records.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any

from confluent_kafka import TIMESTAMP_LOG_APPEND_TIME, Message
from msgspec.structs import replace

from headrace.catalog.inferred_home import home_of
from headrace.catalog.ledger import LedgerEntry, last_entries
from headrace.catalog.quarantine import DISCARDED, DUPLICATED
from headrace.catalog.retention import read_marks
from headrace.contracts.home_key import home_partitions
from headrace.core.clock import show_time
from headrace.core.errors import Refused
from headrace.kafka import headers as h
from headrace.kafka.headers import Headers, read_headers
from headrace.kafka.records import Partition, offset_of, partition_of
from headrace.ops.quarantine import Quarantine
from headrace.ops.quarantine.reader import close_reasons
from headrace.ops.quarantine.record import QuarantinedRecord, parse_inbox, parse_quarantined
from headrace.ops.records.display import RecordDisplay
from headrace.pipelines.gate.quarantine_deletion import message_portions
from headrace.schemas.decoder import DecodedBatch, Decoder


@dataclass(frozen=True, eq=False)
class TracedRecord:
    """A raw record."""

    partition: int
    offset: int
    timestamp: int
    #: Whether the broker set the timestamp, which is then its time of arrival.
    stamped: bool
    key: bytes | None
    #: Of its values, so that it is the same as JSON and as Avro. None if it has none that decode.
    fingerprint: int | None
    is_tombstone: bool
    #: The partition on which it leaves, if it is accepted.
    home: int
    shown: Any
    major: int


def searches_kafka_keys(quarantine: Quarantine, display: RecordDisplay) -> bool:
    """A search tells whether a value is there, so without a reveal it may not touch what may be personal."""
    stream, home = display.stream, set(quarantine.manifest.keys.partitioned)
    if display.personal and (not home or home & display.personal):
        raise Refused(
            f"a key of {stream.name} may be personal, so a search for one is a reveal; "
            "pass --reveal and --reason"
        )
    return not display.personal


def sent_under(
    key: bytes, quarantine: Quarantine, display: RecordDisplay, spans: Mapping[Partition, range], since: int
) -> Iterator[TracedRecord]:
    stream, slots = quarantine.stream, quarantine.manifest.partitions
    by_key, applied = (
        searches_kafka_keys(quarantine, display),
        home_of(quarantine.catalog, quarantine.manifest),
    )
    messages = (one for one in quarantine.cluster.read(spans) if not since or one.timestamp()[1] >= since)
    for portion in message_portions(messages):
        values, headers = list(map(Message.value, portion)), read_headers(portion)[0]
        decoded, keys = quarantine.decode_raw(values, headers), list(map(Message.key, portion))
        left = _left_to_other(quarantine, values, headers)
        homes = applied.keys(decoded, keys)
        rows = {at: row for row, at in enumerate(decoded.rows.tolist())}
        found = [
            at
            for at, home in enumerate(homes)
            if at not in left and (key in (home, keys[at]) if by_key else home == key and at in rows)
        ]
        prints = fingerprints(decoded) if found else {}
        for at in found:
            message, number = portion[at], partition_of(portion[at]).number
            (home,) = home_partitions([homes[at] if stream.keeps_state else None], slots)
            yield TracedRecord(
                partition=number,
                offset=offset_of(message),
                timestamp=message.timestamp()[1],
                stamped=message.timestamp()[0] == TIMESTAMP_LOG_APPEND_TIME,
                key=keys[at],
                major=stream.major,
                fingerprint=prints.get(at),
                is_tombstone=message.value() is None,
                home=number % slots if home < 0 else home,
                shown=display.rows(decoded.frame[rows[at]])[0]
                if at in rows
                else display.payload(message.value()),
            )


def _left_to_other(
    quarantine: Quarantine, values: list[bytes | None], headers: list[Headers | None]
) -> set[int]:
    """A record is traced in its own major version, and one that has none in the current."""
    if not quarantine.loaded.previous:
        return set()
    others = quarantine.versions[1].of_other_version(values, headers)
    return set(range(len(values))) - others if quarantine.stream is quarantine.loaded else others


def decode(decoder: Decoder, messages: Sequence[Message]) -> DecodedBatch:
    return decoder.decode([message.value() or b"" for message in messages], read_headers(messages)[0])


def fingerprints(decoded: DecodedBatch) -> dict[int, int]:
    """By position, of the records that fit the schema."""
    rows = zip(decoded.rows.tolist(), decoded.fingerprints().tolist(), strict=True)
    return {at: fingerprint for at, fingerprint in rows if at not in decoded.violations}


#: How far the clocks of workers and brokers may disagree.
_SKEW_MS = 300_000

Place = tuple[int, int]
#: A validated record does not name its source. It has the same partition, key, timestamp and values.
Likeness = tuple[int, bytes | None, int, int | None]


class TraceEvidence:
    """Reads in the order that records travel, so that one which moves on meanwhile is still found."""

    def __init__(self, quarantine: Quarantine, records: Sequence[TracedRecord]) -> None:
        self._quarantine, self._cluster, self._manifest = quarantine, quarantine.cluster, quarantine.manifest
        topics = self._manifest.topics
        self._sources = {f"{topics.raw}:{one.partition}:{one.offset}": one for one in records}
        self._validated = self._cluster.topic(topics.validated)
        kept = self._cluster.config(topics.validated)["message.timestamp.type"] == "CreateTime"
        self._timed = kept and all(one.timestamp > 0 for one in records)
        #: False where `home` was said late, since earlier records may have left on other partitions.
        self._placed = not (self._manifest.keys.inferred_until and self._manifest.keys.partitioned)
        self._entries = last_entries(self._cluster, self._cluster.topic(topics.ledger).partitions)
        self.in_inbox = set(self._in_inbox())
        #: The latest attempt of each.
        self.held = self._held()
        closed = {(held.slot, held.number) for held in self.held.values() if not held.cell}
        #: By slot and number.
        self.ends = close_reasons(self._cluster, quarantine.open_topic, closed)
        self.accepted: defaultdict[Likeness, list[Place]] = defaultdict(list)
        #: By replay key.
        self.recovered: dict[str, Place] = {}
        self._read_validated(records)

    def likeness(self, one: TracedRecord) -> Likeness:
        return one.home * self._placed, one.key, one.timestamp * self._timed, one.fingerprint

    def was_read(self, one: TracedRecord) -> bool:
        return one.offset < self._position(Partition(self._manifest.topics.raw, one.partition))

    def validated_is_whole(self, one: TracedRecord) -> bool:
        """Whether its partition still has all that was written since the record arrived."""
        start = self._starts[Partition(self._validated.name, one.home)]
        marks = read_marks(self._quarantine.catalog, self._validated) if start and one.stamped else ()
        before = (mark.ends for mark in marks if mark.time + _SKEW_MS < one.timestamp)
        return not start or any(ends[one.home] >= start for ends in before if one.home < len(ends))

    def quarantine_is_whole(self, one: TracedRecord) -> bool:
        slots = {one.home, one.partition % self._manifest.partitions} & self._trimmed.keys()
        return all(one.stamped and self._trimmed[slot] < one.timestamp for slot in slots)

    @cached_property
    def _starts(self) -> dict[Partition, int]:
        return self._cluster.starts(self._validated.partitions)

    @cached_property
    def _trimmed(self) -> dict[int, float]:
        """For each quarantine partition that has lost records, when its oldest remaining one was written."""
        spans = self._cluster.spans(self._quarantine.topic.partitions)
        firsts = {p: next(self._cluster.read({p: span}), None) for p, span in spans.items() if span.start}
        return {p.number: first.timestamp()[1] if first else float("inf") for p, first in firsts.items()}

    def _position(self, partition: Partition) -> int:
        entry = self._entries.get(partition.number % self._manifest.partitions, LedgerEntry())
        return entry.moved(self._manifest.moves).get(partition, 0)

    def _in_inbox(self) -> Iterator[TracedRecord]:
        spans = self._cluster.spans(self._cluster.topic(self._manifest.topics.inbox).partitions)
        unread = {p: range(max(span.start, self._position(p)), span.stop) for p, span in spans.items()}
        arrivals = parse_inbox(self._cluster.read(unread), self._manifest.partitions)
        return (self._sources[source] for source, _, _ in arrivals if source in self._sources)

    def _held(self) -> dict[TracedRecord, QuarantinedRecord]:
        found: dict[TracedRecord, QuarantinedRecord] = {}
        for portion in parse_quarantined(self._cluster.read(self._quarantine.spans())):
            for held in portion:
                one = self._sources.get(held.text(h.SOURCE))
                ours = one and int(held.named[h.TIMESTAMP]) == one.timestamp
                if one and ours and (one not in found or found[one].attempts <= held.attempts):
                    found[one] = replace(held, value=None)
        self._quarantine.open_set().mark(found.values())
        return found

    def _read_validated(self, records: Sequence[TracedRecord]) -> None:
        closed = {held.id for held in self.held.values() if not held.cell}
        wanted = {self.likeness(one) for one in records}
        stems = {likeness[:3] for likeness in wanted}
        manifest, registry = self._manifest, self._quarantine.registry
        decoder = self._quarantine.stream.decoder(manifest.schema_id, registry.schema, raw=False)
        for portion in message_portions(
            self._validated_since(records, everywhere=bool(closed) or not self._placed)
        ):
            alike = [one for one in self._unreplayed(portion, closed) if self._stem(one) in stems]
            prints = fingerprints(decode(decoder, alike)) if alike else {}
            for at, message in enumerate(alike):
                likeness = (*self._stem(message), prints.get(at))
                if likeness in wanted and len(self.accepted[likeness]) < len(records):
                    self.accepted[likeness].append(_place(message))

    def _validated_since(self, records: Sequence[TracedRecord], *, everywhere: bool) -> Iterator[Message]:
        """A repair may have given a record another home."""
        homes = {one.home for one in records}
        partitions = [p for p in self._validated.partitions if everywhere or p.number in homes]
        earliest = min(one.timestamp for one in records) if self._timed else 0
        starts = (
            self._cluster.offsets_at(partitions, earliest) if earliest else self._cluster.starts(partitions)
        )
        return self._cluster.read({p: range(starts[p], end) for p, end in self._cluster.ends(starts).items()})

    def _unreplayed(self, portion: list[Message], closed: Collection[str]) -> Iterator[Message]:
        for message, headers in zip(portion, h.read_headers(portion)[0], strict=True):
            if (replay := h.text_of(headers, h.REPLAY_KEY)) is None:
                if h.text_of(headers, h.CONVERTED) is None:
                    yield message
            elif replay in closed:
                self.recovered[replay] = _place(message)

    def _stem(self, message: Message) -> tuple[int, bytes | None, int]:
        return (
            partition_of(message).number * self._placed,
            message.key(),
            message.timestamp()[1] * self._timed,
        )


def _place(message: Message) -> Place:
    return partition_of(message).number, offset_of(message)


MOST_RECORDS = 1_000

Fate = dict[str, Any]


def trace(
    quarantine: Quarantine, key: bytes, display: RecordDisplay | None = None, *, since: int = 0
) -> dict[str, Any]:
    """The oldest raw records with this Kafka key or home key, from `since` on. Ready for JSON."""
    display = display or RecordDisplay(quarantine.stream)
    cluster, raw = quarantine.cluster, quarantine.manifest.topics.raw
    notes = (
        []
        if searches_kafka_keys(quarantine, display)
        else ["Kafka keys may be personal, and only --reveal searches them"]
    )
    spans = cluster.spans(cluster.topic(raw).partitions)
    starts = cluster.offsets_at(list(spans), since) if since else {p: span.start for p, span in spans.items()}
    notes += [
        f"cannot tell what {partition} held before offset {span.start}: those records have expired"
        for partition, span in spans.items()
        if 0 < span.start == starts[partition]
    ]
    searched = {p: range(starts[p], spans[p].stop) for p in spans}
    found = (
        one for version in quarantine.versions for one in sent_under(key, version, display, searched, since)
    )
    records = heapq.nsmallest(MOST_RECORDS + 1, found, key=attrgetter("timestamp", "partition", "offset"))
    if records[MOST_RECORDS:]:
        notes.append(f"there are more; go on with --since {show_time(max(0, records.pop().timestamp))}")
    fates: dict[TracedRecord, Fate] = {}
    for version in quarantine.versions:
        if own := [one for one in records if one.major == version.stream.major]:
            fates.update(_TraceOutcomes(version, own, display).all())
    return {"records": [_described(raw, one) | fates[one] for one in records], "notes": notes}


class _TraceOutcomes:
    def __init__(self, quarantine: Quarantine, records: list[TracedRecord], display: RecordDisplay) -> None:
        self._stream, self._manifest, self._records = quarantine.stream, quarantine.manifest, records
        self._evidence, self._hidden = TraceEvidence(quarantine, records), display.personal

    def all(self) -> Iterator[tuple[TracedRecord, Fate]]:
        evidence = self._evidence
        twins: defaultdict[Likeness, list[TracedRecord]] = defaultdict(list)
        for one in self._records:
            if one in evidence.held:
                yield one, self._quarantined(one, evidence.held[one])
            else:
                twins[evidence.likeness(one)].append(one)
        for likeness, alike in twins.items():
            yield from self._of_twins(alike, evidence.accepted[likeness])

    def _of_twins(
        self, alike: list[TracedRecord], places: list[Place]
    ) -> Iterator[tuple[TracedRecord, Fate]]:
        """Of equal records in one raw partition, the first are the accepted ones."""
        judged = [one for one in alike if not self._unsettled(one)]
        doubtful = len(judged) > len(places) and (
            len({one.partition for one in judged}) > 1 or any(map(self._maybe_skipped, judged))
        )
        accepted = dict(zip(judged, places, strict=False))
        for one in alike:
            if places and doubtful and one in judged:
                yield one, _cannot_tell(f"it or an equal record was accepted at {self._at(places[0])}")
            elif one in accepted:
                yield one, {"outcome": "accepted", "at": self._at(accepted[one])}
            else:
                yield one, self._unsettled(one) or self._traceless(one)

    def _unsettled(self, one: TracedRecord) -> Fate | None:
        if not self._evidence.was_read(one):
            return {"outcome": "not yet read"}
        if one in self._evidence.in_inbox:
            return {"outcome": "not yet read", "why": "it is in the inbox, on its way home"}
        return None

    def _traceless(self, one: TracedRecord) -> Fate:
        if self._maybe_skipped(one):
            return _cannot_tell("the stream's start or a seek may have skipped it")
        if not self._evidence.validated_is_whole(one):
            return _cannot_tell("validated records that may include it have expired")
        if not self._evidence.quarantine_is_whole(one):
            return _cannot_tell("quarantined records that may include it have been removed")
        if one.is_tombstone or one.fingerprint is None or not self._stream.contract.primary_key:
            return _cannot_tell("it cannot be a duplicate, and no output has it")
        return {"outcome": "duplicate"}

    def _maybe_skipped(self, one: TracedRecord) -> bool:
        here = self._manifest.topics.raw, one.partition
        places = (place for move in self._manifest.moves for place in move.places)
        return any(place[:2] == here and place.offset > one.offset for place in places)

    def _quarantined(self, one: TracedRecord, held: QuarantinedRecord) -> Fate:
        history = {"violations": held.evidence(self._hidden), "id": held.id}
        if place := self._evidence.recovered.get(held.id):
            return {"outcome": "accepted", "at": self._at(place), "why": "on a replay", **history}
        fate = {"outcome": "quarantined", "open": bool(held.cell), "attempts": held.attempts, **history}
        if held.cell:
            return fate
        end = self._evidence.ends.get((held.slot, held.number))
        if end == DUPLICATED:
            return {"outcome": "duplicate", "why": "on a replay", **history}
        if end == DISCARDED:
            return fate | {"why": "discarded"}
        if one in self._evidence.in_inbox:
            return fate | {"why": "a command for it is under way"}
        if not self._evidence.validated_is_whole(one):
            return fate | {"why": "it may have been replayed, and since expired"}
        return fate | {"why": "no topic says how; an erasure may be under way"}

    def _at(self, place: Place) -> str:
        return f"{self._manifest.topics.validated}:{place[0]}:{place[1]}"


def _cannot_tell(why: str) -> Fate:
    return {"outcome": "cannot tell", "why": why}


def _described(raw: str, one: TracedRecord) -> dict[str, Any]:
    return {"source": f"{raw}:{one.partition}:{one.offset}", "timestamp": one.timestamp, "value": one.shown}


__all__ = ["trace"]
