"""A place in a walk, as versioned JSON."""

from typing import Annotated, Any, Self

import msgspec

from headrace.connectors.errors import CheckpointRefused

VERSION = 1
MAX_GAPS = 50
Natural = Annotated[int, msgspec.Meta(ge=0)]


class Stored(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION

    def dumps(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def loads(cls, text: str | bytes) -> Self:
        """Raises CheckpointRefused."""
        what = cls.__name__.lower()
        try:
            if (version := msgspec.json.decode(text, type=_Versioned).version) != VERSION:
                raise CheckpointRefused(f"the {what} has version {version}, not {VERSION}; upgrade Headrace")
            return msgspec.json.decode(text, type=cls)
        except (ValueError, RecursionError) as error:
            raise CheckpointRefused(f"the {what} is damaged ({error}); start again without it") from None


class _Versioned(msgspec.Struct):
    version: int


class Gap(msgspec.Struct, frozen=True):
    """What an operator had skipped. Long texts are cut, since a gap is kept for people to read."""

    #: Seconds since 1970.
    at: float
    reason: str
    #: The token of the first page that was left out; None for a walk's first page.
    page: str | None
    #: How many of that page's items had been delivered.
    index: int
    #: The token where the walk went on; None if it ended.
    resumed: str | None


class Checkpoint(Stored, frozen=True, kw_only=True):
    #: A digest of the query.
    query: str
    snapshot: Any = None
    #: Asks for the page that holds the next item.
    token: Any = None
    #: How far into that page delivery has come, and the item that it came to.
    index: Natural = 0
    last_id: str | None = None
    last_digest: str | None = None
    #: Seconds since 1970.
    expires: float | None = None
    finished: bool = False
    pages: Natural = 0
    #: Digests of the latest items, eight bytes each, to drop those that come again.
    recent: bytes = b""
    #: A digest of the last page that had items, to notice the same page again.
    previous: str | None = None
    #: Digests of the latest tokens, and of one from further back, to notice a circle of any length.
    trail: tuple[str, ...] = ()
    landmark: str | None = None
    gaps: tuple[Gap, ...] = ()

    def __post_init__(self) -> None:
        if len(self.recent) % 8:
            raise ValueError("recent is cut short")
