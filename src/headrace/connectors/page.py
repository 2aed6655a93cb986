"""What a source is asked, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True)
class PageRequest:
    #: The `next` of the page before; None for the first page.
    token: Any = None
    snapshot: Any = None
    #: The watermark less the look-back, in the API's format; None for everything.
    since: str | int | None = None
    #: The file's `options`, with environment variables filled in.
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Page:
    items: Sequence[Any]
    #: Any JSON value that asks for the next page; None after the last.
    next: Any = None
    #: A walk keeps the newest snapshot token that it was given.
    snapshot: Any = None


class Source(Protocol):
    def fetch(self, request: PageRequest) -> Page:
        """One attempt. May block. Raises TransientError or a PermanentError."""

    def token_after(self, token: Any) -> Any:
        """The next page's token where it follows without a request, else None."""

    def close(self) -> None:
        """May be called from any thread, and ends a `fetch` where it can."""
