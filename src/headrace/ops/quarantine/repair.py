"""Changing fields of quarantined records before a replay: by `--set FIELD=EXPRESSION`, or from a file."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, reduce
from itertools import compress, repeat
from operator import not_
from typing import Any, Protocol

import msgspec

from headrace.contracts.expressions import SCALAR_KINDS, FieldResolver, compiling, evaluate
from headrace.contracts.sql.compiler import compile_expression
from headrace.contracts.sql.terms import Term
from headrace.contracts.validation import JSON_HEADER
from headrace.kafka import headers as h
from headrace.ops.quarantine.reader import Quarantine
from headrace.ops.quarantine.record import QuarantinedBatch, QuarantinedRecord
from headrace.ops.quarantine.selection import RecordSelector
from headrace.schemas.decoder import DecodedBatch, Decoder
from headrace.schemas.envelope import SCHEMA_HEADER, Framing, frame, group_by_framing
from headrace.schemas.format import JsonOptions
from headrace.schemas.model.columns import Array, build, children_of, nulls_of, struct_of
from headrace.schemas.model.json_data import parse_object, to_json, unknown_values
from headrace.schemas.model.types import overlaps

#: New values by path, in their JSON form. The empty path stands for the whole record.
FieldChanges = Mapping[str, Any]
_ByPosition = dict[int, FieldChanges]

_JSON = msgspec.json.Encoder(decimal_format="number")
_NOT_THERE = "{} cannot be set, since {} is not there"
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
        read = decoded.columns(self._read)
        columns = {path: evaluate(term, read) for path, term in self._terms.items()}
        undecoded = Unrepairable("there is no decoded value to set a field of")
        found: list[FieldChanges | Unrepairable] = [undecoded] * len(records)
        rows = decoded.rows.tolist()
        for at, new in zip(rows, zip(*columns.values(), strict=True), strict=True):
            found[at] = dict(zip(columns, new, strict=True))
        # Of several reasons, the last one here is given.
        for path, values in reversed(columns.items()):
            for at in compress(rows, map(isinstance, values, repeat(ValueError))):
                found[at] = Unrepairable(f"the new value of {path} cannot be computed")
        for at in decoded.violations.keys() & rows:
            for one in reversed(decoded.violations[at]):
                # A field of the wrong type reads as null, which would silently replace what it holds.
                if one.rule != "required" and overlaps(one.field, self._read):
                    found[at] = Unrepairable(f"{one.field} does not fit its type, so SQL cannot read it")
        for at in rows:
            if h.REPAIRED in records[at].named:
                found[at] = Unrepairable(_NO_ORIGINAL)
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
    """Encodes records again with new values in some fields, and all else as it was. JSON stays JSON."""

    def __init__(self, quarantine: Quarantine) -> None:
        self._quarantine, self._stream = quarantine, quarantine.stream
        self._schema, contract = quarantine.stream.schema, quarantine.stream.contract
        convert = self._schema.format.json_converter
        self._with_unknown = convert(self._schema.root, JsonOptions(keep_unknown=True))
        self._converter = cache(
            lambda node: convert(node, JsonOptions(contract.timezones, contract.personal))
        )
        self._decoder = cache(lambda target: Decoder(target, 0, quarantine.registry.schema))

    def rewrite(
        self, records: QuarantinedBatch, decoded: DecodedBatch, changes: Sequence[FieldChanges | Unrepairable]
    ) -> dict[int, str]:
        """Changes the records in place. Returns the positions of those that must be left out, and why.

        A framed record is written with the pipeline's schema, or with its own if it has more fields.
        """
        groups = group_by_framing([one.value or b"" for one in records], [one.headers for one in records])
        framed = () if self._stream.pipeline.input == "json" else groups.framed
        framings = {at: framing for framing, positions in framed for at in positions.tolist()}
        failed, alike = {}, defaultdict[tuple[Any, ...], _ByPosition](dict)
        for at, new in enumerate(changes):
            if isinstance(new, Unrepairable):
                failed[at] = str(new)
            elif new:
                records[at].named[h.REPAIRED] = b"true"
                if at in framings and "" not in new:
                    alike[framings[at] if decoded.has_more(at) else None, *new][at] = new
                    continue
                try:
                    self._rewrite_json(records[at], new)
                except Unrepairable as reason:
                    failed[at] = str(reason)
        for (own, *paths), group in alike.items():
            for at, why in self._rewrite_framed(records, own, paths, group):
                failed.setdefault(at, why)
        return failed

    def _rewrite_framed(
        self, records: QuarantinedBatch, own: Framing | None, paths: list[str], changes: _ByPosition
    ) -> Iterator[tuple[int, str]]:
        """With `own`, under that framing and its schema. Yields the position of each that fails, and why."""
        target = self._quarantine.registry.schema(own.ref) if own else self._schema
        values, headers = [one.value or b"" for one in records], [one.headers for one in records]
        prefix = values[min(changes)][: own.start] if own else frame(self._quarantine.manifest.schema_id, b"")
        for part in self._decoder(target).decode_among(values, headers, list(changes)).parts:
            rows, stored = part.positions.tolist(), part.records
            for path in paths:
                if (node := target.root.at(path)) is None:
                    why = f"the record's own schema has no field {path} that can be set"
                    yield from zip(rows, repeat(why))
                    continue
                new, fits = zip(*map(self._converter(node), [changes[at][path] for at in rows]), strict=True)
                why, holder = f"the new value of {path} does not fit its type, {node}", stored
                yield from zip(compress(rows, map(not_, fits)), repeat(why))
                for step in path.split(".")[:-1]:
                    absent = (holder := holder.field(step)).is_null().to_pylist()
                    yield from zip(compress(rows, absent), repeat(_NOT_THERE.format(path, step)))
                stored = _with_column(stored, path, build(node, new))
            for at, value in zip(rows, target.codec().write_columns(prefix, stored, part.type), strict=True):
                records[at].value = value
                if headers[at] and not own:
                    records[at].headers = _without(headers[at], SCHEMA_HEADER)

    def _rewrite_json(self, record: QuarantinedRecord, changes: FieldChanges) -> None:
        if "" in changes:
            added = h.version_header(self._stream.major), JSON_HEADER
            record.value = _JSON.encode(changes[""])
            record.headers = [*_without(record.headers, h.CONTENT_TYPE, SCHEMA_HEADER, h.VERSION), *added]
            return
        document = parse_object(record.value or b"")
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


def _with_column(records: Array, path: str, column: Array) -> Array:
    (name, _, rest), children = path.partition("."), children_of(records)
    children[name] = _with_column(children[name], rest, column) if rest else column
    return struct_of(children, len(records), nulls_of(records))


def _value_at(value: Any, path: str) -> Any:
    for step in path.split("."):
        value = value.get(step) if isinstance(value, dict) else None
    return value


def _assign(record: Any, path: str, value: Any) -> None:
    *outer, name = path.split(".")
    for step in outer:
        if not isinstance(record := record.get(step), dict):
            raise Unrepairable(_NOT_THERE.format(path, step))
    record[name] = value


def _without(headers: h.Headers, *names: str) -> h.Headers:
    return [pair for pair in headers if pair[0].lower() not in names]
