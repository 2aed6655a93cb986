"""The result of a check."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "skipped", "warning", "error", "unreachable"]


@dataclass(frozen=True)
class Diagnosis:
    level: Level
    message: str
    #: Empty only where all is well.
    fix: str = ""
    #: The check's name, which `run_checks` fills in.
    check: str = ""


Diagnoses = Iterator[Diagnosis]


def or_else(found: Iterable[Diagnosis], fine: str) -> list[Diagnosis]:
    """Groups those with the same fix. If there is none, returns an `ok` with the message `fine`."""
    return sorted(set(found), key=lambda one: (one.level, one.fix, one.message)) or [Diagnosis("ok", fine)]


def some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def exit_status(found: Iterable[Diagnosis]) -> int:
    levels = {one.level for one in found}
    return 3 if "unreachable" in levels else 1 if "error" in levels else 0
