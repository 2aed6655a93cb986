"""Stage: during a migration, convert each record to the other major version, whose rules it must meet too."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.catalog.manifest import Manifest
from headrace.contracts.migration import Conversion, Migration
from headrace.contracts.pipeline import end_of
from headrace.contracts.stream import Stream
from headrace.contracts.validation import check_rules
from headrace.kafka import headers as h
from headrace.pipelines.gate.batch import ACCEPTED, GateBatch, VersionRecords
from headrace.pipelines.gate.stages.decode import RETIRED
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.format import SchemaLookup
from headrace.schemas.model.json_data import from_json, to_json
from headrace.schemas.model.types import UNKNOWN_KEYS, FieldError
from headrace.schemas.model.violations import Violation
from headrace.schemas.records import RecordReader, record_writer

#: Within the room that every record has for the gate's headers.
_MAX_LOSSY_BYTES = 300


def convert(batch: GateBatch, converters: Sequence["VersionConverter"]) -> None:
    """Adds each version's records to the other in `batch.versions`. May ask the registry."""
    if not (converters and (settings := batch.stream.pipeline.previous)):
        return
    (new, old), (up, down) = batch.versions, converters
    old.absent = frozenset(np.flatnonzero(batch.times >= end_of(settings.retires)).tolist())
    major, day = old.stream.major, settings.retires
    retired = Violation(RETIRED, "", f"version {major} retired on {day}, before the record arrived")
    batch.verdicts.reject_each((at for at in old.absent if batch.majors[at] == major), retired)
    for converter, source, target in (up, old.decoded, new), (down, new.decoded, old):
        converted = converter.convert(batch, source, target)
        lead = f"converted to {target.stream.contract.label}: "
        errors, warnings = (
            {at: [one._replace(message=lead + one.message) for one in each] for at, each in found.items()}
            for found in check_rules(target.stream, converted, batch.times)
        )
        batch.verdicts.add(errors, warnings)
        target.decoded = target.decoded.merged(converted)


def converters_of(
    served: Sequence[tuple[Stream, Manifest]], lookup: SchemaLookup
) -> list["VersionConverter"]:
    """Up and down; none unless two versions are served."""
    if len(served) < 2:
        return []
    (new, of_new), (old, of_old) = served
    migration = Migration(new)
    return [
        VersionConverter(old, new, of_new.schema_id, migration.up, migration.down, lookup),
        VersionConverter(new, old, of_old.schema_id, migration.down, migration.up, lookup),
    ]


class VersionConverter:
    """Writes records of one major version as the other, and converts them back to find what that loses."""

    def __init__(
        self,
        source: Stream,
        target: Stream,
        schema_id: int,
        there: Conversion,
        back: Conversion,
        lookup: SchemaLookup,
    ) -> None:
        self._there, self._back = there, back
        self._label = h.CONVERTED, source.contract.label.encode()
        self._reader = RecordReader(source.schema, lookup)
        self._write = record_writer(target.schema, schema_id)
        self._decoder = target.decoder(schema_id, lambda _: target.schema, raw=False)

    def convert(self, batch: GateBatch, source: DecodedBatch, target: VersionRecords) -> DecodedBatch:
        """Converts the records that are valid so far, and labels each in `target.converted`."""
        verdicts, contract = batch.verdicts, target.stream.contract
        wanted = (verdicts.outcomes[source.rows] == ACCEPTED) & ~np.isin(source.rows, list(target.absent))
        positions, made = source.rows[wanted].tolist(), {}
        originals = dict(self._reader.read(positions, batch.records.values, batch.headers, source.encoded))
        results = self._there.convert([originals[at] for at in positions], source.resolved.filter(wanted))
        for position, result in zip(positions, results, strict=True):
            if isinstance(result, FieldError):
                message = f"converted to {contract.label}, the field {result}"
                verdicts.reject(position, [Violation("migration", result.path, message)])
            else:
                made[position] = result
        values = {at: self._write(record) for at, record in made.items()}
        decoded = self._decoder.decode(list(values.values()), [None] * len(values)).placed(list(values))
        for position, violations in decoded.violations.items():
            verdicts.reject(position, violations)
        decoded.encoded.update(values)
        done = decoded.rows.tolist()
        decoded.marks.update({at: source.marks[at] for at in done if at in source.marks})
        if not contract.drops_unknown:
            decoded.kept.update({at: source.kept[at] for at in done if at in source.kept})
            decoded.cut.update({at: source.cut[at] for at in done if at in source.cut})
            for at, kept in decoded.kept.items():
                times = dict(source.cut.get(at, ()))
                keys = {key: value for key, value in from_json(kept).items() if key not in times}
                decoded.whole[at] = made[at] | {UNKNOWN_KEYS: to_json(keys)}
        for at, back in zip(done, self._back.convert([made[at] for at in done], decoded.frame), strict=True):
            has_more = source.has_more(at) and at not in source.encoded
            target.converted[at] = self._labels(originals[at], back, has_more)
        return decoded

    def _labels(self, original: dict[str, Any], back: Any, has_more: bool) -> h.Headers:
        """`*` stands for fields or symbols that only the writer's schema has, or for too many to name."""
        if isinstance(back, FieldError):
            lost = [back.path]
        else:  # NaN differs from itself.
            lost = [key for key, was in original.items() if was != back[key] and repr(was) != repr(back[key])]
        if names := ",".join(lost + ["*"] * has_more).encode():
            return [self._label, (h.LOSSY, names if len(names) <= _MAX_LOSSY_BYTES else b"*")]
        return [self._label]
