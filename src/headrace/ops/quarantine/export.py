"""Quarantined records as JSON: `quarantine show`, `quarantine export`, and reading an edited export back."""

import heapq
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import reduce
from itertools import chain
from operator import getitem
from pathlib import Path
from typing import Any

from headrace.catalog.quarantine import class_of, row_state_of, since_of
from headrace.config.documents import read_text
from headrace.contracts.display import RecordDisplay
from headrace.contracts.stream import Stream
from headrace.core.clock import show_time
from headrace.core.errors import ConfigError, Refused
from headrace.core.stored import require_version
from headrace.kafka import headers as h
from headrace.ops.quarantine.documents import document_of, framings_of, place_of, shown_records
from headrace.ops.quarantine.reader import Quarantine
from headrace.ops.quarantine.record import QuarantinedBatch, QuarantinedRecord
from headrace.ops.quarantine.repair import RECORD_TYPE, FieldChanges, Repair, Unrepairable
from headrace.ops.quarantine.selection import RecordSelector, Selection
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.envelope import Framing
from headrace.schemas.model.json_data import to_json, too_deep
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
    display, written = selector.display, set[str]()
    about: dict[str, Any] = {"version": _EXPORT_VERSION} | ({"revealed": True} if display.revealed else {})
    with path.open("w", encoding="utf-8") as file:
        for records in selector.selected():
            for record, shown in zip(records, _shown(selector, records), strict=True):
                if record.id in written:
                    continue
                written.add(record.id)
                line = about | {"id": record.id} | shown
                if shown["value"] is None:
                    line["payload"] = display.payload(record.value)
                line["violations"] = (record.original or record).shown_violations(display.personal)
                print(json.dumps(line, ensure_ascii=False), file=file)
    return len(written)


def shown_values(quarantine: Quarantine, records: QuarantinedBatch, display: RecordDisplay) -> list[Any]:
    """None for a record that does not decode. A JSON value of the wrong type is shown as it came."""
    return [one["value"] for one in _typed_values(quarantine, records, display)]


def _shown(selector: RecordSelector, records: QuarantinedBatch) -> list[dict[str, Any]]:
    selector.quarantine.load_referenced(records)
    keys = selector.keys.shown([one.key for one in records], [one.headers for one in records])
    values = _typed_values(selector.quarantine, records, selector.display)
    return [{"key": key} | one for key, one in zip(keys, values, strict=True)]


def _typed_values(
    quarantine: Quarantine, records: QuarantinedBatch, display: RecordDisplay
) -> list[dict[str, Any]]:
    """Each record's `value`; and its `type`, if there are several or it is of one that is not listed.

    A change event also has its `kind`, and any `before`.
    """
    shown, types = dict[int, dict[str, Any]](), dict[int, str | None]()
    values, headers = [one.value for one in records], [one.headers for one in records]
    if any(one.members for one in quarantine.current.versions):
        types = dict.fromkeys(range(len(records)))
    for version in quarantine.versions:
        types |= display.types(decoded := version.decode(records))
        shown |= shown_records(display, stream := version.stream, decoded, values, headers)
        if not (stream.pipeline.cdc or stream.schema.format.is_json):
            for own, part in zip(stream.types, decoded.types, strict=True):
                _show_misfits(own, records, part, display, shown)
    return [
        ({"type": types[at]} if at in types else {}) | shown.get(at, {"value": None})
        for at in range(len(records))
    ]


def _show_misfits(
    own: Stream,
    records: QuarantinedBatch,
    decoded: DecodedBatch,
    display: RecordDisplay,
    rows: dict[int, Any],
) -> None:
    """Replaces the null that a JSON value of the wrong type decodes to."""
    for at in rows.keys() & decoded.violations.keys():
        for path in (violation.field for violation in decoded.violations[at]):
            with suppress(FieldError, KeyError, TypeError):
                place, (*outer, name) = (
                    place_of(own.schema, document_of(records[at].value, None), path),
                    path.split("."),
                )
                if place and (value := place[0][place[1]]) is not None:
                    # A value of the wrong type may belong to another field, which may be personal.
                    shown = (
                        MASK if display.personal else value if isinstance(value, str | int) else str(value)
                    )
                    reduce(getitem, outer, rows[at]["value"])[name] = shown


def _described(selector: RecordSelector, record: QuarantinedRecord) -> dict[str, Any]:
    display, (shown,) = selector.display, _shown(selector, [record])
    # The row cannot show a value that does not fit its column.
    is_partial = "kind" in shown and display.revealed and MASK in shown["value"].values()
    return {
        "id": record.id,
        "open": bool(record.cell),
        **({"state": row_state_of(record.cell)} if selector.quarantine.manifest.table else {}),
        "class": class_of(record.cell),
        "attempts": record.attempts,
        "contract": record.text(h.CONTRACT),
        "source": record.text(h.SOURCE),
        "arrived": show_time(record.arrived),
        "quarantined": show_time(since_of(record.cell) or int(record.named[h.QUARANTINED])),
        "violations": record.shown_violations(display.personal),
        "key": shown.pop("key"),
        "headers": display.headers(record.headers),
        **shown,
        "payload": display.payload(record.value) if shown["value"] is None or is_partial else None,
        "note": None if record.loaded else _GONE,
    }


