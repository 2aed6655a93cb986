"""A join as a plan for the loop: its stages, and the little I/O that they need."""

from collections.abc import Mapping

from headrace.client.catalog import Catalog
from headrace.client.sizes import LARGEST_BYTES
from headrace.contracts.join import Join
from headrace.pipelines.engine.batch import Batch
from headrace.pipelines.engine.plan import Result, Wiring
from headrace.pipelines.join.shelf import needed_since
from headrace.pipelines.join.stages import Joiner
from headrace.pipelines.ledger import last_entries
from headrace.pipelines.state.overlay import Overlay
from headrace.pipelines.wirings import applied_topics, gate_wiring
from headrace.schemas.registry import Registry


class JoinPlan:
    def __init__(self, join: Join, catalog: Catalog, registry: Registry) -> None:
        self._name, self._catalog = join.name, catalog
        self._gates = {stream.name: catalog.matching(stream) for stream in join.sides}
        manifest = catalog.get_join(join.name)
        manifest.require_applied(join)
        self._joiner = Joiner(join, manifest, self._gates, registry.schema)
        self._look_at_the_gates()

    def wiring(self) -> Wiring:
        cluster, clocks = self._catalog.cluster, self._joiner.clocks
        manifest = self._catalog.get_join(self._name)
        names = *manifest.topics.internal, *manifest.sources
        inbox, journal, ledger, *sources = applied_topics(cluster, manifest.topic_ids, *names)
        sizes = {source.topic: source.size for source in clocks.sources}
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
            feeders=tuple(gate_wiring(cluster, self._catalog.get(name), 0) for name in self._gates),
        )

    def process(self, batch: Batch, states: Mapping[int, Overlay]) -> Result:
        return self._joiner.process(batch, states)

    def settle(self, time_ms: int) -> None:
        self._joiner.clocks.settled = time_ms
        self._look_at_the_gates()

    def needed_since(self, state: Overlay) -> int:
        return needed_since(state)

    def _look_at_the_gates(self) -> None:
        """A gate keeps the order of arrival if it has one raw partition a slot and never uses its inbox."""
        cluster, in_order = self._catalog.cluster, set()
        for gate in self._gates.values():
            entries = last_entries(cluster, cluster.topic(gate.topics.ledger).partitions, wait=False).values()
            counts = [entry.totals.counts for entry in entries]
            direct = not any(one.get("forwarded") for one in counts)
            if direct and any(counts) and cluster.topic(gate.topics.raw).size <= gate.partitions:
                in_order.add(gate.topics.validated)
        self._joiner.clocks.in_order = in_order
