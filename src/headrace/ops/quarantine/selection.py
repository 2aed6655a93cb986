"""Finding the original of a record whose last attempt was a repair that failed.

Choosing records. What is masked cannot be searched.

A selection that cannot grow once it has been looked at.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import compress, product
from typing import Any

import msgspec
import polars as pl
from msgspec.structs import replace

from headrace.catalog.ledger import label_of
from headrace.catalog.quarantine import CHUNK, class_of
from headrace.contracts.expressions import FieldResolver, compiling
from headrace.contracts.home_key import key_of
from headrace.contracts.sql.compiler import compile_condition
from headrace.core.errors import ConfigError
from headrace.kafka import headers as h
from headrace.kafka.records import Partition
from headrace.ops.quarantine.reader import Quarantine
from headrace.ops.quarantine.record import QuarantinedRecord, portions
from headrace.ops.records.display import RecordDisplay

_NAMED = "SELECT id, packed FROM repairs WHERE id IN (SELECT value FROM json_each(?))"
_decode = msgspec.msgpack.Decoder(QuarantinedRecord).decode


class FailedRepairs:
    """Kept in a nameless file until their originals are found, so that memory stays flat."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript("CREATE TABLE repairs (id, packed); CREATE INDEX by_id ON repairs (id);")
        self.count = 0

    def add(self, records: Sequence[QuarantinedRecord]) -> None:
        self.count += len(records)
        rows = ((record.id, msgspec.msgpack.encode(record)) for record in records)
        self._db.executemany("INSERT INTO repairs VALUES (?, ?)", rows)

    def restored(self, topic: Iterable[list[QuarantinedRecord]]) -> Iterator[list[QuarantinedRecord]]:
        """Each as it first came. One whose original is no longer in `topic` stays `repaired`."""
        for portion in topic:
            originals = {record.id: record for record in portion if not record.repaired}
            found = self._db.execute(_NAMED, (msgspec.json.encode(list(originals)).decode(),)).fetchall()
            self._db.executemany("DELETE FROM repairs WHERE id = ?", ((id,) for id, _ in found))
            yield [_restored(_decode(packed), originals[id]) for id, packed in found]
        yield from portions(_decode(packed) for (packed,) in self._db.execute("SELECT packed FROM repairs"))

    def close(self) -> None:
        self._db.close()


def _restored(attempt: QuarantinedRecord, original: QuarantinedRecord) -> QuarantinedRecord:
    """The attempt's entry and evidence, with the original's key, value and headers."""
    return replace(
        attempt,
        key=original.key,
        value=original.value,
        headers=original.headers,
        loaded=original.loaded,
        named={name: value for name, value in attempt.named.items() if name != h.REPAIRED},
        original=original,
    )


@dataclass(frozen=True)
class Selection:
    """A record must meet all that is given. With nothing given, every record does."""

    ids: Sequence[str] = ()
    rule: str | None = None
    field: str | None = None
    producer: str | None = None
    contract: str | None = None
    of_class: str | None = None
    since: int | None = None
    until: int | None = None
    where: str | None = None
    keys: Sequence[str] = ()

    def recorded(self) -> dict[str, Any]:
        """For the audit. A condition or a key may spell out a record's values, so neither is kept."""
        told = asdict(self) | {"where": self.where is not None, "keys": len(self.keys), "ids": len(self.ids)}
        return {name: value for name, value in told.items() if value}

    def admits(self, record: QuarantinedRecord) -> bool:
        """By the evidence alone."""
        return (
            (not self.ids or record.id in self.ids)
            and (self.producer is None or self.producer == label_of(record.named.get(h.PRODUCER)))
            and (self.contract is None or f"@{record.text(h.CONTRACT)}".endswith(f"@{self.contract}"))
            and (self.of_class is None or self.of_class == class_of(record.cell))
            and (self.since is None or self.since <= record.arrived)
            and (self.until is None or record.arrived < self.until)
            and ((self.rule is None and self.field is None) or self._is_broken(record))
        )

    def _is_broken(self, record: QuarantinedRecord) -> bool:
        return any(
            self.rule in (None, one.rule) and self.field in (None, one.field) for one in record.violations
        )


