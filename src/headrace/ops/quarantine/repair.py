"""Changing fields of quarantined records before a replay: by `--set FIELD=EXPRESSION`, or from a file."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, reduce
from typing import Any, Protocol

import msgspec

from headrace.contracts.expressions import SCALAR_KINDS, FieldResolver, compiling, evaluate
from headrace.contracts.sql.compiler import compile_expression
from headrace.contracts.sql.terms import Term
from headrace.kafka import headers as h
from headrace.ops.quarantine.reader import Quarantine
from headrace.ops.quarantine.record import QuarantinedBatch, QuarantinedRecord
from headrace.ops.quarantine.selection import RecordSelector
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.envelope import SCHEMA_HEADER, Framing, frame, group_by_framing
from headrace.schemas.format import JsonOptions
from headrace.schemas.model.json_data import parse_object, to_json, unknown_values
from headrace.schemas.model.types import Type, overlaps

#: New values by path, in their JSON form. The empty path stands for the whole record.
FieldChanges = Mapping[str, Any]

_JSON = msgspec.json.Encoder(decimal_format="number")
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
    """`--set`. Every expression reads the unchanged record. Raises ConfigError for an invalid one."""

    def __init__(self, assignments: Sequence[str], selector: RecordSelector) -> None:
        self._terms: dict[str, Term] = {}
        self._read: set[str] = set()
        for assignment in assignments:
            with compiling("--set"):
                self._compile(assignment, selector)
        self.recorded = {"set": list(self._terms)}

    def changes(self, records: QuarantinedBatch, decoded: DecodedBatch) -> list[FieldChanges | Unrepairable]:
        columns = {path: evaluate(term, decoded.frame) for path, term in self._terms.items()}
        undecoded = Unrepairable("there is no decoded value to set a field of")
        found: list[FieldChanges | Unrepairable] = [undecoded] * len(records)
        for row, at in enumerate(decoded.rows.tolist()):
            new = {path: values[row] for path, values in columns.items()}
            # A field of the wrong type reads as null, which would silently replace what it holds.
            mistyped = [one.field for one in decoded.violations.get(at, ()) if one.rule != "required"]
            if records[at].repaired:
                found[at] = Unrepairable(_NO_ORIGINAL)
            elif unreadable := next((path for path in mistyped if overlaps(path, self._read)), None):
                found[at] = Unrepairable(f"{unreadable} does not fit its type, so SQL cannot read it")
            elif failed := next((path for path, value in new.items() if isinstance(value, ValueError)), None):
                found[at] = Unrepairable(f"the new value of {failed} cannot be computed")
            else:
                found[at] = new
        return found

    def _compile(self, assignment: str, selector: RecordSelector) -> None:
        name, _, sql = assignment.partition("=")
        if not sql.strip():
            raise ValueError("write FIELD=EXPRESSION, such as total=ABS(total) or \"currency='EUR'\"")
        stream = selector.quarantine.stream
        fields, personal = FieldResolver(stream, selector.display.personal), stream.contract.personal
        path, term = fields.path(name.strip()), compile_expression(sql, fields.resolve)
        if overlaps(path, self._terms):
            raise ValueError(f"{path} is set twice")
        if path not in personal and any(overlaps(one, personal) for one in fields.read):
            raise ValueError(f"{path} is not personal, so it may not be made from a field that is")
        if term.kind not in SCALAR_KINDS:
            raise ValueError(
                f"{path} cannot be set to {term.kind}; use `quarantine export` and edit the file"
            )
        evaluate(term, stream.schema.empty_frame)
        self._terms[path] = term
        self._read |= fields.read


class RecordRewriter:
    """Encodes a record again with new values in some fields, and all else as it was."""

    def __init__(self, quarantine: Quarantine) -> None:
        self._quarantine, self._stream = quarantine, quarantine.stream
        self._schema = schema = quarantine.stream.schema
        self._with_unknown = schema.format.json_converter(schema.root, JsonOptions(keep_unknown=True))
        self._rewriter, self._setter = cache(self._framed_rewriter), cache(self._field_setter)

    def framings(self, records: QuarantinedBatch) -> dict[int, Framing]:
        """By position, for the records that are not JSON."""
        if self._stream.pipeline.input == "json":
            return {}
        groups = group_by_framing([one.value or b"" for one in records], [one.headers for one in records])
        return {at: framing for framing, positions in groups.framed for at in positions.tolist()}

    def rewrite(
        self, record: QuarantinedRecord, changes: FieldChanges, framing: Framing | None, *, has_more: bool
    ) -> None:
        """Changes `record` in place, or raises Unrepairable. JSON stays JSON.

        A framed record is written with the pipeline's schema. With `has_more` it has fields which that
        schema lacks, so it keeps its own.
        """
        if "" in changes:
            added = h.version_header(self._stream.major), (h.CONTENT_TYPE, b"application/json")
            record.value = _JSON.encode(changes[""])
            record.headers = [*_without(record.headers, h.CONTENT_TYPE, SCHEMA_HEADER, h.VERSION), *added]
            return
        value = record.value or b""
        if framing:
            record.value = self._rewriter(framing, has_more)(value, changes)
            record.headers = record.headers if has_more else _without(record.headers, SCHEMA_HEADER)
            return
        document = parse_object(value)
        if replaced := self._replaced_unknown_keys(document, changes):
            record.headers = [*record.headers, (h.UNKNOWN_FIELDS, to_json(replaced))]
        for path, new in changes.items():
            _assign(document, path, new)
        record.value = _JSON.encode(document)

    def _replaced_unknown_keys(self, document: dict[str, Any], changes: FieldChanges) -> dict[str, Any]:
        """The unknown keys inside lists and objects that are replaced whole. An export does not show them."""
        root, replaced = self._schema.root, dict[str, Any]()
        containers = [path for path in changes if isinstance(_value_at(document, path), dict | list)]
        if containers and not self._stream.contract.drops_unknown:
            unknown = unknown_values(root, root, self._with_unknown(document)[0])
            for path in containers:
                if inside := _value_at(unknown, path):
                    *outer, name = path.split(".")
                    reduce(lambda holder, step: holder.setdefault(step, {}), outer, replaced)[name] = inside
        return replaced

    def _framed_rewriter(self, framing: Framing, has_more: bool) -> Callable[[bytes, FieldChanges], bytes]:
        writer = self._quarantine.registry.schema(framing.ref)
        target, prefix = writer if has_more else self._schema, frame(self._quarantine.manifest.schema_id, b"")
        codec = writer.format.codec(writer, target, framing.start)

        def rewrite(value: bytes, changes: FieldChanges) -> bytes:
            record = codec.read(value)
            for path, new in changes.items():
                self._setter(target.root, path)(record, new)
            return (value[: framing.start] if has_more else prefix) + codec.write(record)

        return rewrite

    def _field_setter(self, root: Type, path: str) -> Callable[[Any, Any], None]:
        if (node := root.at(path)) is None:
            raise Unrepairable(f"the record's own schema has no field {path} that can be set")
        contract = self._stream.contract
        convert = self._schema.format.json_converter(node, JsonOptions(contract.timezones, contract.personal))

        def assign(record: Any, new: Any) -> None:
            value, fits = convert(new)
            if not fits:
                raise Unrepairable(f"the new value of {path} does not fit its type, {node}")
            _assign(record, path, value)

        return assign


def _value_at(value: Any, path: str) -> Any:
    for step in path.split("."):
        value = value.get(step) if isinstance(value, dict) else None
    return value


def _assign(record: Any, path: str, value: Any) -> None:
    *outer, name = path.split(".")
    for step in outer:
        if not isinstance(record := record.get(step), dict):
            raise Unrepairable(f"{path} cannot be set, since {step} is not there")
    record[name] = value


def _without(headers: h.Headers, *names: str) -> h.Headers:
    return [pair for pair in headers if pair[0].lower() not in names]
