"""Stage: turn each record into the outputs that its verdict calls for. The processor produces them."""

from collections.abc import Mapping
from functools import cache
from itertools import compress

import msgspec
import numpy as np
from msgspec.structs import replace

from headrace.catalog import quarantine as stored
from headrace.kafka import headers as h
from headrace.kafka.records import OutputRecord, record_bytes, usable_bytes
from headrace.pipelines.gate.batch import (
    ACCEPTED,
    DUPLICATE,
    FORWARDED,
    QUARANTINED,
    GateBatch,
    VersionRecords,
)
from headrace.pipelines.gate.stages.mask import Masker
from headrace.pipelines.gate.stages.superseded import rows_change
from headrace.schemas.envelope import SCHEMA_HEADER
from headrace.schemas.model.violations import Violation, personal_digest

#: These describe the value as it came, and would mislead about one that the gate has rewritten.
_OF_THE_ORIGINAL = (h.CONTENT_TYPE, SCHEMA_HEADER)
_FORMAT_HEADER = h.FORMAT, b"%d" % stored.HEADERS_VERSION
_FROM_JSON = h.REWRITTEN, b"json"
_MAX_MESSAGE_CHARS = 400
_MAX_VIOLATIONS_BYTES = 64 * 1024


def write(batch: GateBatch, maskers: Mapping[int, Masker]) -> None:
    """Fills `batch.result.outputs`, and opens an entry for each quarantined record."""
    outputs, verdicts, topics = batch.result.outputs, batch.verdicts, batch.manifest.topics
    for version in batch.versions:
        leaving = verdicts.outcomes == ACCEPTED
        leaving[list(version.absent)] = False
        validated = outputs[version.manifest.topics.validated] = _validated(batch, version, leaving.tolist())
        if masker := maskers.get(version.stream.major):
            masked = map(version.masked.get, np.flatnonzero(leaving).tolist())
            outputs[masker.topic] = masker.outputs(masked, validated)
    outputs[topics.quarantine], outputs[topics.inbox] = _quarantined(batch), _forwarded(batch)
    if batch.replays:
        for position in verdicts.having(DUPLICATE).tolist():
            if replay := batch.replays.get(position):
                open_set = batch.open_sets[batch.slots.item(position)]
                open_set.note_end(stored.DUPLICATED, replay.slot, replay.number)


def _validated(batch: GateBatch, version: VersionRecords, leaving: list[bool]) -> list[OutputRecord]:
    records, encoded = batch.records, version.decoded.encoded
    values = list(map(encoded.get, range(len(records)), records.values)) if encoded else records.values
    stamps = records.stamps.clip(0).tolist() if (records.stamps < 0).any() else records.timestamps
    headers = _added_headers(batch, version)
    by_header = batch.count_headers(SCHEMA_HEADER) > 1
    drops = version.stream.contract.drops_unknown and batch.count_headers(h.UNKNOWN_FIELDS)
    for position, original in compress(enumerate(batch.headers), batch.headers):
        if position in encoded:
            original = [pair for pair in original or () if pair[0].lower() not in _OF_THE_ORIGINAL]
        elif by_header and original and len(original) > 1:
            original = _with_one_schema_id(original)
        if drops:
            original = [pair for pair in original or () if pair[0] != h.UNKNOWN_FIELDS]
        headers[position][:0] = original or ()
    outputs = zip(values, records.keys, batch.verdicts.partitions.tolist(), stamps, headers, strict=True)
    return list(compress(outputs, leaving))


def _added_headers(batch: GateBatch, version: VersionRecords) -> list[h.Headers]:
    """What the gate adds to each validated record. Each kind visits only the records that get it."""
    verdicts, decoded = batch.verdicts, version.decoded
    contract, name = (h.CONTRACT, version.stream.contract.label.encode()), h.GEOHASH
    cells = batch.geohashes or [None] * len(batch)
    headers: list[h.Headers] = [[contract, (name, cell)] if cell else [contract] for cell in cells]
    if rows_change(batch.stream):
        for own, source in zip(headers, batch.sources(), strict=True):
            own.append((h.SOURCE, source))
    for position, warnings in verdicts.warnings.items():
        headers[position].append((h.DEGRADED, _rule_names(warnings)))
    for position, command in batch.replays.items():
        headers[position] += [*_replay_headers(command), (h.REPLAY_KEY, batch.replay_key(position))]
    framed = {at for part in decoded.parts if part.rewritten for at in part.positions.tolist()}
    as_framed = h.REWRITTEN, decoded.reader.format.name.lower().encode()
    for position in decoded.encoded.keys() - version.converted.keys():
        headers[position].append(as_framed if position in framed else _FROM_JSON)
    for position, kept in decoded.kept.items():
        headers[position].append((h.UNKNOWN_FIELDS, kept))
    for position, labels in version.converted.items():
        headers[position] += labels
    for name, marks in (h.OBSERVED, verdicts.observed), (h.OVERRIDDEN, verdicts.overridden):
        for position, violations in marks.items():
            headers[position].append((name, _rule_names(violations)))
    return headers


def _with_one_schema_id(headers: h.Headers) -> h.Headers:
    """Java's deserializer goes by the last such header, as the gate does, and Python's by the first."""
    ids = [pair for pair in headers if pair[0] == SCHEMA_HEADER]
    if len(set(ids)) < 2:
        return headers
    return [*(pair for pair in headers if pair[0] != SCHEMA_HEADER), ids[-1], (h.REWRITTEN, b"headers")]


