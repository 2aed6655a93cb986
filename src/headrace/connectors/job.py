"""A connector as one of a worker's jobs. One worker holds it, and the others stand by."""

import logging
import time
from contextlib import closing
from typing import Protocol

from msgspec.structs import replace

from headrace.connectors.feed import Feed
from headrace.connectors.orders import ask_for_pass
from headrace.connectors.saved import MOST_REASON, Saved, Trouble
from headrace.connectors.shift import Shift
from headrace.connectors.writer import CursorWriter
from headrace.contracts.stream import Stream
from headrace.errors import HeadraceError, Refused

log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.1
_LOOK_SECONDS = 0.5
_PROGRESS_SECONDS = 5.0
#: Time for a holder that has just started to clear the trouble of an earlier one.
_STALE_SECONDS = 3.0


class GaveUp(HeadraceError):
    """The API stayed down. It is no Unreachable, since a worker waits those out."""

    exit_status = 3


class Share(Protocol):
    @property
    def slots(self) -> frozenset[int]: ...


class Membership(Protocol):
    """A place in the consumer group that hands out the cursor topic's one partition."""

    @property
    def share(self) -> Share | None: ...

    def poll(self, timeout: float = 0) -> None: ...

    def close(self) -> None: ...


class ConnectorJob:
    """The group only says whose turn it is. Fencing is what keeps two workers from both writing."""

    def __init__(self, feed: Feed, stream: Stream, membership: Membership, *, drain: bool) -> None:
        self._feed, self._stream, self._membership, self._drain = feed, stream, membership, drain
        self._shift: Shift | None = None
        #: The passes that were done when a drain began.
        self._passes: int | None = None
        self._trouble: Trouble | None = None
        self._told = self._troubled = self._looked = time.monotonic()

    def step(self) -> int:
        try:
            return self._step()
        except BaseException:
            self._end_shift()
            raise

    def say_waiting(self, reason: str) -> None:
        """Saves a reason that needs a person. Any other is an outage of Kafka, where it would be written."""
        trouble, share = Trouble("unavailable", reason[:MOST_REASON]), self._membership.share
        if trouble.blocked and share and share.slots and self._shift is None:
            with closing(CursorWriter(self._feed.store, self._feed.raw_topic())) as writer:
                if writer.saved.trouble != trouble:
                    writer.commit(replace(writer.saved, trouble=trouble))

    def drained(self) -> bool:
        """Whether a pass has ended since the drain began, whoever made it. Raises if none will."""
        if (saved := self._shift.saved if self._shift else self._watch()) is None:
            return False
        if self._shift or time.monotonic() - self._troubled > _STALE_SECONDS:
            self._require_hope(saved.trouble)
        polls = self._feed.connector.interval is not None
        done = saved.passes > (self._passes or 0) if polls else saved.finished and not saved.trouble
        if done and self._shift:
            self._feed.store.latest(saved.topic_id)  # Waits until readers can see the last commit.
        return done

    def close(self) -> None:
        self._end_shift()
        self._membership.close()

    def _step(self) -> int:
        resting = self._shift is None or self._shift.resting or self._shift.saved.trouble
        self._membership.poll(_IDLE_SECONDS if resting else 0)
        share = self._membership.share
        if not (share and share.slots):
            self._end_shift()
            return 0
        if self._shift is None or self._shift.is_outdated():
            self._end_shift()
            self._shift = Shift(self._feed, self._stream, once=self._drain)
            self._count_passes(self._shift.saved)
        before = self._shift.saved
        records = self._shift.step()
        self._tell(before, self._shift.saved)
        return records

    def _watch(self) -> Saved | None:
        """What the holder has saved, for a standby. Has the holder poll now, and not at its interval."""
        share = self._membership.share
        if share is None or share.slots or time.monotonic() - self._looked < _LOOK_SECONDS:
            return None
        saved = self._feed.store.latest(self._feed.raw_topic().id, wait=False).saved
        self._count_passes(saved)
        if (
            self._feed.connector.interval
            and saved.finished
            and saved.passes == self._passes
            and not saved.due
        ):
            ask_for_pass(self._feed)
        self._looked = time.monotonic()
        if saved.trouble != self._trouble:
            self._trouble, self._troubled = saved.trouble, self._looked
        return saved

    def _count_passes(self, saved: Saved) -> None:
        self._passes = saved.passes if self._passes is None else min(self._passes, saved.passes)

    def _require_hope(self, trouble: Trouble | None) -> None:
        if trouble and trouble.blocked and self._shift:
            return  # This worker is trying again, and its steps fail if the trouble has not gone.
        if trouble and trouble.kind != "slowed":
            error = Refused if trouble.kind == "failed" or trouble.blocked else GaveUp
            raise error(f"connector {self._feed.name}: {trouble.reason}")

    def _tell(self, before: Saved, now: Saved) -> None:
        name, cursor, trouble = self._feed.name, now.cursor, now.trouble
        if trouble and trouble != before.trouble and trouble.kind != "slowed" and not self._drain:
            state = "stopped" if trouble.kind == "failed" else "waiting"
            log.error("connector %s: %s: %s", name, state, trouble.reason)
        if cursor is None or cursor == before.cursor:
            return
        if cursor.checkpoint and time.monotonic() - self._told > _PROGRESS_SECONDS:
            log.info("connector %s: %s items, at page %s", name, f"{cursor.items:,}", cursor.checkpoint.pages)
            self._told = time.monotonic()
        elif cursor.finished and cursor.passes == 1:
            log.info("connector %s: the first pass is done, with %s items", name, f"{cursor.items:,}")

    def _end_shift(self) -> None:
        shift, self._shift = self._shift, None
        if shift:
            shift.close()
