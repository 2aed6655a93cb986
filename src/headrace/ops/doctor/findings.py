"""What a check has to say."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

Level = Literal["ok", "skipped", "warning", "error", "unreachable"]


class Diagnosis(NamedTuple):
    level: Level
    message: str
    fix: str = ""


Diagnoses = Iterator[Diagnosis]


@dataclass(frozen=True)
class DoctorFinding:
    check: str
    level: Level
    message: str
    #: Empty only where all is well.
    fix: str


def or_else(notes: Iterable[Diagnosis], fine: str) -> list[Diagnosis]:
    """Those with the same fix stand together."""
    return sorted(set(notes), key=lambda note: (note.level, note.fix, note.message)) or [
        Diagnosis("ok", fine)
    ]


def some(names: Collection[str]) -> str:
    first = sorted(names)[:3]
    return ", ".join(first) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def exit_status(findings: Iterable[DoctorFinding]) -> int:
    levels = {finding.level for finding in findings}
    return 3 if "unreachable" in levels else 1 if "error" in levels else 0
