"""Quarantined records as people read them."""

import heapq
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from headrace.client import headers as h
from headrace.client.display import Display
from headrace.clock import show_time
from headrace.errors import Refused
from headrace.ops.quarantine.access import Quarantine
from headrace.ops.quarantine.held import Held
from headrace.ops.quarantine.selection import Chooser, Selection
from headrace.pipelines.gate.cells import class_of, since_of
from headrace.schemas.json_text import parse_object
from headrace.schemas.types import Misfit
from headrace.schemas.violation import MASK


def show_record(chooser: Chooser, skip: int = 0) -> dict[str, Any]:
    """The oldest chosen record but `skip`, ready for JSON. A closed one is found by its id only."""
    records = (held for portion in chooser.chosen(closed_too=bool(chooser.selection.ids)) for held in portion)
    oldest = heapq.nsmallest(skip + 1, records, key=lambda held: (held.arrived, held.source, -held.attempts))
    if len(oldest) <= skip:
        raise Refused("no record matches; `headrace quarantine list` shows what is open")
    held = oldest[-1]
    if not (held.repaired or held.original):
        return _described(chooser, held)
    found = Chooser(chooser.quarantine, Selection(ids=[held.id])).chosen(closed_too=True)
    attempts = [one for portion in found for one in portion]
    repair = next((one for one in attempts if (one.slot, one.number) == (held.slot, held.number)), held)
    original = next((_described(chooser, one)["value"] for one in attempts if not one.repaired), None)
    return _described(chooser, repair) | {"original": original}


def values_of(
    quarantine: Quarantine, records: Sequence[Held], display: Display
) -> list[dict[str, Any] | None]:
    """None for one that does not decode. A JSON value that does not fit its field is shown as it came."""
    rows = {at: row for one in quarantine.versions for at, row in _rows(one, records, display).items()}
    return [rows.get(position) for position in range(len(records))]


def _rows(quarantine: Quarantine, records: Sequence[Held], display: Display) -> dict[int, dict[str, Any]]:
    decoded = quarantine.decode(records)
    rows = dict(zip(decoded.rows.tolist(), display.rows(decoded.frame), strict=True))
    for position in rows.keys() & decoded.violations.keys():
        for misfit in decoded.violations[position]:
            with suppress(Misfit, KeyError, TypeError):
                _put_back(rows[position], parse_object(records[position].value or b""), misfit.field, display)
    return rows


def _put_back(row: Any, document: Any, path: str, display: Display) -> None:
    *outer, name = path.split(".")
    for step in outer:
        row, document = row[step], document[step]
    if (value := document[name]) is not None:
        # What does not fit its field may have slipped from a personal one.
        row[name] = MASK if display.personal else value if isinstance(value, str | int) else str(value)


def _described(chooser: Chooser, held: Held) -> dict[str, Any]:
    quarantine, display = chooser.quarantine, chooser.display
    quarantine.make_whole([held])
    (value,) = values_of(quarantine, [held], display)
    return {
        "id": held.id,
        "open": bool(held.cell),
        "class": class_of(held.cell),
        "attempts": held.attempts,
        "contract": held.text(h.CONTRACT),
        "source": held.text(h.SOURCE),
        "arrived": show_time(held.arrived),
        "quarantined": show_time(since_of(held.cell) or int(held.named[h.QUARANTINED])),
        "violations": held.evidence(display.personal),
        "key": display.key(held.key),
        "headers": display.headers(held.headers),
        "value": value,
        "payload": display.payload(held.value) if value is None else None,
        "note": None if held.whole else "it was quarantined by reference, and its source no longer holds it",
    }