class RecordSelector:
    """Raises ConfigError for a selection that is faulty, or that would search what `display` hides."""

    def __init__(
        self, quarantine: Quarantine, selection: Selection, display: RecordDisplay | None = None
    ) -> None:
        self.quarantine, self.selection = quarantine, selection
        self.display = display or RecordDisplay(quarantine.loaded)
        #: The offsets that the last search covered.
        self.spans: Mapping[Partition, range] = {}
        self._condition = None if selection.where is None else self._compiled(selection.where)
        self._keys = {key.encode(errors="surrogateescape") for key in selection.keys}
        self._key_paths = self._searchable_keys() if self._keys else []

    def selected(self, *, include_closed: bool = False) -> Iterator[list[QuarantinedRecord]]:
        """The open records, each as it first came; with `closed_too`, every attempt as it was refused.

        What is quarantined after the search begins is not chosen.
        """
        for records in self._admitted(include_closed):
            if records and (self._keys or self._condition is not None):
                records = self._by_value(records)
            if records:
                yield records

    def recorded(self) -> dict[str, Any]:
        """For the audit."""
        offsets = {str(partition): [span.start, span.stop] for partition, span in self.spans.items()}
        return {"selection": self.selection.recorded(), "offsets": offsets}

    def _admitted(self, include_closed: bool) -> Iterator[list[QuarantinedRecord]]:
        quarantine, open_set = self.quarantine, self.quarantine.open_set()
        self.spans = quarantine.spans(None if include_closed else open_set)
        with closing(FailedRepairs()) as repairs:
            for portion in quarantine.read(open_set, self.spans):
                records = portion if include_closed else [record for record in portion if record.cell]
                if self.selection != Selection():
                    records = list(filter(self.selection.admits, records))
                if not include_closed:
                    repairs.add([record for record in records if record.repaired])
                    records = [record for record in records if not record.repaired]
                yield records
            if repairs.count:
                yield from repairs.restored(quarantine.read(open_set, quarantine.spans()))

    def _compiled(self, sql: str) -> pl.Expr:
        names = FieldResolver(self.quarantine.stream, self.display.personal)
        with compiling("--where"):
            condition = compile_condition(sql, names.resolve).fill_null(False)
            self.quarantine.stream.schema.empty_frame.select(condition)
        return condition

    def _searchable_keys(self) -> list[tuple[str, ...]]:
        contract, hidden = self.quarantine.stream.contract, self.display.personal
        home = self.quarantine.manifest.keys.partitioned
        paths = [key for key in (home, contract.primary_key) if key and hidden.isdisjoint(key)]
        if hidden and (not paths or not hidden.isdisjoint(home + contract.primary_key)):
            raise ConfigError(
                "this stream's keys may hold personal data; add --reveal and --reason to search them"
            )
        return paths

    def _by_value(self, records: list[QuarantinedRecord]) -> list[QuarantinedRecord]:
        self.quarantine.load_referenced(records)
        decoded = self.quarantine.decode(records)
        rows, found = decoded.rows.tolist(), set(range(len(records)))
        if self._condition is not None:
            found = set(compress(rows, decoded.frame.with_columns(self._condition.alias("#"))["#"]))
        if self._keys:
            keyed = {
                at
                for at, record in enumerate(records)
                if not self.display.personal and record.key in self._keys
            }
            for version, paths in product(self.quarantine.versions, self._key_paths):
                own = decoded if version is self.quarantine else version.decode(records)
                keyed.update(
                    compress(own.rows.tolist(), (key in self._keys for key in key_of(own.frame, paths)))
                )
            found &= keyed
        return [records[at] for at in sorted(found)]


class FrozenSelector(RecordSelector):
    """After its first whole search, it chooses only what that one found and is still open."""

    def __init__(self, quarantine: Quarantine, selection: Selection) -> None:
        super().__init__(quarantine, selection)
        #: By slot and chunk, a bit for each entry. An entry's number is never used again.
        self._found: dict[tuple[int, int], int] | None = None

    def selected(self, *, include_closed: bool = False) -> Iterator[list[QuarantinedRecord]]:
        portions = super().selected(include_closed=include_closed)
        if self._found is None:
            return self._noting(portions)
        return filter(None, (list(filter(self._was_found, portion)) for portion in portions))

    def _noting(self, portions: Iterator[list[QuarantinedRecord]]) -> Iterator[list[QuarantinedRecord]]:
        found = defaultdict[tuple[int, int], int](int)
        for portion in portions:
            for record in portion:
                found[record.slot, record.number // CHUNK] |= 1 << record.number % CHUNK
            yield portion
        self._found = found

    def _was_found(self, record: QuarantinedRecord) -> bool:
        return bool(
            (self._found or {}).get((record.slot, record.number // CHUNK), 0) >> record.number % CHUNK & 1
        )
