"""A tenure: one worker's hold on some slots, from restoring them until a rebalance or a failure."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

from msgspec.structs import replace

from headrace.clock import now_ms
from headrace.cluster import Cluster
from headrace.pipelines.engine import positions
from headrace.pipelines.engine.membership import Share
from headrace.pipelines.engine.plan import Output, Result, Wiring
from headrace.pipelines.engine.stores import Stores
from headrace.pipelines.engine.transactions import Writer
from headrace.pipelines.ledger import Entry, last_entries
from headrace.pipelines.state.journal import Changes
from headrace.scans import Partition

#: An idle slot writes its entry again this often, well before the group's offsets could expire.
_REFRESH_MS = 3_600_000


@dataclass
class Tenure:
    wiring: Wiring
    share: Share
    worker: str
    writer: Writer
    stores: Stores
    entries: dict[int, Entry]
    #: Slots whose entry Kafka does not have yet.
    unwritten: set[int]
    #: Until the stores are restored it may commit no state changes, but it can say why it waits.
    restored: bool = False

    @classmethod
    def begin(
        cls,
        cluster: Cluster,
        wiring: Wiring,
        share: Share,
        worker: str,
        stores: Stores,
        tick: Callable[[], None],
    ) -> Self:
        """Settles what earlier owners left open, then reads where they got to.

        The new writer ends this worker's own last transaction. Another's can still commit only if it has
        sent its offsets, and waiting for stable offsets waits for that.
        """
        writer = Writer(cluster.env, f"{wiring.group}.{worker}", wiring.largest_bytes, wiring.smallest_bytes)
        inputs = [partition for slot in share.slots for partition in wiring.inputs(slot)]
        committed = cluster.committed(wiring.group, inputs, stable=True)
        last = last_entries(cluster, [Partition(wiring.ledger.name, slot) for slot in share.slots], tick)
        entries = {s: positions.resumed(cluster, wiring, s, last.get(s), committed) for s in share.slots}
        unwritten = {
            s for s, e in entries.items() if e != last.get(s) or not positions.mirrored(e, committed)
        }
        return cls(wiring, share, worker, writer, stores, entries, unwritten)

    def restore(self, tick: Callable[[], None]) -> None:
        self.stores.restore(self.wiring, self.share.slots, tick)
        self.restored = True

    @property
    def offsets(self) -> dict[Partition, int]:
        return {p: offset for entry in self.entries.values() for p, offset in entry.offsets.items()}

    def commit(
        self,
        result: Result,
        changes: Mapping[int, Changes],
        reached: Mapping[Partition, int],
        waiting: str | None,
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        """Steps 1 to 4 count only if 5 succeeds; a restore repeats 6. After any error, end the tenure.

        `meanwhile` is called while another thread waits for Kafka in steps 4 and 5.
        """
        self.unwritten.update(changes)
        entries = self._next_entries(result, reached, waiting)
        if not entries:
            return
        self.writer.begin()
        self._write_outputs(result)  # 1
        journalled = self._write_journal(changes)  # 2
        self._write_ledger(entries)  # 3

        def seal() -> None:
            self._send_offsets(entries)  # 4
            self.writer.commit()  # 5

        if meanwhile:
            with ThreadPoolExecutor(1) as aside:
                sealed = aside.submit(seal)
                meanwhile()
            try:
                sealed.result()
            finally:
                del sealed  # Its error's traceback would keep this frame, and the producer, alive.
        else:
            seal()
        self.entries |= entries
        self.unwritten.clear()
        self._store(changes, journalled)  # 6

    def _next_entries(
        self, result: Result, reached: Mapping[Partition, int], waiting: str | None
    ) -> dict[int, Entry]:
        entries, now = {}, now_ms()
        for slot, old in self.entries.items():
            new = positions.at(old, {p: max(offset, reached.get(p, 0)) for p, offset in old.offsets.items()})
            totals = old.totals.plus(result.tallies[slot]) if slot in result.tallies else old.totals
            stage = old.stage if result.stage is None else result.stage
            new = replace(new, totals=totals, waiting=waiting, stage=stage)
            if new != old or slot in self.unwritten or now - old.time > _REFRESH_MS:
                entries[slot] = replace(new, time=now, worker=self.worker)
        return entries

    def _write_outputs(self, result: Result) -> None:
        for topic, outputs in result.outputs.items():
            self.writer.write(topic, outputs)

    def _write_journal(self, changes: Mapping[int, Changes]) -> dict[int, list[int]]:
        return {
            slot: self.writer.write_noting_offsets(
                self.wiring.journal.name, [(record, None, slot, 0, []) for record in one.pack()]
            )
            for slot, one in changes.items()
        }

    def _write_ledger(self, entries: Mapping[int, Entry]) -> None:
        records: list[Output] = [
            (entry.dump(), str(slot).encode(), slot, 0, []) for slot, entry in entries.items()
        ]
        self.writer.write(self.wiring.ledger.name, records)

    def _send_offsets(self, entries: Mapping[int, Entry]) -> None:
        offsets = [offset for entry in entries.values() for offset in positions.for_group(entry)]
        self.writer.send_offsets(offsets, self.share.proof)

    def _store(self, changes: Mapping[int, Changes], journalled: Mapping[int, list[int]]) -> None:
        for slot, one in changes.items():
            self.stores.apply(slot, one, max(journalled[slot]), self.wiring.lifetime_ms)
