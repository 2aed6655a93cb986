"""Stage: write each record out as its verdict says.

Stage: write refused records to quarantine, whole and with their reasons.
"""

from collections.abc import Callable, Collection, Mapping
from functools import cache
from itertools import compress

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from headrace.catalog.quarantine import DUPLICATED, ReplayStage, cell_of, since_of
from headrace.kafka import headers as h
from headrace.kafka.records import OutputRecord, record_bytes, usable_bytes
from headrace.pipelines.gate.batch import (
    ACCEPTED,
    DUPLICATE,
    FORWARDED,
    QUARANTINED,
    Arrivals,
    BatchVerdicts,
    envelope,
    replay_marks,
)
from headrace.pipelines.gate.quarantine_commands import OpenSet
from headrace.pipelines.gate.stages.decode import count_headers
from headrace.pipelines.gate.stages.forms import VersionRecords
from headrace.schemas.envelope import SCHEMA_HEADER
from headrace.schemas.model.violations import Violation, personal_digest

#: Headers that described the value as it came, and would mislead about the Avro that leaves in its place.
_OF_THE_ORIGINAL = (h.CONTENT_TYPE, SCHEMA_HEADER)
_FROM_JSON, _FROM_AVRO, _ONE_ID = ((h.REWRITTEN, what) for what in (b"json", b"avro", b"headers"))
_UNCOUNTED: h.Headers = [(h.UNCOUNTED, b"true")]


def accepted(
    forms: list[VersionRecords], arrivals: Arrivals, verdicts: BatchVerdicts
) -> dict[str, list[OutputRecord]]:
    """For each version's validated topic, and its masked one."""
    outputs = {}
    for form in forms:
        leaving = verdicts.outcomes == ACCEPTED
        leaving[list(form.absent)] = False
        records = outputs[form.version.manifest.topics.validated] = _validated(
            form, leaving, arrivals, verdicts
        )
        if form.converted or verdicts.observed or verdicts.overridden:
            for position, (*_, headers) in zip(np.flatnonzero(leaving).tolist(), records, strict=True):
                headers += form.converted.get(position, ())
                for name, marks in (h.OBSERVED, verdicts.observed), (h.OVERRIDDEN, verdicts.overridden):
                    if position in marks:
                        headers.append((name, _names(marks[position])))
        if masker := form.version.masker:
            outputs[masker.topic] = masker.outputs(form.masked, records, np.flatnonzero(leaving).tolist())
    return outputs


def _validated(
    form: VersionRecords, leaving: NDArray[np.bool_], arrivals: Arrivals, verdicts: BatchVerdicts
) -> list[OutputRecord]:
    batch, encoded = arrivals.batch, form.decoded.encoded
    values = list(map(encoded.get, range(len(batch)), batch.values)) if encoded else batch.values
    stamps = batch.stamps.clip(0).tolist() if (batch.stamps < 0).any() else batch.timestamps
    headers = _headers(form, arrivals, verdicts)
    outputs = zip(values, batch.keys, verdicts.partitions.tolist(), stamps, headers, strict=True)
    return list(compress(outputs, leaving.tolist()))


def _headers(form: VersionRecords, arrivals: Arrivals, verdicts: BatchVerdicts) -> list[h.Headers]:
    """Those that each record would leave with. Each kind visits only the records that have it."""
    contract, name = (h.CONTRACT, form.version.stream.contract.label.encode()), h.GEOHASH
    headers: list[h.Headers] = [[contract, (name, cell)] if cell else [contract] for cell in verdicts.cells]
    if arrivals.rows_change:
        for own, source in zip(headers, arrivals.sources(), strict=True):
            own.append((h.SOURCE, source))
    for position, warnings in verdicts.warnings.items():
        headers[position].append(degraded(warnings))
    for position, command in arrivals.replays.items():
        headers[position] += [*replay_marks(command), (h.REPLAY_KEY, arrivals.replay_key(position))]
    _mark_rewritten(form, headers)
    encoded, by_header = form.decoded.encoded, count_headers(arrivals.headers, SCHEMA_HEADER) > 1
    drops = form.version.stream.contract.drops_unknown and count_headers(arrivals.headers, h.UNKNOWN_FIELDS)
    for position, theirs in compress(enumerate(arrivals.headers), arrivals.headers):
        if position in encoded:
            theirs = [pair for pair in theirs or () if pair[0].lower() not in _OF_THE_ORIGINAL]
        elif by_header and theirs and len(theirs) > 1:
            theirs = _with_one_schema_id(theirs)
        if drops:
            theirs = [pair for pair in theirs or () if pair[0] != h.UNKNOWN_FIELDS]
        headers[position][:0] = theirs or ()
    return headers


def _mark_rewritten(form: VersionRecords, headers: list[h.Headers]) -> None:
    """A conversion from another major version has a label of its own."""
    decoded = form.decoded
    avro = {at for part in decoded.parts if part.rewritten for at in part.positions.tolist()}
    for position in decoded.encoded.keys() - form.converted.keys():
        headers[position].append(_FROM_AVRO if position in avro else _FROM_JSON)
    for position, kept in decoded.kept.items():
        headers[position].append((h.UNKNOWN_FIELDS, kept))


