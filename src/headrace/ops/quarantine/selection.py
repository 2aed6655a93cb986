"""Selecting quarantined records by their headers, keys or values. What is masked cannot be searched."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import cache
from itertools import compress
from typing import Any

import msgspec
import polars as pl

from headrace.catalog.ledger import label_of
from headrace.catalog.quarantine import CHUNK, class_of, row_state_of
from headrace.contracts.display import RecordDisplay
from headrace.contracts.expressions import FieldResolver, compiling
from headrace.contracts.home_key import key_of
from headrace.contracts.sql.compiler import compile_condition
from headrace.contracts.stream import Stream
from headrace.core.errors import ConfigError
from headrace.kafka import headers as h
from headrace.kafka.records import Partition
from headrace.ops.change_events import untold
from headrace.ops.keys import KeyDisplay
from headrace.ops.quarantine.reader import Quarantine
from headrace.ops.quarantine.record import QuarantinedBatch, QuarantinedRecord, batched
from headrace.schemas.decoder import DecodedBatch

_unpack = msgspec.msgpack.Decoder(QuarantinedRecord).decode


@dataclass(frozen=True)
class Selection:
    """A record must meet every criterion that is given. With none, every record is selected."""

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
    type: str | None = None
    #: In a table: `stale` or `superseded`.
    state: str | None = None

    def recorded(self) -> dict[str, Any]:
        """For the audit topic. A condition or a key may spell out a record's values, so neither is kept."""
        given = asdict(self) | {"where": self.where is not None, "keys": len(self.keys), "ids": len(self.ids)}
        return {name: value for name, value in given.items() if value}

    def matches_headers(self, record: QuarantinedRecord) -> bool:
        """Tests every criterion but `where`, `keys` and `type`, which need the value."""
        return (
            (not self.ids or record.id in self.ids)
            and (self.producer is None or self.producer == label_of(record.named.get(h.PRODUCER)))
            and (self.contract is None or f"@{record.text(h.CONTRACT)}".endswith(f"@{self.contract}"))
            and (self.of_class is None or self.of_class == class_of(record.cell))
            and (self.state is None or self.state == row_state_of(record.cell))
            and (self.since is None or self.since <= record.arrived)
            and (self.until is None or record.arrived < self.until)
            and (
                (self.rule is None and self.field is None)
                or any(
                    self.rule in (None, v.rule) and self.field in (None, v.field) for v in record.violations
                )
            )
        )


class RecordSelector:
    """Raises ConfigError for a selection that is invalid, or that would search what `display` masks."""

    def __init__(
        self, quarantine: Quarantine, selection: Selection, display: RecordDisplay | None = None
    ) -> None:
        self.quarantine, self.selection = quarantine, selection
        self.display = display or RecordDisplay(quarantine.current)
        self.keys = KeyDisplay(self.display, quarantine.cluster.env.registry, quarantine.manifest.topics.raw)
        #: The offsets that the last search covered.
        self.spans: Mapping[Partition, range] = {}
        #: The record types that it can select, in the quarantine's major version.
        self.types = self._types_of(quarantine.stream)
        if not any(map(self._types_of, quarantine.current.versions)):
            names = ", ".join(one.type_name for one in quarantine.current.types)
            raise ConfigError(f"{quarantine.name} has no record type {selection.type}, only {names}")
        if selection.state and not quarantine.manifest.table:
            raise ConfigError(f"--state is for `cdc` and compacted streams, and {quarantine.name} is neither")
        #: The paths that the condition reads.
        self._read = set[str]()
        self._condition = None if selection.where is None else self._compile(selection.where)
        self._keys = {key.encode(errors="surrogateescape") for key in selection.keys}
        if self._keys:
            self._require_searchable_keys()

    def selected(self, *, include_closed: bool = False) -> Iterator[QuarantinedBatch]:
        """The open records, each with the value that it first arrived with, even after a failed repair.

        With `include_closed`, every attempt as it is stored. What is quarantined meanwhile is not selected.
        """
        for records in self._by_headers(include_closed):
            if records and (self._keys or self._condition is not None or self.selection.type is not None):
                records = self._by_value(records)
            if records:
                yield records

    def recorded(self) -> dict[str, Any]:
        """For the audit topic."""
        offsets = {str(partition): [span.start, span.stop] for partition, span in self.spans.items()}
        return {"selection": self.selection.recorded(), "offsets": offsets}

    def _by_headers(self, include_closed: bool) -> Iterator[QuarantinedBatch]:
        quarantine, open_set = self.quarantine, self.quarantine.open_set()
        self.spans = quarantine.spans(None if include_closed else open_set)
        with closing(_FailedRepairs()) as repairs:
            for batch in quarantine.read(open_set, self.spans):
                records = batch if include_closed else [record for record in batch if record.cell]
                if self.selection != Selection():
                    records = list(filter(self.selection.matches_headers, records))
                yield records if include_closed else repairs.set_aside(records)
            if repairs.count:
                yield from repairs.restored(quarantine.read(open_set, quarantine.spans()))

    def _by_value(self, records: QuarantinedBatch) -> QuarantinedBatch:
        self.quarantine.load_referenced(records)
        decoded, found = cache(lambda version: version.decode(records)), set(range(len(records)))

        def parts() -> Iterator[tuple[Stream, DecodedBatch]]:
            for version in self.quarantine.versions:
                pairs = zip(version.stream.types, decoded(version).types, strict=True)
                yield from (pair for pair in pairs if self.selection.type in (None, pair[0].type_name))

        read = decoded(self.quarantine)
        if self.selection.type is not None:
            found = {at for _, part in parts() for at in (*part.rows.tolist(), *part.violations)}
            read = next((part for part in read.types if part.name == self.selection.type), read)
        if self._condition is not None:
            met = read.frame.with_columns(self._condition)["#"] & ~untold(read, self._read)
            found &= set(compress(read.rows.tolist(), met))
        if self._keys:
            keys, headers = [one.key for one in records], [one.headers for one in records]
            keyed = self.keys.matching(self._keys, keys, headers)
            if self.quarantine.stream.pipeline.cdc:  # An event that does not decode has its row in its key.
                homes = self.quarantine.homes(read, keys, headers)
                keyed.update(at for at, home in enumerate(homes) if home in self._keys)
            for own, part in parts():
                for paths in self._key_paths(own):
                    matches = (key in self._keys for key in key_of(part.frame, paths))
                    keyed.update(compress(part.rows.tolist(), matches))
            found &= keyed
        return [records[at] for at in sorted(found)]

    def _compile(self, sql: str) -> pl.Expr:
        """With several types and no `type`, a field that a record's own type lacks is null."""
        stream = self.types[0] if len(self.types) == 1 else self.quarantine.stream
        fields = FieldResolver(stream, self.display.personal, self._read)
        with compiling("--where"):
            condition = compile_condition(sql, fields.resolve).fill_null(False).alias("#")
            stream.schema.empty_frame.select(condition)
        return condition

    def _types_of(self, version: Stream) -> list[Stream]:
        return [own for own in version.types if self.selection.type in (None, own.type_name)]

    def _key_paths(self, own: Stream) -> list[tuple[str, ...]]:
        """The fields of the home key and of the primary key."""
        keys = self.quarantine.manifest.keys.partitioned, own.contract.primary_key
        return [key for key in keys if key and own.schema.paths.issuperset(key)]

    def _require_searchable_keys(self) -> None:
        types = [own for version in self.quarantine.current.versions for own in self._types_of(version)]
        paths = {path for own in types for key in self._key_paths(own) for path in key}
        if self.display.personal and (not paths or paths & self.display.personal):
            raise ConfigError(
                "this stream's keys may hold personal data; add --reveal and --reason to search them"
            )


