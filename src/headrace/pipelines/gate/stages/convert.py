"""Stage: during a migration, convert each record to the other major version, whose rules it must meet too."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress, count
from operator import ne

import numpy as np

from headrace.catalog.manifest import Manifest
from headrace.contracts.migration import Conversion, Migration
from headrace.contracts.pipeline import end_of
from headrace.contracts.stream import Stream
from headrace.contracts.validation import check_rules
from headrace.kafka import headers as h
from headrace.pipelines.gate.batch import ACCEPTED, GateBatch, VersionRecords, stored_records
from headrace.pipelines.gate.stages.decode import RETIRED
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.envelope import frame
from headrace.schemas.model.columns import Array, values_of
from headrace.schemas.model.json_data import from_json, to_json
from headrace.schemas.model.types import UNKNOWN_KEYS, FieldError
from headrace.schemas.model.violations import Violation

#: Within the room that every record has for the gate's headers.
_MAX_LOSSY_BYTES = 300


def convert(batch: GateBatch, converters: Sequence["VersionConverter"]) -> None:
    """Adds each version's records to the other in `batch.versions`."""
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


def converters_of(served: Sequence[tuple[Stream, Manifest]]) -> list["VersionConverter"]:
    """Up and down; none unless two versions are served."""
    if len(served) < 2:
        return []
    (new, of_new), (old, of_old) = served
    migration = Migration(new)
    return [
        VersionConverter(old, new, of_new.schema_id, migration.up, migration.down),
        VersionConverter(new, old, of_old.schema_id, migration.down, migration.up),
    ]


class VersionConverter:
    """Writes records of one major version as the other, and converts them back to find what that loses."""

    def __init__(
        self, source: Stream, target: Stream, schema_id: int, there: Conversion, back: Conversion
    ) -> None:
        self._there, self._back, self._fields = there, back, source.schema.root.fields
        self._label = h.CONVERTED, source.contract.label.encode()
        self._prefix, self._codec = frame(schema_id, b""), target.schema.codec()
        self._decoder = target.decoder(schema_id, lambda _: target.schema, raw=False)

    def convert(self, batch: GateBatch, source: DecodedBatch, target: VersionRecords) -> DecodedBatch:
        """Converts the records that are valid so far, and labels each in `target.converted`."""
        verdicts, contract = batch.verdicts, target.stream.contract
        wanted = verdicts.outcomes == ACCEPTED
        wanted[list(target.absent)] = False
        positions, originals = stored_records(source, wanted)
        made, errors = self._there.convert(originals, source.resolved.filter(wanted[source.rows]))
        for row, error in sorted(errors.items()):
            message = f"converted to {contract.label}, the field {error}"
            verdicts.reject(positions.item(row), [Violation("migration", error.path, message)])
        rows = np.delete(np.arange(len(positions)), list(errors))
        values = self._codec.write_columns(self._prefix, made.take(rows) if errors else made)
        decoded = self._decoder.decode(values, [None] * len(values))
        if len(decoded.rows) < len(positions):
            originals, made = (column.take(rows[decoded.rows]) for column in (originals, made))
        decoded = decoded.placed(written := positions[rows].tolist())
        for position, violations in decoded.violations.items():
            verdicts.reject(position, violations)
        decoded.encoded.update(zip(written, values, strict=True))
        done = decoded.rows.tolist()
        decoded.marks.update({at: source.marks[at] for at in done if at in source.marks})
        if source.kept and not contract.drops_unknown:
            decoded.kept.update({at: source.kept[at] for at in done if at in source.kept})
            decoded.cut.update({at: source.cut[at] for at in done if at in source.cut})
            records = dict(zip(done, values_of(target.stream.schema.root, made), strict=True))
            for at, kept in decoded.kept.items():
                times = dict(source.cut.get(at, ()))
                keys = {key: value for key, value in from_json(kept).items() if key not in times}
                decoded.whole[at] = records[at] | {UNKNOWN_KEYS: to_json(keys)}
        lost = self._lost(done, originals, *self._back.convert(made, decoded.frame))
        # `*` stands for fields or symbols that only the writer's schema has, or for too many to name.
        for at in ((source.unknown.keys() | source.defaulted) - source.encoded.keys()).intersection(done):
            lost[at].append("*")
        target.converted |= dict.fromkeys(done, [self._label])  # noqa: RUF024
        for at, paths in lost.items():
            names = ",".join(paths).encode()
            target.converted[at] = [self._label, (h.LOSSY, names if len(names) <= _MAX_LOSSY_BYTES else b"*")]
        return decoded

    def _lost(
        self, positions: list[int], originals: Array, back: Array, errors: dict[int, FieldError]
    ) -> defaultdict[int, list[str]]:
        """By position: the fields that did not come back as they were."""
        lost = defaultdict(list)
        for field, *columns in zip(self._fields, originals.flatten(), back.flatten(), strict=True):
            if not columns[0].equals(columns[1]):
                was, now = (values_of(field.type, column) for column in columns)
                for row in compress(count(), map(ne, was, now)):
                    if repr(was[row]) != repr(now[row]):  # NaN differs from itself.
                        lost[positions[row]].append(field.name)
        return lost | {positions[row]: [error.path] for row, error in errors.items()}
