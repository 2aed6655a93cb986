"""JSON records go as they are written, but for the spelling of their top-level keys and dates."""

from collections.abc import Iterable, Iterator

import msgspec

from headrace.client.files.cells import encode
from headrace.client.files.source import Row, Source
from headrace.client.files.target import MOST_NAMES, Target, listed

_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def members(text: str) -> dict[str, msgspec.Raw] | None:
    """None for anything but a sound JSON object."""
    try:
        return _decode_members(text)
    except (ValueError, RecursionError):
        return None


class JsonRecords:
    """Call `survey` before `rows`, each with the line and text of every record."""

    def __init__(self, source: Source, target: Target) -> None:
        self._source = source
        self._target = target
        self._fields = frozenset(target.names)
        temporal = [name for name in target.names if target.dtypes[name,].is_temporal()]
        self._dates = {name: target.column(name, (name,)) for name in temporal}

    def survey(self, records: Iterable[tuple[int, str]]) -> None:
        present: set[str] = set()
        unknown: set[str] = set()
        for line, text in records:
            record = self._renamed(line, members(text) or {})
            present |= record.keys() & self._fields
            if len(unknown) <= MOST_NAMES:
                unknown |= record.keys() - self._fields
            for name, cell in self._date_cells(record):
                self._dates[name].survey(line, cell)
        if unknown and not present:
            raise self._source.error(
                1,
                f"no record has a field of the schema ({listed(self._target.names)}); the keys are "
                f"{listed(sorted(unknown))}. Rename them, or give the path to the records with --items.",
            )
        for column in self._dates.values():
            column.settle(self._source, self._target.notice)
        if present:
            self._target.compare(present, sorted(unknown))

    def rows(self, records: Iterable[tuple[int, str]]) -> Iterator[Row]:
        for line, text in records:
            written = members(text) or {}
            record = self._renamed(line, written)
            dates = {
                name: value
                for name, cell in self._date_cells(record)
                if (value := self._dates[name].value(cell)) != cell
            }
            yield Row(
                line, encode(record | dates) if dates or record.keys() != written.keys() else text.encode()
            )

    def _renamed(self, line: int, record: dict[str, msgspec.Raw]) -> dict[str, msgspec.Raw]:
        if record.keys() <= self._fields:
            return record
        keys: dict[str, str] = {}
        for key in record:
            field = self._target.field(key)
            name = field if field and field not in record else key
            if keys.setdefault(name, key) != key:
                message = (
                    f"keys {keys[name]!r} and {key!r} are both for the field {name!r}. Remove or rename one."
                )
                raise self._source.error(line, message)
        return {name: record[key] for name, key in keys.items()}

    def _date_cells(self, record: dict[str, msgspec.Raw]) -> Iterator[tuple[str, str]]:
        for name in self._dates.keys() & record.keys():
            try:
                yield name, msgspec.json.decode(record[name], type=str)
            except ValueError:
                continue
