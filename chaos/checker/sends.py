"""The raw topic against the sender's notes."""

from collections import Counter

from chaos.checker.findings import Findings
from chaos.checker.history import FAILED, SUCCEEDED, UNKNOWN, History

_ALLOWED = {SUCCEEDED: (1,), FAILED: (0,), UNKNOWN: (0, 1)}
_NAMES = {SUCCEEDED: "succeeded", FAILED: "failed", UNKNOWN: "unknown"}


def check(history: History, findings: Findings) -> None:
    copies = Counter(record.send for record in history.topics["orders.raw"])
    for send, note in enumerate(history.notes):
        if (found := copies.pop(send, 0)) not in _ALLOWED[note]:
            findings.add(
                "sends", f"send {send} is noted as {_NAMES[note]}, and the raw topic has it {found} times"
            )
    for send in copies:
        findings.add("sends", f"the raw topic has send {send}, which nobody made")
    findings.counted.update({f"sends {name}": history.notes.count(note) for note, name in _NAMES.items()})
