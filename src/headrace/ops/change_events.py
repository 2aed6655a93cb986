"""Change events as operators see them: rows with plain column names, whatever their format and envelope."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any, cast

import polars as pl

from headrace.contracts.display import RecordDisplay
from headrace.contracts.stream import Stream
from headrace.schemas.debezium.records import UNTOLD, ChangeBatch, ChangeRecords
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.model.types import overlaps
from headrace.schemas.model.violations import MASK

#: The kinds of event that have a whole row. Of the others, only a delete and a tombstone have its key.
ROW_KINDS = ("create", "update", "read")


def shown_events(display: RecordDisplay, stream: Stream, decoded: ChangeBatch) -> dict[int, dict[str, Any]]:
    """By position: each event's `kind`, its row as `value`, and any `before`."""
    assert stream.pipeline.cdc
    names, shown = decoded.reader.columns.names(), {}
    key = [name for name in names if overlaps(name, stream.contract.primary_key)]
    for (at, row), kind, before, unsent in zip(
        display.rows_by_position(decoded).items(),
        decoded.changes["kind"],
        display.rows(decoded.before(names)),
        decoded.placeholders(names).iter_rows(named=True),
        strict=True,
    ):
        row |= {name: stream.pipeline.cdc.placeholder for name in names if unsent[name]}
        # A value that does not fit its column may belong to another, which may be personal.
        faulty = [one.field for one in decoded.violations.get(at, ()) if one.field]
        row |= {name: MASK for name in names if overlaps(name, faulty)}
        told = names if kind in ROW_KINDS else key if kind in ("delete", "tombstone") else ()
        shown[at] = {"kind": kind, "value": {name: row[name] for name in told}}
        if any(value is not None for name, value in before.items() if name not in key):
            shown[at]["before"] = before
    return shown


def misfits(decoded: ChangeBatch, paths: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The position and column of each value that does not fit. Violations cover only what rules read."""
    for name in sorted({path.partition(".")[0] for path in paths}):
        for records in (cast(ChangeRecords, part.stored) for part in decoded.parts):
            records.fields([name])
            yield from zip(records.positions[records.misfits[name]].tolist(), repeat(name))


def untold(decoded: DecodedBatch, paths: Iterable[str]) -> pl.Series:
    """For each row, whether its event leaves out any of these: as a placeholder, or by its kind."""
    names = {UNTOLD + path.partition(".")[0] for path in paths if isinstance(decoded, ChangeBatch)}
    return (
        decoded.columns(names).sum_horizontal() > 0
        if names
        else pl.repeat(False, len(decoded.rows), eager=True)
    )
