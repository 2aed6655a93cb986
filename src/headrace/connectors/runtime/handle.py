"""A connector, with the stream that it feeds and the places where its state is kept.

How a connector stands, for `status`.

Changes to a cursor from outside the worker that holds it. Each fences that worker, which reads on anew.
"""

import getpass
import random
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from headrace.catalog.catalog import Catalog
from headrace.connectors.api import Api
from headrace.connectors.config.connector import Connector
from headrace.connectors.config.files import connector_files, load_connector
from headrace.connectors.paging.cursor import Cursor, Gap
from headrace.connectors.paging.iterator import Guarantee, guarantee
from headrace.connectors.paging.reader import BATCH_BYTES, Reader
from headrace.connectors.runtime.cursor_store import ConnectorState, CursorStore, CursorWriter
from headrace.contracts.workspace import Workspace
from headrace.core.clock import show_time
from headrace.core.errors import NEEDS_A_PERSON, Blocked, ConfigError, Refused, Unreachable
from headrace.kafka.cluster import Topic
from headrace.ops.records.display import RecordDisplay


@dataclass(frozen=True)
class ConnectorHandle:
    name: str
    connector: Connector
    catalog: Catalog
    #: The workspace, from which a Python source is found.
    root: Path
    #: Whether its stream has personal fields.
    personal: bool
    #: The bytes of items that one transaction may hold now.
    batch_bytes: Callable[[], int] = BATCH_BYTES.__int__

    @cached_property
    def store(self) -> CursorStore:
        return CursorStore(self.catalog.cluster, self.name)

    def raw_topic(self) -> Topic:
        return self.catalog.cluster.topic(self.catalog.get(self.connector.stream).topics.raw)

    def open_api(self) -> Api:
        env = self.catalog.cluster.env
        return Api(self.connector, redis=env.redis, prefix=env.prefix, root=self.root, personal=self.personal)


def connector_status(handle: ConnectorHandle) -> dict[str, Any]:
    """Ready for JSON."""
    connector, store = handle.connector, handle.store
    store.require()
    saved, workers = store.latest(handle.raw_topic().id, wait=False).saved, store.cluster.members(store.group)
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


def _health(saved: ConnectorState, workers: int, *, polls: bool) -> str:
    if saved.trouble:
        return "failed" if saved.trouble.kind == "failed" else "waiting"
    if saved.finished and not polls:
        return "finished"
    return "ok" if workers else "unattended"


def _time(seconds: float) -> str:
    return show_time(int(seconds * 1_000))


_ATTEMPTS = 5
_MOST_EXCUSED = 2_000


def reset_connector(handle: ConnectorHandle) -> None:
    """Forgets the cursor, so that every item is sent again."""
    handle.store.require()
    _amend(handle, lambda saved: ConnectorState(topic_id=saved.topic_id))


def skip_connector_page(handle: ConnectorHandle, reason: str, *, to: Any = None, rest: bool = False) -> None:
    """Leaves out the items that are too big, if they stopped the connector. Else as `Reader.skip`."""
    handle.store.require()
    before = handle.store.latest(handle.raw_topic().id).saved
    after = _skipped(handle, before, f"{reason} ({getpass.getuser()})", to, rest)

    def change(saved: ConnectorState) -> ConnectorState:
        if saved.cursor not in (before.cursor, after.cursor):
            raise Refused(f"{handle.name} has moved on meanwhile, so nothing was skipped; see its status")
        return after

    _amend(handle, change)


def request_pass(handle: ConnectorHandle) -> None:
    _amend(handle, lambda saved: replace(saved, due=saved.finished))


def _skipped(
    handle: ConnectorHandle, saved: ConnectorState, reason: str, to: Any, rest: bool
) -> ConnectorState:
    plain = to is None and not rest
    if plain and not saved.trouble:
        raise Refused(f"nothing holds {handle.name} up; to skip all the same, give --to or --rest")
    if plain and saved.trouble and saved.trouble.too_big:
        excused = [*saved.excused.items(), *((tag, reason[:200]) for tag in saved.trouble.too_big)]
        return replace(saved, trouble=None, excused=dict(excused[-_MOST_EXCUSED:]))
    with Reader(handle.open_api(), saved.cursor) as reader:
        return replace(saved, trouble=None, cursor=reader.skip(reason, to=to, rest=rest))


def _amend(handle: ConnectorHandle, change: Callable[[ConnectorState], ConnectorState]) -> None:
    """The worker may fence us in turn before we have committed."""
    raw, tried = handle.raw_topic(), None
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            with closing(CursorWriter(handle.store, raw)) as writer:
                if writer.saved != tried:
                    writer.commit(tried := change(writer.saved))
            break
        except Unreachable:
            if attempt == _ATTEMPTS:
                raise
            time.sleep(random.uniform(0, 0.5))
    handle.store.latest(raw.id)  # Waits until readers can see the commit.


def open_connector(workspace: Workspace, catalog: Catalog, name: str) -> ConnectorHandle:
    connector = load_connector(workspace, name)
    personal = bool(RecordDisplay(workspace.stream(connector.stream)).personal)
    return ConnectorHandle(name, connector, catalog, workspace.root, personal)


def connector_statuses(workspace: Workspace, catalog: Catalog) -> dict[str, dict[str, Any]]:
    """One that cannot run, as for a fault in its file or a missing topic, has only a health and a reason."""
    statuses = {}
    for name in connector_files(workspace):
        try:
            statuses[name] = connector_status(open_connector(workspace, catalog, name))
        except ConfigError as error:
            statuses[name] = {"health": "failed", "reason": str(error)}
        except Blocked as error:
            statuses[name] = {"health": "waiting", "reason": f"{NEEDS_A_PERSON}{error}"}
    return statuses
