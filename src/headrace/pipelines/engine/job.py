"""A loop as one of a worker's jobs."""

import time

from headrace import open_transactions
from headrace.cluster import Cluster
from headrace.errors import NEEDS_A_PERSON, Refused
from headrace.pipelines.engine.horizon import Horizon, Lag
from headrace.pipelines.engine.loop import Loop
from headrace.pipelines.ledger import last_entries
from headrace.scans import Partition

_ASK_WHILE_BUSY = 1.0
_LOOK_SECONDS = 5.0
#: A longer time between two calls may have been an outage, in which no transaction could time out.
_OUTAGE_SECONDS = 5.0


class LoopJob:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._horizon: Horizon | None = None
        self._stalls: StallCheck | None = None
        self._asked = 0.0

    def step(self) -> int:
        return self._loop.step()

    def say_waiting(self, reason: str) -> None:
        self._loop.say_waiting(reason)

    def drained(self) -> bool:
        """Whether all that was there at the first call has an outcome, whichever worker holds it.

        Raises Refused behind a worker that waits for a person, or a transaction that stays open.
        """
        self._horizon = self._horizon or self._loop.horizon()
        if self._loop.behind and time.monotonic() - self._asked < _ASK_WHILE_BUSY:
            return False
        self._asked, self._horizon.lag = time.monotonic(), None
        if drained := self._loop.has_passed(self._horizon):
            self._loop.tidy_up()
        elif lag := self._horizon.lag:
            self._stalls = self._stalls or StallCheck(self._horizon.cluster)
            self._stalls.require_progress(lag)
        return drained

    def close(self) -> None:
        self._loop.close()


class StallCheck:
    """Finds out why a drain gets no further, though none of its own steps fails."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._patience = open_transactions.patience(cluster.env)
        self._lag: Lag | None = None
        self._moved = self._looked = self._called = time.monotonic()

    def require_progress(self, lag: Lag) -> None:
        """Raises Refused once the lag stands still for a reason that will not pass soon."""
        now = time.monotonic()
        if lag != self._lag or now - self._called > _OUTAGE_SECONDS:
            self._lag, self._moved, self._looked = lag, now, now
        elif now - self._looked > _LOOK_SECONDS:
            self._looked = now
            self._require_no_blocked_worker(lag)
            if now - self._moved > self._patience:
                self._require_no_open_transaction(lag)
        self._called = time.monotonic()

    def _require_no_blocked_worker(self, lag: Lag) -> None:
        slots = {partition.number % lag.wiring.slots for partition in lag.elsewhere}
        ledger = [Partition(lag.wiring.ledger.name, slot) for slot in slots]
        for entry in last_entries(self._cluster, ledger, wait=False).values() if ledger else ():
            if entry.waiting and entry.waiting.startswith(NEEDS_A_PERSON):
                raise Refused(
                    f"cannot drain {min(lag.elsewhere).topic}, since the worker {entry.worker} is waiting: "
                    f"{entry.waiting.removeprefix(NEEDS_A_PERSON)}"
                )

    def _require_no_open_transaction(self, lag: Lag) -> None:
        for partition, stable in sorted(self._cluster.stable_ends(lag.ends).items()):
            if stable < lag.ends[partition]:
                reason = open_transactions.describe(partition, stable, self._patience)
                raise Refused(f"cannot drain {partition.topic}: {reason}")
