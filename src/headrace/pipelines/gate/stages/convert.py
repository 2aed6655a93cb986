"""Writing records of one major version as the other, and finding what that loses.

Stage: judge each record by its own major version, and give it a form in the other.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from headrace.catalog.manifest import Manifest
from headrace.contracts.migration import Conversion, Migration
from headrace.contracts.pipeline import end_of
from headrace.contracts.stream import Stream
from headrace.contracts.validation import ViolationsByPosition, check_rules
from headrace.kafka import headers as h
from headrace.pipelines.gate.batch import ACCEPTED, Arrivals, BatchVerdicts
from headrace.pipelines.gate.stages.decode import RETIRED, MajorVersionDetector, apply_rules, decode
from headrace.pipelines.gate.stages.forms import Lookup, ServedVersion, VersionRecords
from headrace.pipelines.gate.stages.mask import Masker
from headrace.schemas.avro.encoding import encoder
from headrace.schemas.avro.reference import ReferenceReader
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.envelope import Framing, frame, group_by_framing
from headrace.schemas.model.json_data import from_json, to_json
from headrace.schemas.model.resolution import resolver
from headrace.schemas.model.types import UNKNOWN_KEYS, FieldError
from headrace.schemas.model.violations import Violation

#: Within the room that every record has for our headers.
_MOST_LOSSY_BYTES = 300


class VersionConverter:
    def __init__(
        self,
        source: ServedVersion,
        target: ServedVersion,
        there: Conversion,
        back: Conversion,
        lookup: Lookup,
    ) -> None:
        self._there, self._back, self._into = there, back, target.stream.contract.label
        self._drops_unknown = target.stream.contract.drops_unknown
        self._label = h.CONVERTED, source.stream.contract.label.encode()
        schema, reader = target.stream.schema, source.stream.schema.root
        self._prefix, self._encode = frame(target.manifest.schema_id, b""), encoder(schema.root)
        self._decoder = target.stream.decoder(target.manifest.schema_id, lambda _: schema, raw=False)

        @cache
        def reading(framing: Framing | None) -> Callable[[bytes], Any]:
            """None stands for a record that the gate has rewritten."""
            written = lookup(framing.ref) if framing else source.stream.schema
            writer = reader if written.text == source.stream.schema.text else written.root
            read, resolve = ReferenceReader(writer).read, resolver(writer, reader)
            return lambda value: resolve(read(value, framing.start if framing else len(self._prefix)))

        self._reading = reading

    def convert(
        self, own: DecodedBatch, absent: frozenset[int], arrivals: Arrivals, verdicts: BatchVerdicts
    ) -> tuple[DecodedBatch, dict[int, h.Headers]]:
        """The conversions of the records that are valid so far, and the headers that label each."""
        wanted = (verdicts.outcomes[own.rows] == ACCEPTED) & ~np.isin(own.rows, list(absent))
        positions = own.rows[wanted].tolist()
        records, made = dict(self._records(positions, own, arrivals)), {}
        results = self._there.convert([records[at] for at in positions], own.resolved.filter(wanted))
        for position, result in zip(positions, results, strict=True):
            if isinstance(result, FieldError):
                message = f"converted to {self._into}, the field {result}"
                verdicts.reject(position, [Violation("migration", result.path, message)])
            else:
                made[position] = result
        values = {at: self._prefix + self._encode(record) for at, record in made.items()}
        decoded = self._decoder.decode(list(values.values()), [None] * len(values)).placed(list(values))
        verdicts.reject_all(decoded.violations)
        decoded.encoded.update(values)
        done = decoded.rows.tolist()
        decoded.marks.update({at: own.marks[at] for at in done if at in own.marks})
        if not self._drops_unknown:
            decoded.kept.update({at: own.kept[at] for at in done if at in own.kept})
            decoded.cut.update({at: own.cut[at] for at in done if at in own.cut})
            for at, kept in decoded.kept.items():
                times = dict(own.cut.get(at, ()))
                keys = {key: value for key, value in from_json(kept).items() if key not in times}
                decoded.whole[at] = made[at] | {UNKNOWN_KEYS: to_json(keys)}
        returned = self._back.convert([made[at] for at in done], decoded.frame)
        return decoded, {
            at: self._labels(records[at], back, own.has_more(at) and at not in own.encoded)
            for at, back in zip(done, returned, strict=True)
        }

    def _records(
        self, positions: list[int], own: DecodedBatch, arrivals: Arrivals
    ) -> Iterator[tuple[int, Any]]:
        yield from ((at, self._reading(None)(own.encoded[at])) for at in positions if at in own.encoded)
        rest = [at for at in positions if at not in own.encoded]
        values = [arrivals.batch.values[at] or b"" for at in rest]
        for framing, indices in group_by_framing(values, [arrivals.headers[at] for at in rest]).framed:
            yield from ((rest[index], self._reading(framing)(values[index])) for index in indices.tolist())

    def _labels(self, record: dict[str, Any], back: Any, has_more: bool) -> h.Headers:
        """`*` stands for fields or symbols that only the writer's schema has, or for too many to name."""
        if isinstance(back, FieldError):
            lost = [back.path]
        else:  # NaN differs from itself.
            lost = [
                name for name, was in record.items() if was != back[name] and repr(was) != repr(back[name])
            ]
        names = ",".join(lost + ["*"] * has_more).encode()
        if not names:
            return [self._label]
        return [self._label, (h.LOSSY, names if len(names) <= _MOST_LOSSY_BYTES else b"*")]


