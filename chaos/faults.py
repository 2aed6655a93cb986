"""The faults. Each strikes, heals, and gives its evidence. Without evidence it raises Overdue."""

import random
import signal
import time
from collections.abc import Sequence
from functools import partial

from chaos.proxy import Trap
from chaos.services import BROKERS, Services
from chaos.site import TRANSACTION_SECONDS
from chaos.waiting import Overdue, expect, pause, within
from chaos.workers import Worker

_GROUP = "headrace.orders"
_WRITERS = (f"{_GROUP}.", f"{_GROUP}.", "headrace.drivers.", "headrace.near.", "headrace-connector.")
#: Less than the file with which a worker tries its disk before a restore.
_FULL_BYTES = 4096
_DISK_FAULT = "waiting: a person must act: the state disk is full"


class WorkerFaults:
    def __init__(self, services: Services, worker: Worker) -> None:
        self._services, self._worker, self._writer = services, worker, f"{_GROUP}.{worker.name}"

    def kill(self, draw: random.Random) -> str:
        status = self._worker.stop(signal.SIGKILL)
        pause(draw.choice((0, 0, 1, 6)))  # Sometimes past its session.
        self._worker.start()
        return _killed(status)

    def kill_at_commit(self, draw: random.Random) -> str:
        """Kafka has committed, and the worker dies before it can hear so or write its state."""
        kill = partial(self._worker.send, signal.SIGKILL)
        with self._services.proxy.trapping(Trap(self._writer, 1, kill)) as trap:
            within(20, lambda: trap.dropped)
        status = self._worker.stop(signal.SIGKILL, signalled=bool(trap.dropped))
        self._worker.start()
        if not trap.dropped:
            raise Overdue("it made no commit")
        return f"the proxy held the reply to a commit; {_killed(status)}"

    def lost_disk(self, draw: random.Random) -> str:
        """A small state reaches the disk only when its store is closed, so it may take a restart first."""
        if not any(self._worker.state.rglob("*.run")):
            self._await_slots()
            pause(2)
            self._worker.stop(signal.SIGTERM)
            self._worker.start()
        expect("it to have state", 10, lambda: any(self._worker.state.rglob("*.run")), 0.5)
        status, files = self._worker.stop(signal.SIGKILL), self._worker.lose_disk()
        self._worker.start()
        return f"{_killed(status)}, and {files} files of state were deleted"

    def full_disk(self, draw: random.Random) -> str:
        """State reaches the disk only now and then, so a worker that does not notice is restarted."""
        worker, mark = self._worker, len(self._worker.lines)
        worker.limit_files(_FULL_BYTES)
        try:
            if not within(2, lambda: worker.said(_DISK_FAULT, mark)):
                worker.stop(signal.SIGTERM)
                worker.start()  # On a full disk it would refuse to start. It has yet to open its state.
                worker.limit_files(_FULL_BYTES)
            return self._logged(_DISK_FAULT, mark, 20)
        finally:
            worker.limit_files(None)

    def freeze(self, draw: random.Random) -> str:
        """Past the session's timeout and the transaction's. Half begin as a commit's reply is lost."""
        worker, stop = self._worker, partial(self._worker.send, signal.SIGSTOP)
        slots = self._await_slots()
        try:
            with self._services.proxy.trapping(Trap(self._writer, 1, stop)) as trap:
                within(draw.choice((0, 2)), lambda: trap.dropped)
            stop()
            began = time.monotonic()
            pause(TRANSACTION_SECONDS + draw.uniform(1, 2))
            self._await_absence(8)
        finally:
            worker.send(signal.SIGCONT)
        return f"stopped for {time.monotonic() - began:.0f} s, and the group took slots {slots} from it"

    def commit_unknown(self, draw: random.Random) -> str:
        """Every reply is dropped until the worker gives up, not knowing that it has committed."""
        self._await_slots()
        with self._services.proxy.trapping(Trap(self._writer, 10_000)) as trap:
            expect("a commit", 20, lambda: trap.dropped)
            logged = self._logged(
                "orders: waiting: cannot commit:", len(self._worker.lines), 2 * TRANSACTION_SECONDS
            )
        return f"the proxy dropped {trap.dropped} replies; {logged}"

    def join(self, draw: random.Random) -> str:
        self._worker.start()
        return f"the group rebalanced, and gave it slots {self._await_slots()}"

    def leave(self, draw: random.Random) -> str:
        status = self._worker.stop(signal.SIGTERM)
        self._await_absence(20)
        return f"it exited with {status}, and the group rebalanced without it"

    def _await_slots(self) -> list[int]:
        slots: list[int] = []

        def holds() -> bool:
            slots[:] = (self._services.members(_GROUP) or {}).get(self._worker.name, ())
            return bool(slots)

        expect("the group to give it slots", 30, holds, 0.5)
        return slots

    def _await_absence(self, seconds: float) -> None:
        def gone() -> bool:
            members = self._services.members(_GROUP)
            return members is not None and self._worker.name not in members

        expect("the group to go on without it", seconds, gone, 0.5)

    def _logged(self, words: str, mark: int, seconds: float) -> str:
        expect(f"`{words}` in its log", seconds, lambda: self._worker.said(words, mark))
        return f"it logged `{self._worker.said(words, mark)}`"


class ServiceFaults:
    def __init__(self, services: Services, workers: Sequence[Worker]) -> None:
        self._services, self._workers = services, workers

    def broker_kill(self, draw: random.Random) -> str:
        return self._bounce(draw.choice(list(BROKERS)), kill=True)

    def broker_restart(self, draw: random.Random) -> str:
        return self._bounce(draw.choice(list(BROKERS)), kill=False)

    def registry_outage(self, draw: random.Random) -> str:
        return self._outage("registry", "The schema registry at")

    def redis_outage(self, draw: random.Random) -> str:
        return self._outage("redis", "Redis at")

    def commit_reply(self, draw: random.Random) -> str:
        """The client asks again, over a new connection."""
        with self._services.proxy.trapping(Trap(draw.choice(_WRITERS), draw.randint(1, 3))) as trap:
            within(5, lambda: trap.dropped == trap.most)
        if not trap.dropped:
            raise Overdue(f"{trap.name}* made no commit")
        return f"the proxy dropped {trap.dropped} of the replies to commits of {trap.name}*"

    def _bounce(self, name: str, *, kill: bool) -> str:
        services = self._services
        led = services.led_by(name)
        services.stop(name, kill=kill)
        try:
            others = set(BROKERS.values()) - {BROKERS[name]}
            expect(f"the cluster to drop {name}", 30, lambda: services.live_brokers() == others, 0.5)
        finally:
            services.start(name)
        return f"{name}, which led {led} partitions, ended and was dropped from the cluster"

    def _outage(self, name: str, words: str) -> str:
        """Lasts until a worker has had to wait for the service."""
        marks = {worker: len(worker.lines) for worker in self._workers}

        def complaint() -> str | None:
            return next(filter(None, (worker.said(words, mark) for worker, mark in marks.items())), None)

        self._services.stop(name, kill=True)
        try:
            within(6, complaint)
        finally:
            self._services.start(name)
        expect(f"a worker to miss {name}", 1, complaint)
        return f"it was killed, and a worker logged `{complaint()}`"


def _killed(status: int | None) -> str:
    if status != -signal.SIGKILL:
        raise Overdue(f"it had ended already, with {status}")
    return "it died of SIGKILL"
