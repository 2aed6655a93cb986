"""A dry run: the gate's own stages over a private copy of its state. It writes nothing to Kafka or Redis."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from headrace.client import headers as h
from headrace.clock import now_ms
from headrace.ops.quarantine.access import Quarantine
from headrace.ops.quarantine.held import portions, violations_in
from headrace.ops.quarantine.spool import Parcel
from headrace.pipelines.engine.batch import Batch
from headrace.pipelines.engine.plan import Result
from headrace.pipelines.engine.stores import Stores
from headrace.pipelines.gate.commands import Stage
from headrace.pipelines.gate.inference import HomeInference
from headrace.pipelines.gate.stages import Gate
from headrace.pipelines.gate.versions import versions_of
from headrace.pipelines.state.journal import Changes
from headrace.pipelines.wirings import gate_wiring

#: Beyond any offset of a real journal.
_OFFSETS = 2**62


def rehearse(quarantine: Quarantine, parcels: Iterable[Parcel]) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    broken: Counter[tuple[str, str]] = Counter()
    examples: dict[tuple[str, str], str] = {}
    for result in _results(quarantine, parcels):
        for tally in result.tallies.values():
            counts.update(tally.counts)
        for *_, headers in result.outputs[quarantine.topic.name]:
            for one in violations_in(dict(headers)[h.VIOLATIONS] or b""):
                broken[one.rule, one.field] += 1
                examples.setdefault((one.rule, one.field), one.message)
    return {
        "would_pass": counts["accepted"],
        "duplicates": counts["duplicates"],
        "would_fail": counts["quarantined"],
        "groups": [
            {"rule": rule, "field": field, "count": count, "example": examples[rule, field]}
            for (rule, field), count in broken.most_common()
        ],
    }


def gate_of(quarantine: Quarantine) -> Gate:
    """Under the workspace's contract, with no rate limits and no mask."""
    stream, manifest = quarantine.whole, quarantine.catalog.matching(quarantine.whole)
    versions = versions_of(stream, manifest, quarantine.registry.schema)
    inference = HomeInference(stream, quarantine.catalog, dry_run=True)
    return Gate(stream, manifest, quarantine.decoder, versions=versions, inference=inference)


def _results(quarantine: Quarantine, parcels: Iterable[Parcel]) -> Iterator[Result]:
    gate = gate_of(quarantine)
    manifest = gate.manifest
    wiring = gate_wiring(quarantine.cluster, manifest, gate.stream.lifetime_ms)
    with TemporaryDirectory() as folder, closing(Stores(quarantine.cluster, Path(folder))) as stores:
        stores.restore(wiring, range(wiring.slots), lambda: None)
        for offset, portion in enumerate(portions(parcels), _OFFSETS):
            states = stores.overlays({})
            yield gate.judge(_at_home(portion, manifest.topics.inbox), states)[0]
            for slot, state in states.items():
                if state.changes:
                    stores.apply(slot, Changes(now_ms(), state.changes), offset, wiring.lifetime_ms)


def _at_home(parcels: list[Parcel], inbox: str) -> Batch:
    """As they would arrive there, with their entries closed."""
    now = now_ms()
    for parcel in parcels:
        parcel.command.stage, parcel.command.time = Stage.TAKEN, now
    return Batch(
        topics=[inbox] * len(parcels),
        partitions=[parcel.home for parcel in parcels],
        offsets=list(range(len(parcels))),
        keys=[parcel.key for parcel in parcels],
        values=[parcel.value for parcel in parcels],
        headers=[[*parcel.headers, parcel.command.header] for parcel in parcels],
        timestamps=[now] * len(parcels),
        stamped=np.zeros(len(parcels), dtype=bool),
        time=now,
    )
