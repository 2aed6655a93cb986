"""Deducing which raw records were erased, where `erase` did not list them: it once did not.

Such a record was read before the erasure, and has left no trace in quarantine or on the validated topic.
The audit says how many were erased, which shows whether that description fits others too.
"""

import logging
from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from headrace.catalog.catalog import Catalog
from headrace.catalog.erasures import ErasedSource, Erasures
from headrace.catalog.ledger import last_entries
from headrace.contracts.workspace import Workspace
from headrace.governance.audit_log import AuditNotes
from headrace.kafka import headers as h
from headrace.kafka.records import OFFSET_BITS, Partition
from headrace.ops.quarantine.reader import Quarantine
from headrace.ops.quarantine.record import parse_quarantined
from headrace.ops.quarantine.replay import dry_run_gate
from headrace.ops.seek import PAST_GAP
from headrace.pipelines.gate.batch import QUARANTINED, BatchVerdicts, receive
from headrace.pipelines.gate.quarantine_deletion import message_portions
from headrace.pipelines.processor.batch import RecordBatch

log = logging.getLogger(__name__)

#: How far the clocks of operators and brokers may disagree.
_SKEW_MS = 300_000


class _UntracedRecord(NamedTuple):
    source: ErasedSource
    #: Whether it breaks the contract by itself.
    refused: bool


def prepare_seek(workspace: Workspace, catalog: Catalog, name: str, to: str) -> None:
    """After such an erasure, the first seek that may go back reads the stream's topics whole."""
    if to in ("latest", PAST_GAP) or catalog.find_join(name):
        return
    quarantine, manifest, erasures = Quarantine(workspace, catalog, name), catalog.get(name), Erasures()
    if not any(span.start for span in quarantine.spans().values()):
        return
    unlisted = [
        event
        for event in AuditNotes(quarantine.cluster).events()
        if (event.action, event.stream) == ("quarantine.erase", name) and "listed" not in event.details
    ]
    erasures.catch_up(catalog, name)
    if not unlisted or erasures.deduced > unlisted[-1].time:
        return
    most = sum(event.details["records"] for event in unlisted)
    sources = _deduce(quarantine, erasures, unlisted[-1].time + _SKEW_MS, most)
    if len(sources) < most:
        log.warning(
            "%s: %d records were erased without being listed, and cannot be told from others that were "
            "skipped or have expired. If this seek reads them again, erase them again",
            name,
            most - len(sources),
        )
    erasures.add(catalog, manifest, sources, deduced=True)


def _deduce(quarantine: Quarantine, known: Erasures, until: int, most: int) -> list[ErasedSource]:
    """A valid record counts only if exactly as many fit as were erased, and no accepted one has expired.

    The gate drops what is listed for good, so where there is doubt a record is left out.
    """
    cluster, manifest = quarantine.cluster, quarantine.manifest
    every, refused = list[ErasedSource](), list[ErasedSource]()
    for one in _traceless(quarantine, known, until):
        if len(every) <= most:
            every.append(one.source)
        if one.refused:
            refused.append(one.source)
        if len(refused) > most:
            return []
    starts = cluster.starts(cluster.topic(manifest.topics.validated).partitions)
    return every if len(every) == most and not (manifest.has_migrated or any(starts.values())) else refused


def _traceless(quarantine: Quarantine, known: Erasures, until: int) -> Iterator[_UntracedRecord]:
    """Topics are read in the order that records travel, so one that moves on meanwhile is still found."""
    manifest, gate, spans = quarantine.manifest, dry_run_gate(quarantine), _read_so_far(quarantine)
    held = np.unique(np.fromiter(_held(quarantine), np.int64))
    accepted, recovered = _validated(quarantine)
    for portion in message_portions(quarantine.cluster.read(spans)):
        batch = RecordBatch.of(portion)
        arrivals = receive(batch, manifest, {})
        verdicts = BatchVerdicts(arrivals.slots, observing=gate.stream.observes)
        decoded = gate.screen(arrivals, verdicts)[0][0].decoded
        refused = verdicts.outcomes == QUARANTINED
        traced = ~refused  # A tombstone that passes has no fingerprint to look for.
        traced[decoded.rows] = _among(decoded.fingerprints().astype(np.uint64), accepted)
        traced[[at for at in decoded.violations if refused[at]]] = False
        if recovered:
            traced &= [arrivals.replay_key(at) not in recovered for at in range(len(batch))]
        traced |= _among(origins := batch.origins, held) | (batch.stamped & (batch.stamps > until))
        traced[known.among(batch, manifest)] = True
        for at in np.flatnonzero(~traced).tolist():
            yield _UntracedRecord((origins.item(at), batch.timestamps[at]), refused.item(at))


def _read_so_far(quarantine: Quarantine) -> dict[Partition, range]:
    """From the furthest offset that the stream has been moved to. Earlier records may have been skipped."""
    cluster, manifest = quarantine.cluster, quarantine.manifest
    entries = last_entries(cluster, cluster.topic(manifest.topics.ledger).partitions).values()
    reached = {partition: offset for entry in entries for partition, offset in entry.offsets.items()}
    places = [place for move in manifest.moves for place in move.places]
    return {
        partition: range(
            max(span.start, max((one.offset for one in places if one[:2] == partition), default=0)),
            min(span.stop, reached.get(partition, 0)),
        )
        for partition, span in cluster.spans(cluster.topic(manifest.topics.raw).partitions).items()
    }


def _held(quarantine: Quarantine) -> Iterator[int]:
    for portion in parse_quarantined(quarantine.cluster.read(quarantine.spans())):
        for topic, partition, offset in (held.source for held in portion):
            if topic == quarantine.manifest.topics.raw:
                yield partition << OFFSET_BITS | offset


def _validated(quarantine: Quarantine) -> tuple[np.ndarray, set[bytes | None]]:
    """The fingerprints, in order, and the replay keys of those that were recovered from quarantine."""
    cluster, manifest = quarantine.cluster, quarantine.manifest
    decoder = quarantine.stream.decoder(manifest.schema_id, quarantine.registry.schema, raw=False)
    fingerprints, recovered = array("Q"), set[bytes | None]()
    spans = cluster.spans(cluster.topic(manifest.topics.validated).partitions)
    for portion in message_portions(cluster.read(spans)):
        headers = h.read_headers(portion)[0]
        fingerprints.extend(
            decoder.decode([one.value() or b"" for one in portion], headers).fingerprints().tolist()
        )
        recovered.update(value for own in headers for name, value in own or () if name == h.REPLAY_KEY)
    return np.unique(fingerprints), recovered


def _among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    return np.less(np.searchsorted(ordered, values, "left"), np.searchsorted(ordered, values, "right"))
