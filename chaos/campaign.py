"""One campaign: start, work under faults, heal, drain, and read the topics."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from chaos.api import Api
from chaos.checker.history import History, read_topics
from chaos.lanes import Storm
from chaos.orders import Orders
from chaos.replays import keep_replaying, replay_the_rest
from chaos.rollouts import Rollouts
from chaos.sender import Sender
from chaos.services import Services
from chaos.site import CommandFailed, Site
from chaos.waiting import HALT, Halted, Overdue, expect, within
from chaos.workers import Worker
from headrace.core.clock import now_ms

log = logging.getLogger(__name__)

_RECORDS_AN_ITEM = 40
#: How much longer than planned the faults may go on, to reach what was asked for. On a slow machine a
#: short campaign needs more, to meet every kind of fault.
_OVERTIME, _LEAST_LIMIT = 150, 600
_DRAIN = ("run", "--drain", "--name", "w4")


@dataclass(frozen=True)
class Options:
    seed: int
    records: int
    faults: int
    seconds: int
    breakages: tuple[str, ...]


class Campaign:
    """With breakages it is plainer: it has no rollouts, and need not meet every kind of fault."""

    def __init__(self, options: Options, folder: Path) -> None:
        self.options, self.storm = options, Storm(options.seed)
        #: What went wrong, apart from what the checker finds.
        self.troubles: list[str] = []
        #: Seconds by phase, and when the last fault had healed.
        self.phases: dict[str, float] = {}
        self.healed_ms = 0
        self._services = Services(folder / "services")
        self._api = Api(options.seed, options.records // _RECORDS_AN_ITEM, options.seconds)
        self._site = Site(folder / "workspace", self._services, self._api.url)
        self.rollouts, self._sender = Rollouts(self._site), Sender(self._services.direct)
        # The guest's name sorts first, so the group always gives it a slot.
        self._workers = [Worker(f"w{n}", self._site.root, folder, options.breakages) for n in range(4)]
        self._guest, *self._standing = self._workers
        self._threads: list[threading.Thread] = []

    def run(self) -> History:
        with ExitStack() as stack:
            with self.phase("start"):
                stack.enter_context(self._api)
                stack.enter_context(self._services.running())
                stack.callback(self._halt)
                self._start()
            stack.enter_context(self._api.serving())
            with self.phase("faults"):
                self._rage()
            with self.phase("drain"):
                self._drain()
            with self.phase("read"):
                return History(read_topics(self._services.direct), bytes(self._sender.notes), self._api.items)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        log.info("== %s", name)
        began = time.monotonic()
        yield
        self.phases[name] = time.monotonic() - began

    def _start(self) -> None:
        self._site.insist("apply") if self.options.breakages else self.rollouts.govern()
        self._await([self._spawn(worker.name, worker.start) for worker in self._standing], 130)
        expect(
            "the group to form", 60, lambda: len(self._services.members("headrace.orders") or ()) == 3, 0.5
        )

    def _rage(self) -> None:
        options, storm, enough = self.options, self.storm, threading.Event()
        rate, latest = options.records / options.seconds, "subjects/orders.raw-value/versions/latest"
        schema_id = httpx.get(f"{self._services.registry}/{latest}", trust_env=False).json()["id"]
        sender = self._spawn(
            "sender", self._sender.send, Orders(options.seed, schema_id, now_ms(), rate), rate, enough
        )
        lanes = [
            self._spawn(one.name, storm.rage, one)
            for one in storm.lanes(self._services, self._standing, self._guest)
        ]
        others = [self._spawn("replays", keep_replaying, self._site, storm.calm)]
        if not options.breakages:
            others.append(self._spawn("rollouts", self.rollouts.roll, options.seconds / 8))
        limit = max(options.seconds + _OVERTIME, _LEAST_LIMIT)
        if not within(limit, lambda: self._has_failed() or not self._lacking(), 0.5):
            self.troubles += [f"the campaign lacks {what}" for what in self._lacking()]
        storm.calm.set()
        self._await(lanes, 150)
        self.healed_ms = now_ms()
        enough.set()
        self._await([sender, *others], 120)

    def _has_failed(self) -> bool:
        return bool(self.troubles) or any(worker.troubles() for worker in self._workers)

    def _lacking(self) -> list[str]:
        options, whole = self.options, not self.options.breakages
        wants = {
            f"{options.records:,} records": self._sender.succeeded < options.records,
            f"{options.faults} faults": self.storm.total() < options.faults,
            f"the faults {', '.join(self.storm.unfired())}": whole and self.storm.unfired(),
            "its rollouts": whole and not self.rollouts.done,
        }
        return [what for what, lacking in wants.items() if lacking]

    def _drain(self) -> None:
        """The standing workers drain. The command, as a fifth, only waits for that."""
        self._guest.stop(signal.SIGTERM)
        for worker in self._standing:
            worker.revive()
        try:
            self._site.insist(*_DRAIN)
            replay_the_rest(self._site)
            self._site.insist(*_DRAIN)
        except (CommandFailed, Overdue) as error:
            self.troubles.append(str(error))
        self._await([self._spawn(one.name, one.stop, signal.SIGTERM) for one in self._standing], 60)
        self.troubles += [trouble for worker in self._workers for trouble in worker.troubles()]

    def _spawn(self, name: str, work: Callable[..., object], *arguments: object) -> threading.Thread:
        def guarded() -> None:
            try:
                work(*arguments)
            except Halted:
                pass
            except Exception as error:
                log.exception("%s has failed", name)
                self.troubles.append(f"{name}: {error}")

        self._threads.append(thread := threading.Thread(target=guarded, name=name, daemon=True))
        thread.start()
        return thread

    def _await(self, threads: list[threading.Thread], seconds: float) -> None:
        if not within(seconds, lambda: not any(one.is_alive() for one in threads)):
            self.troubles += [f"{one.name} did not end in time" for one in threads if one.is_alive()]

    def _halt(self) -> None:
        """No thread may be left that could start a process."""
        HALT.set()
        for worker in self._workers:
            worker.send(signal.SIGKILL)
        for thread in self._threads:
            thread.join(60)
        for worker in self._workers:
            worker.stop(signal.SIGKILL)
