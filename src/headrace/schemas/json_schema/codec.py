"""JSON Schema's `Codec`. jsonschema-rs judges each record's bytes, and the kernel in `rows` reads them."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from headrace.core.kernels import Int64s
from headrace.schemas.avro import json_walk as w
from headrace.schemas.avro.columnar import ColumnarReader
from headrace.schemas.avro.from_json import Transcoded, listed, split, transcoded
from headrace.schemas.envelope import PackedValues, Positions
from headrace.schemas.format import Codec, DecodedGroup, DecodeFindings, JsonOptions, RecordSchema
from headrace.schemas.forms import FormOptions, UnknownForms
from headrace.schemas.json.records import MOST_FIELDS, JsonConverter, hides_keys, unknown_paths
from headrace.schemas.json_schema import rows
from headrace.schemas.json_schema.documents import SchemaDocument, encode
from headrace.schemas.json_schema.errors import SchemaValidator
from headrace.schemas.json_schema.shapes import with_nulls
from headrace.schemas.json_schema.values import decoded, parse_record, written
from headrace.schemas.json_schema.writing import json_texts
from headrace.schemas.model.columns import BINARY, Array
from headrace.schemas.model.json_data import from_json
from headrace.schemas.model.types import FieldError, Type, child_path, overlaps, unrolled, within
from headrace.schemas.model.violations import Violation, violation_of
from headrace.schemas.stored import StoredRecords

#: The most keys and values in a record. It bounds the kernel's memory.
_MOST_TOKENS = 2**20
_TOO_LARGE = Violation(
    "json",
    "",
    f"the record has over {_MOST_TOKENS:,} keys and values, or {MOST_FIELDS:,} fields with absent ones",
)


class ParsedSchema(NamedTuple):
    """`RecordSchema.parsed`."""

    document: SchemaDocument
    #: For a member of a top-level union, where it is in the document.
    member: str = ""


class JsonSchemaCodec(Codec):
    def __init__(
        self,
        writer: RecordSchema,
        reader: RecordSchema,
        start: int,
        options: JsonOptions,
        prefix: bytes = b"",
    ) -> None:
        """A valid record is written again after a `prefix` that is not empty."""
        self._writer, self._reader, self._root = writer, reader, reader.root
        self._start, self._options, self._prefix = start, options, prefix
        self._converter = JsonConverter(Type("null", ""), options)
        self._paths, self._narrowed = lru_cache(1024)(self._unknown), lru_cache(32)(self._declaring)
        #: A title names no type of a record, so it has no part in a fingerprint.
        self._untitled = None if prefix else replace(self._root, name="")

    def with_options(self, options: JsonOptions) -> "JsonSchemaCodec":
        return JsonSchemaCodec(self._writer, self._reader, self._start, options, self._prefix)

    def decode(
        self, batch: Sequence[bytes], positions: Positions, findings: DecodeFindings
    ) -> list[DecodedGroup]:
        values, violations = PackedValues.of(batch), findings.violations
        out, texts, refused = self.parsed(values, positions)
        violations.update({at: [violation] for at, violation in refused.items()})
        if not len(jobs := np.flatnonzero(out.taken)):
            return []
        taken, personal = positions[jobs], self._options.personal
        for validator in self._validators if self._options.validates else ():
            for row in np.flatnonzero(~validator.verdicts(texts)).tolist():
                if (at := taken.item(row)) not in violations:
                    violations[at] = validator.violations(texts[row], self._root, personal)
        for job, violation in self._unheld(out):
            known = violations.setdefault(positions.item(job), [])
            if all(one.field != violation.field for one in known):
                known.append(violation)
        if len(more := np.flatnonzero(np.diff(out.sizes[w.KEYS]))):
            findings.unknown.update(
                zip(positions[more].tolist(), out.each_once(w.KEYS, more, self._paths), strict=True)
            )
        if self._prefix:
            framed = zip(taken.tolist(), map(self._prefix.__add__, texts), strict=True)
            findings.encoded.update(pair for pair in framed if pair[0] not in violations)
        packed = PackedValues(split(out.avro, ends := out.moved(out.sizes[w.AVRO])))
        packed.data, packed.offsets = out.avro, ends
        read, stored = self._columnar.read(packed, jobs)
        if len(read) < len(jobs):
            violations.update({at: [_TOO_LARGE] for at in positions[np.setdiff1d(jobs, read)].tolist()})
        again = partial(self._read_again, values, positions[read])
        records = _WithExtras(self._root, stored, self._table.nodes, out, read, again)
        return [DecodedGroup(positions[read], self._root, records, self._untitled)]

    def parsed(
        self, values: PackedValues, positions: Positions
    ) -> tuple[Transcoded, list[bytes], dict[int, Violation]]:
        """The kernel's output, the texts that it took, and by position why it did not take the others."""
        spans, faults = values.offsets[positions[:, None] + (0, 1)], np.empty(len(positions), np.int64)
        spans[:, 0] = np.minimum(spans[:, 0] + self._start, spans[:, 1])
        out = transcoded(rows.write_rows, self._table, values, spans, faults, _MOST_TOKENS)
        texts = listed(split(values.data, spans.ravel()).take(np.arange(0, spans.size, 2)))
        bad = np.flatnonzero(faults).tolist()
        refused = {positions.item(job): self._refusal(texts[job], faults.item(job)) for job in bad}
        return out, list(compress(texts, out.taken.tolist())) if bad else texts, refused

    def fits(self, batch: Sequence[bytes], positions: Positions) -> NDArray[np.bool_]:
        out, texts, _ = self.parsed(PackedValues.of(batch), positions)
        out.taken[out.taken] = np.all([one.verdicts(texts) for one in self._validators], axis=0)
        return np.asarray(out.taken)

    def faults(self, batch: Sequence[bytes], positions: Positions) -> dict[int, FieldError]:
        if len(positions):
            self.decode(batch, positions, findings := DecodeFindings())
            return {
                at: FieldError(found[0].field, found[0].message) for at, found in findings.violations.items()
            }
        return {}

    def read_all(self, values: Sequence[bytes]) -> list[Any]:
        return list(map(self.read, values))

    def read(self, value: bytes) -> Any:
        """Only a large record needs the kernel. Also raises for a valid value that no column holds."""
        record = parse_record(text := value[self._start :])
        if len(text) * len(self._reader.paths) > _MOST_TOKENS:  # It may be past the kernel's limits.
            for error in self.faults([value], np.arange(1)).values():
                raise error
        for validator in self._validators:
            if not validator.is_valid(text):
                _, path, message = validator.violations(text, self._root, self._reader.paths)[0]
                raise FieldError(path, message.removeprefix("the value "))
        return decoded(self._root, record, self._converter.zone)

    def to_python(self, value: bytes) -> Any:
        return json.loads(value[self._start :])

    def write(self, record: Any) -> bytes:
        return encode(written(self._root, record))

    def write_columns(self, prefix: bytes, records: Array, stored: Type | None = None) -> list[bytes]:
        texts = json_texts(self._root, records).view(BINARY)
        return listed(pc.binary_join_element_wise(pa.scalar(prefix, BINARY), texts, pa.scalar(b"", BINARY)))

    def _declaring(self, paths: frozenset[str]) -> "JsonSchemaCodec":
        """A codec to which all other fields are undeclared. It only makes rows, and judges nothing."""
        if all(one.type.path in paths for node in self._root.walk() for one in node.fields):
            return self
        copies: dict[Type, Type] = {}
        reader = replace(self._reader, root=with_nulls(self._root, copies=copies))
        for node in copies.values():
            node.fields = tuple(one for one in node.fields if one.type.path in paths)
        return JsonSchemaCodec(reader, reader, self._start, self._options._replace(validates=False))

    def _read_again(
        self, values: PackedValues, positions: Positions, paths: frozenset[str]
    ) -> StoredRecords | None:
        if (codec := self._narrowed(paths)) is self:
            return None
        groups = codec.decode(values, positions, DecodeFindings())
        return next((one.stored for one in groups if len(one.positions) == len(positions)), None)

    @cached_property
    def _validators(self) -> list[SchemaValidator]:
        """The reader's first, since a violation is best worded by the schema that the pipeline names."""
        parsed: list[ParsedSchema] = [self._reader.parsed, self._writer.parsed]
        wanted = {(one.document.text, uri): one.document for one in parsed for uri in (one.member, "")}
        return [SchemaValidator(one, uri, bool(self._options.timezones)) for (_, uri), one in wanted.items()]

    @cached_property
    def _table(self) -> rows.RowStepTable:
        return rows.RowStepTable(self._root, self._converter)

    @cached_property
    def _columnar(self) -> ColumnarReader:
        row = self._root if self._reader.recursions else with_nulls(self._root)
        return ColumnarReader(row, row, 1)

    def _refusal(self, text: bytes, fault: int) -> Violation:
        try:
            parse_record(text)
        except FieldError as error:
            return violation_of("json", FieldError(self._table.nodes[max(fault, 0)].path, str(error)))
        return _TOO_LARGE

    def _unheld(self, out: Transcoded) -> Iterator[tuple[int, Violation]]:
        """Inserts the deferred values. Yields the job of each value that has no place in a column in use."""
        nodes, (_, steps, places), pieces = self._table.nodes, out.table(w.NOTES, 3), []
        values = from_json(b"[%b]" % out.rows[w.NOTED][:-1].tobytes())
        for job, step, value in zip(out.jobs_at(places).tolist(), steps.tolist(), values, strict=True):
            try:
                pieces.append(self._encoder(step)(decoded(nodes[step], value, self._converter.zone)))
            except FieldError as error:
                pieces.append(b"\0")
                if isinstance(value, str):
                    yield job, violation_of("format", FieldError(nodes[step].path, str(error)))
                elif self._read[step]:
                    yield job, _no_place(nodes[step])
        if pieces:
            out.insert(places, pieces)
        steps, fits, _, _ = out.table(rows.EXTRAS, 4)
        misfits = np.column_stack([_extra_jobs(out), steps])[(fits == 0) & self._read[steps]]
        yield from (
            (job, _no_place(nodes[step])) for job, step in dict.fromkeys(map(tuple, misfits.tolist()))
        )

    @cached_property
    def _read(self) -> NDArray[np.bool_]:
        """By step, whether its column is used."""
        return np.array([overlaps(node.path, self._options.read) for node in self._table.nodes])

    @cached_property
    def _encoder(self) -> Any:
        return lru_cache(None)(lambda step: self._table.encoder(self._table.nodes[step]))

    def _unknown(self, text: bytes) -> tuple[str, ...]:
        parts, personal = from_json(b"[%b]" % text[:-1]), self._options.personal
        records = [unrolled(self._table.nodes[int(step)]) for step in parts[::2]]
        if self._hides_keys:
            return tuple(dict.fromkeys(child_path(one.path, "*") for one in records))
        return unknown_paths(zip(records, parts[1::2], strict=True), personal)

    @cached_property
    def _hides_keys(self) -> bool:
        """Beneath a recursion, a record has the steps of the one it repeats, which may not be personal."""
        return any(hides_keys(node, self._options.personal) for node in self._root.walk())


