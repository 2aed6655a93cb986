"""Where a slot reads on from. The ledger decides; the group's offsets mirror it, for fencing and tools.

A tenure: one worker's hold on some slots, from restoring them until a rebalance or a failure.
"""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

from confluent_kafka import TopicPartition
from msgspec.structs import replace

from headrace.catalog.ledger import LedgerEntry, last_entries
from headrace.catalog.manifest import OLDEST, TopicOffset
from headrace.core.clock import now_ms
from headrace.core.errors import Refused
from headrace.kafka.cluster import Cluster, CommittedOffset
from headrace.kafka.membership import SlotAssignment
from headrace.kafka.records import OutputRecord, Partition
from headrace.kafka.transactions import TransactionalProducer
from headrace.pipelines.processor.api import ProcessorResult
from headrace.pipelines.processor.stores import StateStores
from headrace.pipelines.processor.topology import Topology
from headrace.pipelines.state.changes import StateChanges

log = logging.getLogger(__name__)

_MARK = "headrace/1 moves="


class OffsetGap(Refused):
    """Records that were never judged are gone from an input. Only a person can decide to go on."""


def resume_entry(
    cluster: Cluster,
    topology: Topology,
    slot: int,
    entry: LedgerEntry | None,
    committed: Mapping[Partition, CommittedOffset],
) -> LedgerEntry:
    """`entry` with the moves that it has not seen applied, and a position for every input."""
    inputs = topology.inputs(slot)
    ours = {p: committed[p] for p in inputs if p in committed and _moves(committed[p]) >= 0}
    if entry is None:
        moves = min(map(_moves, ours.values()), default=0)
        entry = with_offsets(
            LedgerEntry(moves=moves), {partition: one.offset for partition, one in ours.items()}
        )
    offsets = entry.offsets
    for partition in inputs:
        if partition in committed and offsets.get(partition) not in (None, committed[partition].offset):
            log.warning(
                "%s: the group's offset was changed; going by the ledger. Use `headrace seek`", partition
            )
    moved = entry.moved(topology.moves)
    offsets = {partition: moved.get(partition, 0) for partition in inputs}
    offsets |= cluster.starts([partition for partition in inputs if offsets[partition] == OLDEST])
    return with_offsets(replace(entry, moves=len(topology.moves)), offsets)


def with_offsets(entry: LedgerEntry, offsets: Mapping[Partition, int]) -> LedgerEntry:
    return replace(
        entry, positions=tuple(TopicOffset(*partition, offset) for partition, offset in offsets.items())
    )


def group_offsets(entry: LedgerEntry) -> list[TopicPartition]:
    return [TopicPartition(*place, metadata=f"{_MARK}{entry.moves}") for place in entry.positions]


def group_matches(entry: LedgerEntry, committed: Mapping[Partition, CommittedOffset]) -> bool:
    return all(committed.get(p) == (offset, f"{_MARK}{entry.moves}") for p, offset in entry.offsets.items())


def trusted_offsets(
    topology: Topology, committed: Mapping[Partition, CommittedOffset]
) -> dict[Partition, int]:
    """The group's offsets, less those that a seek has overtaken or that someone else wrote."""
    return {p: one.offset for p, one in committed.items() if _moves(one) >= len(topology.moves)}


def _moves(committed: CommittedOffset) -> int:
    """How many moves an offset has taken in; -1 if we did not write it."""
    return int(committed.metadata.removeprefix(_MARK)) if committed.metadata.startswith(_MARK) else -1


def require_no_gap(cluster: Cluster, offsets: Mapping[Partition, int]) -> None:
    gaps = []
    for partition, span in cluster.spans(list(offsets)).items():
        offset = offsets[partition]
        if offset < span.start:
            gaps.append(
                f"offsets {offset} to {span.start - 1} of {partition} were deleted before they were read"
            )
        elif offset > span.stop:
            gaps.append(f"{partition} was read up to offset {offset} and now ends at {span.stop}")
    if gaps:
        raise OffsetGap(f"{'; '.join(gaps)}. To go on without them, run `headrace seek STREAM past-gap`")


