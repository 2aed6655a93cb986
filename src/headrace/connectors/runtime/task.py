"""A connector in a worker: the job that joins its consumer group, and the task that reads and commits.

The group assigns the cursor topic's one partition to one worker, which runs the task; the others stand by.
It is the shared transactional id, not the group, that keeps two workers from both writing.
"""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from headrace.connectors import Api, Batch, Guarantee, Reader, guarantee
from headrace.connectors.errors import ApiUnavailable, unexpected_as_permanent
from headrace.connectors.paging.reader import BATCH_BYTES
from headrace.connectors.runtime.cursor_store import ConnectorState, ConnectorTrouble, CursorWriter
from headrace.connectors.runtime.handle import ConnectorHandle
from headrace.connectors.runtime.records import ItemConverter, ItemsTooBig
from headrace.contracts.stream import Stream
from headrace.core.errors import HeadraceError, Refused, Unreachable
from headrace.kafka.membership import GroupMembership

log = logging.getLogger(__name__)

BATCH_ITEMS = 10_000
_IDLE_SECONDS = 0.1
_CURSOR_CHECK_SECONDS = 1.0
_STANDBY_POLL_SECONDS = 0.5
_PROGRESS_SECONDS = 5.0
#: How long a standby allows a task that has just started to clear the trouble of an earlier one.
_STALE_SECONDS = 3.0


class ApiRetriesExhausted(HeadraceError):
    """The API stayed down during a drain. Not an Unreachable, which a worker would wait out."""

    exit_status = 3


