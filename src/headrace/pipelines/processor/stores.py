"""The stores of the slots that a worker holds, kept level with their journals."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from operator import attrgetter
from pathlib import Path

from headrace.core.disk import LEAST_FREE_BYTES, require_free, require_room
from headrace.kafka.cluster import Cluster
from headrace.kafka.records import Partition, offset_of, partition_of
from headrace.kafka.scanner import Scanner
from headrace.pipelines.processor.topology import Topology
from headrace.pipelines.state.bloom import StateMemory
from headrace.pipelines.state.changes import StateChanges, StateTransaction
from headrace.pipelines.state.store import StateStore


class StateStores:
    def __init__(self, cluster: Cluster, directory: Path, memory: StateMemory | None = None) -> None:
        self._cluster, self._directory, self._memory = cluster, directory, memory or StateMemory()
        #: For the write buffers of all the stores together, and for the consumer's queue in a restore.
        self.buffer_bytes = 2**26
        self._journal_id = ""
        self._slots: set[int] = set()
        self._open: dict[int, StateStore] = {}
        #: After a fault, the free space that the disk must have before it is used again.
        self._needed = 0

    def apply(self, slot: int, changes: StateChanges, offset: int, lifetime_ms: int) -> None:
        """Raises DiskUnwritable as soon as the write buffers would no longer fit on the disk."""
        self._open[slot].apply(changes, offset, lifetime_ms)
        require_free(self._directory, LEAST_FREE_BYTES + self._buffered)
        self.limit_buffers(self.buffer_bytes)

    def limit_buffers(self, size: int) -> None:
        self.buffer_bytes = size
        while self._buffered > size:
            max(self._open.values(), key=attrgetter("buffered")).flush()

    def suspend(self, *, wipe: bool) -> None:
        """After a fault of the disk: closes the stores, and deletes those of slots that are not held."""
        self._needed = LEAST_FREE_BYTES + sum(store.needed_bytes for store in self._open.values())
        for path in (self._directory / self._journal_id).glob("*"):
            if path.name not in map(str, self._slots):
                shutil.rmtree(path, ignore_errors=True)
        for store in self._open.values() if wipe else ():
            store.wipe()
        self.close()

    def require_usable(self) -> None:
        """After `suspend`, raises Blocked until the disk has room. Then restore."""
        if self._needed:
            require_room(self._directory, self._needed)
            self._needed = 0

    def transactions(self, pending: Mapping[int, StateChanges]) -> dict[int, StateTransaction]:
        """The state as it will be once the pending changes are stored."""
        return {
            slot: StateTransaction(
                StateTransaction(store.get, pending[slot].values).read if slot in pending else store.get
            )
            for slot, store in self._open.items()
        }

    def restore(self, topology: Topology, slots: Iterable[int], tick: Callable[[], None]) -> None:
        """Reads each journal from where its store stands. Safe to interrupt, by `tick` or by a crash."""
        self._hold(topology.journal.id, set(slots))
        spans = self._cluster.spans([Partition(topology.journal.name, slot) for slot in self._open])
        tails = {p: range(self._open[p.number].catch_up_from(span), span.stop) for p, span in spans.items()}
        if not any(tails.values()):
            return
        with closing(Scanner(self._cluster.env, min(self.buffer_bytes, Scanner.QUEUE_BYTES))) as scanner:
            for message in scanner.read(tails, tick):
                partition, offset = partition_of(message), offset_of(message)
                changes = StateChanges.unpack(message.value() or b"", f"{partition}:{offset}")
                self.apply(partition.number, changes, offset, topology.lifetime_ms)
                tick()

    def expire(self, topology: Topology, before_ms: Callable[[StateTransaction], int]) -> None:
        """Forgets what was last written before each state's time, in the journal first."""
        for slot, store in self._open.items():
            if offset := store.dead_below(before_ms(StateTransaction(store.get))):
                self._cluster.trim({Partition(topology.journal.name, slot): offset})
                store.drop_below(offset)

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    @property
    def _buffered(self) -> int:
        return sum(store.buffered for store in self._open.values())

    def _hold(self, journal_id: str, slots: set[int]) -> None:
        """A directory is named for its journal's id, so that of another cluster or topic is never opened."""
        if journal_id != self._journal_id:
            self.close()
            for other in self._directory.glob("*"):
                if other.name != journal_id:
                    shutil.rmtree(other, ignore_errors=True)
            self._journal_id = journal_id
        self._slots = slots
        for slot in self._open.keys() - slots:
            self._open.pop(slot).close()
        for slot in slots - self._open.keys():
            self._open[slot] = StateStore(self._directory / journal_id / str(slot), self._memory)
