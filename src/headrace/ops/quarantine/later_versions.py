"""Finding out whether a row has changed since a quarantined version of it, beyond what the gate remembers."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from confluent_kafka import Message

from headrace.catalog.catalog import allow_stale_reads
from headrace.catalog.inferred_home import home_of
from headrace.catalog.manifest import Manifest
from headrace.catalog.quarantine import Superseded
from headrace.config.units import milliseconds
from headrace.core.clock import now_ms
from headrace.kafka import headers as h
from headrace.kafka.records import OFFSET_BITS, Partition, offset_of, partition_of
from headrace.ops.quarantine.reader import Quarantine
from headrace.ops.quarantine.record import QuarantinedRecord
from headrace.ops.quarantine.spool import PendingReplay
from headrace.pipelines.gate.quarantine_deletion import message_portions
from headrace.pipelines.gate.stages.superseded import (
    ArrivalOrder,
    RowArrival,
    repeats_supersede,
    row_keys,
    rows_change,
)
from headrace.schemas.decoder import DecodedBatch

#: How old a search may be when a record is sent. The gate's state covers the time since.
_FRESH_SECONDS = 1.0
#: Stands for the origin of a validated record that does not name its source. It is in no partition.
_NO_ORIGIN = -1

_Decode = Callable[[Sequence[bytes | None], Sequence[h.Headers | None]], DecodedBatch]


class _RowVersion(NamedTuple):
    arrival: RowArrival
    #: None for a tombstone.
    fingerprint: int | None


class LaterVersions:
    """Give it all the records of a replay with `note`, and then pass them through `marked`.

    It reads no topic unless a record needs it, and keeps one entry for each row of the replay.
    """

    def __init__(self, quarantine: Quarantine) -> None:
        self._quarantine, self._cluster, self._manifest = quarantine, quarantine.cluster, quarantine.manifest
        self._stream, self._order = quarantine.stream, ArrivalOrder(quarantine.manifest)
        self._window = milliseconds(self._stream.pipeline.dedupe.window)
        self._lifetime = self._stream.lifetime_ms
        self._rows: set[bytes] = set()
        # Where `home` was said late, earlier versions of a row may have left on any partition.
        rehomed = bool(self._manifest.keys.inferred_until)
        self._slots = set(range(self._manifest.partitions) if rehomed else ())
        self._first, self._last = now_ms(), 0
        self._all_tracked = self._stream.keeps_state and not rehomed
        #: By row: its newest validated version, and when the values of that were last sent.
        self._newest: dict[bytes, _RowVersion] = {}
        self._last_sent: dict[bytes, RowArrival] = {}
        self._read_to: dict[Partition, int] = {}
        self._searched = -_FRESH_SECONDS
        self._complete_since: dict[int, int] = {}
        self._tombstones_since = 0

    def note(self, records: Sequence[QuarantinedRecord], parcels: Sequence[PendingReplay]) -> None:
        """Each parcel holds the record that stands beside it, and learns its row."""
        if not (records and rows_change(self._stream)):
            return
        keys = [record.key for record in records]
        for version in self._quarantine.versions:
            for parcel, row in zip(parcels, _rows(version, version.decode(records), keys), strict=True):
                parcel.row = parcel.row or row
        self._rows.update(filter(None, (parcel.row for parcel in parcels)))
        self._slots.update(parcel.home for parcel in parcels)
        self._all_tracked &= all(h.TRACKED in record.named and not record.attempts for record in records)
        arrivals = [record.arrived for record in records]
        self._first, self._last = min(self._first, *arrivals), max(self._last, *arrivals)

    def marked(self, parcels: Iterable[PendingReplay]) -> Iterator[PendingReplay]:
        """Each command says what was found. Take a parcel only when it is about to be sent."""
        for parcel in parcels:
            command = parcel.command
            remembered = self._all_tracked and now_ms() - command.arrived < self._lifetime / 2
            if parcel.row and not remembered:
                if time.monotonic() - self._searched > _FRESH_SECONDS:
                    self._search()
                    self._searched = time.monotonic()
                command.superseded = self._finding(parcel.row, parcel)
            yield parcel

    def _finding(self, row: bytes, parcel: PendingReplay) -> Superseded:
        command = parcel.command
        own = RowArrival(command.arrived, _origin(self._manifest, *command.source))
        newest, sent = self._newest.get(row), self._last_sent.get(row)
        if newest and self._order.follows(newest.arrival, own):
            return "yes"
        # With no source, a version of the same millisecond can be placed only by the raw topic.
        tied = newest is not None and newest.arrival == (own.time, _NO_ORIGIN)
        if sent and (tied or repeats_supersede(self._stream)) and self._order.follows(sent, own):
            return "yes"
        since = max(self._complete_since[parcel.home], 0 if newest else self._tombstones_since)
        return "unknown" if own.time <= since or (tied and not sent) else ""

    def _search(self) -> None:
        """Reads on from where the last search ended."""
        if not self._read_to:
            self._begin()
        for version in self._quarantine.versions:
            topic = version.manifest.topics.validated
            for row, found in self._read(version, _validated_decoder(version), self._unread(topic)):
                if row not in self._newest or not self._order.follows(
                    self._newest[row].arrival, found.arrival
                ):
                    self._newest[row] = found
        if repeats_supersede(self._stream) or any(
            one.arrival.origin == _NO_ORIGIN for one in self._newest.values()
        ):
            self._search_raw()

    def _search_raw(self) -> None:
        """A duplicate leaves no record in the validated topic, and comes within a window of the original."""
        spans = self._unread(self._manifest.topics.raw)
        if self._broker_stamps:
            ends = self._cluster.offsets_at(list(spans), self._last + self._window + 1)
            spans = {partition: range(span.start, ends[partition]) for partition, span in spans.items()}
        for version in self._quarantine.versions:
            for row, found in self._read(version, version.decode_raw, spans):
                newest, sent = self._newest.get(row), self._last_sent.get(row)
                same = newest is not None and newest.fingerprint == found.fingerprint
                if same and not (sent and self._order.follows(sent, found.arrival)):
                    self._last_sent[row] = found.arrival

    def _begin(self) -> None:
        """Producers' timestamps cannot be searched by, and compaction keeps a row's last version anywhere."""
        manifest, cluster = self._manifest, self._cluster
        compacted = manifest.limits.needs_key and self._stream.pipeline.tombstones == "pass"
        since = max(0, self._first - self._window) if self._broker_stamps and not compacted else 0
        validated = [
            Partition(version.manifest.topics.validated, slot)
            for version in self._quarantine.versions
            for slot in self._slots
        ]
        partitions = [*validated, *cluster.topic(manifest.topics.raw).partitions]
        self._read_to = cluster.offsets_at(partitions, since) if since else cluster.starts(partitions)
        self._complete_since = {
            slot: min(_complete_since(version, slot) for version in self._quarantine.versions)
            for slot in self._slots
        }
        if compacted:
            kept = cluster.config(manifest.topics.validated)["delete.retention.ms"]
            self._tombstones_since = now_ms() - int(kept)

    @property
    def _broker_stamps(self) -> bool:
        return self._manifest.topics.raw in self._manifest.own_topics

    def _unread(self, topic: str) -> dict[Partition, range]:
        spans = self._cluster.spans([partition for partition in self._read_to if partition.topic == topic])
        unread = {p: range(max(span.start, self._read_to[p]), span.stop) for p, span in spans.items()}
        self._read_to |= {partition: span.stop for partition, span in spans.items()}
        return unread

    def _read(
        self, version: Quarantine, decode: _Decode, spans: Mapping[Partition, range]
    ) -> Iterator[tuple[bytes, _RowVersion]]:
        """The versions of the replay's rows."""
        for messages in message_portions(self._cluster.read(spans)):
            values, headers = list(map(Message.value, messages)), h.read_headers(messages)[0]
            decoded = decode(values, headers)
            rows = _rows(version, decoded, list(map(Message.key, messages)))
            if wanted := [(at, row) for at, row in enumerate(rows) if row and row in self._rows]:
                prints = decoded.fingerprints(self._stream.pipeline.dedupe.ignore).tolist()
                by_position = dict(zip(decoded.rows.tolist(), prints, strict=True))
                for at, row in wanted:
                    fingerprint = None if values[at] is None else by_position.get(at, 0)
                    yield row, _RowVersion(self._arrival(messages[at], headers[at]), fingerprint)

    def _arrival(self, message: Message, headers: h.Headers | None) -> RowArrival:
        manifest, stamp = self._manifest, min(message.timestamp()[1], now_ms())
        if message.topic() == manifest.topics.raw:
            return RowArrival(stamp, _origin(manifest, *partition_of(message), offset_of(message)))
        if source := h.text_of(headers, h.SOURCE):
            topic, partition, offset = source.split(":")
            return RowArrival(stamp, _origin(manifest, topic, int(partition), int(offset)))
        return RowArrival(stamp, _NO_ORIGIN)


