"""Stage: turn each record into the outputs that its verdict calls for. The processor produces them."""

from collections.abc import Collection, Iterable, Mapping
from itertools import repeat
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
    NO_MAJOR,
    QUARANTINED,
    GateBatch,
    VersionRecords,
    digits,
    picked,
    replay_keys,
)
from headrace.pipelines.gate.stages.mask import Masker
from headrace.pipelines.gate.stages.superseded import rows_change
from headrace.schemas.envelope import SCHEMA_HEADER
from headrace.schemas.model.violations import Violation, personal_digest

#: These describe the value as it came, and would mislead about one that the gate has rewritten.
_OF_THE_ORIGINAL = (h.CONTENT_TYPE, SCHEMA_HEADER)
_MAX_MESSAGE_CHARS = 400
_MAX_VIOLATIONS_BYTES = 64 * 1024
_encode = msgspec.json.Encoder().encode


def write(batch: GateBatch, maskers: Mapping[int, Masker]) -> None:
    """Fills `batch.result.outputs`, and opens an entry for each quarantined record."""
    outputs, verdicts, topics = batch.result.outputs, batch.verdicts, batch.manifest.topics
    for version in batch.versions:
        leaving = verdicts.outcomes == ACCEPTED
        leaving[list(version.absent)] = False
        positions = np.flatnonzero(leaving)
        outputs[version.manifest.topics.validated] = _validated(batch, version, positions)
        if masker := maskers.get(version.stream.major):
            outputs[masker.topic] = _masked(batch, version, positions, masker)
    outputs[topics.quarantine], outputs[topics.inbox] = _quarantined(batch), _forwarded(batch)
    if batch.replays:
        for position in verdicts.having(DUPLICATE).tolist():
            if replay := batch.replays.get(position):
                open_set = batch.open_sets[batch.slots.item(position)]
                open_set.note_end(stored.DUPLICATED, replay.slot, replay.number)


class _OutputHeaders:
    """The headers of the records at some positions, which are added a column at a time and in order."""

    def __init__(
        self,
        positions: NDArray[np.intp],
        own: list[h.Headers | None] | None,
        only: Collection[str] | None = None,
    ) -> None:
        """`own` are the batch's headers, which come first. `only` leaves out all other names."""
        self.positions: list[int] = positions.tolist()
        #: Each name that was added, with its one value or with those of the records that have it.
        self.added: list[tuple[str, Collection[bytes]]] = []
        self._lists: Any = picked(own, self.positions) if own and any(own) else None
        self._pending: list[Iterable[tuple[str, bytes]]] = []
        self._only = only

    def add(self, name: str, values: bytes | list[bytes]) -> None:
        """One value for all of the records, or one for each."""
        if self._only is not None and name not in self._only:
            return
        if isinstance(values, bytes):
            self.added.append((name, [values]))
            self._pending.append(repeat((name, values), len(self.positions)))
        else:
            self.added.append((name, values))
            self._pending.append(zip(repeat(name), values))

    def add_some(self, name: str, values: Mapping[int, bytes]) -> None:
        """For the records whose position in the batch has a value."""
        if values and (self._only is None or name in self._only):
            self.added.append((name, values.values()))
            for own, value in zip(self.lists(), map(values.get, self.positions), strict=True):
                if value is not None:
                    own.append((name, value))

    def lists(self) -> list[h.Headers]:
        """Call `add` first: until then, the lists are still the batch's."""
        if self._pending:
            rows, self._pending = zip(*self._pending, strict=True), []
            if self._lists is None:
                self._lists = list(map(list, rows))
            else:
                self._lists = [
                    [*own, *row] if own else [*row] for own, row in zip(self._lists, rows, strict=True)
                ]
        return self._lists  # type: ignore[no-any-return]


def _validated(batch: GateBatch, version: VersionRecords, positions: NDArray[np.intp]) -> list[OutputRecord]:
    records, encoded, own = batch.records, version.decoded.encoded, batch.headers
    schema_ids = own.every([SCHEMA_HEADER])[0]
    repeated = set(schema_ids[1:][np.diff(schema_ids) == 0].tolist()).difference(encoded)
    if encoded:
        own = own.without([name for name in own.names if name.lower() in _OF_THE_ORIGINAL], list(encoded))
    if version.stream.contract.drops_unknown:
        own = own.without([h.UNKNOWN_FIELDS])
    mended = {at: _with_one_schema_id(own[at] or []) for at in repeated}
    headers = _OutputHeaders(positions, list(map(mended.get, range(len(own)), own)) if mended else own)
    _add_validated_headers(batch, version, headers)
    values, keys = picked(records.values, headers.positions), picked(records.keys, headers.positions)
    if encoded:
        values = list(map(encoded.get, headers.positions, values))
    return _outputs(values, keys, batch.verdicts.partitions[positions], records.stamps[positions], headers)


