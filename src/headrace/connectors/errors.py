"""What can go wrong with an API, named for the remedy. No message holds a secret."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headrace.core.errors import ConfigError, HeadraceError, Refused, Unreachable


def one_line(text: str) -> str:
    """Blanks control characters, so that an API's text cannot act on a terminal or forge a log line."""
    return "".join(char if char.isprintable() else " " for char in text)


class TransientError(Unreachable):
    """One attempt failed, and the same request may succeed later."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class ApiUnavailable(Unreachable):
    """Every attempt at a page failed. Nothing has moved, so ask again later."""


class PermanentError(HeadraceError):
    """Asking again unchanged will not help."""


class CredentialsRefused(PermanentError, ConfigError):
    """The API does not accept the credentials, or they lack a right."""


class RequestRefused(PermanentError, ConfigError):
    """The API does not accept the address or a parameter."""


class TokenExpired(PermanentError):
    """The API has forgotten the page token. The walk must start again."""


class SnapshotExpired(TokenExpired):
    """The API has forgotten the snapshot."""


class BadReply(PermanentError):
    """The reply is not what the connector's file describes."""


class ReplyTooLarge(BadReply):
    """The reply is over `limits.replyBytes`."""


class ForeignOrigin(BadReply):
    """A link or a redirect leads to another scheme, host or port."""


class PagingLoop(BadReply):
    """The pages go round in a circle, repeat, or stay empty without end."""


class ResultsCapped(PermanentError):
    """The API caps the results of one query, and some rows are out of reach of every query."""

    def __init__(self, fault: str, remedy: str, resume: int) -> None:
        super().__init__(
            f"{fault}; {remedy}, and run `headrace connector reset`. "
            "To go on without those rows, run `headrace connector skip`"
        )
        self.fault = fault
        #: The mark from which a skip goes on.
        self.resume = resume


class CheckpointRefused(PermanentError, ConfigError):
    """A checkpoint or cursor is damaged, of another version, or from another query."""


class CheckpointExpired(CheckpointRefused, TokenExpired):
    """A checkpoint is older than `paging.expiresAfter`."""


class ConcurrentCall(Refused):
    """Another thread is inside a call. Only `close()` may overlap one."""

    def __init__(self) -> None:
        super().__init__("another call is in progress; use this object from one thread at a time")


class Closed(Refused):
    """`close()` was called."""

    def __init__(self) -> None:
        super().__init__("closed; open a new one from the last checkpoint or cursor to go on")


@contextmanager
def unexpected_as_permanent() -> Iterator[None]:
    """Raises a foreign error as PermanentError, with its type and place. Its text may hold secrets."""
    try:
        yield
    except HeadraceError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise PermanentError(
            f"unexpected {type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}; "
            "check the connector's file, and report this if it is right"
        ) from None
