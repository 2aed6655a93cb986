"""Repairing by hand: records go to a file, and come back with what was changed there."""

import json
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from headrace.client.display import Display
from headrace.documents import read_text
from headrace.errors import ConfigError
from headrace.formats import require_version
from headrace.ops.quarantine.held import Held
from headrace.ops.quarantine.rewriting import Changes, Unrepairable
from headrace.ops.quarantine.selection import Chooser
from headrace.ops.quarantine.showing import values_of
from headrace.schemas.decoder import Decoded
from headrace.schemas.json_text import too_deep
from headrace.schemas.types import MAX_DEPTH
from headrace.schemas.violation import MASK

_VERSION = 1
_LARGEST = 256 * 2**20
_TOO_DEEP = f"the value is nested more than {MAX_DEPTH} levels deep"
_DECODER = json.JSONDecoder(parse_float=Decimal)
_FILLED = re.compile(r"\S")


def export_records(chooser: Chooser, path: Path) -> int:
    """Writes JSON Lines, and counts them. A file that is there may hold someone's edits, so it is kept."""
    try:
        path.touch(0o600, exist_ok=False)
    except OSError as error:
        raise ConfigError(f"cannot make {path}: {error.strerror}; name a new file") from None
    written: set[str] = set()
    with path.open("w", encoding="utf-8") as file:
        for line in _lines(chooser):
            if line["id"] not in written:
                written.add(line["id"])
                print(json.dumps(line, ensure_ascii=False), file=file)
    return len(written)


def _lines(chooser: Chooser) -> Iterator[dict[str, Any]]:
    quarantine, display = chooser.quarantine, chooser.display
    for records in chooser.chosen():
        quarantine.make_whole(records)
        for held, value in zip(records, values_of(quarantine, records, display), strict=True):
            payload = {"payload": display.payload(held.value)} if value is None else {}
            violations = (held.original or held).evidence(display.personal)
            yield {"version": _VERSION, "id": held.id, "value": value, **payload, "violations": violations}


class EditedFile:
    """Only what differs from a fresh, masked export is changed. Raises ConfigError for a faulty file."""

    def __init__(self, path: Path, chooser: Chooser) -> None:
        self._quarantine = chooser.quarantine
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

    def covers(self, held: Held) -> bool:
        self._unmet.discard(held.id)
        return held.id in self._edits

    def unmet(self) -> int:
        return len(self._unmet)

    def changes(self, records: Sequence[Held], decoded: Decoded) -> list[Changes | Unrepairable]:
        stream = self._quarantine.whole
        masked, plain = (
            _DECODER.decode(json.dumps(values_of(self._quarantine, records, Display(stream, revealed))))
            for revealed in (False, True)
        )
        return list(map(self._changed, records, masked, plain))

    def _changed(self, held: Held, masked: Any, plain: Any) -> Changes | Unrepairable:
        place, edited = self._edits[held.id]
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
