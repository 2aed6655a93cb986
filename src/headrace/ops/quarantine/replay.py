"""Replaying quarantined records. Safe to repeat, to interrupt, and to run beside another replay."""

import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from headrace.client.headers import Headers
from headrace.clock import now_ms
from headrace.ops.quarantine.access import Quarantine
from headrace.ops.quarantine.following import Follower, Progress, inbox_sender, silent
from headrace.ops.quarantine.packing import Packer
from headrace.ops.quarantine.rehearsal import rehearse
from headrace.ops.quarantine.repairs import Repair
from headrace.ops.quarantine.selection import Chooser
from headrace.ops.quarantine.spool import Parcel, Spool

_COUNTED = ("replayed", "recovered", "failed_again")
_AT_ONCE = 1_000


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
    with closing(Spool()) as spool:
        packer = Packer(chooser, repair, spool)
        packed = packer.pack(progress)
        if not (total := packed["selected"]):
            return {**packed, "waiting": None, **dict.fromkeys((*_COUNTED, "duplicates"), 0)}
        repairs = repair.recorded if repair else {}
        quarantine.audit("replay", records=total, reason=reason, **chooser.recorded(), **repairs)
        follower = Follower(quarantine)
        _send(quarantine, packer.later_versions.marked(spool.in_order()), total, rate, progress)
    done = follower.wait(_COUNTED, total, progress)
    if not done["waiting"]:
        done["duplicates"] = max(0, done["replayed"] - done["recovered"] - done["failed_again"])
    return packed | done


def rehearse_replay(chooser: Chooser, repair: Repair | None = None) -> dict[str, Any]:
    """Ready for JSON: how many would pass, and why the rest would not. Rate limits are not tried."""
    with closing(Spool()) as spool:
        packer = Packer(chooser, repair, spool)
        packed = packer.pack(silent)
        parcels = packer.later_versions.marked(spool.in_order())
        return packed | rehearse(chooser.quarantine, parcels) | {"sample": packer.sample()}


def _send(
    quarantine: Quarantine, parcels: Iterator[Parcel], total: int, rate: float | None, progress: Progress
) -> None:
    """Under a rate, a hundredth of a second's worth at a time."""
    size = min(_AT_ONCE, max(1, int(rate / 100))) if rate else _AT_ONCE
    inbox, due = quarantine.manifest.topics.inbox, 0.0
    with inbox_sender(quarantine) as sender:
        for sent in range(0, total, size):
            if rate:
                due = _paced(due, rate / size)
            progress("sent", sent, total)
            sender.send_all(inbox, _addressed(islice(parcels, size), now_ms()))


def _addressed(
    parcels: Iterator[Parcel], now: int
) -> Iterator[tuple[int, bytes | None, bytes | None, Headers]]:
    for parcel in parcels:
        command = parcel.command
        command.time, command.route = now, parcel.route[1:]
        yield parcel.route[0], parcel.key, parcel.value, [*parcel.headers, command.header]


def _paced(due: float, rate: float) -> float:
    """Waits until `due`, and gives the next such time. A stall is not made up for with a burst."""
    now = time.monotonic()
    if due > now:
        time.sleep(due - now)
    return max(due, now - 0.01) + 1 / rate
