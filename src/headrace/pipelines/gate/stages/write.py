"""Stage: turn each record into the outputs that its verdict calls for. The processor produces them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from headrace.catalog import quarantine as stored
from headrace.kafka import headers as h
from headrace.pipelines.gate.batch import ACCEPTED, DUPLICATE, GateBatch, VersionRecords
from headrace.pipelines.gate.outputs import AddedHeaders, OwnHeaders, outputs_of, replay_headers, rule_names
from headrace.pipelines.gate.quarantine_outputs import inbox_outputs, quarantine_outputs
from headrace.pipelines.gate.stages.mask import Masker
from headrace.pipelines.gate.stages.superseded import rows_change
from headrace.schemas.envelope import SCHEMA_HEADER

#: These describe the value as it came, and would mislead about one that the gate has rewritten.
_OF_THE_ORIGINAL = (h.CONTENT_TYPE, SCHEMA_HEADER)


def write(batch: GateBatch, maskers: Mapping[int, Masker]) -> None:
    """Fills `batch.result.outputs`, and opens an entry for each quarantined record."""
    outputs, verdicts, topics = batch.result.outputs, batch.verdicts, batch.manifest.topics
    for version in batch.versions:
        leaving = verdicts.outcomes == ACCEPTED
        leaving[list(version.absent)] = False
        positions = np.flatnonzero(leaving).tolist()
        added, values = _validated_headers(batch, version, positions), version.decoded.encoded
        validated = outputs_of(batch, positions, _passed_headers(batch, version), added, values)
        outputs[version.manifest.topics.validated] = validated
        if masker := maskers.get(version.stream.major):
            # A key, a timestamp or a producer's header may hold anything, so none passes as it is.
            shown, digest = {name: added[name] for name in added if name in masker.shown}, masker.digest
            made = zip(map(version.masked.get, positions), outputs_of(batch, positions, [], shown), strict=True)
            outputs[masker.topic] = [
                (value, None if key is None else digest(key).encode(), slot, 0, headers)
                for value, (_, key, slot, _, headers) in made
            ]
    outputs[topics.quarantine], outputs[topics.inbox] = quarantine_outputs(batch), inbox_outputs(batch)
    if batch.replays:
        for position in verdicts.having(DUPLICATE).tolist():
            if replay := batch.replays.get(position):
                open_set = batch.open_sets[batch.slots.item(position)]
                open_set.note_end(stored.DUPLICATED, replay.slot, replay.number)


def _passed_headers(batch: GateBatch, version: VersionRecords) -> OwnHeaders:
    """Those of each record's own headers that go on with it to the validated topic."""
    own, encoded = batch.headers, version.decoded.encoded
    schema_ids = own.every([SCHEMA_HEADER])[0]
    repeated = set(schema_ids[1:][np.diff(schema_ids) == 0].tolist()).difference(encoded)
    if encoded:
        own = own.without([name for name in own.names if name.lower() in _OF_THE_ORIGINAL], list(encoded))
    if version.stream.contract.drops_unknown:
        own = own.without([h.UNKNOWN_FIELDS])
    mended = {at: _with_one_schema_id(own[at] or []) for at in repeated}
    return list(map(mended.get, range(len(own)), own)) if mended else own


def _validated_headers(batch: GateBatch, version: VersionRecords, positions: list[int]) -> AddedHeaders:
    verdicts, decoded, converted = batch.verdicts, version.decoded, version.converted
    cells: Any = [batch.geohashes[at] for at in positions] if batch.geohashes else {}
    rewritten = dict.fromkeys(decoded.encoded.keys() - converted.keys(), b"json")
    for part in decoded.parts:
        if part.rewritten:
            rewritten |= dict.fromkeys(part.positions.tolist(), decoded.reader.format.name.lower().encode())
    return {
        h.CONTRACT: version.stream.contract.label.encode(),
        h.GEOHASH: cells if all(cells) else dict(zip(positions, cells, strict=True)),
        h.SOURCE: batch.sources(positions) if rows_change(batch.stream) else {},
        h.DEGRADED: rule_names(verdicts.warnings),
        **replay_headers(batch),
        h.REPLAY_KEY: {at: batch.replay_key(at) for at in batch.replays},
        h.REWRITTEN: rewritten,
        h.UNKNOWN_FIELDS: decoded.kept,
        h.CONVERTED: {at: labels[0][1] for at, labels in converted.items()},
        h.LOSSY: {at: labels[1][1] for at, labels in converted.items() if len(labels) > 1},
        h.OBSERVED: rule_names(verdicts.observed),
        h.OVERRIDDEN: rule_names(verdicts.overridden),
    }


def _with_one_schema_id(headers: h.Headers) -> h.Headers:
    """Java's deserializer goes by the last such header, as the gate does, and Python's by the first."""
    ids = [pair for pair in headers if pair[0] == SCHEMA_HEADER]
    if len(set(ids)) < 2:
        return headers
    return [*(pair for pair in headers if pair[0] != SCHEMA_HEADER), ids[-1], (h.REWRITTEN, b"headers")]