class EditedFile(Repair):
    """`replay --file`: changes only what differs from a fresh export. Raises ConfigError for a bad file."""

    def __init__(self, path: Path, selector: RecordSelector) -> None:
        self._quarantine, self._keys, self._display = selector.quarantine, selector.keys, selector.display
        #: By id: the file and line, and the edited record.
        self._edits: dict[str, tuple[str, Any]] = {}
        for place, line in _json_values(path):
            if not isinstance(line, dict) or not isinstance(line.get("id"), str) or "value" not in line:
                raise ConfigError(f"{place}: each record needs the id and value that `export` wrote")
            if isinstance(line["value"], dict | list) and too_deep(line["value"]):
                raise ConfigError(f"{place}: {_TOO_DEEP}")
            require_version(line.get("version", _EXPORT_VERSION), _EXPORT_VERSION, place)
            if line["id"] in self._edits:
                raise ConfigError(f"{place}: this record is also at {self._edits[line['id']][0]}; keep one")
            self._edits[line["id"]] = place, line
        self._unmatched, self.recorded = set(self._edits), {"file": len(self._edits)}

    def covers(self, record: QuarantinedRecord) -> bool:
        self._unmatched.discard(record.id)
        return record.id in self._edits

    def unmatched(self) -> int:
        return len(self._unmatched)

    def changes(self, records: QuarantinedBatch, decoded: DecodedBatch) -> list[FieldChanges | Unrepairable]:
        stream = self._quarantine.stream
        keys = self._keys.shown([one.key for one in records], [one.headers for one in records])
        for record, key in zip(records, keys, strict=True):
            place, line = self._edits[record.id]
            # An older export has the key's bytes as text, even where they decode.
            same = key, MASK, self._display.key(record.key)
            if line.get("key", key) not in same and not (key == MASK and line.get("revealed")):
                raise ConfigError(f"{place}: a repair cannot change the Kafka key; put it back")
        displays = (RecordDisplay(self._quarantine.current, revealed) for revealed in (False, True))
        # Through JSON text, so that numbers compare with the file's.
        texts = (json.dumps(_typed_values(self._quarantine, records, one)) for one in displays)
        framings = map(framings_of(stream, records).get, range(len(records)))
        return list(map(self._changes_of, records, framings, *map(_DECODER.decode, texts)))

    def _changes_of(
        self, record: QuarantinedRecord, framing: Framing | None, masked: Any, plain: Any
    ) -> FieldChanges:
        (place, line), stream = self._edits[record.id], self._quarantine.stream
        edited, exported = line["value"], plain if line.get("revealed") else masked
        try:
            if edited != masked["value"] and not isinstance(edited, dict):
                raise ValueError("the value must be an object")
            if plain["value"] is None or stream.pipeline.cdc or not stream.schema.format.is_json:
                changes = dict(_differences("", edited, masked["value"], plain["value"]))
            elif _same(edited, exported["value"]):
                changes = {}
            else:
                changes = {"": _unmasked("", edited, exported["value"], document_of(record.value, framing))}
            json.dumps(changes, ensure_ascii=False, default=str).encode()
            return changes | self._type_of(line.get("type", exported.get("type")), exported, bool(changes))
        except UnicodeEncodeError:
            raise ConfigError(f"{place}: a \\u escape is only half of a character") from None
        except ValueError as error:
            raise ConfigError(f"{place}: {error}") from None

    def _type_of(self, named: Any, exported: Any, edited: bool) -> dict[str, str]:
        names, changed = (
            [one.type_name for one in self._quarantine.stream.types],
            named != exported.get("type"),
        )
        if changed and exported["value"] is not None:
            raise ValueError("only a record that does not decode can be given another type")
        if exported["value"] is not None or not (changed or (edited and "type" in exported)):
            return {}
        if named not in names:
            raise ValueError(f"the type must be one of {', '.join(names)}")
        return {RECORD_TYPE: named}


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
    """Puts back the real values of all that was not edited, and the keys that were not shown.

    A mask that has moved is refused: it may be another item's.
    """
    if _same(edited, masked):
        return plain
    if isinstance(edited, dict) and isinstance(masked, dict):
        hidden = {key: one for key, one in plain.items() if key not in masked}
        own = {
            key: _unmasked(path or key, one, masked.get(key), plain.get(key)) for key, one in edited.items()
        }
        return own | hidden | own
    lists = isinstance(edited, list) and isinstance(masked, list)
    originals = dict(zip(map(to_json, masked), plain, strict=True)) if lists else {}
    if lists and len(edited) == len(masked):
        items = list(zip(edited, masked, plain, strict=True))
        if all(_same(new, old) or to_json(new) not in originals for new, old, _ in items):
            return [_unmasked(path, *item) for item in items]
    if f'"{MASK}"' in json.dumps(edited, default=str):
        raise ValueError(
            f"a masked value in {path} was moved or copied; put it back, or export with --reveal"
        )
    return [originals.get(to_json(one), one) for one in edited] if lists else edited
