"""Replaying quarantined records. Safe to repeat, to interrupt, and to run beside another replay."""

import time
from contextlib import closing
from typing import Any

from headrace.clock import now_ms
from headrace.ops.quarantine.access import Quarantine
from headrace.ops.quarantine.following import Follower, Progress, inbox_sender, silent
from headrace.ops.quarantine.packing import Packer
from headrace.ops.quarantine.rehearsal import rehearse
from headrace.ops.quarantine.repairs import Repair
from headrace.ops.quarantine.selection import Chooser
from headrace.ops.quarantine.spool import Spool

_COUNTED = ("replayed", "recovered", "failed_again")


def replay_records(
    chooser: Chooser,
    repair: Repair | None = None,
    *,
    rate: float | None = None,
    reason: str = "",
    progress: Progress = silent,
) -> dict[str, Any]:
    """Ready for JSON: the outcomes, or else what the queued commands are `waiting` for."""
    quarantine = chooser.quarantine
    with closing(Spool(quarantine.manifest.partitions)) as spool:
        packed = Packer(chooser, repair, spool).pack(progress)
        if not (total := packed["selected"]):
            return {**packed, "waiting": None, **dict.fromkeys((*_COUNTED, "duplicates"), 0)}
        repairs = repair.recorded if repair else {}
        quarantine.audit("replay", records=total, reason=reason, **chooser.recorded(), **repairs)
        follower = Follower(quarantine)
        _send(quarantine, spool, rate, progress)
    done = follower.wait(_COUNTED, total, progress)
    if not done["waiting"]:
        done["duplicates"] = max(0, done["replayed"] - done["recovered"] - done["failed_again"])
    return packed | done


def rehearse_replay(chooser: Chooser, repair: Repair | None = None) -> dict[str, Any]:
    """Ready for JSON: how many would pass, and why the rest would not. Rate limits are not tried."""
    with closing(Spool(chooser.quarantine.manifest.partitions)) as spool:
        return Packer(chooser, repair, spool).pack(silent) | rehearse(chooser.quarantine, spool.in_order())


def _send(quarantine: Quarantine, spool: Spool, rate: float | None, progress: Progress) -> None:
    inbox, total, due = quarantine.manifest.topics.inbox, len(spool), 0.0
    with inbox_sender(quarantine) as sender:
        for sent, ((key, value, headers, command), route, _) in enumerate(spool.in_order()):
            if rate:
                due = _paced(due, rate)
            if rate or not sent % 1_000:
                progress("sent", sent, total)
            command.time, command.route = now_ms(), route[1:]
            sender.send(inbox, route[0], key, value, [*headers, command.header])


def _paced(due: float, rate: float) -> float:
    """Waits until `due`, and gives the next such time. A stall is not made up for with a burst."""
    now = time.monotonic()
    if due > now:
        time.sleep(due - now)
    return max(due, now - 0.01) + 1 / rate
