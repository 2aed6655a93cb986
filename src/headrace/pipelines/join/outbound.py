"""Stage: read the sides, and send each record that is in time to the slots that must see it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from headrace.client import headers as h
from headrace.client.join_manifest import JoinTopics
from headrace.pipelines.engine.batch import Batch
from headrace.pipelines.engine.plan import Output, Result
from headrace.pipelines.join import parcels
from headrace.pipelines.join.clocks import Clocks
from headrace.pipelines.join.grid import Grid
from headrace.pipelines.join.parcels import POINT, Points
from headrace.pipelines.join.routing import route
from headrace.pipelines.join.sides import Source
from headrace.pipelines.join.standing import Standing
from headrace.scans import Partition

#: On the late topic: `late`, `size` or `unreadable`.
REASON = "headrace.reason"
#: Among the ledger's maxima: the grace, in milliseconds, under which no record would have been late.
NEEDED_GRACE = "needed_grace"
#: A slot with no records for another tells it of its clocks this often at most.
_BEAT_MS = 500

_Load = tuple[Points, list[bytes]]


@dataclass(frozen=True)
class Outbound:
    topics: JoinTopics
    grid: Grid
    clocks: Clocks

    def send(self, batch: Batch, standings: Mapping[int, Standing], result: Result) -> None:
        loads: defaultdict[int, list[_Load]] = defaultdict(list)
        for source in self.clocks.sources:
            if positions := [at for at, topic in enumerate(batch.topics) if topic == source.topic]:
                self._read(source, batch.only(positions), standings, loads, result)
        for slot, standing in standings.items():
            result.outputs[self.topics.inbox] += self._parcels(slot, standing, loads[slot], batch.time)

    def _read(
        self,
        source: Source,
        batch: Batch,
        standings: Mapping[int, Standing],
        loads: defaultdict[int, list[_Load]],
        result: Result,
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

    def _parcels(self, slot: int, standing: Standing, loads: list[_Load], now: int) -> list[Output]:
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
            for parcel in parcels.pack(
                slot, standing.told, points[chosen], [payloads[at] for at in chosen.tolist()]
            )
        ]


def _count(result: Result, slot: int, source: Source, counts: Mapping[str, int]) -> None:
    result.tallies[slot].counts.update(counts)
    result.tallies[slot].labelled["stream", source.stream.name].update(counts)


def _kept(batch: Batch, position: int, slot: int, reason: str) -> Output:
    ours: h.Headers = [(REASON, reason.encode()), (h.SOURCE, batch.source(position).encode())]
    if reason == "size":
        return None, None, slot, 0, ours
    return batch.values[position], batch.keys[position], slot, 0, (batch.headers[position] or []) + ours
