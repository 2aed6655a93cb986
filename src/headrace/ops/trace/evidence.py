"""What the gate's topics say about some raw records."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

from confluent_kafka import Message
from msgspec.structs import replace

from headrace.client import headers as h
from headrace.client.retention import marks_of
from headrace.ops.quarantine import Quarantine
from headrace.ops.quarantine.held import Held, arrivals_in, held_in, message_portions
from headrace.ops.quarantine.register import ends_of
from headrace.ops.trace.search import Sent, decode, fingerprints
from headrace.pipelines.ledger import Entry, last_entries
from headrace.scans import Partition, offset_of, partition_of

#: How far the clocks of workers and brokers may disagree.
_SKEW_MS = 300_000

Place = tuple[int, int]
#: A validated record does not name its source. It has the same partition, key, timestamp and values.
Likeness = tuple[int, bytes | None, int, int | None]


class Evidence:
    """Reads in the order that records travel, so that one which moves on meanwhile is still found."""

    def __init__(self, quarantine: Quarantine, records: Sequence[Sent]) -> None:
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
        self.ends = ends_of(self._cluster, quarantine.open_topic, closed)
        self.accepted: defaultdict[Likeness, list[Place]] = defaultdict(list)
        #: By replay key.
        self.recovered: dict[str, Place] = {}
        self._read_validated(records)

    def likeness(self, one: Sent) -> Likeness:
        return one.home * self._placed, one.key, one.timestamp * self._timed, one.fingerprint

    def was_read(self, one: Sent) -> bool:
        return one.offset < self._position(Partition(self._manifest.topics.raw, one.partition))

    def validated_is_whole(self, one: Sent) -> bool:
        """Whether its partition still has all that was written since the record arrived."""
        start = self._starts[Partition(self._validated.name, one.home)]
        marks = marks_of(self._quarantine.catalog, self._validated) if start and one.stamped else ()
        before = (mark.ends for mark in marks if mark.time + _SKEW_MS < one.timestamp)
        return not start or any(ends[one.home] >= start for ends in before if one.home < len(ends))

    def quarantine_is_whole(self, one: Sent) -> bool:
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
        entry = self._entries.get(partition.number % self._manifest.partitions, Entry())
        return entry.moved(self._manifest.moves).get(partition, 0)

    def _in_inbox(self) -> Iterator[Sent]:
        spans = self._cluster.spans(self._cluster.topic(self._manifest.topics.inbox).partitions)
        unread = {p: range(max(span.start, self._position(p)), span.stop) for p, span in spans.items()}
        arrivals = arrivals_in(self._cluster.read(unread), self._manifest.partitions)
        return (self._sources[source] for source, _, _ in arrivals if source in self._sources)

    def _held(self) -> dict[Sent, Held]:
        found: dict[Sent, Held] = {}
        for portion in held_in(self._cluster.read(self._quarantine.spans())):
            for held in portion:
                one = self._sources.get(held.text(h.SOURCE))
                ours = one and int(held.named[h.TIMESTAMP]) == one.timestamp
                if one and ours and (one not in found or found[one].attempts <= held.attempts):
                    found[one] = replace(held, value=None)
        self._quarantine.register().mark(found.values())
        return found

    def _read_validated(self, records: Sequence[Sent]) -> None:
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

    def _validated_since(self, records: Sequence[Sent], *, everywhere: bool) -> Iterator[Message]:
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
