"""Writing a record again with other values in some fields, and all else as it was.

Repairing in bulk: `field=EXPRESSION`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, reduce
from typing import Any, Protocol

import msgspec

from headrace.contracts.expressions import SCALAR_KINDS, FieldResolver, compiling, evaluate
from headrace.contracts.sql.compiler import compile_expression
from headrace.contracts.sql.terms import Term
from headrace.kafka import headers as h
from headrace.ops.quarantine.reader import Quarantine
from headrace.ops.quarantine.record import QuarantinedRecord
from headrace.ops.quarantine.selection import RecordSelector
from headrace.schemas.avro.encoding import encoder
from headrace.schemas.avro.reference import ReferenceReader
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.envelope import Framing, frame, group_by_framing
from headrace.schemas.json.records import ConversionNotes, JsonConverter
from headrace.schemas.model.json_data import parse_object, to_json, unknown_values
from headrace.schemas.model.resolution import resolver
from headrace.schemas.model.types import Type, overlaps

#: New values by path, as a JSON record would give them. The empty path is the whole record.
FieldChanges = Mapping[str, Any]

_JSON = msgspec.json.Encoder(decimal_format="number")
_SCHEMA_HEADER = "__value_schema_id"


class Unrepairable(Exception):
    """Why a record is left as it is, in words that hold none of its values."""


class RecordRewriter:
    def __init__(self, quarantine: Quarantine) -> None:
        self._quarantine, self._stream = quarantine, quarantine.stream
        self._json = JsonConverter(self._stream.schema.root, {}, (), keep=True)
        self._avro = cache(self._avro_rewriter)
        self._setter = cache(self._field_setter)

    def rewrite(self, held: QuarantinedRecord, changes: FieldChanges, *, has_more: bool) -> None:
        """JSON stays JSON. Avro takes the pipeline's schema, unless its own `has_more` fields than that."""
        if "" in changes:
            held.value = _JSON.encode(changes[""])
            held.headers = [
                *_less(held.headers, h.CONTENT_TYPE, _SCHEMA_HEADER, h.VERSION),
                h.version_header(self._stream.major),
                (h.CONTENT_TYPE, b"application/json"),
            ]
            return
        value = held.value or b""
        framings = (
            [] if self._stream.pipeline.input == "json" else group_by_framing([value], [held.headers]).framed
        )
        if framings:
            held.value = self._avro(framings[0][0], has_more)(value, changes)
            held.headers = held.headers if has_more else _less(held.headers, _SCHEMA_HEADER)
            return
        document = parse_object(value)
        if replaced := self._unknown_within(document, changes):
            held.headers = [*held.headers, (h.UNKNOWN_FIELDS, to_json(replaced))]
        for path, new in changes.items():
            _assign(document, path, new)
        held.value = _JSON.encode(document)

    def _unknown_within(self, document: dict[str, Any], changes: FieldChanges) -> dict[str, Any]:
        """The unknown keys inside lists and objects that are replaced whole. Nobody was shown them."""
        root, replaced = self._stream.schema.root, dict[str, Any]()
        if self._stream.contract.drops_unknown or not any(
            isinstance(_at(document, path), dict | list) for path in changes
        ):
            return replaced
        unknown = unknown_values(root, root, self._json.convert(document, ConversionNotes()))
        for path in changes:
            if isinstance(_at(document, path), dict | list) and (inside := _at(unknown, path)):
                *outer, name = path.split(".")
                reduce(lambda holder, step: holder.setdefault(step, {}), outer, replaced)[name] = inside
        return replaced

    def _avro_rewriter(self, framing: Framing, has_more: bool) -> Callable[[bytes, FieldChanges], bytes]:
        writer = self._quarantine.registry.schema(framing.ref).root
        root = writer if has_more else self._stream.schema.root
        read, resolve, encode = ReferenceReader(writer).read, resolver(writer, root), encoder(root)
        ours = frame(self._quarantine.manifest.schema_id, b"")

        def rewrite(value: bytes, changes: FieldChanges) -> bytes:
            record = resolve(read(value, framing.start))
            for path, new in changes.items():
                self._setter(root, path)(record, new)
            return (value[: framing.start] if has_more else ours) + encode(record)

        return rewrite

    def _field_setter(self, root: Type, path: str) -> Callable[[Any, Any], None]:
        node, contract = root, self._stream.contract
        for name in path.split("."):
            fields = (node.inner if node.kind == "optional" else node).fields
            if not (found := [one.type for one in fields if one.name == name]):
                raise Unrepairable(f"the record's own schema has no field {path} that can be set")
            node = found[0]
        convert = JsonConverter(node, contract.timezones, contract.personal).convert

        def assign(record: Any, new: Any) -> None:
            value = convert(new, notes := ConversionNotes())
            if notes.violations or notes.unknown:
                raise Unrepairable(f"the new value of {path} does not fit its type, {node}")
            _assign(record, path, value)

        return assign


