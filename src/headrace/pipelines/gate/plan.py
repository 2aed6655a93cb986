"""The gate as a plan for the loop: its stages, and the little I/O that they need."""

from collections.abc import Mapping
from dataclasses import replace
from uuid import UUID

from headrace.client.catalog import Catalog
from headrace.cluster import Topic
from headrace.contracts.stream import Stream
from headrace.durations import milliseconds
from headrace.errors import Unreachable
from headrace.pipelines.engine.batch import Batch
from headrace.pipelines.engine.plan import Result, Wiring
from headrace.pipelines.gate.stages import Gate
from headrace.pipelines.state.overlay import Overlay
from headrace.schemas.registry import Registry


class GatePlan:
    def __init__(self, stream: Stream, catalog: Catalog, registry: Registry) -> None:
        manifest = catalog.matching(stream)
        self._catalog, self._registry = catalog, registry
        self._gate = Gate(stream, manifest, stream.decoder(manifest.schema_id, registry.schema))
        self._shared: set[int | UUID] = {manifest.schema_id}

    def wiring(self) -> Wiring:
        stream = self._gate.stream
        manifest = self._catalog.get(stream.name)
        self._gate = replace(self._gate, manifest=manifest)
        topics, limits = manifest.topics, manifest.limits
        raw, inbox, journal, ledger = self._topics(topics.raw, topics.inbox, topics.journal, topics.ledger)
        sizes = limits.validated_bytes, limits.inbox_bytes, limits.quarantine_bytes
        return Wiring(
            group=manifest.group,
            sources=(raw,),
            inbox=inbox._replace(size=manifest.partitions),
            journal=journal,
            ledger=ledger,
            moves=manifest.moves,
            lifetime_ms=milliseconds(stream.pipeline.dedupe.window),
            largest_bytes=max(sizes),
            smallest_bytes=min(sizes),
        )

    def process(self, batch: Batch, states: Mapping[int, Overlay]) -> Result:
        result, decoded = self._gate.judge(batch, states)
        self._share(decoded.writers)
        return result

    def _topics(self, *names: str) -> list[Topic]:
        found, ids = self._catalog.cluster.topics(names), self._gate.manifest.topic_ids
        for name in names:
            if name not in found:
                raise Unreachable(f"the topic {name} is missing; `headrace apply` makes it anew, empty")
            if found[name].id != ids[name]:
                raise Unreachable(
                    f"the topic {name} was deleted and made again; run `headrace apply` to take it on"
                )
        return [found[name] for name in names]

    def _share(self, writers: frozenset[int | UUID]) -> None:
        """Stock consumers look a record's schema up under the subject of the topic that they read."""
        subject = f"{self._gate.manifest.topics.validated}-value"
        if subject in self._gate.manifest.own_subjects:
            for writer in writers - self._shared:
                self._registry.adopt(subject, writer)
                self._shared.add(writer)
