"""One worker's turn at a connector: from reading the cursor until anything casts doubt on it."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from msgspec.structs import replace

from headrace.connectors.api import Api
from headrace.connectors.errors import ApiUnavailable, unexpected_as_permanent
from headrace.connectors.feed import Feed
from headrace.connectors.guarantees import Guarantee, guarantee
from headrace.connectors.outlet import ItemsTooBig, Outlet
from headrace.connectors.reader import Batch, Reader
from headrace.connectors.saved import MOST_REASON, Saved, Trouble
from headrace.connectors.writer import CursorWriter
from headrace.contracts.stream import Stream
from headrace.errors import HeadraceError, Unreachable

BATCH_ITEMS = 10_000
_LOOK_SECONDS = 1.0


class Shift:
    """The API's faults are saved as trouble. Kafka's raise Unreachable, which ends the shift."""

    def __init__(self, feed: Feed, stream: Stream, *, once: bool) -> None:
        self._feed, self._once = feed, once
        self._outlet = Outlet(feed.name, feed.connector, stream, feed.catalog)
        self._writer = CursorWriter(feed.store, self._outlet.topic, self._outlet.limit, self._outlet.headers)
        self._api: Api
        self._reader: Reader | None = None
        #: The next batch, which is gathered while the last one is committed.
        self._ahead: Future[Batch | None] | None = None
        self._gatherer = ThreadPoolExecutor(1, "headrace-gather")
        self._begun = False
        self._looked, self._end = time.monotonic(), -1

    @property
    def saved(self) -> Saved:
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
            self._note(Trouble("unavailable", str(error)[:MOST_REASON]))
        except Unreachable:
            raise
        except HeadraceError as error:
            self._close_reader()
            tags = error.tags if isinstance(error, ItemsTooBig) else ()
            self._note(Trouble("failed", str(error)[:MOST_REASON], tags))
        return 0

    def is_outdated(self) -> bool:
        """Whether an order has changed the cursor, or the raw topic is another. Looks once a second."""
        if time.monotonic() - self._looked < _LOOK_SECONDS:
            return False
        store, raw, self._looked = self._feed.store, self._outlet.topic, time.monotonic()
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
        writer, committed = self._writer, self._feed.store.committed()
        trouble = self.saved.trouble
        # Each retry is a new shift, so this trouble stays until a batch commits, if one is to come.
        stays = trouble and trouble.blocked and (self._feed.connector.interval or not self.saved.finished)
        fresh = replace(self.saved, trouble=trouble if stays else None)
        if writer.offset is not None and committed != (writer.offset, fresh.metadata()):
            writer.commit(fresh)
        self._note(fresh.trouble)
        self._begun = True

    def _read(self) -> int:
        if batch := self._next_batch():
            return self._commit(batch)
        if (reason := self._api.waiting) and ((hangs := self._api.hangs) or not self.saved.trouble):
            self._note(Trouble("unavailable" if hangs else "slowed", reason[:MOST_REASON]))
        return 0

    @unexpected_as_permanent()
    def _next_batch(self) -> Batch | None:
        if self._reader is None:
            self._api = self._feed.open_api()
            self._reader = Reader(self._api, self.saved.cursor, once=self._once or self.saved.due)
        ahead, self._ahead = self._ahead, None
        read = partial(self._reader.read, BATCH_ITEMS, size=self._feed.batch_bytes())
        batch = ahead.result() if ahead else read()
        if batch and not batch.cursor.finished:
            self._ahead = self._gatherer.submit(read)
        return batch

    def _commit(self, batch: Batch) -> int:
        before = self.saved
        with unexpected_as_permanent():
            records, cursor = self._outlet.records(batch, before.excused)
        positional = before.positional or guarantee(self._feed.connector, cursor) is Guarantee.POSITIONAL
        due = before.due and not cursor.finished
        self._writer.commit(
            replace(before, cursor=cursor, trouble=None, positional=positional, due=due), records
        )
        if cursor != batch.cursor or due != before.due:
            self._close_reader()
        return len(records)

    def _note(self, trouble: Trouble | None) -> None:
        if trouble != self.saved.trouble:
            self._writer.commit(replace(self.saved, trouble=trouble))

    def _close_reader(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader = self._ahead = None
