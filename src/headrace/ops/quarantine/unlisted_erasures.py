"""Deducing which raw records were erased by a release whose `erase` did not list them in the catalog.

Such a record was read before the erasure, and has left no trace in quarantine or on the validated topic.
The audit topic says how many were erased, which shows whether other records fit that description too.
"""

import logging
from array import array
from collections.abc import Iterator
from itertools import chain

import numpy as np

from headrace.catalog.catalog import Catalog
from headrace.catalog.erasures import ErasedSource, Erasures
from headrace.catalog.ledger import last_entries
from headrace.catalog.validated import ValidatedTopic
from headrace.contracts.workspace import Workspace
from headrace.governance.audit_log import AuditNotes
from headrace.kafka import headers as h
from headrace.kafka.records import OFFSET_BITS, Partition, message_batches
from headrace.ops.quarantine.reader import Quarantine
from headrace.ops.quarantine.record import parse_quarantined
from headrace.ops.seek import PAST_GAP
from headrace.pipelines.gate.offline import dry_run_gate
from headrace.pipelines.processor.batch import RecordBatch

log = logging.getLogger(__name__)

#: How far the clocks of operators and brokers may disagree.
_SKEW_MS = 300_000


def prepare_seek(workspace: Workspace, catalog: Catalog, name: str, to: str) -> None:
    """Call it before a seek. After such an erasure, the first seek that may go back reads all the topics."""
    if to in ("latest", PAST_GAP) or catalog.find_join(name):
        return
    quarantine, erasures = Quarantine(workspace, catalog, name), Erasures()
    if not any(span.start for span in quarantine.spans().values()):
        return
    events = (one for one in AuditNotes(catalog.cluster).events() if one.action == "quarantine.erase")
    unlisted = [one for one in events if one.stream == name and "listed" not in one.details]
    erasures.catch_up(catalog, name)
    if not unlisted or erasures.deduced > unlisted[-1].time:
        return
    count = sum(event.details["records"] for event in unlisted)
    sources = _deduce(quarantine, erasures, unlisted[-1].time + _SKEW_MS, count)
    if len(sources) < count:
        log.warning(
            "%s: %d records were erased without being listed, and cannot be told from others that were "
            "skipped or have expired. If this seek reads them again, erase them again",
            name,
            count - len(sources),
        )
    erasures.add(catalog, catalog.get(name), sources, deduced=True)


def _deduce(quarantine: Quarantine, known: Erasures, until: int, count: int) -> list[ErasedSource]:
    """The gate drops a listed record for good, so a doubtful one is left out.

    Valid records are included only if exactly `count` have no trace, and no accepted record has expired.
    """
    topic = ValidatedTopic(quarantine.stream, quarantine.catalog, quarantine.registry)
    every, invalid = list[ErasedSource](), list[ErasedSource]()
    for source, rejected in _untraced(quarantine, topic, known, until):
        if len(every) <= count:
            every.append(source)
        if rejected:
            invalid.append(source)
        if len(invalid) > count:
            return []
    complete = not (quarantine.manifest.has_migrated or any(span.start for span in topic.spans().values()))
    return every if len(every) == count and complete else invalid


def _untraced(
    quarantine: Quarantine, topic: ValidatedTopic, known: Erasures, until: int
) -> Iterator[tuple[ErasedSource, bool]]:
    """The raw records that no output has, and whether the stateless rules reject each.

    Topics are read in the order that records travel, so one that moves on meanwhile is still found.
    """
    cluster, manifest, spans = quarantine.cluster, quarantine.manifest, _read_so_far(quarantine)
    gate = dry_run_gate(quarantine.current, quarantine.catalog, quarantine.registry.schema)
    sources = (one.source for one in chain.from_iterable(parse_quarantined(cluster.read(quarantine.spans()))))
    origins = (part << OFFSET_BITS | offset for name, part, offset in sources if name == manifest.topics.raw)
    quarantined = np.unique(np.fromiter(origins, np.int64))
    accepted, recovered = _validated(topic)
    for batch in map(RecordBatch.of, message_batches(cluster.read(spans))):
        checked = gate.validate(batch)
        decoded, rejected = checked.decoded, checked.rejected
        traced = ~rejected  # A tombstone that passes has no fingerprint to look for.
        traced[decoded.rows] = _among(decoded.fingerprints().astype(np.uint64), accepted)
        traced[[at for at in decoded.violations if rejected[at]]] = False
        if recovered:
            every = np.arange(len(batch))
            traced &= [key not in recovered for key in checked.replay_keys(every, checked.sources(every))]
        traced |= _among(places := batch.origins, quarantined) | (batch.stamped & (batch.stamps > until))
        traced[known.among(batch, manifest)] = True
        for at in np.flatnonzero(~traced).tolist():
            yield (places.item(at), batch.timestamps[at]), rejected.item(at)


def _read_so_far(quarantine: Quarantine) -> dict[Partition, range]:
    """From the furthest offset that the stream has been moved to. Earlier records may have been skipped."""
    cluster, manifest = quarantine.cluster, quarantine.manifest
    entries = last_entries(cluster, cluster.topic(manifest.topics.ledger).partitions).values()
    reached = {partition: offset for entry in entries for partition, offset in entry.offsets.items()}
    places, spans = [place for move in manifest.moves for place in move.places], {}
    for p, span in cluster.spans(cluster.topic(manifest.topics.raw).partitions).items():
        start = max([span.start, *(one.offset for one in places if one[:2] == p)])
        spans[p] = range(start, min(span.stop, reached.get(p, 0)))
    return spans


def _validated(topic: ValidatedTopic) -> tuple[np.ndarray, set[bytes | None]]:
    """The sorted fingerprints of all records, and the replay keys of those that came from quarantine."""
    fingerprints, recovered = array("Q"), set[bytes | None]()
    for batch in message_batches(topic.cluster.read(topic.spans())):
        fingerprints.extend(topic.decode(batch).fingerprints().tolist())
        headers = chain.from_iterable(filter(None, h.read_headers(batch)[0]))
        recovered.update(value for name, value in headers if name == h.REPLAY_KEY)
    return np.unique(fingerprints), recovered


def _among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    return np.less(np.searchsorted(ordered, values, "left"), np.searchsorted(ordered, values, "right"))
