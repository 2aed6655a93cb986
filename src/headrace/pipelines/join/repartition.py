"""Stage: choose the slots that must see each record.

A right record goes to the slot of its own cell. A left one goes to the slot of every cell that its circle
touches, once. So each pair meets in exactly one slot.

Stage: read the sides, and send each record that is in time to the slots that must see it.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headrace.catalog.join_manifest import JoinTopics
from headrace.kafka import headers as h
from headrace.kafka.records import OutputRecord, Partition
from headrace.pipelines.join.index import ROWS_TOUCHED, Cells, GeoGrid
from headrace.pipelines.join.points import LEFT, POINT, JoinSource, Points, pack_messages
from headrace.pipelines.join.stream_time import JoinSlotState, StreamTime
from headrace.pipelines.processor.api import ProcessorResult
from headrace.pipelines.processor.batch import RecordBatch

#: Cells for routing are this many bits coarser each way, so that most circles lie within one.
_COARSER = 3
#: A circle that touches more columns than this, near a pole, goes to every slot.
_MOST_COLUMNS = 4


def route(points: Points, fine: GeoGrid, slots: int) -> NDArray[np.bool_]:
    """By point and slot: whether it goes there."""
    grid, goes = fine.coarser(_COARSER), np.zeros((len(points), slots), dtype=bool)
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
    """Part of the stored format: state lives where this put it."""
    mixed = (rows << 32 | columns).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> np.uint64(40)).astype(np.int64) % slots


#: On the late topic: `late`, `size` or `unreadable`.
REASON = "headrace.reason"
#: Among the ledger's maxima: the grace, in milliseconds, under which no record would have been late.
NEEDED_GRACE = "needed_grace"
#: A slot with no records for another tells it of its clocks this often at most.
_BEAT_MS = 500

_Load = tuple[Points, list[bytes]]


@dataclass(frozen=True)
class JoinRepartitioner:
    topics: JoinTopics
    grid: GeoGrid
    clocks: StreamTime

    def send(
        self, batch: RecordBatch, standings: Mapping[int, JoinSlotState], result: ProcessorResult
    ) -> None:
        loads: defaultdict[int, list[_Load]] = defaultdict(list)
        for source in self.clocks.sources:
            if positions := [at for at, topic in enumerate(batch.topics) if topic == source.topic]:
                self._read(source, batch.only(positions), standings, loads, result)
        for slot, standing in standings.items():
            result.outputs[self.topics.inbox] += self._parcels(slot, standing, loads[slot], batch.time)

    def _read(
        self,
        source: JoinSource,
        batch: RecordBatch,
        standings: Mapping[int, JoinSlotState],
        loads: defaultdict[int, list[_Load]],
        result: ProcessorResult,
    ) -> None:
        positions, points, payloads, aside = source.place(batch)
        partitions, arrivals = np.array(batch.partitions), batch.arrivals[positions]
        for number in np.unique(partitions).tolist():
            slot, here = number % self.clocks.slots, np.flatnonzero(partitions[positions] == number)
            late = np.zeros(0, dtype=bool)
            if len(here):
                partition, side = Partition(source.topic, number), source.sides[0]
                over = self.clocks.lateness(
                    standings[slot], partition, side, points["time"][here], arrivals[here]
                )
                if (late := over > 0).any():
                    newest = result.tallies[slot].newest
                    newest[NEEDED_GRACE] = max(
                        newest.get(NEEDED_GRACE, 0), int(over.max()) + self.clocks.grace
                    )
            aside |= {positions[at]: "late" for at in here[late].tolist()}
            for side in source.sides:
                timely = points[here[~late]]
                timely["side"] = side
                loads[slot].append((timely, [payloads[at] for at in here[~late].tolist()]))
            counts = {"received": int((partitions == number).sum()), "joined": int((~late).sum())}
            _count(result, slot, source, counts)
        for at, reason in sorted(aside.items()):
            slot = batch.partitions[at] % self.clocks.slots
            _count(result, slot, source, {"late" if reason == "late" else "set_aside": 1})
            result.outputs[self.topics.late].append(_kept(batch, at, slot, reason))

    def _parcels(
        self, slot: int, standing: JoinSlotState, loads: list[_Load], now: int
    ) -> list[OutputRecord]:
        beat = self.clocks.beat(standing, slot, now)
        points = np.concatenate([np.zeros(0, POINT), *(points for points, _ in loads)])
        to_all = beat != standing.told and abs(now - standing.told_at) >= _BEAT_MS
        if to_all:
            standing.told, standing.told_at = beat, now
        elif not len(points):
            return []
        payloads = [payload for _, own in loads for payload in own]
        return [
            (parcel, None, target, 0, [])
            for target, chosen in enumerate(
                map(np.flatnonzero, route(points, self.grid, self.clocks.slots).T)
            )
            if to_all or len(chosen)
            for parcel in pack_messages(
                slot, standing.told, points[chosen], [payloads[at] for at in chosen.tolist()]
            )
        ]


def _count(result: ProcessorResult, slot: int, source: JoinSource, counts: Mapping[str, int]) -> None:
    result.tallies[slot].counts.update(counts)
    result.tallies[slot].labelled["stream", source.stream.name].update(counts)


def _kept(batch: RecordBatch, position: int, slot: int, reason: str) -> OutputRecord:
    ours: h.Headers = [(REASON, reason.encode()), (h.SOURCE, batch.source(position).encode())]
    if reason == "size":
        return None, None, slot, 0, ours
    return batch.values[position], batch.keys[position], slot, 0, (batch.headers[position] or []) + ours
