"""Connectors in a workspace: running them, their status, and trying one against its contract."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from headrace.client.catalog import Catalog
from headrace.client.display import Display
from headrace.client.inlet import JSON, never
from headrace.client.workspace import Workspace
from headrace.connectors import Api, Batch, Item, Reader, guarantee
from headrace.connectors.feed import Feed
from headrace.connectors.folder import cautions, connector_files, load_connector, version_fed
from headrace.connectors.job import ConnectorJob
from headrace.connectors.reader import BATCH_BYTES
from headrace.connectors.report import report
from headrace.contracts.stream import Stream
from headrace.errors import NEEDS_A_PERSON, Blocked, ConfigError
from headrace.ops.worker import Duty
from headrace.pipelines.engine.budget import Allowance, Budget
from headrace.pipelines.engine.membership import Membership
from headrace.pipelines.gate.geohash import locate
from headrace.pipelines.gate.rules import apply_rules
from headrace.pipelines.gate.verdicts import Verdicts
from headrace.schemas.violation import Violation

log = logging.getLogger(__name__)

_MOST_EMPTY_PAGES = 10


def open_feed(workspace: Workspace, catalog: Catalog, name: str) -> Feed:
    connector = load_connector(workspace, name)
    personal = bool(Display(workspace.stream(connector.stream)).personal)
    return Feed(name, connector, catalog, workspace.root, personal)


class _BudgetedJob(ConnectorJob):
    def __init__(
        self, feed: Feed, stream: Stream, membership: Membership, allowance: Allowance, *, drain: bool
    ) -> None:
        self._allowance = allowance
        super().__init__(replace(feed, batch_bytes=self._batch_bytes), stream, membership, drain=drain)

    def close(self) -> None:
        self._allowance.close()
        super().close()

    def step(self) -> int:
        self._allowance.renew()
        return super().step()

    def _batch_bytes(self) -> int:
        """An item is held as parsed, as judged and in the producer's queue."""
        return min(BATCH_BYTES, self._allowance.batch_bytes // 8)


def connector_duties(
    workspace: Workspace,
    catalog: Catalog,
    streams: Sequence[Stream],
    worker: str,
    *,
    drain: bool,
    budget: Budget | None = None,
) -> dict[str, Duty]:
    """Named `connector NAME`, which no stream can be. One whose file is faulty stops alone."""
    by_name = {stream.name: stream for stream in streams}

    def start(name: str) -> ConnectorJob:
        feed = open_feed(workspace, catalog, name)
        store, stream = feed.store, version_fed(name, feed.connector, by_name[feed.connector.stream])
        store.require()
        for caution in cautions(feed.name, feed.connector, stream):
            log.warning("%s", caution)
        membership = Membership(store.cluster.env, store.group, store.partition.topic, worker)
        return _BudgetedJob(feed, stream, membership, (budget or Budget()).join(), drain=drain)

    return {f"connector {name}": Duty(partial(start, name)) for name in connector_files(workspace)}


def connector_statuses(workspace: Workspace, catalog: Catalog) -> dict[str, dict[str, Any]]:
    """One that cannot run, as for a fault in its file or a missing topic, has only a health and a reason."""
    statuses = {}
    for name in connector_files(workspace):
        try:
            statuses[name] = report(open_feed(workspace, catalog, name))
        except ConfigError as error:
            statuses[name] = {"health": "failed", "reason": str(error)}
        except Blocked as error:
            statuses[name] = {"health": "waiting", "reason": f"{NEEDS_A_PERSON}{error}"}
    return statuses


def try_connector(
    workspace: Workspace, name: str, display_of: Callable[[Stream], Display] = Display
) -> dict[str, Any]:
    """The first page with items, and each one's verdict. Needs no service but the API, and writes nothing.

    Ready for msgspec's JSON, which keeps an item's every digit.
    """
    connector = load_connector(workspace, name)
    stream = version_fed(name, connector, workspace.stream(connector.stream))
    display = display_of(stream)
    api = Api(
        connector.model_copy(update={"budget": None}), root=workspace.root, personal=bool(display.personal)
    )
    with Reader(api) as reader:
        batch = _page_with_items(reader)
        if not batch.cursor.finished:
            _page_with_items(reader)  # Wrong paging shows only here.
    promise = guarantee(connector, batch.cursor)
    return {
        "stream": stream.name,
        "more": bool(batch.cursor.checkpoint and not batch.cursor.checkpoint.finished),
        "guarantee": promise.name,
        "promise": promise.value,
        "notes": [*cautions(name, connector, stream), *api.notes],
        "items": _judged(display, batch.items) if batch.items else [],
    }


def _page_with_items(reader: Reader) -> Batch:
    for _ in range(_MOST_EMPTY_PAGES):
        while (batch := reader.read(items=0)) is None:
            pass
        if batch.items or batch.cursor.finished:
            break
    assert batch is not None
    return batch


def _judged(display: Display, items: list[Item]) -> list[dict[str, Any]]:
    """By the stages that need no state."""
    stream = display.stream
    decoded = stream.decoder(0, never).decode([item.value for item in items], [[JSON]] * len(items))
    verdicts = Verdicts(np.zeros(len(items), dtype=np.intp))
    verdicts.refuse_all(decoded.violations)
    apply_rules(stream, decoded, verdicts)
    locate(stream.pipeline.geohash, decoded, verdicts)
    masked = dict(zip(decoded.rows.tolist(), display.rows(decoded.frame), strict=True))
    return [
        {
            "key": display.key(item.key),
            "value": masked.get(position) if display.personal else msgspec.Raw(item.value),
            "verdict": "quarantined" if position in verdicts.violations else "accepted",
            "violations": _listed(verdicts.violations, position),
            "warnings": _listed(verdicts.warnings, position),
            "unknown": decoded.unknown.get(position, ()),
        }
        for position, item in enumerate(items)
    ]


def _listed(violations: Mapping[int, list[Violation]], position: int) -> list[dict[str, str]]:
    return [{"rule": v.rule, "field": v.field, "message": v.message} for v in violations.get(position, ())]
