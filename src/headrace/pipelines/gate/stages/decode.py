"""Telling which major version a raw record is of. Where two would fit, it says so and does not guess.

Stage: decode each record with its writer's schema.

Stage: judge each decoded record by the contract's rules.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from operator import countOf, itemgetter
from typing import Any, cast
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from headrace.catalog.manifest import Manifest
from headrace.contracts.stream import Stream
from headrace.contracts.validation import check_rules
from headrace.kafka import headers as h
from headrace.pipelines.gate.batch import Arrivals, BatchVerdicts
from headrace.schemas.decoder import DecodedBatch, Decoder
from headrace.schemas.envelope import group_by_framing
from headrace.schemas.format import RecordSchema
from headrace.schemas.model.json_data import parse_object, to_json
from headrace.schemas.model.types import NO_DEFAULT, FieldError, Type, child_path, within
from headrace.schemas.model.violations import UnknownSchema, Violation

#: A major version of the stream's files, or why the record is of none.
DetectedVersion = int | Violation

RETIRED = "retired_version"
_UNKNOWN = Violation("version", "", f"the header {h.VERSION} names no major version of this stream")
_UNCLEAR = Violation(
    "version", "", f"the record could be of either major version; name one in the header {h.VERSION}"
)


class MajorVersionDetector:
    """By the header; else by the writer's schema; else by the fields that only one version has."""

    def __init__(
        self, stream: Stream, manifest: Manifest, lookup: Callable[[int | UUID], RecordSchema]
    ) -> None:
        self._stream, self._lookup = stream, lookup
        live = {manifest.of(one).topics.validated: one.major for one in stream.versions}
        self._named: dict[str, DetectedVersion] = {}
        self._ids: dict[int | UUID, set[DetectedVersion]] = {}
        for major, edition in manifest.editions.items():
            told = self._named[str(major)] = live.get(edition.validated, _gone(major))
            for schema_id in edition.schema_ids:
                self._ids.setdefault(schema_id, set()).add(told)
        self._named |= {str(major): major for major in live.values()}
        self._writers: dict[int | UUID, DetectedVersion] = {}
        self._signs = _DistinguishingFields(stream, stream.previous) if stream.previous else None

    def detect(
        self, values: Sequence[bytes | None], headers: Sequence[h.Headers | None]
    ) -> list[DetectedVersion]:
        """What cannot be read at all is given to the current version, whose decoder says why."""
        told: list[DetectedVersion] = [self._stream.major] * len(values)
        rest = []
        for position, (value, own) in enumerate(zip(values, headers, strict=True)):
            if value is None:
                continue
            if (named := h.text_of(own, h.VERSION)) is None:
                rest.append(position)
            else:
                told[position] = self._named.get(named.strip().lstrip("vV").partition(".")[0], _UNKNOWN)
        for index, found in self._unmarked([values[at] or b"" for at in rest], [headers[at] for at in rest]):
            told[rest[index]] = found
        return told

    def _unmarked(
        self, values: list[bytes], headers: list[h.Headers | None]
    ) -> Iterator[tuple[int, DetectedVersion]]:
        json: Sequence[int] = range(len(values))
        if self._stream.pipeline.input == "avro":
            framed, json, _ = group_by_framing(values, headers)
            for framing, positions in framed:
                with suppress(UnknownSchema):
                    if framing.ref not in self._writers:
                        self._writers[framing.ref] = self._by_writer(framing.ref)
                    yield from dict.fromkeys(positions.tolist(), self._writers[framing.ref]).items()
        if self._signs:
            for index in json:
                with suppress(FieldError):
                    yield index, self._signs.by_document(parse_object(values[index]))

    def _by_writer(self, ref: int | UUID) -> DetectedVersion:
        writer, applied = self._lookup(ref), self._ids.get(ref, set())
        alike = {one.major for one in self._stream.versions if one.schema.outline == writer.outline}
        if len(live := alike or {one for one in applied if isinstance(one, int)}) == 1:
            return min(live)
        if applied and not live:
            return next(iter(applied))
        return self._signs.by_fields(writer.paths) if self._signs else self._stream.major


