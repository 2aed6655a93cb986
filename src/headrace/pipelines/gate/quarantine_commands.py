"""Which of a slot's quarantined records are open: kept in its state, and told to the open topic.

Stage: carry out the commands in the inbox. One for an entry that is closed counts nowhere.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from headrace.catalog.ledger import Tally, label_of
from headrace.catalog.manifest import Manifest
from headrace.catalog.quarantine import (
    CHUNK,
    DISCARDED,
    HEAD,
    InboxCommand,
    OpenSetHead,
    QuarantineEvent,
    ReplayStage,
    cell_of,
    command_among,
    pack_chunk,
    pack_entries,
    since_of,
    summarise,
    unpack_chunk,
)
from headrace.kafka import headers as h
from headrace.kafka.records import OutputRecord
from headrace.pipelines.processor.batch import RecordBatch
from headrace.pipelines.state.changes import StateTransaction, state_key

# No UTF-8 text holds this byte, and the other keys of the state hold other such bytes.
_OURS = b"\xfc"
_HEAD = state_key(_OURS + HEAD)
_LEAST_RENEWAL_MS = 1_000


def _key(index: int) -> bytes:
    return state_key(_OURS + b"%d" % index)


def _stored_head(state: StateTransaction) -> OpenSetHead | None:
    packed = state.read([_HEAD]).get(_HEAD)
    return OpenSetHead.unpack(packed) if packed else None


def still_needed(state: StateTransaction, since: int) -> int:
    """`since`, or earlier if the open set was last renewed before then."""
    head = _stored_head(state)
    return min(since, head.renewed) if head and head.live else since


class OpenSet:
    """One slot's, during one batch."""

    def __init__(self, state: StateTransaction, manifest: Manifest, now: int) -> None:
        self._state, self._now = state, now
        of, self._topic = (
            manifest.topic_ids.get(name, "") for name in (manifest.topics.quarantine, manifest.topics.open)
        )
        head = _stored_head(state)
        # Numbers start from the clock, so none is used twice after an empty set has expired.
        self._head = head if head and head.of == of else OpenSetHead(of, self._topic, now * CHUNK, now)
        self._replaced = head is not None and head.of != of
        self._chunks: dict[int, array[int]] = {}
        self._changed: set[int] = set()
        self._ends: dict[bytes, list[tuple[int, int]]] = {}

    def __getitem__(self, number: int) -> int:
        return (self._chunks.get(number // CHUNK) or self._chunk(number // CHUNK))[number % CHUNK]

    def __setitem__(self, number: int, cell: int) -> None:
        self._chunk(number // CHUNK)[number % CHUNK] = cell
        self._changed.add(number // CHUNK)

    def update(self, cells: Mapping[int, int]) -> None:
        chunks = {index: self._chunk(index) for index in {number // CHUNK for number in cells}}
        self._changed.update(chunks)
        for number, cell in cells.items():
            chunks[number // CHUNK][number % CHUNK] = cell

    def note_end(self, end: bytes, slot: int, number: int) -> None:
        """For `trace`. The entry may be another slot's."""
        self._ends.setdefault(end, []).append((slot, number))

    def add(self, cell: int) -> int:
        """Opens an entry, and gives its number."""
        self[self._head.next] = cell
        self._head.next += 1
        return self._head.next - 1

    def save(self, slot: int, lifetime_ms: int) -> list[OutputRecord]:
        """Writes what has changed to the state, and gives the same for the open topic, with the head last."""
        head = self._head
        chunks = self._renewed(lifetime_ms) | {index: self._packed(index) for index in self._changed}
        if not (chunks or self._replaced or self._ends):
            return []
        self._state.changes |= {_key(index): packed for index, packed in chunks.items() if packed}
        self._state.changes[_HEAD] = head.pack()
        records = {b"%d" % index: packed for index, packed in chunks.items()}
        records |= {b"%s:%d:%d" % (end, *ended[0]): pack_entries(ended) for end, ended in self._ends.items()}
        records[HEAD] = head.pack()
        depth: h.Headers = [(h.DEPTH, b"%d,%d" % head.summary)]
        return [(value, key, slot, 0, depth) for key, value in records.items()]

    def _renewed(self, lifetime_ms: int) -> dict[int, bytes | None]:
        """State expires by when it was written, so what is open is written again well within a lifetime."""
        head = self._head
        if self._now - head.renewed < max(_LEAST_RENEWAL_MS, lifetime_ms // 4) and head.told == self._topic:
            return {}
        head.renewed, head.told = self._now, self._topic
        stored = self._state.read([_key(index) for index in head.live])
        return {index: stored[_key(index)] for index in head.live}

    def _packed(self, index: int) -> bytes | None:
        if summary := summarise(self._chunks[index]):
            self._head.live[index] = summary
            return pack_chunk(self._chunks[index])
        self._head.live.pop(index, None)
        return None

    def _chunk(self, index: int) -> "array[int]":
        if index not in self._chunks:
            key = _key(index)
            self._chunks[index] = unpack_chunk(
                self._state.read([key])[key] if index in self._head.live else None
            )
        return self._chunks[index]


def open_sets(states: Mapping[int, StateTransaction], manifest: Manifest, now: int) -> dict[int, OpenSet]:
    return {slot: OpenSet(state, manifest, now) for slot, state in states.items()}


def saved(sets: Mapping[int, OpenSet], lifetime_ms: int) -> list[OutputRecord]:
    return [output for slot, one in sets.items() for output in one.save(slot, lifetime_ms)]


_COUNTED = {"replay": "replayed", "discard": "discarded", "erase": "erased", "expire": "expired"}
# Looking up a member of an enum is slow.
_SENT, _TAKEN = ReplayStage.SENT, ReplayStage.TAKEN


class QuarantineCommands:
    """Decides first and acts later, since a throttle may yet leave the end of the batch for another time."""

    def __init__(
        self, batch: RecordBatch, manifest: Manifest, sets: Mapping[int, OpenSet], erased: Sequence[int] = ()
    ) -> None:
        """`erased` are the positions of erased records that a seek has brought again. No stage sees them."""
        self._batch, self._sets, self._erased, self._slots = batch, sets, erased, manifest.partitions
        #: By position in the batch: the commands that found their entries open.
        self._taken: dict[int, InboxCommand] = {}
        #: By slot and number: the cells as they will be, should nothing be left.
        self._cells: defaultdict[int, dict[int, int]] = defaultdict(dict)
        self._relayed: dict[int, InboxCommand] = {}
        commands = _commands(batch, manifest)
        spent = self._follow(commands).union(erased)
        self._kept: Sequence[int] = range(len(batch))
        if spent:
            self._kept = [position for position in self._kept if position not in spent]
        #: What the other stages judge, and the replays among that by position.
        self.batch = batch.only(self._kept) if spent else batch
        self.replays = (
            {new: commands[old] for new, old in enumerate(self._kept) if old in commands}
            if spent
            else commands
        )
        if self.replays:
            timestamps = list(self.batch.timestamps)
            for position, command in self.replays.items():
                timestamps[position] = command.timestamp
            self.batch = replace(self.batch, timestamps=timestamps)

    def left(self, deferred: Sequence[int]) -> range:
        """The end of the whole batch, from the first of the judged records that was deferred."""
        return range(self._kept[deferred[0]] if len(deferred) else len(self._batch), len(self._batch))

    def carry_out(self, left: range) -> defaultdict[int, Counter[QuarantineEvent]]:
        """Gives what was closed, by slot."""
        taken = [pair for pair in self._taken.items() if pair[0] not in left] if left else self._taken.items()
        headers, seen = self._batch.headers, []
        for position, command in taken:
            if command.action != "classify":
                own = headers[position] or ()
                producer = dict(own).get(h.PRODUCER) if len(own) > 1 else None
                seen.append((command.slot, command.action, producer, command.contract))
            if command.action == "discard":
                self._sets[command.slot].note_end(DISCARDED, command.slot, command.number)
        for slot, cells in (self._cells_after(taken) if left else self._cells).items():
            self._sets[slot].update(cells)
        closed: defaultdict[int, Counter[QuarantineEvent]] = defaultdict(Counter)
        for (slot, action, producer, contract), records in Counter(seen).items():
            closed[slot][QuarantineEvent(_COUNTED[action], producer, contract)] = records
        return closed

    def count_erased(self, left: range, contract: str, tallies: defaultdict[int, Tally]) -> None:
        """Each repeats a record that has had its outcome, so it counts as a duplicate."""
        for position in self._erased:
            if position not in left:
                tally = tallies[self._batch.partitions[position] % self._slots]
                producer = dict(self._batch.headers[position] or ()).get(h.PRODUCER)
                tally.counts.update(received=1, duplicates=1)
                for label in ("contract", contract), ("producer", label_of(producer)):
                    tally.labelled[label]["duplicates"] += 1

    def relayed(self, left: range) -> list[OutputRecord]:
        batch, outputs = self._batch, list[OutputRecord]()
        for position, command in self._relayed.items():
            if position not in left:
                slot, command.route = command.route[0], command.route[1:]
                headers = [*(batch.headers[position] or ())[:-1], command.header]
                outputs.append((batch.values[position], batch.keys[position], slot, 0, headers))
        return outputs

    def _follow(self, commands: Mapping[int, InboxCommand]) -> set[int]:
        """Gives the positions of those that bring no record to judge here."""
        partitions, spent = self._batch.partitions, set()
        for position, command in commands.items():
            if command.stage is _SENT and command.slot == partitions[position]:
                cells, number = self._cells[command.slot], command.number
                if not (before := cells[number] if number in cells else self._sets[command.slot][number]):
                    spent.add(position)
                    continue
                self._taken[position] = command
                if command.action != "replay":
                    cells[number] = command.cell = _left_by(command, before)
                    spent.add(position)
                    continue
                cells[number], command.stage, command.cell = 0, _TAKEN, before
            if command.route:
                self._relayed[position] = command
            if command.route or command.stage is _SENT:
                spent.add(position)
        return spent

    def _cells_after(self, taken: Iterable[tuple[int, InboxCommand]]) -> dict[int, dict[int, int]]:
        cells: defaultdict[int, dict[int, int]] = defaultdict(dict)
        for _, command in taken:
            cells[command.slot][command.number] = command.cell if command.action == "classify" else 0
        return cells


def _left_by(command: InboxCommand, before: int) -> int:
    return cell_of(since_of(before), command.cell) if command.action == "classify" else 0


def _commands(batch: RecordBatch, manifest: Manifest) -> dict[int, InboxCommand]:
    inbox, slots = manifest.topics.inbox, manifest.partitions
    if inbox not in batch.topics:
        return {}
    return {
        position: command
        for position, (topic, headers) in enumerate(zip(batch.topics, batch.headers, strict=True))
        if topic == inbox and (command := command_among(headers, slots))
    }
