"""The errors that users meet, named for the remedy. Each carries the command line's exit status."""

import faulthandler
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass

#: How a reason for waiting begins, in logs and in `status`, when the wait will not end by itself.
NEEDS_A_PERSON = "a person must act: "


class HeadraceError(Exception):
    """Says what happened, where, and what to do next."""

    exit_status = 1


class Refused(HeadraceError):
    """The request was understood, and the answer is no."""


class ConfigError(HeadraceError):
    """Wrong usage, input or configuration: trying again unchanged will not help."""

    exit_status = 2


class Unreachable(HeadraceError):
    """A service cannot answer now. Nothing was decided, so wait and try again."""

    exit_status = 3


class Blocked(Unreachable):
    """Waiting will not help until a person acts. A worker waits and says so; a drain gives up."""


def safe_message(error: BaseException) -> str:
    """The text of our own and the system's errors. Any other may quote a record, and is only named."""
    is_safe = isinstance(error, HeadraceError | OSError | ImportError | MemoryError)
    return (
        str(error) if is_safe else f"{type(error).__name__} (its text is withheld, as it may quote a record)"
    )


def safe_traceback(error: BaseException) -> str:
    return "".join(["Traceback:\n", *traceback.format_tb(error.__traceback__), safe_message(error)])


def report_crashes() -> None:
    """Has a crash in compiled code print each thread's files and lines, which hold no values.

    A segmentation fault on one of librdkafka's threads still prints nothing: they block every signal.
    """
    if sys.__stderr__:  # None in a process that was started without it.
        faulthandler.enable(sys.__stderr__)


@dataclass(frozen=True, order=True)
class Finding:
    """One fault in a file that a user wrote."""

    file: str
    line: int
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}"


class InvalidFiles(ConfigError):
    """Every fault that was found, each with its file and line."""

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = sorted(set(findings))
        super().__init__("\n".join(map(str, self.findings)))