class FrozenSelector(RecordSelector):
    """After its first complete search, it selects only the records that this found and are still open."""

    #: By slot and chunk, a bit for each entry. An entry's number is never reused.
    _found: defaultdict[tuple[int, int], int] | None = None

    def selected(self, *, include_closed: bool = False) -> Iterator[QuarantinedBatch]:
        frozen, found = self._found, defaultdict[tuple[int, int], int](int)
        for batch in super().selected(include_closed=include_closed):
            if frozen is None:
                for one in batch:
                    found[one.slot, one.number // CHUNK] |= 1 << one.number % CHUNK
            else:
                batch = [r for r in batch if frozen[r.slot, r.number // CHUNK] >> r.number % CHUNK & 1]
            if batch:
                yield batch
        if frozen is None:
            self._found = found


class _FailedRepairs:
    """Attempts with a repaired value, kept in a temporary database until their originals are found."""

    def __init__(self) -> None:
        self.count, self._db = 0, sqlite3.connect("")
        self._db.executescript("CREATE TABLE repairs (id, packed); CREATE INDEX by_id ON repairs (id);")

    def set_aside(self, records: QuarantinedBatch) -> QuarantinedBatch:
        """Keeps the failed repairs, and returns the other records."""
        rows = [(record.id, msgspec.msgpack.encode(record)) for record in records if record.repaired]
        self._db.executemany("INSERT INTO repairs VALUES (?, ?)", rows)
        self.count += len(rows)
        return [record for record in records if not record.repaired] if rows else records

    def restored(self, topic: Iterable[QuarantinedBatch]) -> Iterator[QuarantinedBatch]:
        """Each with its original's contents. One whose original has left the topic stays `repaired`."""
        query = "SELECT id, packed FROM repairs WHERE id IN (SELECT value FROM json_each(?))"
        for batch in topic:
            originals = {record.id: record for record in batch if not record.repaired}
            found = self._db.execute(query, (msgspec.json.encode(list(originals)).decode(),)).fetchall()
            self._db.executemany("DELETE FROM repairs WHERE id = ?", ((id,) for id, _ in found))
            yield [_restore(_unpack(packed), originals[id]) for id, packed in found]
        yield from batched(_unpack(packed) for (packed,) in self._db.execute("SELECT packed FROM repairs"))

    def close(self) -> None:
        self._db.close()


def _restore(attempt: QuarantinedRecord, original: QuarantinedRecord) -> QuarantinedRecord:
    attempt.key, attempt.value, attempt.headers = original.key, original.value, original.headers
    attempt.loaded, attempt.original = original.loaded, original
    del attempt.named[h.REPAIRED]
    return attempt
