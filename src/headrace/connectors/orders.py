"""Changes to a cursor from outside the worker that holds it. Each fences that worker, which reads on anew."""

import getpass
import random
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from msgspec.structs import replace

from headrace.connectors.feed import Feed
from headrace.connectors.reader import Reader
from headrace.connectors.saved import Saved
from headrace.connectors.writer import CursorWriter
from headrace.errors import Refused, Unreachable

_ATTEMPTS = 5
_MOST_EXCUSED = 2_000


def reset(feed: Feed) -> None:
    """Forgets the cursor, so that every item is sent again."""
    feed.store.require()
    _amend(feed, lambda saved: Saved(topic_id=saved.topic_id))


def skip(feed: Feed, reason: str, *, to: Any = None, rest: bool = False) -> None:
    """Leaves out the items that are too big, if they stopped the connector. Else as `Reader.skip`."""
    feed.store.require()
    before = feed.store.latest(feed.raw_topic().id).saved
    after = _skipped(feed, before, f"{reason} ({getpass.getuser()})", to, rest)

    def change(saved: Saved) -> Saved:
        if saved.cursor not in (before.cursor, after.cursor):
            raise Refused(f"{feed.name} has moved on meanwhile, so nothing was skipped; see its status")
        return after

    _amend(feed, change)


def ask_for_pass(feed: Feed) -> None:
    _amend(feed, lambda saved: replace(saved, due=saved.finished))


def _skipped(feed: Feed, saved: Saved, reason: str, to: Any, rest: bool) -> Saved:
    plain = to is None and not rest
    if plain and not saved.trouble:
        raise Refused(f"nothing holds {feed.name} up; to skip all the same, give --to or --rest")
    if plain and saved.trouble and saved.trouble.too_big:
        excused = [*saved.excused.items(), *((tag, reason[:200]) for tag in saved.trouble.too_big)]
        return replace(saved, trouble=None, excused=dict(excused[-_MOST_EXCUSED:]))
    with Reader(feed.open_api(), saved.cursor) as reader:
        return replace(saved, trouble=None, cursor=reader.skip(reason, to=to, rest=rest))


def _amend(feed: Feed, change: Callable[[Saved], Saved]) -> None:
    """The worker may fence us in turn before we have committed."""
    raw, tried = feed.raw_topic(), None
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            with closing(CursorWriter(feed.store, raw)) as writer:
                if writer.saved != tried:
                    writer.commit(tried := change(writer.saved))
            break
        except Unreachable:
            if attempt == _ATTEMPTS:
                raise
            time.sleep(random.uniform(0, 0.5))
    feed.store.latest(raw.id)  # Waits until readers can see the commit.
