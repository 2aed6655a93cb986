"""A join as a plan for the loop: its stages, and the little I/O that they need."""

from collections.abc import Mapping

from headrace.client.catalog import Catalog
from headrace.client.join_sides import as_first_applied
from headrace.client.retention import Expiry
from headrace.client.sizes import LARGEST_BYTES
from headrace.contracts.join import Join
from headrace.pipelines.engine.batch import Batch
from headrace.pipelines.engine.footprint import Footprint
from headrace.pipelines.engine.plan import Result, TooSoon, Wiring
from headrace.pipelines.join.shelf import needed_since
from headrace.pipelines.join.stages import Joiner
from headrace.pipelines.state.overlay import Overlay
from headrace.pipelines.wirings import applied_topics, gate_wiring
from headrace.schemas.registry import Registry


class JoinPlan:
    def __init__(self, join: Join, catalog: Catalog, registry: Registry) -> None:
        self._name, self._catalog = join.name, catalog
        gates = {stream.name: catalog.matching(stream) for stream in join.sides}
        manifest = catalog.get_join(join.name)
        join = as_first_applied(
            join, manifest, lambda side, major: gates[side.name].of(side.at(major)).topics.validated
        )
        self._sides = join.sides
        manifest.require_applied(join)
        self._footprint = Footprint(*(side.schema for side in join.sides))
        lookup = self._footprint.watching(registry.schema)
        self._joiner = Joiner(
            join, manifest, {one.name: gates[one.name].of(one) for one in join.sides}, lookup
        )
        self._feeders: dict[str, Wiring] = {}
        self._expiry = Expiry(catalog)

    def wiring(self) -> Wiring:
        cluster, clocks = self._catalog.cluster, self._joiner.clocks
        manifest = self._catalog.get_join(self._name)
        names = *manifest.topics.internal, *manifest.sources
        inbox, journal, ledger, *sources = applied_topics(cluster, manifest.topic_ids, *names)
        sizes = {source.topic: source.size for source in clocks.sources}
        gates = [self._catalog.reading(side) for side in self._sides]
        # Its outputs hold records of both sides, so the shorter retention counts.
        retention = min((gate.retention_ms for gate in gates if gate.retention_ms), default=None)
        self._expiry.run_if_due(dict.fromkeys((manifest.topics.matches, manifest.topics.late), retention))
        self._feeders = {gate.topics.validated: gate_wiring(cluster, gate, 0) for gate in gates}
        return Wiring(
            group=manifest.group,
            sources=tuple(topic._replace(size=sizes[topic.name]) for topic in sources),
            inbox=inbox._replace(size=manifest.partitions),
            journal=journal,
            ledger=ledger,
            moves=manifest.moves,
            lifetime_ms=clocks.within + clocks.grace,
            largest_bytes=LARGEST_BYTES,
            smallest_bytes=LARGEST_BYTES,
            feeders=tuple(self._feeders.values()),
            footprint=self._footprint,
        )

    def process(self, batch: Batch, states: Mapping[int, Overlay]) -> Result:
        if batch.ahead:
            raise TooSoon  # Its clocks and indexes in memory follow one batch at a time.
        self._look_for_shuffling(set(batch.topics))
        return self._joiner.process(batch, states)

    def settle(self, time_ms: int) -> None:
        self._joiner.clocks.settle(time_ms)

    def needed_since(self, state: Overlay) -> int:
        return needed_since(state)

    def _look_for_shuffling(self, topics: set[str]) -> None:
        """A gate keeps the order of arrival while it has one raw partition a slot, and an unused inbox.

        Asked after a batch was read, since the gate writes what overtakes along with what it forwards.
        """
        shuffled = self._joiner.clocks.shuffled
        for topic in (topics & self._feeders.keys()) - shuffled:
            gate = self._feeders[topic]
            if len(gate.source_partitions) > gate.slots or any(
                self._catalog.cluster.ends(gate.inbox.partitions).values()
            ):
                shuffled.add(topic)
