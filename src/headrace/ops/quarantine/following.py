"""Sending commands to the gate, and following them until they are carried out."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from headrace.client import headers as h
from headrace.client.brake import read_brake
from headrace.client.sending import Sender
from headrace.clock import now_ms
from headrace.open_transactions import OPEN_TRANSACTION
from headrace.ops.quarantine.access import Quarantine
from headrace.ops.quarantine.held import Held
from headrace.pipelines.engine.horizon import Horizon
from headrace.pipelines.gate.commands import Action
from headrace.pipelines.ledger import Entry, Totals, last_entries
from headrace.pipelines.wirings import gate_wiring

#: Hears what is being done, how much of it is done, and how much there is if that is known.
Progress = Callable[[str, int, int | None], None]

_LOOK_SECONDS = 0.1
#: Reading the ledger takes a new consumer, and time from a worker on the same machine.
_REPORT_SECONDS = 1.0


def silent(doing: str, done: int, total: int | None) -> None:
    """For a caller that shows no progress."""


def inbox_sender(quarantine: Quarantine) -> Sender:
    settings = {"message.max.bytes": quarantine.manifest.limits.inbox_bytes, "linger.ms": 50}
    return Sender(quarantine.cluster.env, settings)


def send_commands(
    quarantine: Quarantine, sender: Sender, records: Sequence[Held], action: Action, cell: int = 0
) -> None:
    """For the commands that need no record with them. The producer's name is for the ledger."""
    now = now_ms()
    for held in records:
        named = [pair for pair in held.headers if pair[0] == h.PRODUCER]
        command = held.command(action)
        command.time, command.cell = now, cell
        sender.send(quarantine.manifest.topics.inbox, held.slot, None, b"", [*named, command.header])


class Follower:
    """Make it before sending. Its counts are the ledger's since then, so they include others' commands."""

    def __init__(self, quarantine: Quarantine) -> None:
        self._quarantine, self._cluster = quarantine, quarantine.cluster
        self._wiring = replace(gate_wiring(self._cluster, quarantine.manifest, 0), sources=())
        self._before = _counts(self._entries(wait=False))

    def wait(
        self, counted: Sequence[str] = (), total: int = 0, progress: Progress = silent
    ) -> dict[str, Any]:
        """Gives the counts once all that was sent is done, or why that is `waiting`; it never just hangs."""
        horizon, due = Horizon(self._cluster, [self._wiring]), 0.0
        while not horizon.passed({}):
            if time.monotonic() > due:
                entries, due = self._entries(wait=False), time.monotonic() + _REPORT_SECONDS
                if reason := self._obstacle(entries):
                    return {"waiting": reason}
                done = next(iter(self._gained(counted, entries).values()), 0)
                progress("carried out", min(done, total), total)
            time.sleep(_LOOK_SECONDS)
        return {"waiting": None, **self._gained(counted, self._entries(wait=True))}

    def _obstacle(self, entries: Sequence[Entry]) -> str | None:
        name = self._quarantine.name
        if read_brake(self._quarantine.catalog, name):
            return f"{name} is paused; the gate will carry them out after `headrace resume`"
        if not self._cluster.members(self._wiring.group):
            return "no worker is running; `headrace run` will judge them"
        reasons = [
            one.waiting for one in entries if one.waiting and not one.waiting.startswith(OPEN_TRANSACTION)
        ]
        return f"the gate is waiting: {reasons[0]}" if reasons else None

    def _gained(self, names: Sequence[str], entries: Sequence[Entry]) -> dict[str, int]:
        now = _counts(entries)
        return {name: now.get(name, 0) - self._before.get(name, 0) for name in names}

    def _entries(self, *, wait: bool) -> list[Entry]:
        return list(last_entries(self._cluster, self._wiring.ledger.partitions, wait=wait).values())


def _counts(entries: Sequence[Entry]) -> dict[str, int]:
    return Totals.of_all(entry.totals for entry in entries).counts
