"""Quarantined records as JSON: `quarantine show`, `quarantine export`, and reading an edited export back."""

import heapq
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any

from headrace.catalog.quarantine import class_of, since_of
from headrace.config.documents import read_text
from headrace.contracts.display import RecordDisplay
from headrace.core.clock import show_time
from headrace.core.errors import ConfigError, Refused
from headrace.core.stored import require_version
from headrace.kafka import headers as h
from headrace.ops.quarantine.reader import Quarantine
from headrace.ops.quarantine.record import QuarantinedBatch, QuarantinedRecord
from headrace.ops.quarantine.repair import FieldChanges, Repair, Unrepairable
from headrace.ops.quarantine.selection import RecordSelector, Selection
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.model.json_data import parse_object, too_deep
from headrace.schemas.model.types import MAX_DEPTH, FieldError
from headrace.schemas.model.violations import MASK

_EXPORT_VERSION = 1
_MAX_FILE_BYTES = 256 * 2**20
_TOO_DEEP = f"the value is nested more than {MAX_DEPTH} levels deep"
_GONE = "it was quarantined by reference, and its source no longer holds it"
_DECODER = json.JSONDecoder(parse_float=Decimal)
_NOT_BLANK = re.compile(r"\S")


def show_record(selector: RecordSelector, skip: int = 0) -> dict[str, Any]:
    """For JSON: the oldest selected record after `skip` others. A closed one is found only by its id."""
    records = chain.from_iterable(selector.selected(include_closed=bool(selector.selection.ids)))
    oldest = heapq.nsmallest(skip + 1, records, key=lambda one: (one.arrived, one.source, -one.attempts))
    if len(oldest) <= skip:
        raise Refused("no record matches; `headrace quarantine list` shows what is open")
    record = oldest[-1]
    if not (record.repaired or record.original):
        return _described(selector, record)
    by_id = RecordSelector(selector.quarantine, Selection(ids=[record.id]))
    attempts = list(chain.from_iterable(by_id.selected(include_closed=True)))
    repair = next((one for one in attempts if (one.slot, one.number) == (record.slot, record.number)), record)
    original = next((_described(selector, one)["value"] for one in attempts if not one.repaired), None)
    return _described(selector, repair) | {"original": original}


def export_records(selector: RecordSelector, path: Path) -> int:
    """Writes JSON Lines, and counts them. It never overwrites a file, which may hold someone's edits."""
    try:
        path.touch(0o600, exist_ok=False)
    except OSError as error:
        raise ConfigError(f"cannot make {path}: {error.strerror}; name a new file") from None
    quarantine, display, written = selector.quarantine, selector.display, set[str]()
    with path.open("w", encoding="utf-8") as file:
        for records in selector.selected():
            quarantine.load_referenced(records)
            keys = selector.keys.shown([one.key for one in records], [one.headers for one in records])
            for record, key, value in zip(
                records, keys, shown_values(quarantine, records, display), strict=True
            ):
                if record.id in written:
                    continue
                written.add(record.id)
                line: dict[str, Any] = {
                    "version": _EXPORT_VERSION,
                    "id": record.id,
                    "key": key,
                    "value": value,
                }
                if value is None:
                    line["payload"] = display.payload(record.value)
                line["violations"] = (record.original or record).shown_violations(display.personal)
                print(json.dumps(line, ensure_ascii=False), file=file)
    return len(written)


def shown_values(quarantine: Quarantine, records: QuarantinedBatch, display: RecordDisplay) -> list[Any]:
    """None for a record that does not decode. A JSON value of the wrong type is shown as it came."""
    shown: dict[int, Any] = {}
    for version in quarantine.versions:
        rows = display.rows_by_position(decoded := version.decode(records))
        for at in rows.keys() & decoded.violations.keys():
            for violation in decoded.violations[at]:
                with suppress(FieldError, KeyError, TypeError):
                    _put_back(rows[at], parse_object(records[at].value or b""), violation.field, display)
        shown |= rows
    return [shown.get(at) for at in range(len(records))]


