"""Stage: turn each record into the outputs that its verdict calls for. The processor produces them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import repeat
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from headrace.catalog import quarantine as stored
from headrace.contracts.validation import ViolationsByPosition
from headrace.kafka import headers as h
from headrace.kafka.records import HEADER_BYTES, OutputRecord, record_bytes, usable_bytes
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

#: Headers by name, in order: a value for all records, a list with one for each, or those of some by position.
_Added = dict[str, bytes | list[bytes] | Mapping[int, bytes | None]]
_Own = Sequence[h.Headers | None]

#: These describe the value as it came, and would mislead about one that the gate has rewritten.
_OF_THE_ORIGINAL = (h.CONTENT_TYPE, SCHEMA_HEADER)
_MAX_MESSAGE_CHARS = 400
_MAX_VIOLATIONS_BYTES = 64 * 1024
_RULE, _encode = attrgetter("rule"), msgspec.json.Encoder().encode


def write(batch: GateBatch, maskers: Mapping[int, Masker]) -> None:
    """Fills `batch.result.outputs`, and opens an entry for each quarantined record."""
    outputs, verdicts, topics = batch.result.outputs, batch.verdicts, batch.manifest.topics
    for version in batch.versions:
        leaving = verdicts.outcomes == ACCEPTED
        leaving[list(version.absent)] = False
        positions = np.flatnonzero(leaving).tolist()
        added, values = _validated_headers(batch, version, positions), version.decoded.encoded
        validated = _outputs(batch, positions, _passed_headers(batch, version), added, values)
        outputs[version.manifest.topics.validated] = validated
        if masker := maskers.get(version.stream.major):
            # A key, a timestamp or a producer's header may hold anything, so none passes as it is.
            shown, digest = {name: added[name] for name in added if name in masker.shown}, masker.digest
            made = zip(map(version.masked.get, positions), _outputs(batch, positions, [], shown), strict=True)
            outputs[masker.topic] = [
                (value, None if key is None else digest(key).encode(), slot, 0, headers)
                for value, (_, key, slot, _, headers) in made
            ]
    outputs[topics.quarantine], outputs[topics.inbox] = _quarantined(batch), _forwarded(batch)
    if batch.replays:
        for position in verdicts.having(DUPLICATE).tolist():
            if replay := batch.replays.get(position):
                open_set = batch.open_sets[batch.slots.item(position)]
                open_set.note_end(stored.DUPLICATED, replay.slot, replay.number)


def _outputs(
    batch: GateBatch, positions: list[int], own: _Own, added: _Added, values: Mapping[int, bytes] = {}
) -> list[OutputRecord]:
    """Each has its `own` headers and then the `added` ones. Any of `values` takes the place of its own."""
    records, at = batch.records, np.fromiter(positions, np.intp, len(positions))
    columns, sparse = list[Iterable[Any]](), False
    for name, texts in added.items():
        if isinstance(texts, bytes):
            columns.append(repeat((name, texts), len(positions)))
        elif isinstance(texts, list):
            columns.append(zip(repeat(name), texts))
        elif texts:
            columns.append([None if text is None else (name, text) for text in map(texts.get, positions)])
            sparse = sparse or not all(columns[-1])
    rows: Iterable[Any] = zip(*columns, strict=True)
    rows = map(filter, repeat(None), rows) if sparse else rows
    if any(own):
        headers = [[*(own[position] or ()), *row] for position, row in zip(positions, rows, strict=True)]
    else:
        headers = list(map(list, rows))
    sent, keys = ([column[position] for position in positions] for column in (records.values, records.keys))
    partitions, stamps = batch.verdicts.partitions[at].tolist(), records.stamps[at].clip(0).tolist()
    written = map(values.get, positions, sent) if values else sent
    return list(zip(written, keys, partitions, stamps, headers, strict=True))


def _passed_headers(batch: GateBatch, version: VersionRecords) -> _Own:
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


def _validated_headers(batch: GateBatch, version: VersionRecords, positions: list[int]) -> _Added:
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
        h.DEGRADED: _rule_names(verdicts.warnings),
        **_replay_headers(batch),
        h.REPLAY_KEY: {at: batch.replay_key(at) for at in batch.replays},
        h.REWRITTEN: rewritten,
        h.UNKNOWN_FIELDS: decoded.kept,
        h.CONVERTED: {at: labels[0][1] for at, labels in converted.items()},
        h.LOSSY: {at: labels[1][1] for at, labels in converted.items() if len(labels) > 1},
        h.OBSERVED: _rule_names(verdicts.observed),
        h.OVERRIDDEN: _rule_names(verdicts.overridden),
    }


def _with_one_schema_id(headers: h.Headers) -> h.Headers:
    """Java's deserializer goes by the last such header, as the gate does, and Python's by the first."""
    ids = [pair for pair in headers if pair[0] == SCHEMA_HEADER]
    if len(set(ids)) < 2:
        return headers
    return [*(pair for pair in headers if pair[0] != SCHEMA_HEADER), ids[-1], (h.REWRITTEN, b"headers")]


def _forwarded(batch: GateBatch) -> list[OutputRecord]:
    """A record goes to its home slot as it came, and is validated again by the contract in force there."""
    if not (positions := batch.verdicts.having(FORWARDED).tolist()):
        return []
    added = _origin_headers(batch, positions, batch.sources(positions))
    added[h.UNCOUNTED] = dict.fromkeys(batch.uncounted, b"true")
    commands = {at: replace(one, stage=stored.ReplayStage.ADMITTED) for at, one in batch.replays.items()}
    added[h.COMMAND] = {at: one.header[1] for at, one in commands.items()}
    return _outputs(batch, positions, batch.headers, added)


def _quarantined(batch: GateBatch) -> list[OutputRecord]:
    """Each is stamped with the time of its quarantine; its own timestamp goes into a header."""
    records, verdicts, own = batch.records, batch.verdicts, batch.headers
    if not (positions := verdicts.having(QUARANTINED).tolist()):
        return []
    personal = {path for version in batch.stream.versions for path in version.contract.personal}
    labels = [batch.versions[index].stream.contract.label.encode() for index in (0, -1)]
    sources, lines = batch.sources(positions), own.last(h.ORIGIN).take(positions).to_pylist()
    added: _Added = {
        h.VIOLATIONS: list(map(_violations_json, map(verdicts.violations.__getitem__, positions), lines)),
        h.CONTRACT: [labels[old] for old in batch.of_old[positions].tolist()],
        h.REPLAY_KEY: list(map(batch.replay_key, positions, sources)),
        h.TIMESTAMP: _digits(records.stamps[positions]),
        **_origin_headers(batch, positions, sources),
        h.DEGRADED: _rule_names(verdicts.warnings),
        h.REFUSED_BY: {at: ":".join(by).encode() for at, by in verdicts.rejected_by.items()},
        h.PERSONAL: personal_digest(personal) if personal else {},
        h.ENTRY: _digits(_open_entries(batch)[positions]),
        h.QUARANTINED: b"%d" % records.time,
        h.FIRST_QUARANTINED: {at: b"%d" % stored.since_of(one.cell) for at, one in batch.replays.items()},
        **_replay_headers(batch),
    }
    most, outputs = usable_bytes(batch.manifest.limits.quarantine_bytes), list[OutputRecord]()
    room = most - own.sizes.max() - sum(len(name) + HEADER_BYTES + _longest(added[name]) for name in added)
    made = zip(
        positions, batch.slots[positions].tolist(), _outputs(batch, positions, own, added), strict=True
    )
    for at, slot, (value, key, _, _, headers) in made:
        if len(key or b"") + len(value or b"") > room and record_bytes(key, value, headers) > most:
            reference = h.BY_REFERENCE, b"%d" % record_bytes(key, value, own[at])
            value, key, headers = None, None, [*headers[len(own[at] or ()) :], reference]
        outputs.append((value, key, slot, 0, headers))
    return outputs


def _longest(texts: Any) -> int:
    each = texts.values() if isinstance(texts, dict) else texts
    return len(texts) if isinstance(texts, bytes) else max(map(len, each), default=0)


def _digits(numbers: NDArray[np.int64]) -> list[bytes]:
    return _encode(numbers.tolist())[1:-1].split(b",")


def _open_entries(batch: GateBatch) -> NDArray[np.int64]:
    """A replay that fails again keeps its age and class under a new number, which no old command names."""
    numbers, rejected = np.zeros(len(batch), np.int64), batch.rejected
    cells = np.full(len(batch), stored.cell_of(batch.records.time))
    cells[list(batch.replays)] = [one.cell for one in batch.replays.values()]
    for slot in np.unique(batch.slots[rejected]).tolist():
        here = rejected & (batch.slots == slot)
        numbers[here] = batch.open_sets[slot].add(cells[here].tolist())
    return numbers


def _origin_headers(batch: GateBatch, positions: list[int], sources: list[bytes]) -> _Added:
    """In the inbox and in quarantine: where and when the record first arrived, and in which version."""
    named, values = batch.sent_headers.every([h.VERSION])
    texts = ((text or b"").decode(errors="replace")[:32].encode() for text in values.to_pylist())
    versions = dict(zip(named.tolist(), texts, strict=True))
    decoded = np.flatnonzero(batch.majors >= 0)
    return {
        h.FORMAT: b"%d" % stored.HEADERS_VERSION,
        h.SOURCE: sources,
        h.ARRIVED: _digits(batch.times[positions]),
        h.VERSION: versions | dict(zip(decoded.tolist(), _digits(batch.majors[decoded]), strict=False)),
        h.TRACKED: b"true" if rows_change(batch.stream) else {},
    }


def _replay_headers(batch: GateBatch) -> _Added:
    attempts = {at: b"%d" % one.attempts for at, one in batch.replays.items()}
    return {h.REPLAYED: attempts, h.REPAIRED: {at: b"true" for at in attempts if batch.replays[at].repaired}}


def _rule_names(marks: ViolationsByPosition) -> dict[int, bytes]:
    """By position, separated by commas. A comma within a name becomes a semicolon."""
    joined = cache(lambda *rules: ",".join(dict.fromkeys(one.replace(",", ";") for one in rules)).encode())
    return {at: joined(*map(_RULE, each)) for at, each in marks.items()}


def _violations_json(violations: list[Violation], origin: bytes | None) -> bytes:
    """One entry for each rule and field. If that is too long, messages go first, and only then entries."""
    suffix = f" ({origin.decode(errors='replace')[-120:]})" if origin else ""
    firsts = {}
    for rule, field, message in violations:
        if (rule, field) not in firsts:
            text = message[:_MAX_MESSAGE_CHARS]
            firsts[rule, field] = {"rule": rule, "field": field, "message": text + suffix}
    if len(listed := _encode([*firsts.values()])) > _MAX_VIOLATIONS_BYTES:
        entries = [{**entry, "message": ""} for entry in firsts.values()]
        while len(listed := _encode(entries)) > _MAX_VIOLATIONS_BYTES:
            del entries[len(entries) * 9 // 10 :]
    return listed
