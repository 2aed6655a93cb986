"""Which of a slot's quarantined records are open: kept in its state, and told to the open topic."""

from array import array
from collections.abc import Mapping

from headrace.client import headers as h
from headrace.client.manifest import Manifest
from headrace.pipelines.engine.plan import Output
from headrace.pipelines.gate.cells import CHUNK, HEAD, Head, pack_chunk, pack_entries, summarise, unpack_chunk
from headrace.pipelines.state.overlay import Overlay, state_key

# No UTF-8 text holds this byte, and the other keys of the state hold other such bytes.
_OURS = b"\xfc"
_HEAD = state_key(_OURS + HEAD)
_LEAST_RENEWAL_MS = 1_000


def _key(index: int) -> bytes:
    return state_key(_OURS + b"%d" % index)


def _stored_head(state: Overlay) -> Head | None:
    packed = state.read([_HEAD]).get(_HEAD)
    return Head.unpack(packed) if packed else None


def still_needed(state: Overlay, since: int) -> int:
    """`since`, or earlier if the open set was last renewed before then."""
    head = _stored_head(state)
    return min(since, head.renewed) if head and head.live else since


class OpenSet:
    """One slot's, during one batch."""

    def __init__(self, state: Overlay, manifest: Manifest, now: int) -> None:
        self._state, self._now = state, now
        of, self._topic = (
            manifest.topic_ids.get(name, "") for name in (manifest.topics.quarantine, manifest.topics.open)
        )
        head = _stored_head(state)
        # Numbers start from the clock, so none is used twice after an empty set has expired.
        self._head = head if head and head.of == of else Head(of, self._topic, now * CHUNK, now)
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

    def save(self, slot: int, lifetime_ms: int) -> list[Output]:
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


def open_sets(states: Mapping[int, Overlay], manifest: Manifest, now: int) -> dict[int, OpenSet]:
    return {slot: OpenSet(state, manifest, now) for slot, state in states.items()}


def saved(sets: Mapping[int, OpenSet], lifetime_ms: int) -> list[Output]:
    return [output for slot, one in sets.items() for output in one.save(slot, lifetime_ms)]
