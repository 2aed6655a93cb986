"""What Kafka keeps of a connector: a record of its cursor topic, and the metadata of its offset."""

from typing import Literal

import msgspec
from msgspec.structs import replace

from headrace.connectors.cursor import Cursor
from headrace.errors import NEEDS_A_PERSON

VERSION = 1
_METADATA_BYTES = 4_000
MOST_REASON = 2_000


class Trouble(msgspec.Struct, frozen=True):
    #: `slowed` is a pause between attempts, and `unavailable` follows the last of them.
    kind: Literal["slowed", "unavailable", "failed"]
    reason: str
    #: The tags of the items that the raw topic cannot take, if that is the reason.
    too_big: tuple[str, ...] = ()

    @property
    def blocked(self) -> bool:
        """Whether the worker keeps trying what will not succeed until a person acts."""
        return self.reason.startswith(NEEDS_A_PERSON)


class Saved(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    #: The id of the raw topic that holds what the cursor covers.
    topic_id: str
    cursor: Cursor | None = None
    trouble: Trouble | None = None
    #: Whether the API's links were seen to count rows or pages.
    positional: bool = False
    #: Whether a drain elsewhere waits for a pass.
    due: bool = False
    #: The tags of items that an operator allows to be left out while they are too big, with the reasons.
    excused: dict[str, str] = {}

    @property
    def passes(self) -> int:
        return self.cursor.passes if self.cursor else 0

    @property
    def finished(self) -> bool:
        return self.cursor is not None and self.cursor.finished

    def metadata(self) -> str:
        """The cursor, less what an offset has no room for: digests and gaps, and then a long token."""
        cursor = self.cursor and replace(self.cursor, seen=b"", gaps=())
        if cursor and cursor.checkpoint:
            cursor = replace(cursor, checkpoint=replace(cursor.checkpoint, recent=b"", trail=(), gaps=()))
            if len(self._brief(cursor)) > _METADATA_BYTES:
                cursor = replace(cursor, checkpoint=None)
        return self._brief(cursor).decode()

    def _brief(self, cursor: Cursor | None) -> bytes:
        return msgspec.json.encode({"version": VERSION, "topic_id": self.topic_id, "cursor": cursor})
