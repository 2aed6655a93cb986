"""Remembering millions of ids quickly: written to the journal as the gate writes them, with no records."""

import math
from itertools import cycle

import numpy as np

from headrace.catalog.catalog import Catalog
from headrace.core.clock import now_ms
from headrace.kafka.transactions import TransactionalProducer
from headrace.pipelines.gate.stages.dedupe_history import entry_rows
from headrace.pipelines.processor.stream_processor import ProcessorTuning
from headrace.pipelines.state.changes import StateChanges
from headrace.pipelines.state.entries import Entries

_A_TRANSACTION = 400_000


def remember(catalog: Catalog, stream: str, count: int) -> None:
    """A record holds one slot's share of a full batch. Keys are hashes, so random bytes stand for them."""
    manifest, chance, batch = catalog.get(stream), np.random.default_rng(2), ProcessorTuning().most_records
    writer = TransactionalProducer(
        catalog.cluster.env, "ids", manifest.limits.inbox_bytes, manifest.limits.inbox_bytes
    )
    for first in range(0, count, _A_TRANSACTION):
        writer.begin()
        offsets = np.arange(first, min(count, first + _A_TRANSACTION))
        shares = np.array_split(offsets, math.ceil(len(offsets) / batch) * manifest.partitions)
        for slot, own in zip(cycle(range(manifest.partitions)), shares):
            records = [(record, None, slot, 0, []) for record in _changes(own, chance).pack()]
            writer.write(manifest.topics.journal, records)
        writer.commit()


def _changes(offsets: np.ndarray, chance: np.random.Generator) -> StateChanges:
    now, hashes = now_ms(), chance.integers(0, 2**64, (3, len(offsets)), np.uint64)
    keys, rows = hashes[:2].view(np.int64).T, entry_rows(np.full(len(offsets), now), hashes[2], offsets)
    return StateChanges(now, Entries.of_rows(keys, rows))