class _DistinguishingFields:
    """The fields that give a version away."""

    def __init__(self, new: Stream, old: Stream) -> None:
        settings = new.pipeline.previous
        assert settings
        self._roots = new.schema.root, old.schema.root
        self._own = {
            one.major: one.schema.paths - other.schema.paths for one, other in ((new, old), (old, new))
        }
        self._needed = {one.major: self._own[one.major] & _needed(one) for one in (new, old)}
        computed = {path.lower() for path in (*settings.up, *settings.down)}
        #: A name that means one thing here and another there makes a wrong answer a wrong value.
        self._risky = any(path.lower() in computed for path in new.schema.paths & old.schema.paths)
        stated: dict[str, DetectedVersion] = {"previous": old.major, "current": new.major}
        # Where the two differ in rules alone, a record must meet both whichever it is of.
        differ = computed or any(self._own.values())
        self._otherwise = stated.get(settings.unmarked, _UNCLEAR if differ else new.major)

    def by_document(self, document: dict[str, Any]) -> DetectedVersion:
        return self.by_fields({path for root in self._roots for path in _given(root, document)})

    def by_fields(self, paths: Collection[str]) -> DetectedVersion:
        found = [major for major, own in self._own.items() if not own.isdisjoint(paths)]
        found = found or [major for major, needed in self._needed.items() if not needed]
        return found[0] if len(found) == 1 and not self._risky else self._otherwise


def _needed(stream: Stream) -> set[str]:
    """The fields that no record of this version can be without."""
    fields = stream.schema.root.fields
    return {one.name for one in fields if one.default is NO_DEFAULT and not one.type.nullable}


def _given(node: Type, value: Any) -> Iterator[str]:
    """The paths of the type's fields that a JSON value names."""
    node = node.inner if node.kind == "optional" else node
    if node.kind == "record" and type(value) is dict:
        for field in node.fields:
            if field.name in value:
                yield child_path(node.path, field.name)
                if field.type.fields or field.type.members:
                    yield from _given(field.type, value[field.name])
    elif node.kind == "array" and type(value) is list:
        for item in value:
            yield from _given(node.inner, item)


def _gone(major: int) -> Violation:
    return Violation(RETIRED, "", f"version {major} has retired, and the pipeline no longer names it")


_TOMBSTONE = Violation("tombstone", "", "the value is null; set `tombstones: pass` if that means a deletion")
_KEYLESS = Violation("tombstone", "", "the value is null, and there is no key to say what was deleted")
_HEADERS = Violation("headers", "", "the name of a header is not UTF-8, so the headers cannot be passed on")


def decode(
    stream: Stream,
    decoder: Decoder,
    arrivals: Arrivals,
    verdicts: BatchVerdicts,
    among: list[int] | None = None,
) -> DecodedBatch:
    """A tombstone has no row in the frame."""
    batch = arrivals.batch
    values, headers = cast(list[bytes], batch.values), arrivals.headers
    if not all(values):  # With no headers to name its schema, an empty value is sure to be refused.
        headers = [None if value is None else own for value, own in zip(batch.values, headers, strict=True)]
        values = [value or b"" for value in batch.values]
    decoded = (
        decoder.decode(values, headers) if among is None else decoder.decode_among(values, headers, among)
    )
    for position, violations in decoded.violations.items():
        if batch.values[position] is not None:
            verdicts.reject(position, violations)
        elif stream.pipeline.tombstones != "pass":
            verdicts.reject(position, [_TOMBSTONE])
        elif batch.keys[position] is None:
            verdicts.reject(position, [_KEYLESS])
    verdicts.reject_all(dict.fromkeys(batch.unreadable, (_HEADERS,)))
    if not stream.contract.drops_unknown and count_headers(headers, h.UNKNOWN_FIELDS):
        # They were kept by the stream before this one, and are part of what a repeat must repeat.
        for position in decoded.rows.tolist():
            kept = [text or b"" for name, text in headers[position] or () if name == h.UNKNOWN_FIELDS]
            if mark := b"".join(_less(text, stream.pipeline.dedupe.ignore) for text in kept):
                decoded.marks[position] = decoded.marks.get(position, b"") + mark
    return decoded


def _less(kept: bytes, ignore: Collection[str]) -> bytes:
    """The header's JSON without the paths that dedupe ignores."""
    try:
        members = parse_object(kept).items() if ignore else None
    except FieldError:  # A producer can set this header too.
        members = None
    if members is None:
        return kept
    counted = {path: value for path, value in members if not any(within(path, one) for one in ignore)}
    return to_json(counted) if counted else b""


def count_headers(headers: Sequence[h.Headers | None], name: str) -> int:
    """Runs no Python for each record."""
    return countOf(map(itemgetter(0), chain.from_iterable(filter(None, headers))), name)


def apply_rules(
    stream: Stream, decoded: DecodedBatch, verdicts: BatchVerdicts, times: NDArray[np.int64] | None = None
) -> None:
    verdicts.note(*check_rules(stream, decoded, times))
