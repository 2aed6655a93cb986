"""Sending commands to the gate, and following them until they are carried out.

Discarding and classing open records. The topic keeps them either way.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from headrace.catalog.ledger import LedgerEntry, LedgerTotals, last_entries
from headrace.catalog.pause import read_pause
from headrace.catalog.quarantine import CLASSES, CommandAction
from headrace.core.clock import now_ms
from headrace.core.errors import ConfigError
from headrace.kafka import headers as h
from headrace.kafka.open_transactions import OPEN_TRANSACTION
from headrace.kafka.sender import Sender
from headrace.ops.quarantine.reader import Quarantine
from headrace.ops.quarantine.record import QuarantinedRecord
from headrace.ops.quarantine.selection import RecordSelector
from headrace.pipelines.processor.barrier import OffsetBarrier
from headrace.pipelines.processor.topology import gate_topology

#: Hears what is being done, how much of it is done, and how much there is if that is known.
ProgressCallback = Callable[[str, int, int | None], None]

_LOOK_SECONDS = 0.1
#: Reading the ledger takes a new consumer, and time from a worker on the same machine.
_REPORT_SECONDS = 1.0


def no_progress(doing: str, done: int, total: int | None) -> None:
    """For a caller that shows no progress."""


def inbox_sender(quarantine: Quarantine) -> Sender:
    settings = {"message.max.bytes": quarantine.manifest.limits.inbox_bytes, "linger.ms": 50}
    return Sender(quarantine.cluster.env, settings)


def send_commands(
    quarantine: Quarantine,
    sender: Sender,
    records: Sequence[QuarantinedRecord],
    action: CommandAction,
    cell: int = 0,
) -> None:
    """For the commands that need no record with them. The producer's name is for the ledger."""
    now = now_ms()
    for record in records:
        named = [pair for pair in record.headers if pair[0] == h.PRODUCER]
        command = record.command(action)
        command.time, command.cell = now, cell
        sender.send(quarantine.manifest.topics.inbox, record.slot, None, b"", [*named, command.header])


class CommandTracker:
    """Make it before sending. Its counts are the ledger's since then, so they include others' commands."""

    def __init__(self, quarantine: Quarantine) -> None:
        self._quarantine, self._cluster = quarantine, quarantine.cluster
        self._wiring = replace(gate_topology(self._cluster, quarantine.manifest, 0), sources=())
        self._before = _counts(self._entries(wait=False))

    def wait(
        self, counted: Sequence[str] = (), total: int = 0, progress: ProgressCallback = no_progress
    ) -> dict[str, Any]:
        """Gives the counts once all that was sent is done, or why that is `waiting`; it never just hangs."""
        horizon, due = OffsetBarrier(self._cluster, [self._wiring]), 0.0
        while not horizon.passed({}):
            if time.monotonic() > due:
                entries, due = self._entries(wait=False), time.monotonic() + _REPORT_SECONDS
                if reason := self._obstacle(entries):
                    return {"waiting": reason}
                done = next(iter(self._gained(counted, entries).values()), 0)
                progress("carried out", min(done, total), total)
            time.sleep(_LOOK_SECONDS)
        return {"waiting": None, **self._gained(counted, self._entries(wait=True))}

    def _obstacle(self, entries: Sequence[LedgerEntry]) -> str | None:
        name = self._quarantine.name
        if read_pause(self._quarantine.catalog, name):
            return f"{name} is paused; the gate will carry them out after `headrace resume`"
        if not self._cluster.members(self._wiring.group):
            return "no worker is running; `headrace run` will judge them"
        reasons = [
            one.waiting for one in entries if one.waiting and not one.waiting.startswith(OPEN_TRANSACTION)
        ]
        return f"the gate is waiting: {reasons[0]}" if reasons else None

    def _gained(self, names: Sequence[str], entries: Sequence[LedgerEntry]) -> dict[str, int]:
        now = _counts(entries)
        return {name: now.get(name, 0) - self._before.get(name, 0) for name in names}

    def _entries(self, *, wait: bool) -> list[LedgerEntry]:
        return list(last_entries(self._cluster, self._wiring.ledger.partitions, wait=wait).values())


def _counts(entries: Sequence[LedgerEntry]) -> dict[str, int]:
    return LedgerTotals.of_all(entry.totals for entry in entries).counts


def discard_records(
    selector: RecordSelector, reason: str, progress: ProgressCallback = no_progress
) -> dict[str, Any]:
    require_reason(reason, "discard")
    return _command(selector, "discard", None, reason, ["discarded"], progress)


def classify_records(
    selector: RecordSelector, kind: str, reason: str = "", progress: ProgressCallback = no_progress
) -> dict[str, Any]:
    return _command(selector, "classify", kind, reason, [], progress)


def require_reason(reason: str, action: str) -> None:
    if not reason.strip():
        raise ConfigError(f"say why you {action} these records with --reason; it goes into the audit")


def _command(
    selector: RecordSelector,
    action: CommandAction,
    kind: str | None,
    reason: str,
    counted: Sequence[str],
    progress: ProgressCallback,
) -> dict[str, Any]:
    quarantine, sent = selector.quarantine, 0
    follower = CommandTracker(quarantine)
    with inbox_sender(quarantine) as sender:
        for records in selector.selected():
            if not sent:
                quarantine.audit(
                    action, reason=reason, **selector.recorded(), **({"class": kind} if kind else {})
                )
            send_commands(quarantine, sender, records, action, CLASSES.index(kind))
            progress("sent", sent := sent + len(records), None)
    done = follower.wait(counted, sent, progress) if sent else {"waiting": None, **dict.fromkeys(counted, 0)}
    return {"selected": sent, **done}
