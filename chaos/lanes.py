"""Who strikes when. Lanes run side by side, and each draws its faults and pauses from the seed."""

import itertools
import logging
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from chaos.faults import ServiceFaults, WorkerFaults
from chaos.services import Services
from chaos.waiting import Overdue, pause, within
from chaos.workers import Worker

log = logging.getLogger(__name__)

#: How many of each are in the deck that the standing workers are dealt from.
_WORKER_DECK = {
    "kill": 4,
    "kill_at_commit": 4,
    "lost_disk": 4,
    "freeze": 3,
    "full_disk": 3,
    "commit_unknown": 2,
}
#: Each lane's deck, and its mean pause in seconds.
_SERVICE_LANES = {
    "brokers": ({"broker_kill": 1, "broker_restart": 1}, 22),
    "registry": ({"registry_outage": 1}, 20),
    "redis": ({"redis_outage": 1}, 16),
    "proxy": ({"commit_reply": 1}, 3),
}
_WORKER_PAUSE, _GUEST_PAUSE = 12, 12

KINDS = (*_WORKER_DECK, "join", "leave", *(kind for deck, _ in _SERVICE_LANES.values() for kind in deck))


@dataclass(frozen=True)
class Lane:
    name: str
    #: Has a method for each of `kinds`.
    faults: object
    kinds: Iterable[str]
    pause: float
    prepare: Callable[[], None] = lambda: None


class Storm:
    def __init__(self, seed: int) -> None:
        self.fired: Counter[str] = Counter()
        self.missed: Counter[str] = Counter()
        self.calm = threading.Event()
        self._seed, self._counting = seed, threading.Lock()

    def lanes(self, services: Services, standing: Sequence[Worker], guest: Worker) -> Iterator[Lane]:
        """One broker at most is down at a time. All else may overlap."""
        for seat, worker in enumerate(standing):
            hand = itertools.islice(self._dealt("workers", _WORKER_DECK), seat, None, len(standing))
            yield Lane(worker.name, WorkerFaults(services, worker), hand, _WORKER_PAUSE, worker.revive)
        yield Lane(
            guest.name, WorkerFaults(services, guest), itertools.cycle(("join", "leave")), _GUEST_PAUSE
        )
        for name, (deck, mean) in _SERVICE_LANES.items():
            yield Lane(name, ServiceFaults(services, [*standing, guest]), self._dealt(name, deck), mean)

    def rage(self, lane: Lane) -> None:
        """Until `calm` is set. A kind that has never fired is tried again."""
        for turn, kind in enumerate(lane.kinds):
            draw = random.Random(f"{self._seed} {lane.name} {turn}")
            rest = lane.pause * draw.uniform(0.5, 1.5) / (1 if turn else 2)
            while not within(rest, self.calm.is_set):
                self._strike(lane, kind, draw)
                if self.fired[kind]:
                    break
                rest = 2
            if self.calm.is_set():
                return lane.prepare()

    def unfired(self) -> list[str]:
        return [kind for kind in KINDS if not self.fired[kind]]

    def total(self) -> int:
        with self._counting:
            return self.fired.total()

    def _strike(self, lane: Lane, kind: str, draw: random.Random) -> None:
        pause(0)
        lane.prepare()
        log.debug("%s: %s begins", lane.name, kind)
        try:
            count, told = self.fired, f"fired: {getattr(lane.faults, kind)(draw)}"
        except Overdue as error:
            count, told = self.missed, f"does not count: {error}"
        with self._counting:
            count[kind] += 1
        log.info("%s: %s %s", lane.name, kind, told)

    def _dealt(self, name: str, deck: Mapping[str, int]) -> Iterator[str]:
        """One of each kind first, so that a short campaign has them all."""
        draw = random.Random(f"{self._seed} {name}")
        yield from draw.sample(list(deck), len(deck))
        while True:
            yield from draw.sample(list(deck), sum(deck.values()), counts=deck.values())
