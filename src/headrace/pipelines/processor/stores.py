"""The state stores of the slots that a worker holds, restored from their journals."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from pathlib import Path

from headrace.core.disk import LEAST_FREE_BYTES, require_free, require_room
from headrace.kafka.cluster import Cluster
from headrace.kafka.records import Partition, offset_of, partition_of
from headrace.kafka.scanner import Scanner
from headrace.pipelines.processor.api import Topology
from headrace.pipelines.state.changes import StateChanges, StateTransaction
from headrace.pipelines.state.runs import StateMemory
from headrace.pipelines.state.store import StateStore


@dataclass
class StateStores:
    """One store a slot, in `directory/JOURNAL_TOPIC_ID/SLOT`, so that another journal's is never opened."""

    cluster: Cluster
    directory: Path
    memory: StateMemory = field(default_factory=StateMemory)
    #: For the write buffers of all the stores together, and for the consumer's queue in a restore.
    _buffer_bytes: int = 2**26
    _journal_id: str = ""
    _slots: set[int] = field(default_factory=set)
    _open: dict[int, StateStore] = field(default_factory=dict)
    #: After a disk fault, the free space that is needed before the disk is used again.
    _needed: int = 0

    def apply(self, slot: int, changes: StateChanges, offset: int, lifetime_ms: int) -> None:
        """Stores committed changes. Raises DiskUnwritable once the write buffers would not fit on disk."""
        self._open[slot].apply(changes, offset, lifetime_ms)
        require_free(self.directory, LEAST_FREE_BYTES + self._buffered)
        self.limit_buffers(self._buffer_bytes)

    def limit_buffers(self, size: int) -> None:
        self._buffer_bytes = size
        while self._buffered > size:
            max(self._open.values(), key=attrgetter("buffered")).flush()

    def suspend(self, *, wipe: bool) -> None:
        """After a disk fault: closes the stores. Deletes those of unassigned slots, or with `wipe` all."""
        self._needed = LEAST_FREE_BYTES + sum(store.needed_bytes for store in self._open.values())
        for path in (self.directory / self._journal_id).glob("*"):
            if path.name not in map(str, self._slots):
                shutil.rmtree(path, ignore_errors=True)
        for store in self._open.values() if wipe else ():
            store.wipe()
        self.close()

    def require_usable(self) -> None:
        """After `suspend`, raises DiskUnwritable until the disk has room. Then call `restore`."""
        if self._needed:
            require_room(self.directory, self._needed)
            self._needed = 0

    def transactions(self, pending: Mapping[int, StateChanges]) -> dict[int, StateTransaction]:
        """A transaction for each slot, on the state as it will be once `pending` is stored."""
        newer = {slot: [changes.entries.table] for slot, changes in pending.items()}
        return {
            slot: StateTransaction(partial(store.get, newer=newer.get(slot, ())))
            for slot, store in self._open.items()
        }

    def restore(self, topology: Topology, slots: Iterable[int], tick: Callable[[], None]) -> None:
        """Opens the slots' stores and replays their journals' tails. `tick` may raise to interrupt."""
        self._open_only(topology.journal.id, set(slots))
        spans = self.cluster.spans([Partition(topology.journal.name, slot) for slot in self._open])
        tails = {p: range(self._open[p.number].catch_up_from(span), span.stop) for p, span in spans.items()}
        # A store would not notice until its first flush. `suspend` must know the slots by now.
        require_room(self.directory)
        if not any(tails.values()):
            return
        with closing(Scanner(self.cluster.env, min(self._buffer_bytes, Scanner.QUEUE_BYTES))) as scanner:
            for message in scanner.read(tails, tick):
                partition, offset = partition_of(message), offset_of(message)
                changes = StateChanges.unpack(message.value() or b"", f"{partition}:{offset}")
                self.apply(partition.number, changes, offset, topology.lifetime_ms)
                tick()

    def expire(self, topology: Topology, before_ms: Callable[[StateTransaction], int]) -> None:
        """Deletes the runs written wholly before each slot's time, from the journal first."""
        for slot, store in self._open.items():
            if offset := store.expired_offset(before_ms(StateTransaction(store.get))):
                self.cluster.trim({Partition(topology.journal.name, slot): offset})
                store.drop_below(offset)

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    @property
    def _buffered(self) -> int:
        return sum(store.buffered for store in self._open.values())

    def _open_only(self, journal_id: str, slots: set[int]) -> None:
        if journal_id != self._journal_id:
            self.close()
            for other in self.directory.glob("*"):
                if other.name != journal_id:
                    shutil.rmtree(other, ignore_errors=True)
            self._journal_id = journal_id
        self._slots = slots
        for slot in self._open.keys() - slots:
            self._open.pop(slot).close()
        for slot in slots - self._open.keys():
            self._open[slot] = StateStore(self.directory / journal_id / str(slot), self.memory)
