"""Changing fields of quarantined records before a replay: by `--set FIELD=EXPRESSION`, or from a file."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import compress, repeat
from typing import Any, Protocol

from headrace.contracts.expressions import SCALAR_KINDS, FieldResolver, compiling, evaluate
from headrace.contracts.sql.compiler import compile_expression
from headrace.contracts.sql.terms import Term
from headrace.contracts.stream import Stream
from headrace.core.errors import ConfigError
from headrace.kafka import headers as h
from headrace.ops.change_events import ROW_KINDS, misfits, untold
from headrace.ops.quarantine.documents import document_of, framings_of, place_of
from headrace.ops.quarantine.record import QuarantinedBatch, QuarantinedRecord
from headrace.ops.quarantine.selection import RecordSelector
from headrace.schemas.debezium.records import ChangeBatch
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.model.keys import column_at
from headrace.schemas.model.types import overlaps

#: New values by path, in their JSON form. The empty path stands for the whole record.
FieldChanges = Mapping[str, Any]
#: In place of a path: the type of a record that did not decode. No field has this name.
RECORD_TYPE = "#type"

#: Up to the first `=` that is not in a quoted name.
_FIELD = re.compile(r'^(?:"[^"]*"|[^=])*')
_NO_ORIGINAL = "repaired before, and the topic no longer holds the original; use `quarantine export`"


class Unrepairable(Exception):
    """Why a record is left out of a replay. The message must hold none of its values."""


class Repair(Protocol):
    #: For the audit topic: which fields are changed, but never to what.
    recorded: dict[str, object]

    def changes(
        self, records: QuarantinedBatch, decoded: DecodedBatch
    ) -> list[FieldChanges | Unrepairable]: ...

    def covers(self, record: QuarantinedRecord) -> bool:
        """Whether a selected record is to be replayed."""
        return True

    def unmatched(self) -> int:
        """How many of the records that it names have not been passed to `covers`."""
        return 0


class Assignments(Repair):
    """`--set`. Every expression reads the unchanged record. Raises ConfigError for an invalid one.

    It applies to each of the selected record types that has its fields.
    """

    def __init__(self, assignments: Sequence[str], selector: RecordSelector) -> None:
        self._by_type, errors = dict[str, _TypeAssignments](), []
        for own in selector.types or selector.quarantine.stream.types:
            try:
                self._by_type[own.type_name] = _TypeAssignments(assignments, own, selector.display.personal)
            except ConfigError as error:
                errors.append(f"{own.type_name}: {error}" if own.is_member else str(error))
        if not self._by_type:
            raise ConfigError("; ".join(errors))
        paths = (path for own in self._by_type.values() for path in own.terms)
        self.recorded = {"set": list(dict.fromkeys(paths))}

    def changes(self, records: QuarantinedBatch, decoded: DecodedBatch) -> list[FieldChanges | Unrepairable]:
        undecoded = Unrepairable("there is no decoded value to set a field of")
        found: dict[int, FieldChanges | Unrepairable] = {}
        for part in decoded.types:
            if own := self._by_type.get(part.name):
                found |= own.changes(records, part)
            else:
                why = f"--set does not fit the type {part.name}; `--type {part.name}` says why"
                found |= dict.fromkeys(part.rows.tolist(), Unrepairable(why))
        return [found.get(at, undecoded) for at in range(len(records))]


class _TypeAssignments:
    def __init__(self, assignments: Sequence[str], stream: Stream, hidden: Collection[str]) -> None:
        self._stream, self._read = stream, set[str]()
        self.terms: dict[str, Term] = {}
        self._sources: dict[str, set[str]] = {}
        for assignment in assignments:
            with compiling("--set"):
                self._compile(assignment, hidden)

    def changes(
        self, records: QuarantinedBatch, decoded: DecodedBatch
    ) -> dict[int, FieldChanges | Unrepairable]:
        read, rows = decoded.columns(self._read), decoded.rows.tolist()
        columns = {path: evaluate(term, read) for path, term in self.terms.items()}
        found: dict[int, FieldChanges | Unrepairable] = {}
        for at, new in zip(rows, zip(*columns.values(), strict=True), strict=True):
            found[at] = dict(zip(columns, new, strict=True))
        # Of several reasons, the last one here is given.
        for path, values in reversed(columns.items()):
            for at in compress(rows, map(isinstance, values, repeat(ValueError))):
                found[at] = Unrepairable(f"the new value of {path} cannot be computed")
        for at, path in self._misfits(records, decoded):
            found[at] = Unrepairable(f"{path} does not fit its type, so SQL cannot read it")
        if decoded.changes is not None:
            self._spare_untold(found, decoded)
            found |= {at: {} for at in compress(rows, ~decoded.changes["kind"].is_in(ROW_KINDS))}
        for at in rows:
            if h.REPAIRED in records[at].named:
                found[at] = Unrepairable(_NO_ORIGINAL)
        return found

    def _spare_untold(self, found: dict[int, FieldChanges | Unrepairable], decoded: DecodedBatch) -> None:
        """A placeholder reads as null. A column that is made from its own placeholder stays unchanged."""
        for path, sources in self._sources.items():
            lacking = zip(decoded.rows.tolist(), untold(decoded, sources & {path}), strict=True)
            for at, is_own in compress(lacking, untold(decoded, sources)):
                if not is_own:
                    found[at] = Unrepairable(f"{path} is made from a column that the event leaves out")
                elif isinstance(changes := found[at], dict):
                    del changes[path]

    def _misfits(self, records: QuarantinedBatch, decoded: DecodedBatch) -> Iterator[tuple[int, str]]:
        """A value of the wrong type reads as null, which would silently replace what it holds."""
        if isinstance(decoded, ChangeBatch):
            yield from misfits(decoded, self._read)
        if not (schema := self._stream.schema).format.is_json or self._stream.pipeline.cdc:
            for at in decoded.violations.keys() & decoded.rows.tolist():
                for one in reversed(decoded.violations[at]):
                    if one.rule != self._stream.rule_name("required") and overlaps(one.field, self._read):
                        yield at, one.field
            return
        framings = framings_of(self._stream, records)  # A value that breaks a schema's keyword may well fit.
        for path in sorted(self._read):
            nulls = decoded.columns([path]).select(column_at(path).is_null()).to_series()
            for at in compress(decoded.rows.tolist(), nulls):
                place = place_of(schema, document_of(records[at].value, framings.get(at)), path)
                if place and place[0].get(place[1]) is not None:
                    yield at, path

    def _compile(self, assignment: str, hidden: Collection[str]) -> None:
        written, *_ = _FIELD.findall(assignment)
        name, sql = written.replace('"', ""), assignment[len(written) + 1 :]
        if not sql.strip():
            raise ValueError("write FIELD=EXPRESSION, such as total=ABS(total) or \"currency='EUR'\"")
        fields, personal = FieldResolver(self._stream, hidden), self._stream.contract.personal
        path, term = fields.path(name.strip()), compile_expression(sql, fields.resolve)
        if overlaps(path, self.terms):
            raise ValueError(f"{path} is set twice")
        if path not in personal and any(overlaps(one, personal) for one in fields.read):
            raise ValueError(f"{path} is not personal, so it may not be made from a field that is")
        if term.kind not in SCALAR_KINDS:
            raise ValueError(
                f"{path} cannot be set to {term.kind}; use `quarantine export` and edit the file"
            )
        evaluate(term, self._stream.schema.empty_frame)
        self.terms[path], self._sources[path] = term, fields.read
        self._read |= fields.read
