"""How a connector stands, for `status`."""

from typing import Any

from headrace.clock import show_time
from headrace.connectors.checkpoint import Gap
from headrace.connectors.cursor import Cursor
from headrace.connectors.feed import Feed
from headrace.connectors.guarantees import Guarantee, guarantee
from headrace.connectors.saved import Saved


def report(feed: Feed) -> dict[str, Any]:
    """Ready for JSON."""
    connector, store = feed.connector, feed.store
    store.require()
    saved, workers = store.latest(feed.raw_topic().id, wait=False).saved, store.cluster.members(store.group)
    cursor, marks = saved.cursor or Cursor(query=""), connector.incremental
    promise = Guarantee.POSITIONAL if saved.positional else guarantee(connector, cursor)
    return {
        "stream": connector.stream,
        "health": _health(saved, workers, polls=connector.interval is not None),
        "reason": saved.trouble and saved.trouble.reason,
        "items": cursor.items,
        "passes": cursor.passes,
        "pages": cursor.checkpoint.pages if cursor.checkpoint else 0,
        "finished_at": None if cursor.finished_at is None else _time(cursor.finished_at),
        "watermark": marks.describe(cursor.watermark) if marks and cursor.watermark is not None else None,
        "workers": workers,
        "guarantee": promise.name,
        "promise": promise.value,
        "gap_count": cursor.gap_count,
        "gaps": list(map(_shown, cursor.gaps)),
    }


def _shown(gap: Gap) -> dict[str, Any]:
    return {"time": _time(gap.at), "reason": gap.reason, "page": gap.page, "resumed": gap.resumed}


def _health(saved: Saved, workers: int, *, polls: bool) -> str:
    if saved.trouble:
        return "failed" if saved.trouble.kind == "failed" else "waiting"
    if saved.finished and not polls:
        return "finished"
    return "ok" if workers else "unattended"


def _time(seconds: float) -> str:
    return show_time(int(seconds * 1_000))