def _masked(
    batch: GateBatch, version: VersionRecords, positions: NDArray[np.intp], masker: Masker
) -> list[OutputRecord]:
    """A key, a timestamp or a producer's header may hold anything, so none passes as it is."""
    headers = _OutputHeaders(positions, None, masker.shown)
    _add_validated_headers(batch, version, headers)
    values, keys = map(version.masked.get, headers.positions), picked(batch.records.keys, headers.positions)
    return _outputs(values, masker.keys(keys), batch.verdicts.partitions[positions], None, headers)


def _outputs(
    values: Iterable[bytes | None],
    keys: Iterable[bytes | None],
    partitions: NDArray[np.intp],
    timestamps: NDArray[np.int64] | None,
    headers: _OutputHeaders,
) -> list[OutputRecord]:
    """With no `timestamps`, each gets the time at which it is produced."""
    stamps = repeat(0, len(partitions)) if timestamps is None else timestamps.clip(0).tolist()
    return list(zip(values, keys, partitions.tolist(), stamps, headers.lists(), strict=True))


def _add_validated_headers(batch: GateBatch, version: VersionRecords, headers: _OutputHeaders) -> None:
    verdicts, decoded, converted = batch.verdicts, version.decoded, version.converted
    headers.add(h.CONTRACT, version.stream.contract.label.encode())
    if batch.geohashes and all(cells := picked(batch.geohashes, headers.positions)):
        headers.add(h.GEOHASH, cells)  # type: ignore[arg-type]
    else:
        headers.add_some(h.GEOHASH, {at: cell for at, cell in enumerate(batch.geohashes) if cell})
    if rows_change(batch.stream):
        headers.add(h.SOURCE, batch.sources(headers.positions))
    headers.add_some(h.DEGRADED, _rule_names(verdicts.warnings))
    _add_replay_headers(batch, headers)
    headers.add_some(h.REPLAY_KEY, {at: batch.replay_key(at) for at in batch.replays})
    rewritten = dict.fromkeys(decoded.encoded.keys() - converted.keys(), b"json")
    for part in decoded.parts:
        if part.rewritten:
            rewritten |= dict.fromkeys(part.positions.tolist(), decoded.reader.format.name.lower().encode())
    headers.add_some(h.REWRITTEN, rewritten)
    headers.add_some(h.UNKNOWN_FIELDS, decoded.kept)
    headers.add_some(h.CONVERTED, {at: labels[0][1] or b"" for at, labels in converted.items()})
    headers.add_some(
        h.LOSSY, {at: labels[1][1] or b"" for at, labels in converted.items() if len(labels) > 1}
    )
    headers.add_some(h.OBSERVED, _rule_names(verdicts.observed))
    headers.add_some(h.OVERRIDDEN, _rule_names(verdicts.overridden))


def _with_one_schema_id(headers: h.Headers) -> h.Headers:
    """Java's deserializer goes by the last such header, as the gate does, and Python's by the first."""
    ids = [pair for pair in headers if pair[0] == SCHEMA_HEADER]
    if len(set(ids)) < 2:
        return headers
    return [*(pair for pair in headers if pair[0] != SCHEMA_HEADER), ids[-1], (h.REWRITTEN, b"headers")]


def _forwarded(batch: GateBatch) -> list[OutputRecord]:
    """A record goes to its home slot as it came, and is validated again by the contract in force there."""
    records, positions = batch.records, batch.verdicts.having(FORWARDED)
    if not len(positions):
        return []
    headers = _OutputHeaders(positions, batch.headers)
    _add_origin_headers(
        batch, headers, batch.sources(headers.positions), digits(batch.times[positions]).to_pylist()
    )
    headers.add_some(h.UNCOUNTED, dict.fromkeys(batch.uncounted, b"true"))
    replays = (
        {at: batch.replays[at] for at in batch.replays.keys() & headers.positions} if batch.replays else {}
    )
    admitted = {at: replace(one, stage=stored.ReplayStage.ADMITTED).header[1] for at, one in replays.items()}
    headers.add_some(h.COMMAND, admitted)
    values, keys = picked(records.values, headers.positions), picked(records.keys, headers.positions)
    return _outputs(values, keys, batch.verdicts.partitions[positions], records.stamps[positions], headers)