#: An idle slot writes its entry again this often, well before the group's offsets could expire.
_REFRESH_MS = 3_600_000


@dataclass
class ActiveTasks:
    topology: Topology
    share: SlotAssignment
    worker: str
    writer: TransactionalProducer
    stores: StateStores
    entries: dict[int, LedgerEntry]
    #: Slots whose entry Kafka does not have yet.
    unwritten: set[int]
    #: Until the stores are restored it may commit no state changes, but it can say why it waits.
    restored: bool = False

    @classmethod
    def begin(
        cls,
        cluster: Cluster,
        topology: Topology,
        share: SlotAssignment,
        worker: str,
        stores: StateStores,
        tick: Callable[[], None],
    ) -> Self:
        """Settles what earlier owners left open, then reads where they got to.

        The new writer ends this worker's own last transaction. Another's can still commit only if it has
        sent its offsets, and waiting for stable offsets waits for that.
        """
        writer = TransactionalProducer(
            cluster.env, f"{topology.group}.{worker}", topology.largest_bytes, topology.smallest_bytes
        )
        inputs = [partition for slot in share.slots for partition in topology.inputs(slot)]
        committed = cluster.committed(topology.group, inputs, stable=True)
        last = last_entries(cluster, [Partition(topology.ledger.name, slot) for slot in share.slots], tick)
        entries = {s: resume_entry(cluster, topology, s, last.get(s), committed) for s in share.slots}
        unwritten = {s for s, e in entries.items() if e != last.get(s) or not group_matches(e, committed)}
        return cls(topology, share, worker, writer, stores, entries, unwritten)

    def restore(self, tick: Callable[[], None]) -> None:
        self.stores.restore(self.topology, self.share.slots, tick)
        self.restored = True

    @property
    def offsets(self) -> dict[Partition, int]:
        return {p: offset for entry in self.entries.values() for p, offset in entry.offsets.items()}

    def commit(
        self,
        result: ProcessorResult,
        changes: Mapping[int, StateChanges],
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
        self, result: ProcessorResult, reached: Mapping[Partition, int], waiting: str | None
    ) -> dict[int, LedgerEntry]:
        entries, now = {}, now_ms()
        for slot, old in self.entries.items():
            new = with_offsets(old, {p: max(offset, reached.get(p, 0)) for p, offset in old.offsets.items()})
            totals = old.totals.plus(result.tallies[slot]) if slot in result.tallies else old.totals
            stage = old.stage if result.stage is None else result.stage
            new = replace(new, totals=totals, waiting=waiting, stage=stage)
            if new != old or slot in self.unwritten or now - old.time > _REFRESH_MS:
                entries[slot] = replace(new, time=now, worker=self.worker)
        return entries

    def _write_outputs(self, result: ProcessorResult) -> None:
        for topic, outputs in result.outputs.items():
            self.writer.write(topic, outputs)

    def _write_journal(self, changes: Mapping[int, StateChanges]) -> dict[int, list[int]]:
        return {
            slot: self.writer.write_noting_offsets(
                self.topology.journal.name, [(record, None, slot, 0, []) for record in one.pack()]
            )
            for slot, one in changes.items()
        }

    def _write_ledger(self, entries: Mapping[int, LedgerEntry]) -> None:
        records: list[OutputRecord] = [
            (entry.dump(), str(slot).encode(), slot, 0, []) for slot, entry in entries.items()
        ]
        self.writer.write(self.topology.ledger.name, records)

    def _send_offsets(self, entries: Mapping[int, LedgerEntry]) -> None:
        offsets = [offset for entry in entries.values() for offset in group_offsets(entry)]
        self.writer.send_offsets(offsets, self.share.group_metadata)

    def _store(self, changes: Mapping[int, StateChanges], journalled: Mapping[int, list[int]]) -> None:
        for slot, one in changes.items():
            self.stores.apply(slot, one, max(journalled[slot]), self.topology.lifetime_ms)