def _with_one_schema_id(headers: h.Headers) -> h.Headers:
    """Java's deserializer goes by the last such header, as the gate does, and Python's by the first."""
    ids = [pair for pair in headers if pair[0] == SCHEMA_HEADER]
    if len(set(ids)) < 2:
        return headers
    return [*(pair for pair in headers if pair[0] != SCHEMA_HEADER), ids[-1], _ONE_ID]


def forwarded(arrivals: Arrivals, verdicts: BatchVerdicts) -> list[OutputRecord]:
    """Records go home as they came, and are judged there again, by the contract in force there."""
    batch, partitions, replays = arrivals.batch, verdicts.partitions.tolist(), arrivals.replays
    return [
        (
            batch.values[position],
            batch.keys[position],
            partitions[position],
            max(0, batch.timestamps[position]),
            (arrivals.headers[position] or [])
            + envelope(arrivals, position)
            + (_UNCOUNTED if position in arrivals.uncounted else [])
            + (
                [replace(replays[position], stage=ReplayStage.ADMITTED).header] if position in replays else []
            ),
        )
        for position in verdicts.having(FORWARDED).tolist()
    ]


def degraded(warnings: list[Violation]) -> tuple[str, bytes]:
    return h.DEGRADED, _names(warnings)


def _names(broken: list[Violation]) -> bytes:
    """The rules' names, between commas. A comma within a name becomes a semicolon."""
    return ",".join(dict.fromkeys(one.rule.replace(",", ";") for one in broken)).encode()


_MOST_MESSAGE = 400
_MOST_BYTES = 64 * 1024


def quarantined(
    label: str,
    limit: int,
    arrivals: Arrivals,
    verdicts: BatchVerdicts,
    sets: Mapping[int, OpenSet],
    personal: Collection[str] = (),
) -> list[OutputRecord]:
    """Each is stamped with the time of its quarantine; its own timestamp goes into a header."""
    batch, outputs, most, listed = arrivals.batch, list[OutputRecord](), usable_bytes(limit), cache(_listed)
    unquoted: h.Headers = [(h.PERSONAL, personal_digest(personal))] if personal else []
    if arrivals.replays:
        _note_duplicates(arrivals, verdicts, sets)
    for position in verdicts.having(QUARANTINED).tolist():
        key, value, theirs = batch.keys[position], batch.values[position], arrivals.headers[position] or []
        ours = (
            _evidence(label, arrivals, position, verdicts, listed)
            + unquoted
            + _entry(arrivals, position, sets)
        )
        headers = theirs + ours
        if record_bytes(key, value, headers) > most:
            key, value, headers = (
                None,
                None,
                [*ours, (h.BY_REFERENCE, b"%d" % record_bytes(key, value, theirs))],
            )
        outputs.append((value, key, arrivals.slots.item(position), 0, headers))
    return outputs


def _note_duplicates(arrivals: Arrivals, verdicts: BatchVerdicts, sets: Mapping[int, OpenSet]) -> None:
    for position in verdicts.having(DUPLICATE).tolist():
        if replay := arrivals.replays.get(position):
            sets[arrivals.slots.item(position)].note_end(DUPLICATED, replay.slot, replay.number)


def _entry(arrivals: Arrivals, position: int, sets: Mapping[int, OpenSet]) -> h.Headers:
    """A record that fails again keeps its age and class under a new number, which no old command names."""
    now, replay = arrivals.batch.time, arrivals.replays.get(position)
    number = sets[arrivals.slots.item(position)].add(replay.cell if replay else cell_of(now))
    return [
        (h.ENTRY, b"%d" % number),
        (h.QUARANTINED, b"%d" % now),
        *([(h.FIRST_QUARANTINED, b"%d" % since_of(replay.cell)), *replay_marks(replay)] if replay else ()),
    ]


def _evidence(
    label: str, arrivals: Arrivals, position: int, verdicts: BatchVerdicts, listed: Callable[..., bytes]
) -> h.Headers:
    origin = h.text_of(arrivals.headers[position], h.ORIGIN)
    return [
        (h.VIOLATIONS, listed(tuple(verdicts.violations[position]), f" ({origin[-120:]})" if origin else "")),
        (h.CONTRACT, verdicts.labels.get(position, label).encode()),
        (h.REPLAY_KEY, arrivals.replay_key(position)),
        (h.TIMESTAMP, b"%d" % arrivals.batch.timestamps[position]),
        *envelope(arrivals, position),
        *([degraded(verdicts.warnings[position])] if position in verdicts.warnings else []),
        *([(h.REFUSED_BY, ":".join(side).encode())] if (side := verdicts.alone.get(position)) else []),
    ]


def _listed(violations: tuple[Violation, ...], suffix: str) -> bytes:
    """One entry for each rule and field. Past the bound, messages go first, and only then entries."""
    firsts = {(one.rule, one.field): one.message for one in reversed(violations)}
    entries = [
        {"rule": rule, "field": field, "message": firsts[rule, field][:_MOST_MESSAGE] + suffix}
        for rule, field in dict.fromkeys((one.rule, one.field) for one in violations)
    ]
    if len(listed := msgspec.json.encode(entries)) > _MOST_BYTES:
        entries = [{**entry, "message": ""} for entry in entries]
        while len(listed := msgspec.json.encode(entries)) > _MOST_BYTES:
            del entries[len(entries) * 9 // 10 :]
    return listed
