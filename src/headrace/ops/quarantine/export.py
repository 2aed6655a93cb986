"""Quarantined records as people read them.

Repairing by hand: records go to a file, and come back with what was changed there.
"""

import heapq
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

from headrace.catalog.quarantine import class_of, since_of
from headrace.config.documents import read_text
from headrace.core.clock import show_time
from headrace.core.errors import ConfigError, Refused
from headrace.core.stored import require_version
from headrace.kafka import headers as h
from headrace.ops.quarantine.reader import Quarantine
from headrace.ops.quarantine.record import QuarantinedRecord
from headrace.ops.quarantine.repair import FieldChanges, Unrepairable
from headrace.ops.quarantine.selection import RecordSelector, Selection
from headrace.ops.records.display import RecordDisplay
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.model.json_data import parse_object, too_deep
from headrace.schemas.model.types import MAX_DEPTH, FieldError
from headrace.schemas.model.violations import MASK


def show_record(selector: RecordSelector, skip: int = 0) -> dict[str, Any]:
    """The oldest chosen record but `skip`, ready for JSON. A closed one is found by its id only."""
    records = (
        record
        for portion in selector.selected(include_closed=bool(selector.selection.ids))
        for record in portion
    )
    oldest = heapq.nsmallest(
        skip + 1, records, key=lambda record: (record.arrived, record.source, -record.attempts)
    )
    if len(oldest) <= skip:
        raise Refused("no record matches; `headrace quarantine list` shows what is open")
    record = oldest[-1]
    if not (record.repaired or record.original):
        return _described(selector, record)
    found = RecordSelector(selector.quarantine, Selection(ids=[record.id])).selected(include_closed=True)
    attempts = [one for portion in found for one in portion]
    repair = next((one for one in attempts if (one.slot, one.number) == (record.slot, record.number)), record)
    original = next((_described(selector, one)["value"] for one in attempts if not one.repaired), None)
    return _described(selector, repair) | {"original": original}


def values_of(
    quarantine: Quarantine, records: Sequence[QuarantinedRecord], display: RecordDisplay
) -> list[dict[str, Any] | None]:
    """None for one that does not decode. A JSON value that does not fit its field is shown as it came."""
    rows = {at: row for one in quarantine.versions for at, row in _rows(one, records, display).items()}
    return [rows.get(position) for position in range(len(records))]


def _rows(
    quarantine: Quarantine, records: Sequence[QuarantinedRecord], display: RecordDisplay
) -> dict[int, dict[str, Any]]:
    decoded = quarantine.decode(records)
    rows = dict(zip(decoded.rows.tolist(), display.rows(decoded.frame), strict=True))
    for position in rows.keys() & decoded.violations.keys():
        for misfit in decoded.violations[position]:
            with suppress(FieldError, KeyError, TypeError):
                _put_back(rows[position], parse_object(records[position].value or b""), misfit.field, display)
    return rows


def _put_back(row: Any, document: Any, path: str, display: RecordDisplay) -> None:
    *outer, name = path.split(".")
    for step in outer:
        row, document = row[step], document[step]
    if (value := document[name]) is not None:
        # What does not fit its field may have slipped from a personal one.
        row[name] = MASK if display.personal else value if isinstance(value, str | int) else str(value)


def _described(selector: RecordSelector, record: QuarantinedRecord) -> dict[str, Any]:
    quarantine, display = selector.quarantine, selector.display
    quarantine.load_referenced([record])
    (value,) = values_of(quarantine, [record], display)
    return {
        "id": record.id,
        "open": bool(record.cell),
        "class": class_of(record.cell),
        "attempts": record.attempts,
        "contract": record.text(h.CONTRACT),
        "source": record.text(h.SOURCE),
        "arrived": show_time(record.arrived),
        "quarantined": show_time(since_of(record.cell) or int(record.named[h.QUARANTINED])),
        "violations": record.evidence(display.personal),
        "key": display.key(record.key),
        "headers": display.headers(record.headers),
        "value": value,
        "payload": display.payload(record.value) if value is None else None,
        "note": None
        if record.loaded
        else "it was quarantined by reference, and its source no longer holds it",
    }


_VERSION = 1
_LARGEST = 256 * 2**20
_TOO_DEEP = f"the value is nested more than {MAX_DEPTH} levels deep"
_DECODER = json.JSONDecoder(parse_float=Decimal)
_FILLED = re.compile(r"\S")


def export_records(selector: RecordSelector, path: Path) -> int:
    """Writes JSON Lines, and counts them. A file that is there may hold someone's edits, so it is kept."""
    try:
        path.touch(0o600, exist_ok=False)
    except OSError as error:
        raise ConfigError(f"cannot make {path}: {error.strerror}; name a new file") from None
    written: set[str] = set()
    with path.open("w", encoding="utf-8") as file:
        for line in _lines(selector):
            if line["id"] not in written:
                written.add(line["id"])
                print(json.dumps(line, ensure_ascii=False), file=file)
    return len(written)


