"""One worker's turn at a connector: from reading the cursor until anything casts doubt on it.

A connector as one of a worker's jobs. One worker holds it, and the others stand by.
"""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from headrace.connectors.api import Api
from headrace.connectors.errors import ApiUnavailable, unexpected_as_permanent
from headrace.connectors.paging.iterator import Guarantee, guarantee
from headrace.connectors.paging.reader import Batch, Reader
from headrace.connectors.runtime.cursor_store import (
    MOST_REASON,
    ConnectorState,
    ConnectorTrouble,
    CursorWriter,
)
from headrace.connectors.runtime.handle import ConnectorHandle, request_pass
from headrace.connectors.runtime.records import ItemConverter, ItemsTooBig
from headrace.contracts.stream import Stream
from headrace.core.errors import HeadraceError, Refused, Unreachable

BATCH_ITEMS = 10_000
_CURSOR_CHECK_SECONDS = 1.0


class ConnectorTask:
    """The API's faults are saved as trouble. Kafka's raise Unreachable, which ends the shift."""

    def __init__(self, handle: ConnectorHandle, stream: Stream, *, once: bool) -> None:
        self._handle, self._once = handle, once
        self._outlet = ItemConverter(handle.name, handle.connector, stream, handle.catalog)
        self._writer = CursorWriter(
            handle.store, self._outlet.topic, self._outlet.limit, self._outlet.headers
        )
        self._api: Api
        self._reader: Reader | None = None
        #: The next batch, which is gathered while the last one is committed.
        self._ahead: Future[Batch | None] | None = None
        self._gatherer = ThreadPoolExecutor(1, "headrace-gather")
        self._begun = False
        self._looked, self._end = time.monotonic(), -1

    @property
    def saved(self) -> ConnectorState:
        return self._writer.saved

    @property
    def resting(self) -> bool:
        """Whether only an order or a restart can make it read again."""
        failed = self.saved.trouble is not None and self.saved.trouble.kind == "failed"
        done = self._ahead is None and self._reader is not None and self._reader.done
        return self._begun and (failed or done)

    def step(self) -> int:
        """Asks the API first, and only then opens a transaction."""
        if not self._begun:
            self._begin()
        try:
            return 0 if self.resting else self._read()
        except ApiUnavailable as error:
            self._note(ConnectorTrouble("unavailable", str(error)[:MOST_REASON]))
        except Unreachable:
            raise
        except HeadraceError as error:
            self._close_reader()
            tags = error.tags if isinstance(error, ItemsTooBig) else ()
            self._note(ConnectorTrouble("failed", str(error)[:MOST_REASON], tags))
        return 0

    def is_outdated(self) -> bool:
        """Whether an order has changed the cursor, or the raw topic is another. Looks once a second."""
        if time.monotonic() - self._looked < _CURSOR_CHECK_SECONDS:
            return False
        store, raw, self._looked = self._handle.store, self._outlet.topic, time.monotonic()
        if store.cluster.topic(raw.name).id != raw.id:
            return True
        known, self._end = self._end, store.end()
        ours = self._end == known or self._end - 2 == self._writer.offset  # Our record, and its marker.
        return not ours and store.latest(raw.id).offset != self._writer.offset

    def close(self) -> None:
        self._close_reader()
        self._gatherer.shutdown(wait=False)
        self._writer.close()

    def _begin(self) -> None:
        """Gives a failed connector another try, and writes an offset again that was deleted or reset."""
        writer, committed = self._writer, self._handle.store.committed()
        trouble = self.saved.trouble
        # Each retry is a new shift, so this trouble stays until a batch commits, if one is to come.
        stays = trouble and trouble.blocked and (self._handle.connector.interval or not self.saved.finished)
        fresh = replace(self.saved, trouble=trouble if stays else None)
        if writer.offset is not None and committed != (writer.offset, fresh.metadata()):
            writer.commit(fresh)
        self._note(fresh.trouble)
        self._begun = True

    def _read(self) -> int:
        if batch := self._next_batch():
            return self._commit(batch)
        if (reason := self._api.waiting) and ((hangs := self._api.hangs) or not self.saved.trouble):
            self._note(ConnectorTrouble("unavailable" if hangs else "slowed", reason[:MOST_REASON]))
        return 0

    @unexpected_as_permanent()
    def _next_batch(self) -> Batch | None:
        if self._reader is None:
            self._api = self._handle.open_api()
            self._reader = Reader(self._api, self.saved.cursor, once=self._once or self.saved.due)
        ahead, self._ahead = self._ahead, None
        read = partial(self._reader.read, BATCH_ITEMS, size=self._handle.batch_bytes())
        batch = ahead.result() if ahead else read()
        if batch and not batch.cursor.finished:
            self._ahead = self._gatherer.submit(read)
        return batch

    def _commit(self, batch: Batch) -> int:
        before = self.saved
        with unexpected_as_permanent():
            records, cursor = self._outlet.records(batch, before.excused)
        positional = before.positional or guarantee(self._handle.connector, cursor) is Guarantee.POSITIONAL
        due = before.due and not cursor.finished
        self._writer.commit(
            replace(before, cursor=cursor, trouble=None, positional=positional, due=due), records
        )
        if cursor != batch.cursor or due != before.due:
            self._close_reader()
        return len(records)

    def _note(self, trouble: ConnectorTrouble | None) -> None:
        if trouble != self.saved.trouble:
            self._writer.commit(replace(self.saved, trouble=trouble))

    def _close_reader(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader = self._ahead = None


log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.1
_STANDBY_POLL_SECONDS = 0.5
_PROGRESS_SECONDS = 5.0
#: Time for a holder that has just started to clear the trouble of an earlier one.
_STALE_SECONDS = 3.0


class ApiRetriesExhausted(HeadraceError):
    """The API stayed down. It is no Unreachable, since a worker waits those out."""

    exit_status = 3


class _CursorAssignment(Protocol):
    @property
    def slots(self) -> frozenset[int]: ...


class CursorGroupMember(Protocol):
    """A place in the consumer group that hands out the cursor topic's one partition."""

    @property
    def share(self) -> _CursorAssignment | None: ...

    def poll(self, timeout: float = 0) -> None: ...

    def close(self) -> None: ...


class ConnectorJob:
    """The group only says whose turn it is. Fencing is what keeps two workers from both writing."""

    def __init__(
        self, handle: ConnectorHandle, stream: Stream, membership: CursorGroupMember, *, drain: bool
    ) -> None:
        self._handle, self._stream, self._membership, self._drain = handle, stream, membership, drain
        self._shift: ConnectorTask | None = None
        #: The passes that were done when a drain began.
        self._passes: int | None = None
        self._trouble: ConnectorTrouble | None = None
        self._told = self._troubled = self._looked = time.monotonic()

    def step(self) -> int:
        try:
            return self._step()
        except BaseException:
            self._end_shift()
            raise

    def report_waiting(self, reason: str) -> None:
        """Saves a reason that needs a person. Any other is an outage of Kafka, where it would be written."""
        trouble, share = ConnectorTrouble("unavailable", reason[:MOST_REASON]), self._membership.share
        if trouble.blocked and share and share.slots and self._shift is None:
            with closing(CursorWriter(self._handle.store, self._handle.raw_topic())) as writer:
                if writer.saved.trouble != trouble:
                    writer.commit(replace(writer.saved, trouble=trouble))

    def drained(self) -> bool:
        """Whether a pass has ended since the drain began, whoever made it. Raises if none will."""
        if (saved := self._shift.saved if self._shift else self._watch()) is None:
            return False
        if self._shift or time.monotonic() - self._troubled > _STALE_SECONDS:
            self._require_hope(saved.trouble)
        polls = self._handle.connector.interval is not None
        done = saved.passes > (self._passes or 0) if polls else saved.finished and not saved.trouble
        if done and self._shift:
            self._handle.store.latest(saved.topic_id)  # Waits until readers can see the last commit.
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
            self._shift = ConnectorTask(self._handle, self._stream, once=self._drain)
            self._count_passes(self._shift.saved)
        before = self._shift.saved
        records = self._shift.step()
        self._tell(before, self._shift.saved)
        return records

    def _watch(self) -> ConnectorState | None:
        """What the holder has saved, for a standby. Has the holder poll now, and not at its interval."""
        share = self._membership.share
        if share is None or share.slots or time.monotonic() - self._looked < _STANDBY_POLL_SECONDS:
            return None
        saved = self._handle.store.latest(self._handle.raw_topic().id, wait=False).saved
        self._count_passes(saved)
        if (
            self._handle.connector.interval
            and saved.finished
            and saved.passes == self._passes
            and not saved.due
        ):
            request_pass(self._handle)
        self._looked = time.monotonic()
        if saved.trouble != self._trouble:
            self._trouble, self._troubled = saved.trouble, self._looked
        return saved

    def _count_passes(self, saved: ConnectorState) -> None:
        self._passes = saved.passes if self._passes is None else min(self._passes, saved.passes)

    def _require_hope(self, trouble: ConnectorTrouble | None) -> None:
        if trouble and trouble.blocked and self._shift:
            return  # This worker is trying again, and its steps fail if the trouble has not gone.
        if trouble and trouble.kind != "slowed":
            error = Refused if trouble.kind == "failed" or trouble.blocked else ApiRetriesExhausted
            raise error(f"connector {self._handle.name}: {trouble.reason}")

    def _tell(self, before: ConnectorState, now: ConnectorState) -> None:
        name, cursor, trouble = self._handle.name, now.cursor, now.trouble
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