def _at(value: Any, path: str) -> Any:
    for step in path.split("."):
        value = value.get(step) if isinstance(value, dict) else None
    return value


def _assign(record: Any, path: str, value: Any) -> None:
    *outer, name = path.split(".")
    for step in outer:
        if not isinstance(record := record.get(step), dict):
            raise Unrepairable(f"{path} cannot be set, since {step} is not there")
    record[name] = value


def _less(headers: h.Headers, *names: str) -> h.Headers:
    return [pair for pair in headers if pair[0].lower() not in names]


_NO_ORIGINAL = "repaired before, and the topic no longer holds the original; use `quarantine export`"


class Repair(Protocol):
    #: For the audit: what is changed, and never to what.
    recorded: dict[str, object]

    def covers(self, record: QuarantinedRecord) -> bool: ...

    def changes(
        self, records: Sequence[QuarantinedRecord], decoded: DecodedBatch
    ) -> list[FieldChanges | Unrepairable]: ...

    def unmet(self) -> int:
        """How many records it names that were not among the chosen."""


class Assignments:
    """Every expression reads the record as it was. Raises ConfigError for one that cannot be used."""

    def __init__(self, assignments: Sequence[str], selector: RecordSelector) -> None:
        self._stream, self._hidden = selector.quarantine.stream, selector.display.personal
        self._terms: dict[str, Term] = {}
        self._read: set[str] = set()
        for assignment in assignments:
            with compiling("--set"):
                self._compile(assignment)
        self.recorded: dict[str, object] = {"set": list(self._terms)}

    def covers(self, record: QuarantinedRecord) -> bool:
        return True

    def unmet(self) -> int:
        return 0

    def changes(
        self, records: Sequence[QuarantinedRecord], decoded: DecodedBatch
    ) -> list[FieldChanges | Unrepairable]:
        columns = {path: evaluate(term, decoded.frame) for path, term in self._terms.items()}
        found: list[FieldChanges | Unrepairable] = [
            Unrepairable("there is no decoded value to set a field of")
        ] * len(records)
        for row, position in enumerate(decoded.rows.tolist()):
            new = {path: values[row] for path, values in columns.items()}
            # Such a field reads as null, which would silently replace what it holds.
            misfits = [one.field for one in decoded.violations.get(position, ()) if one.rule != "required"]
            if records[position].repaired:
                found[position] = Unrepairable(_NO_ORIGINAL)
            elif unfit := next((path for path in misfits if overlaps(path, self._read)), None):
                found[position] = Unrepairable(f"{unfit} does not fit its type, so SQL cannot read it")
            elif failed := next((path for path, value in new.items() if isinstance(value, ValueError)), None):
                found[position] = Unrepairable(f"the new value of {failed} cannot be computed")
            else:
                found[position] = new
        return found

    def _compile(self, assignment: str) -> None:
        name, _, sql = assignment.partition("=")
        if not sql.strip():
            raise ValueError("write FIELD=EXPRESSION, such as total=ABS(total) or \"currency='EUR'\"")
        names, personal = FieldResolver(self._stream, self._hidden), self._stream.contract.personal
        path, term = names.path(name.strip()), compile_expression(sql, names.resolve)
        if overlaps(path, self._terms):
            raise ValueError(f"{path} is set twice")
        if path not in personal and any(overlaps(one, personal) for one in names.read):
            raise ValueError(f"{path} is not personal, so it may not be made from a field that is")
        if term.kind not in SCALAR_KINDS:
            raise ValueError(
                f"{path} cannot be set to {term.kind}; use `quarantine export` and edit the file"
            )
        evaluate(term, self._stream.schema.empty_frame)
        self._terms[path] = term
        self._read |= names.read