def _lines(selector: RecordSelector) -> Iterator[dict[str, Any]]:
    quarantine, display = selector.quarantine, selector.display
    for records in selector.selected():
        quarantine.load_referenced(records)
        for record, value in zip(records, values_of(quarantine, records, display), strict=True):
            payload = {"payload": display.payload(record.value)} if value is None else {}
            violations = (record.original or record).evidence(display.personal)
            yield {"version": _VERSION, "id": record.id, "value": value, **payload, "violations": violations}


class EditedFile:
    """Only what differs from a fresh, masked export is changed. Raises ConfigError for a faulty file."""

    def __init__(self, path: Path, selector: RecordSelector) -> None:
        self._quarantine = selector.quarantine
        self._edits: dict[str, tuple[str, Any]] = {}
        for place, line in _objects(path):
            if not isinstance(line, dict) or not isinstance(line.get("id"), str) or "value" not in line:
                raise ConfigError(f"{place}: each record needs the id and value that `export` wrote")
            if isinstance(line["value"], dict | list) and too_deep(line["value"]):
                raise ConfigError(f"{place}: {_TOO_DEEP}")
            require_version(line.get("version", _VERSION), _VERSION, place)
            if (first := self._edits.setdefault(line["id"], (place, line["value"]))[0]) is not place:
                raise ConfigError(f"{place}: this record is also at {first}; keep one")
        self._unmet = set(self._edits)
        self.recorded: dict[str, object] = {"file": len(self._edits)}

    def covers(self, record: QuarantinedRecord) -> bool:
        self._unmet.discard(record.id)
        return record.id in self._edits

    def unmet(self) -> int:
        return len(self._unmet)

    def changes(
        self, records: Sequence[QuarantinedRecord], decoded: DecodedBatch
    ) -> list[FieldChanges | Unrepairable]:
        stream = self._quarantine.loaded
        masked, plain = (
            _DECODER.decode(json.dumps(values_of(self._quarantine, records, RecordDisplay(stream, revealed))))
            for revealed in (False, True)
        )
        return list(map(self._changed, records, masked, plain))

    def _changed(self, record: QuarantinedRecord, masked: Any, plain: Any) -> FieldChanges | Unrepairable:
        place, edited = self._edits[record.id]
        try:
            if edited != masked and not isinstance(edited, dict):
                raise ValueError("the value must be an object")
            return dict(_differences("", edited, masked, plain))
        except ValueError as error:
            raise ConfigError(f"{place}: {error}") from None


def _objects(path: Path) -> Iterator[tuple[str, Any]]:
    """Each with its place. An editor may have spread a record over several lines."""
    text, end, line, counted = read_text(path, str(path), _LARGEST), 0, 1, 0
    try:
        while found := _FILLED.search(text, end):
            line, counted = line + text.count("\n", counted, found.start()), found.start()
            value, end = _DECODER.raw_decode(text, counted)
            yield f"{path}:{line}", value
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise ConfigError(f"{path}:{line}: {_TOO_DEEP}") from None
    except (ValueError, ArithmeticError):
        raise ConfigError(f"{path}:{line}: a number or its exponent has too many digits") from None


def _same(one: Any, other: Any) -> bool:
    """To Python, true is 1; to a schema it is not."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(value, other[key]) for key, value in one.items())
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_same, one, other))
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def _differences(path: str, edited: Any, masked: Any, plain: Any) -> Iterator[tuple[str, Any]]:
    if _same(edited, masked) or _same(edited, plain):
        return
    if not (isinstance(edited, dict) and isinstance(masked, dict)):
        yield path, _unmasked(path, edited, masked, plain)
        return
    for name in sorted(edited.keys() | masked.keys()):
        inner = f"{path}.{name}".lstrip(".")
        if name not in masked:
            raise ValueError(f"the schema has no field {inner}")
        if name not in edited:
            raise ValueError(f"{inner} is missing; write null to clear it")
        yield from _differences(inner, edited[name], masked[name], plain[name])


def _unmasked(path: str, edited: Any, masked: Any, plain: Any) -> Any:
    """A mask stands for the original only where it was, since one item's must not pass to another."""
    if _same(edited, masked):
        return plain
    if f'"{MASK}"' not in json.dumps(edited, default=str):
        return edited
    if isinstance(edited, dict) and isinstance(masked, dict):
        return {key: _unmasked(path, one, masked.get(key), plain.get(key)) for key, one in edited.items()}
    if isinstance(edited, list) and isinstance(masked, list) and len(edited) == len(masked):
        items = list(zip(edited, masked, plain, strict=True))
        if all(new == old or new not in masked for new, old, _ in items):
            return [_unmasked(path, *item) for item in items]
    raise ValueError(f"a masked value in {path} was moved or copied; put it back, or export with --reveal")