def _put_back(row: Any, document: Any, path: str, display: RecordDisplay) -> None:
    """Replaces the null that a JSON value of the wrong type decodes to."""
    *outer, name = path.split(".")
    for step in outer:
        row, document = row[step], document[step]
    if (value := document[name]) is not None:
        # A value of the wrong type may belong to another field, which may be personal.
        row[name] = MASK if display.personal else value if isinstance(value, str | int) else str(value)


def _described(selector: RecordSelector, record: QuarantinedRecord) -> dict[str, Any]:
    quarantine, display = selector.quarantine, selector.display
    quarantine.load_referenced([record])
    (value,) = shown_values(quarantine, [record], display)
    return {
        "id": record.id,
        "open": bool(record.cell),
        "class": class_of(record.cell),
        "attempts": record.attempts,
        "contract": record.text(h.CONTRACT),
        "source": record.text(h.SOURCE),
        "arrived": show_time(record.arrived),
        "quarantined": show_time(since_of(record.cell) or int(record.named[h.QUARANTINED])),
        "violations": record.shown_violations(display.personal),
        "key": selector.keys.shown([record.key], [record.headers])[0],
        "headers": display.headers(record.headers),
        "value": value,
        "payload": display.payload(record.value) if value is None else None,
        "note": None if record.loaded else _GONE,
    }


class EditedFile(Repair):
    """`replay --file`: changes only what differs from a fresh export. Raises ConfigError for a bad file."""

    def __init__(self, path: Path, selector: RecordSelector) -> None:
        self._quarantine = selector.quarantine
        #: By id: the file and line, and the edited value.
        self._edits: dict[str, tuple[str, Any]] = {}
        for place, line in _json_values(path):
            if not isinstance(line, dict) or not isinstance(line.get("id"), str) or "value" not in line:
                raise ConfigError(f"{place}: each record needs the id and value that `export` wrote")
            if isinstance(line["value"], dict | list) and too_deep(line["value"]):
                raise ConfigError(f"{place}: {_TOO_DEEP}")
            require_version(line.get("version", _EXPORT_VERSION), _EXPORT_VERSION, place)
            if line["id"] in self._edits:
                raise ConfigError(f"{place}: this record is also at {self._edits[line['id']][0]}; keep one")
            self._edits[line["id"]] = place, line["value"]
        self._unmatched, self.recorded = set(self._edits), {"file": len(self._edits)}

    def covers(self, record: QuarantinedRecord) -> bool:
        self._unmatched.discard(record.id)
        return record.id in self._edits

    def unmatched(self) -> int:
        return len(self._unmatched)

    def changes(self, records: QuarantinedBatch, decoded: DecodedBatch) -> list[FieldChanges | Unrepairable]:
        displays = (RecordDisplay(self._quarantine.current, revealed) for revealed in (False, True))
        # Through JSON text, so that numbers compare with the file's.
        texts = (json.dumps(shown_values(self._quarantine, records, one)) for one in displays)
        return list(map(self._changes_of, records, *map(_DECODER.decode, texts)))

    def _changes_of(self, record: QuarantinedRecord, masked: Any, plain: Any) -> FieldChanges:
        place, edited = self._edits[record.id]
        try:
            if edited != masked and not isinstance(edited, dict):
                raise ValueError("the value must be an object")
            changes = dict(_differences("", edited, masked, plain))
            json.dumps(changes, ensure_ascii=False, default=str).encode()
            return changes
        except UnicodeEncodeError:
            raise ConfigError(f"{place}: a \\u escape is only half of a character") from None
        except ValueError as error:
            raise ConfigError(f"{place}: {error}") from None


def _json_values(path: Path) -> Iterator[tuple[str, Any]]:
    """Each top-level value, with its file and line. An editor may have spread one over several lines."""
    text, end, line, counted = read_text(path, str(path), _MAX_FILE_BYTES), 0, 1, 0
    try:
        while found := _NOT_BLANK.search(text, end):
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
    """Equality in which `true` is not 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(value, other[key]) for key, value in one.items())
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_same, one, other))
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def _differences(path: str, edited: Any, masked: Any, plain: Any) -> Iterator[tuple[str, Any]]:
    """The paths at which `edited` is neither the masked nor the revealed export, with their new values."""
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
    """Puts the real values back for the masks. One that has moved is refused: it may be another item's."""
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
