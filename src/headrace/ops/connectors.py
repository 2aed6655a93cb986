"""Connectors in a workspace: running them, their status, and trying one against its contract."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

from headrace.catalog.partitioner import JSON_HEADER, no_schema_lookup
from headrace.connectors import Api, Batch, Item, Reader, guarantee
from headrace.connectors.config.files import connector_warnings, load_connector, target_stream
from headrace.contracts.stream import Stream
from headrace.contracts.workspace import Workspace
from headrace.ops.records.display import RecordDisplay
from headrace.pipelines.gate.batch import BatchVerdicts
from headrace.pipelines.gate.stages.decode import apply_rules
from headrace.pipelines.gate.stages.geohash import locate
from headrace.schemas.model.violations import Violation

log = logging.getLogger(__name__)

_MOST_EMPTY_PAGES = 10


def try_connector(
    workspace: Workspace, name: str, display_of: Callable[[Stream], RecordDisplay] = RecordDisplay
) -> dict[str, Any]:
    """The first page with items, and each one's verdict. Needs no service but the API, and writes nothing.

    Ready for msgspec's JSON, which keeps an item's every digit.
    """
    connector = load_connector(workspace, name)
    stream = target_stream(name, connector, workspace.stream(connector.stream))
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
        "notes": [*connector_warnings(name, connector, stream), *api.notes],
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


def _judged(display: RecordDisplay, items: list[Item]) -> list[dict[str, Any]]:
    """By the stages that need no state."""
    stream = display.stream
    decoded = stream.decoder(0, no_schema_lookup).decode(
        [item.value for item in items], [[JSON_HEADER]] * len(items)
    )
    verdicts = BatchVerdicts(np.zeros(len(items), dtype=np.intp))
    verdicts.reject_all(decoded.violations)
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
