"""The stores of the slots that a worker holds, kept level with their journals."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from headrace.cluster import Cluster
from headrace.pipelines.engine.plan import Wiring
from headrace.pipelines.state.journal import Changes
from headrace.pipelines.state.overlay import Overlay
from headrace.pipelines.state.store import Store
from headrace.scans import Partition, Scanner, offset_of, partition_of

# The journal comes far faster than it is stored, and would be held twice over: as queued, and as taken.
_SHORT_QUEUE = {"queued.max.messages.kbytes": 16_384}


class Stores:
    def __init__(self, cluster: Cluster, directory: Path) -> None:
        self._cluster, self._directory = cluster, directory
        self._journal_id = ""
        self._open: dict[int, Store] = {}

    def __getitem__(self, slot: int) -> Store:
        return self._open[slot]

    def overlays(self, pending: Mapping[int, Changes]) -> dict[int, Overlay]:
        """The state as it will be once the pending changes are stored."""
        return {
            slot: Overlay(Overlay(store.get, pending[slot].values).read if slot in pending else store.get)
            for slot, store in self._open.items()
        }

    def restore(self, wiring: Wiring, slots: Iterable[int], tick: Callable[[], None]) -> None:
        """Reads each journal from where its store stands. Safe to interrupt, by `tick` or by a crash."""
        self._hold(wiring.journal.id, set(slots))
        spans = self._cluster.spans([Partition(wiring.journal.name, slot) for slot in self._open])
        tails = {p: range(self._open[p.number].catch_up_from(span), span.stop) for p, span in spans.items()}
        if not any(tails.values()):
            return
        env = self._cluster.env
        with closing(Scanner(replace(env, consumer={**_SHORT_QUEUE, **env.consumer}))) as scanner:
            for message in scanner.read(tails, tick):
                partition, offset = partition_of(message), offset_of(message)
                changes = Changes.unpack(message.value() or b"", f"{partition}:{offset}")
                self._open[partition.number].apply(changes, offset, wiring.lifetime_ms)
                tick()

    def expire(self, wiring: Wiring, before_ms: Callable[[Overlay], int]) -> None:
        """Forgets what was last written before each state's time, in the journal first."""
        for slot, store in self._open.items():
            if offset := store.dead_below(before_ms(Overlay(store.get))):
                self._cluster.trim({Partition(wiring.journal.name, slot): offset})
                store.drop_below(offset)

    def wipe(self) -> None:
        for store in self._open.values():
            store.wipe()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def _hold(self, journal_id: str, slots: set[int]) -> None:
        """A directory is named for its journal's id, so that of another cluster or topic is never opened."""
        if journal_id != self._journal_id:
            self.close()
            for other in self._directory.glob("*"):
                if other.name != journal_id:
                    shutil.rmtree(other, ignore_errors=True)
            self._journal_id = journal_id
        for slot in self._open.keys() - slots:
            self._open.pop(slot).close()
        for slot in slots - self._open.keys():
            self._open[slot] = Store(self._directory / journal_id / str(slot))