Maskers = Callable[[Stream, Manifest], Masker | None]


def versions_of(
    stream: Stream, manifest: Manifest, lookup: Lookup, masker: Maskers = lambda *_: None
) -> "MajorVersions | None":
    """None for a stream that never had two at once."""
    if not manifest.has_migrated:
        return None
    seen = [(one, manifest.of(one)) for one in stream.versions]
    served = [
        ServedVersion(one, own, one.decoder(own.schema_id, lookup), masker(one, own)) for one, own in seen
    ]
    return MajorVersions(served, MajorVersionDetector(stream, manifest, lookup), lookup)


class MajorVersions:
    def __init__(self, served: list[ServedVersion], teller: MajorVersionDetector, lookup: Lookup) -> None:
        """The current version comes first. It is alone once `previous` has been removed."""
        self._served, self._teller = served, teller
        self._retirement = served[0].stream.pipeline.previous
        if self._retirement:
            (new, old), migration = served, Migration(served[0].stream)
            self._up = VersionConverter(old, new, migration.up, migration.down, lookup)
            self._down = VersionConverter(new, old, migration.down, migration.up, lookup)

    def read(self, arrivals: Arrivals, verdicts: BatchVerdicts) -> list[VersionRecords]:
        """Every valid record has a row in the first form, which is the current version's."""
        own = self._own(arrivals, verdicts)
        if not self._retirement:
            return own
        new, old = own
        late = frozenset(np.flatnonzero(arrivals.times >= end_of(self._retirement.retires)).tolist())
        day, major = self._retirement.retires, old.version.stream.major
        retired = Violation(RETIRED, "", f"version {major} retired on {day}, before the record arrived")
        verdicts.reject_all({at: (retired,) for at in late if arrivals.majors.get(at) == major})
        return [
            _joined(new, self._up, old.decoded, frozenset(), arrivals, verdicts),
            _joined(old, self._down, new.decoded, late, arrivals, verdicts),
        ]

    def _own(self, arrivals: Arrivals, verdicts: BatchVerdicts) -> list[VersionRecords]:
        """Each version's own records. Tombstones are the current one's."""
        told, forms = self._teller.detect(arrivals.batch.values, arrivals.batch.headers), []
        verdicts.reject_all({at: (why,) for at, why in enumerate(told) if isinstance(why, Violation)})
        for version in self._served:
            stream, major = version.stream, version.stream.major
            among = [position for position, found in enumerate(told) if found == major]
            decoded = decode(stream, version.decoder, arrivals, verdicts, among)
            apply_rules(stream, decoded, verdicts, arrivals.times)
            arrivals.majors |= dict.fromkeys(decoded.rows.tolist(), major)
            verdicts.labels |= dict.fromkeys(among, stream.contract.label)
            forms.append(VersionRecords(version, decoded))
        return forms


def _joined(
    form: VersionRecords,
    converter: VersionConverter,
    others: DecodedBatch,
    absent: frozenset[int],
    arrivals: Arrivals,
    verdicts: BatchVerdicts,
) -> VersionRecords:
    """The form with the other version's records too, which must meet its contract as well."""
    stream = form.version.stream
    converted, labels = converter.convert(others, absent, arrivals, verdicts)
    verdicts.note(*(_of_conversion(stream, one) for one in check_rules(stream, converted, arrivals.times)))
    return VersionRecords(form.version, form.decoded.merged(converted), labels, absent)


def _of_conversion(stream: Stream, faults: ViolationsByPosition) -> ViolationsByPosition:
    lead = f"converted to {stream.contract.label}: "
    return {at: [one._replace(message=lead + one.message) for one in broken] for at, broken in faults.items()}