def _rows(version: Quarantine, decoded: DecodedBatch, keys: Sequence[bytes | None]) -> list[bytes | None]:
    with allow_stale_reads():
        home = home_of(version.catalog, version.manifest)
    return row_keys(version.stream, decoded, home.keys(decoded, keys))


def _origin(manifest: Manifest, topic: str, partition: int, offset: int) -> int:
    return (topic == manifest.topics.inbox) << 62 | partition << OFFSET_BITS | offset


def _validated_decoder(version: Quarantine) -> _Decode:
    decoder = version.stream.decoder(version.manifest.schema_id, version.registry.schema, raw=False)
    return lambda values, headers: decoder.decode([value or b"" for value in values], headers)


def _complete_since(version: Quarantine, slot: int) -> int:
    """The time after which every record that was accepted is still in the version's validated partition."""
    cluster, manifest = version.cluster, version.manifest
    began = manifest.began if manifest.since else 0
    spans = cluster.spans([partition := Partition(manifest.topics.validated, slot)])
    if not spans[partition].start:
        return began
    if partition.topic in manifest.own_topics:
        kept = manifest.retention_ms or 0
    else:
        config = cluster.config(partition.topic)
        kept = max(0, int(config["retention.ms"])) if config["retention.bytes"] == "-1" else 0
    oldest = [message.timestamp()[1] for message in islice(cluster.read(spans), 1)]
    return max(began, min([now_ms() - kept, *oldest]))