class ConnectorTask:
    """Reads the API and commits its batches, from the stored cursor on.

    An error of the API is stored as the connector's trouble. One of Kafka raises Unreachable: close the task
    then, and start another.
    """

    def __init__(self, handle: ConnectorHandle, stream: Stream, *, once: bool) -> None:
        self._handle, self._once = handle, once
        self._converter = ItemConverter(handle.name, handle.connector, stream, handle.catalog)
        self._raw = self._converter.partitioner.topic
        self._writer = CursorWriter(handle.store, self._raw, self._converter.partitioner.limit)
        self._api: Api
        self._reader: Reader | None = None
        #: The next batch, which is read while the last one is committed.
        self._ahead: Future[Batch | None] | None = None
        self._executor = ThreadPoolExecutor(1, "headrace-gather")
        self._started = False
        self._checked_at, self._cursor_end = time.monotonic(), -1

    @property
    def state(self) -> ConnectorState:
        return self._writer.state

    @property
    def stopped(self) -> bool:
        """Whether it has failed or finished, so that only a skip, reset or restart makes it read again."""
        failed = self.state.trouble is not None and self.state.trouble.kind == "failed"
        done = self._ahead is None and self._reader is not None and self._reader.done
        return self._started and (failed or done)

    def step(self, batch_bytes: int) -> int:
        """Commits one batch, and returns its size. No transaction is open while it waits for the API."""
        if not self._started:
            self._start()
        if self.stopped:
            return 0
        try:
            if batch := self._read(batch_bytes):
                return self._commit(batch)
            if (reason := self._api.waiting) and ((hangs := self._api.hangs) or not self.state.trouble):
                self._writer.commit_trouble("unavailable" if hangs else "slowed", reason)
        except ApiUnavailable as error:
            self._writer.commit_trouble("unavailable", str(error))
        except Unreachable:
            raise
        except HeadraceError as error:
            self._close_reader()
            too_big = error.hashes if isinstance(error, ItemsTooBig) else ()
            self._writer.commit_trouble("failed", str(error), too_big)
        return 0

    def is_outdated(self) -> bool:
        """Whether someone else has written the cursor or recreated the raw topic. Checks once a second."""
        if time.monotonic() - self._checked_at < _CURSOR_CHECK_SECONDS:
            return False
        store, raw, self._checked_at = self._handle.store, self._raw, time.monotonic()
        if store.cluster.topic(raw.name).id != raw.id:
            return True
        before, self._cursor_end, offset = self._cursor_end, store.end(), self._writer.offset
        if self._cursor_end == before or self._cursor_end - 2 == offset:  # Own record and commit marker.
            return False
        return store.latest(raw.id).offset != offset

    def close(self) -> None:
        self._close_reader()
        self._executor.shutdown(wait=False)
        self._writer.close()

    def _start(self) -> None:
        """Clears earlier trouble, and commits the group's offset again if it was deleted or reset."""
        writer, committed, trouble = self._writer, self._handle.store.committed(), self.state.trouble
        # Each retry is a new task, so trouble that needs a person stays until a batch commits, if one is due.
        stays = trouble and trouble.blocked and (self._handle.connector.interval or not self.state.finished)
        state = replace(self.state, trouble=trouble if stays else None)
        offset_lost = writer.offset is not None and committed != (writer.offset, state.metadata())
        if offset_lost or state != self.state:
            writer.commit(state)
        self._started = True

    @unexpected_as_permanent()
    def _read(self, batch_bytes: int) -> Batch | None:
        if self._reader is None:
            self._api = self._handle.open_api()
            self._reader = Reader(self._api, self.state.cursor, once=self._once or self.state.due)
        ahead, self._ahead = self._ahead, None
        read = partial(self._reader.read, BATCH_ITEMS, size=batch_bytes)
        batch = ahead.result() if ahead else read()
        if batch and not batch.cursor.finished:
            self._ahead = self._executor.submit(read)
        return batch

    def _commit(self, batch: Batch) -> int:
        before = self.state
        with unexpected_as_permanent():
            records, cursor = self._converter.records(batch, before.excused)
        positional = before.positional or guarantee(self._handle.connector, cursor) is Guarantee.POSITIONAL
        due = before.due and not cursor.finished
        after = replace(before, cursor=cursor, trouble=None, positional=positional, due=due)
        self._writer.commit(after, records)
        if cursor != batch.cursor or due != before.due:  # The reader does not know of these changes.
            self._close_reader()
        return len(records)

    def _close_reader(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader = self._ahead = None


@dataclass(eq=False)
class ConnectorJob:
    """A `core.jobs.Job` that runs a ConnectorTask while this worker has the assignment."""

    handle: ConnectorHandle
    stream: Stream
    membership: GroupMembership
    drain: bool
    #: The bytes of items that one transaction may hold.
    batch_bytes: int = BATCH_BYTES
    _task: ConnectorTask | None = None
    #: The passes that were done when the job began. A drain waits for one more.
    _passes: int | None = None
    #: For a standby: the trouble that it last read, since when, and when it last read.
    _trouble: ConnectorTrouble | None = None
    _trouble_at: float = field(default_factory=time.monotonic)
    _polled_at: float = field(default_factory=time.monotonic)
    _logged_at: float = field(default_factory=time.monotonic)

    def step(self) -> int:
        try:
            idle = self._task is None or self._task.stopped or self._task.state.trouble
            self.membership.poll(_IDLE_SECONDS if idle else 0)
            if not self._is_assigned():
                self._close_task()
                return 0
            if self._task is None or self._task.is_outdated():
                self._close_task()
                self._task = ConnectorTask(self.handle, self.stream, once=self.drain)
                self._count_passes(self._task.state)
            before, records = self._task.state, self._task.step(self.batch_bytes)
            self._log_change(before, self._task.state)
            return records
        except BaseException:
            self._close_task()
            raise

    def report_waiting(self, reason: str) -> None:
        """Stores a reason that needs a person. Any other is an outage of Kafka, so it cannot be stored."""
        if ConnectorTrouble("unavailable", reason).blocked and self._is_assigned() and self._task is None:
            with closing(CursorWriter(self.handle.store, self.handle.raw_topic())) as writer:
                writer.commit_trouble("unavailable", reason)

    def drained(self) -> bool:
        """Whether any worker has ended a pass since the drain began. Raises if none will."""
        if (state := self._task.state if self._task else self._poll_as_standby()) is None:
            return False
        if (trouble := state.trouble) and trouble.kind != "slowed":
            lasting = time.monotonic() - self._trouble_at > _STALE_SECONDS
            # This worker's task retries what needs a person, and its steps fail if the trouble has not gone.
            if (self._task and not trouble.blocked) or (not self._task and lasting):
                error = Refused if trouble.kind == "failed" or trouble.blocked else ApiRetriesExhausted
                raise error(f"connector {self.handle.name}: {trouble.reason}")
        polls = self.handle.connector.interval is not None
        done = state.passes > (self._passes or 0) if polls else state.finished and not trouble
        if done and self._task:
            self.handle.store.latest(state.topic_id)  # Waits until readers can see the last commit.
        return done

    def close(self) -> None:
        self._close_task()
        self.membership.close()

    def _is_assigned(self) -> bool:
        return bool(self.membership.assignment and self.membership.assignment.slots)

    def _poll_as_standby(self) -> ConnectorState | None:
        """Reads the active worker's state, and asks it to poll now rather than at its interval."""
        is_standby = self.membership.assignment is not None and not self._is_assigned()
        if not is_standby or time.monotonic() - self._polled_at < _STANDBY_POLL_SECONDS:
            return None
        state = self.handle.state(wait=False)
        self._count_passes(state)
        between_passes = self.handle.connector.interval and state.finished
        if between_passes and state.passes == self._passes and not state.due:
            self.handle.update(lambda latest: replace(latest, due=latest.finished))
        self._polled_at = time.monotonic()
        if state.trouble != self._trouble:
            self._trouble, self._trouble_at = state.trouble, self._polled_at
        return state

    def _count_passes(self, state: ConnectorState) -> None:
        self._passes = state.passes if self._passes is None else min(self._passes, state.passes)

    def _log_change(self, before: ConnectorState, now: ConnectorState) -> None:
        name, cursor, trouble = self.handle.name, now.cursor, now.trouble
        if trouble and trouble != before.trouble and trouble.kind != "slowed" and not self.drain:
            state = "stopped" if trouble.kind == "failed" else "waiting"
            log.error("connector %s: %s: %s", name, state, trouble.reason)
        if cursor is None or cursor == before.cursor:
            return
        if cursor.checkpoint and time.monotonic() - self._logged_at > _PROGRESS_SECONDS:
            log.info("connector %s: %s items, at page %s", name, f"{cursor.items:,}", cursor.checkpoint.pages)
            self._logged_at = time.monotonic()
        elif cursor.finished and cursor.passes == 1:
            log.info("connector %s: the first pass is done, with %s items", name, f"{cursor.items:,}")

    def _close_task(self) -> None:
        task, self._task = self._task, None
        if task:
            task.close()
