"""Discarding and classing open records. The topic keeps them either way."""

from collections.abc import Sequence
from typing import Any

from headrace.errors import ConfigError
from headrace.ops.quarantine.following import Follower, Progress, inbox_sender, send_commands, silent
from headrace.ops.quarantine.selection import Chooser
from headrace.pipelines.gate.cells import CLASSES
from headrace.pipelines.gate.commands import Action


def discard_records(chooser: Chooser, reason: str, progress: Progress = silent) -> dict[str, Any]:
    require_reason(reason, "discard")
    return _command(chooser, "discard", None, reason, ["discarded"], progress)


def classify_records(
    chooser: Chooser, kind: str, reason: str = "", progress: Progress = silent
) -> dict[str, Any]:
    return _command(chooser, "classify", kind, reason, [], progress)


def require_reason(reason: str, action: str) -> None:
    if not reason.strip():
        raise ConfigError(f"say why you {action} these records with --reason; it goes into the audit")


def _command(
    chooser: Chooser,
    action: Action,
    kind: str | None,
    reason: str,
    counted: Sequence[str],
    progress: Progress,
) -> dict[str, Any]:
    quarantine, sent = chooser.quarantine, 0
    follower = Follower(quarantine)
    with inbox_sender(quarantine) as sender:
        for records in chooser.chosen():
            if not sent:
                quarantine.audit(
                    action, reason=reason, **chooser.recorded(), **({"class": kind} if kind else {})
                )
            send_commands(quarantine, sender, records, action, CLASSES.index(kind))
            progress("sent", sent := sent + len(records), None)
    done = follower.wait(counted, sent, progress) if sent else {"waiting": None, **dict.fromkeys(counted, 0)}
    return {"selected": sent, **done}