@lru_cache(maxsize=1024)
def _no_place(node: Type) -> Violation:
    held = " or ".join(str(unrolled(one).kind if one.target else one) for one in node.members[1:])
    return Violation(
        "column", node.path, f"the pipeline reads this field as {held}, which cannot hold the value"
    )


def _extra_jobs(out: Transcoded) -> Int64s:
    return np.repeat(np.arange(len(out.taken)), np.diff(out.sizes[rows.EXTRAS]) // 32)


class _WithExtras(StoredRecords):
    """Rows whose digests also count what the rows do not hold."""

    def __init__(
        self,
        root: Type,
        stored: StoredRecords,
        nodes: list[Type],
        out: Transcoded,
        jobs: Positions,
        again: Callable[[frozenset[str]], StoredRecords | None],
    ) -> None:
        super().__init__(root, len(jobs))
        self._again = again
        self._stored, self._nodes, self._jobs, self._all = stored, nodes, jobs, len(out.taken)
        self._owners, self._extras, self._keys = (
            _extra_jobs(out),
            out.table(rows.EXTRAS, 4).copy(),
            out.rows[w.KEYS].copy(),
        )

    @property
    def taken(self) -> Collection[str]:
        return self._stored.taken

    def fields(self, names: Collection[str], always: bool = True) -> list[Array]:
        return self._stored.fields(names, always)

    def declaring(self, paths: frozenset[str]) -> StoredRecords:
        return self._again(paths) or self

    def _columns(self, names: frozenset[str]) -> dict[str, Array]:
        return dict(zip(names, self.fields(names), strict=True))

    def digests(self, options: FormOptions, unknown: UnknownForms | None = None) -> NDArray[np.uint64]:
        found, (steps, _, digests, ends) = self._stored.digests(options, unknown), self._extras
        if not len(steps):
            return found
        if options.ignore:
            ignored, keys = _ignored(tuple(self._nodes), options.ignore)
            named = pc.is_in(split(self._keys, np.append(0, ends)), keys).to_numpy(zero_copy_only=False)
            digests = digests * ~(ignored[steps] | named)
        sums = np.zeros(self._all, np.int64)
        np.add.at(sums, self._owners, digests)
        return found ^ sums[self._jobs].view(np.uint64)


@lru_cache(maxsize=256)
def _ignored(nodes: tuple[Type, ...], paths: frozenset[str]) -> tuple[NDArray[np.bool_], Array]:
    """Which steps lie within the paths, and how the row KEYS would name each path if it were undeclared."""
    steps = np.array([any(within(node.path, path) for path in paths) for node in nodes])
    named = [path.rpartition(".") for path in paths]
    keys = [
        b'"%d",%b,' % (step, encode(key))
        for step, node in enumerate(nodes)
        for outer, _, key in named
        if node.path == outer
    ]
    return steps, pa.array(keys, BINARY)
