"""What a stream's ledger shows of a rollout."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Self

from headrace.client.catalog import Catalog
from headrace.cluster import Cluster
from headrace.ops.status import next_offsets
from headrace.pipelines.gate.hearing import TRIAL
from headrace.pipelines.ledger import Entry, last_entries


@dataclass(frozen=True)
class Gauge:
    """By slot."""

    entries: list[Entry]
    lags: list[int]

    @classmethod
    def read(cls, catalog: Catalog, stream: str) -> Self:
        cluster, manifest = catalog.cluster, catalog.get(stream)
        entries = last_entries(cluster, cluster.topic(manifest.topics.ledger).partitions, wait=False)
        spans, lags = cluster.spans(cluster.topic(manifest.topics.raw).partitions), [0] * manifest.partitions
        for partition, offset in next_offsets(manifest, entries, spans).items():
            lags[partition.number % len(lags)] += max(0, spans[partition].stop - offset)
        return cls([entries.get(slot, Entry()) for slot in range(len(lags))], lags)

    def behind(self, stage: str) -> list[int]:
        """The slots whose worker has not committed under that stage."""
        return [slot for slot, entry in enumerate(self.entries) if entry.stage != stage]

    def counts(self, stage: str) -> Counter[str]:
        return sum((Counter(one.totals.by.get(TRIAL, {}).get(stage, {})) for one in self.entries), Counter())

    def busiest(self, percent: float) -> tuple[int, ...]:
        """That share of the slots, and at least one. A canary with no records shows nothing."""
        accepted = [entry.totals.counts.get("accepted", 0) for entry in self.entries]
        ranked = sorted(range(len(accepted)), key=lambda slot: -accepted[slot])
        return tuple(sorted(ranked[: max(1, math.ceil(len(ranked) * percent / 100))]))


def ends_of(cluster: Cluster, topic: str) -> list[int]:
    """By partition."""
    return [end for _, end in sorted(cluster.ends(cluster.topic(topic).partitions).items())]