def _forwarded(batch: GateBatch) -> list[OutputRecord]:
    """A record goes to its home slot as it came, and is validated again by the contract in force there."""
    records, partitions = batch.records, batch.verdicts.partitions.tolist()
    outputs, tracked = [], rows_change(batch.stream)
    for at in batch.verdicts.having(FORWARDED).tolist():
        headers = (batch.headers[at] or []) + _origin_headers(batch, at, tracked)
        if at in batch.uncounted:
            headers.append((h.UNCOUNTED, b"true"))
        if at in batch.replays:
            headers.append(replace(batch.replays[at], stage=stored.ReplayStage.ADMITTED).header)
        timestamp = max(0, records.timestamps[at])
        outputs.append((records.values[at], records.keys[at], partitions[at], timestamp, headers))
    return outputs


def _quarantined(batch: GateBatch) -> list[OutputRecord]:
    """Each is stamped with the time of its quarantine; its own timestamp goes into a header."""
    records, verdicts, tracked = batch.records, batch.verdicts, rows_change(batch.stream)
    label, most = batch.stream.contract.label, usable_bytes(batch.manifest.limits.quarantine_bytes)
    personal = {path for version in batch.stream.versions for path in version.contract.personal}
    personal_header: h.Headers = [(h.PERSONAL, personal_digest(personal))] if personal else []
    outputs, listed = list[OutputRecord](), cache(_violations_json)
    for at in verdicts.having(QUARANTINED).tolist():
        key, value, original = records.keys[at], records.values[at], batch.headers[at] or []
        origin = h.text_of(original, h.ORIGIN)
        added: h.Headers = [
            (h.VIOLATIONS, listed(tuple(verdicts.violations[at]), f" ({origin[-120:]})" if origin else "")),
            (h.CONTRACT, batch.contracts.get(at, label).encode()),
            (h.REPLAY_KEY, batch.replay_key(at)),
            (h.TIMESTAMP, b"%d" % records.timestamps[at]),
            *_origin_headers(batch, at, tracked),
        ]
        if at in verdicts.warnings:
            added.append((h.DEGRADED, _rule_names(verdicts.warnings[at])))
        if at in verdicts.rejected_by:
            added.append((h.REFUSED_BY, ":".join(verdicts.rejected_by[at]).encode()))
        added += personal_header + _open_entry(batch, at)
        if record_bytes(key, value, headers := original + added) > most:
            headers = [*added, (h.BY_REFERENCE, b"%d" % record_bytes(key, value, original))]
            key = value = None
        outputs.append((value, key, batch.slots.item(at), 0, headers))
    return outputs


def _open_entry(batch: GateBatch, position: int) -> h.Headers:
    """A replay that fails again keeps its age and class under a new number, which no old command names."""
    now, replay = batch.records.time, batch.replays.get(position)
    number = batch.open_sets[batch.slots.item(position)].add(replay.cell if replay else stored.cell_of(now))
    headers: h.Headers = [(h.ENTRY, b"%d" % number), (h.QUARANTINED, b"%d" % now)]
    if replay:
        headers += [(h.FIRST_QUARANTINED, b"%d" % stored.since_of(replay.cell)), *_replay_headers(replay)]
    return headers


def _origin_headers(batch: GateBatch, position: int, tracked: bool) -> h.Headers:
    """In the inbox and in quarantine: where and when the record first arrived, and in which version."""
    source, arrived = batch.source(position).encode(), b"%d" % batch.times.item(position)
    headers: h.Headers = [_FORMAT_HEADER, (h.SOURCE, source), (h.ARRIVED, arrived)]
    if position in batch.majors:
        headers.append(h.version_header(batch.majors[position]))
    elif (own := batch.records.headers[position]) and (named := h.text_of(own, h.VERSION)) is not None:
        headers.append((h.VERSION, named[:32].encode()))
    if tracked:
        headers.append((h.TRACKED, b"true"))
    return headers


def _replay_headers(command: stored.InboxCommand) -> h.Headers:
    attempts = h.REPLAYED, b"%d" % command.attempts
    return [attempts, (h.REPAIRED, b"true")] if command.repaired else [attempts]


def _rule_names(violations: list[Violation]) -> bytes:
    """Separated by commas. A comma within a name becomes a semicolon."""
    return ",".join(dict.fromkeys(one.rule.replace(",", ";") for one in violations)).encode()


def _violations_json(violations: tuple[Violation, ...], suffix: str) -> bytes:
    """One entry for each rule and field. If that is too long, messages go first, and only then entries."""
    firsts = {(one.rule, one.field): one.message for one in reversed(violations)}
    entries = [
        {"rule": rule, "field": field, "message": firsts[rule, field][:_MAX_MESSAGE_CHARS] + suffix}
        for rule, field in dict.fromkeys((one.rule, one.field) for one in violations)
    ]
    if len(listed := msgspec.json.encode(entries)) > _MAX_VIOLATIONS_BYTES:
        entries = [{**entry, "message": ""} for entry in entries]
        while len(listed := msgspec.json.encode(entries)) > _MAX_VIOLATIONS_BYTES:
            del entries[len(entries) * 9 // 10 :]
    return listed
