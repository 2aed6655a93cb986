"""A join's first stage: send each source record that is not late to the slots that must see it.

A right record goes to the slot of its own map cell. A left one goes to the slot of every cell that its circle
touches, once. So each pair meets in exactly one slot.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headrace.catalog.join_manifest import JoinTopics
from headrace.catalog.manifest import NEEDED_GRACE
from headrace.kafka.headers import SOURCE, Headers
from headrace.kafka.records import OutputRecord, Partition
from headrace.pipelines.join.index import ROWS_TOUCHED, Cells, GeoGrid
from headrace.pipelines.join.points import LEFT, POINT, JoinSource, PointMessage, Points
from headrace.pipelines.join.stream_time import JoinSlotState, StreamTime
from headrace.pipelines.processor.api import ProcessorResult
from headrace.pipelines.processor.batch import RecordBatch

#: A header on the late topic: `late`, `size` or `unreadable`.
REASON = "headrace.reason"
#: A slot sends new watermarks to all slots this often at most.
_WATERMARK_MS = 500
#: Cells for routing are this many bits coarser each way, so that most circles lie within one.
_COARSER = 3
#: A circle that touches more columns than this, near a pole, goes to every slot.
_MOST_COLUMNS = 4

#: Points with their payloads.
_Outgoing = tuple[Points, list[bytes]]


@dataclass(frozen=True)
class JoinRepartitioner:
    topics: JoinTopics
    grid: GeoGrid
    time: StreamTime

    def send(self, batch: RecordBatch, states: Mapping[int, JoinSlotState], result: ProcessorResult) -> None:
        """Adds records for the inbox and the late topic to `result`, and advances the slots' stream times."""
        outgoing: defaultdict[int, list[_Outgoing]] = defaultdict(list)
        for source in self.time.sources:
            if positions := [at for at, topic in enumerate(batch.topics) if topic == source.topic]:
                for slot, points in self._read(source, batch.only(positions), states, result):
                    outgoing[slot].append(points)
        for slot, state in states.items():
            result.outputs[self.topics.inbox] += self._messages(slot, state, outgoing[slot], batch.time)

    def _read(
        self,
        source: JoinSource,
        batch: RecordBatch,
        states: Mapping[int, JoinSlotState],
        result: ProcessorResult,
    ) -> Iterator[tuple[int, _Outgoing]]:
        """Yields the points that are in time, with the slot that read them. Counts all records."""

        def count(slot: int, **counts: int) -> None:
            result.tallies[slot].counts.update(counts)
            result.tallies[slot].labelled["stream", source.stream.name].update(counts)

        positions, points, payloads, rejected = source.locate(batch)
        arrivals = batch.arrivals[positions]
        for number in np.unique(batch.numbers).tolist():
            slot, here = number % self.time.slots, np.flatnonzero(batch.numbers[positions] == number)
            late = np.zeros(0, dtype=bool)
            if len(here):
                partition, side = Partition(source.topic, number), source.sides[0]
                over = self.time.advance(states[slot], partition, side, points["time"][here], arrivals[here])
                if (late := over > 0).any():
                    newest, needed = result.tallies[slot].newest, int(over.max()) + self.time.grace
                    newest[NEEDED_GRACE] = max(newest.get(NEEDED_GRACE, 0), needed)
            rejected |= {positions[at]: "late" for at in here[late].tolist()}
            for side in source.sides:
                timely = points[here[~late]]
                timely["side"] = side
                yield slot, (timely, [payloads[at] for at in here[~late].tolist()])
            count(slot, received=int((batch.numbers == number).sum()), joined=int((~late).sum()))
        for at, reason in sorted(rejected.items()):
            slot = batch.partitions[at] % self.time.slots
            count(slot, **{"late" if reason == "late" else "set_aside": 1})
            result.outputs[self.topics.late].append(_late_record(batch, at, slot, reason))

    def _messages(
        self, slot: int, state: JoinSlotState, outgoing: list[_Outgoing], now: int
    ) -> Iterator[OutputRecord]:
        watermarks = self.time.watermarks(state, slot, now)
        points = np.concatenate([np.zeros(0, POINT), *(points for points, _ in outgoing)])
        if to_all := watermarks != state.sent and abs(now - state.sent_at) >= _WATERMARK_MS:
            state.sent, state.sent_at = watermarks, now
        elif not len(points):
            return
        payloads = [payload for _, own in outgoing for payload in own]
        for target, goes in enumerate(route(points, self.grid, self.time.slots).T):
            if len(chosen := np.flatnonzero(goes)) or to_all:
                own = [payloads[at] for at in chosen.tolist()]
                for message in PointMessage.pack(slot, state.sent, points[chosen], own):
                    yield message, None, target, 0, []


def route(points: Points, fine: GeoGrid, slots: int) -> NDArray[np.bool_]:
    """By point and slot: whether it goes there."""
    grid, goes = GeoGrid(max(0, fine.bits - _COARSER), fine.reach), np.zeros((len(points), slots), dtype=bool)
    goes[np.arange(len(points)), _slot(grid.row(points["lat"]), grid.column(points["lon"]), slots)] = True
    left = np.flatnonzero(points["side"] == LEFT)
    cover = grid.cover(points["lat"][left], points["lon"][left])
    for up in range(ROWS_TOUCHED):
        for east in range(_MOST_COLUMNS):
            there = (cover.bottom + up <= cover.top) & (east < cover.width)
            columns = (cover.west[there] + east) % grid.columns
            goes[left[there], _slot(cover.bottom[there] + up, columns, slots)] = True
    goes[left[cover.width > _MOST_COLUMNS]] = True
    return goes


def _slot(rows: Cells, columns: Cells, slots: int) -> Cells:
    """Part of the stored format: held records lie where this put them."""
    mixed = (rows << 32 | columns).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> np.uint64(40)).astype(np.int64) % slots


def _late_record(batch: RecordBatch, position: int, slot: int, reason: str) -> OutputRecord:
    added: Headers = [(REASON, reason.encode()), (SOURCE, batch.source(position).encode())]
    if reason == "size":
        return None, None, slot, 0, added
    return batch.values[position], batch.keys[position], slot, 0, (batch.headers[position] or []) + added