def _quarantined(batch: GateBatch) -> list[OutputRecord]:
    """Each is stamped with the time of its quarantine; its own timestamp goes into a header."""
    records, verdicts, positions = batch.records, batch.verdicts, batch.verdicts.having(QUARANTINED)
    if not len(positions):
        return []
    headers = _OutputHeaders(positions, batch.headers)
    sources, times = batch.sources(headers.positions), digits(batch.times[positions]).to_pylist()
    origins = batch.headers.last(h.ORIGIN).take(positions).to_pylist()
    headers.add(
        h.VIOLATIONS,
        list(map(_violations_json, map(verdicts.violations.__getitem__, headers.positions), origins)),
    )
    labels = [version.stream.contract.label.encode() for version in batch.versions]
    written_for = batch.written_for[positions]
    headers.add(
        h.CONTRACT, [labels[index] for index in written_for.tolist()] if written_for.any() else labels[0]
    )
    headers.add(h.REPLAY_KEY, replay_keys(sources, times))
    headers.add(h.TIMESTAMP, digits(records.stamps[positions]).to_pylist())
    _add_origin_headers(batch, headers, sources, times)
    headers.add_some(h.DEGRADED, _rule_names(verdicts.warnings))
    headers.add_some(h.REFUSED_BY, {at: ":".join(by).encode() for at, by in verdicts.rejected_by.items()})
    if personal := {path for version in batch.stream.versions for path in version.contract.personal}:
        headers.add(h.PERSONAL, personal_digest(personal))
    headers.add(h.ENTRY, digits(_open_entries(batch, positions)).to_pylist())
    headers.add(h.QUARANTINED, b"%d" % records.time)
    headers.add_some(
        h.FIRST_QUARANTINED, {at: b"%d" % stored.since_of(one.cell) for at, one in batch.replays.items()}
    )
    _add_replay_headers(batch, headers)
    values, keys = picked(records.values, headers.positions), picked(records.keys, headers.positions)
    outputs = _outputs(values, keys, batch.slots[positions], None, headers)
    most = usable_bytes(batch.manifest.limits.quarantine_bytes)
    sizes = (batch.value_sizes + batch.other_sizes)[positions]
    room = most - sum(len(name) + HEADER_BYTES + max(map(len, each)) for name, each in headers.added)
    for row in np.flatnonzero(sizes > room).tolist():
        value, key, slot, _, own = outputs[row]
        if record_bytes(key, value, own) > most:
            added = own[len(batch.headers[headers.positions[row]] or ()) :]
            outputs[row] = None, None, slot, 0, [*added, (h.BY_REFERENCE, b"%d" % sizes[row])]
    return outputs


def _open_entries(batch: GateBatch, positions: NDArray[np.intp]) -> NDArray[np.int64]:
    """A replay that fails again keeps its age and class under a new number, which no old command names."""
    cells, numbers = (
        np.full(len(batch), stored.cell_of(batch.records.time)),
        np.empty(len(positions), np.int64),
    )
    cells[list(batch.replays)] = [one.cell for one in batch.replays.values()]
    slots = batch.slots[positions]
    for slot in np.flatnonzero(np.bincount(slots)).tolist():
        opened = batch.open_sets[slot].add(cells[positions[slots == slot]].tolist())
        numbers[slots == slot] = np.arange(opened.start, opened.stop)
    return numbers


def _add_origin_headers(
    batch: GateBatch, headers: _OutputHeaders, sources: list[bytes], times: list[bytes]
) -> None:
    """In the inbox and in quarantine: where and when the record first arrived, and in which version."""
    headers.add(h.FORMAT, b"%d" % stored.HEADERS_VERSION)
    headers.add(h.SOURCE, sources)
    headers.add(h.ARRIVED, times)
    versions = {}
    if h.VERSION in batch.sent_headers.names:
        named = batch.sent_headers.last(h.VERSION).to_pylist()
        cut = {text: text.decode(errors="replace")[:32].encode() for text in set(named) - {None}}
        versions = {at: cut[named[at]] for at in headers.positions if named[at] is not None}
    decoded = np.flatnonzero(batch.majors != NO_MAJOR)
    if len(decoded):
        versions.update(zip(decoded.tolist(), digits(batch.majors[decoded]).to_pylist(), strict=True))
    headers.add_some(h.VERSION, versions)
    if rows_change(batch.stream):
        headers.add(h.TRACKED, b"true")


def _add_replay_headers(batch: GateBatch, headers: _OutputHeaders) -> None:
    headers.add_some(h.REPLAYED, {at: b"%d" % one.attempts for at, one in batch.replays.items()})
    headers.add_some(h.REPAIRED, {at: b"true" for at, one in batch.replays.items() if one.repaired})


def _rule_names(marks: ViolationsByPosition) -> dict[int, bytes]:
    """By position, separated by commas. A comma within a name becomes a semicolon."""
    rules = [tuple([one.rule for one in each]) for each in marks.values()]
    names = {
        own: ",".join(dict.fromkeys(one.replace(",", ";") for one in own)).encode() for own in set(rules)
    }
    return dict(zip(marks, map(names.__getitem__, rules), strict=True))


class _ListedViolation(msgspec.Struct, gc=False):
    rule: str
    field: str
    message: str


def _violations_json(violations: list[Violation], origin: bytes | None) -> bytes:
    """One entry for each rule and field. If that is too long, messages go first, and only then entries."""
    suffix = f" ({origin.decode(errors='replace')[-120:]})" if origin else ""
    firsts = {}
    for rule, field, message in violations:
        if (rule, field) not in firsts:
            firsts[rule, field] = _ListedViolation(rule, field, message[:_MAX_MESSAGE_CHARS] + suffix)
    if len(listed := _encode([*firsts.values()])) > _MAX_VIOLATIONS_BYTES:
        entries = [_ListedViolation(rule, field, "") for rule, field in firsts]
        while len(listed := _encode(entries)) > _MAX_VIOLATIONS_BYTES:
            del entries[len(entries) * 9 // 10 :]
    return listed
