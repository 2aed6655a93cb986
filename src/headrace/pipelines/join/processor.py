"""A join's whole pipeline.

A join as a plan for the loop: its stages, and the little I/O that they need.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from uuid import UUID

from headrace.catalog.catalog import Catalog
from headrace.catalog.join_manifest import JoinManifest, as_first_applied
from headrace.catalog.manifest import Manifest
from headrace.catalog.retention import RetentionSchedule
from headrace.config.units import milliseconds
from headrace.contracts.join import Join
from headrace.contracts.stream import Stream
from headrace.kafka.cluster import applied_topics
from headrace.kafka.records import OWN_TOPIC_MESSAGE_BYTES
from headrace.pipelines.join.index import POINT_BYTES, GeoGrid, ProximityIndex
from headrace.pipelines.join.points import LEFT, RIGHT, JoinSource
from headrace.pipelines.join.repartition import JoinRepartitioner
from headrace.pipelines.join.stream_time import JoinSlotState, StreamTime
from headrace.pipelines.join.window_store import JoinMatcher, JoinWindowStore, matches_bytes, needed_since
from headrace.pipelines.processor.api import CannotProcessAhead, ProcessorResult
from headrace.pipelines.processor.batch import MemoryFootprint, RecordBatch
from headrace.pipelines.processor.topology import Topology, gate_topology
from headrace.pipelines.state.changes import StateTransaction
from headrace.schemas.format import RecordSchema
from headrace.schemas.records import Transcoder
from headrace.schemas.registry import Registry

Lookup = Callable[[int | UUID], RecordSchema]


class ProximityJoin:
    def __init__(
        self, join: Join, manifest: JoinManifest, gates: Mapping[str, Manifest], lookup: Lookup
    ) -> None:
        """`gates` holds the manifests of the two streams, by name."""
        (left, right), shape = join.sides, manifest.shape
        sides = (
            {left.name: (LEFT, RIGHT)}
            if left.name == right.name
            else {left.name: (LEFT,), right.name: (RIGHT,)}
        )
        sources = [_source(join.sides[own[0]], gates[name], own, lookup) for name, own in sides.items()]
        self.clocks = StreamTime(
            sources, shape.partitions, shape.within, milliseconds(join.pipeline.join.grace)
        )
        self._topics, self._shape = manifest.topics, shape
        self._outbound = JoinRepartitioner(manifest.topics, GeoGrid.for_radius(shape.radius), self.clocks)
        self._inbound = JoinMatcher(manifest.schema_id, (sources[0].transcoder, sources[-1].transcoder))
        self._indexes: dict[int, tuple[int, ProximityIndex]] = {}

    def process(self, batch: RecordBatch, states: Mapping[int, StateTransaction]) -> ProcessorResult:
        topics = self._topics
        result = ProcessorResult({topics.matches: [], topics.late: [], topics.inbox: []})
        standings = {slot: JoinSlotState.read(state) for slot, state in states.items()}
        self.clocks.note(batch)
        self._outbound.send(batch, standings, result)
        # Until it is put back under its new token, an index that may be half changed is nobody's.
        indexes, self._indexes, deferred = self._indexes, {}, []
        # A join does not work ahead, so its matches and indexes have the memory of a second batch.
        memory, resident = batch.memory * 3 // 4, batch.memory // 4 // POINT_BYTES // max(1, len(states))
        for slot, positions in self._parcels_by_slot(batch).items():
            if memory < batch.memory // 4:  # The other slots wait for the next transaction.
                deferred += positions
                continue
            standing = standings[slot]
            shelf = self._shelf(states[slot], standing, indexes.get(slot), resident)
            matches, unfinished = self._inbound.receive(batch, positions, standing, shelf, memory)
            memory -= matches_bytes(matches)
            for side, time in enumerate(self.clocks.needed_from(standing)):
                shelf.drop(side, time, batch.time)
            indexes[slot] = standing.token, shelf.index
            deferred += unfinished
            result.outputs[topics.matches] += matches
            result.tallies[slot].counts["matches"] += len(matches)
        self._indexes = {slot: cached for slot, cached in indexes.items() if slot in states}
        for _, index in self._indexes.values():
            index.evict(resident)
        for slot, standing in standings.items():
            counted = JoinSlotState.read(states[slot])
            if held := standing.held - counted.held:
                result.tallies[slot].counts["held"] += held
            standing.write(states[slot], batch.time)
        result.deferred, result.paused = sorted(deferred), self.clocks.ahead(standings)
        return result

    def _parcels_by_slot(self, batch: RecordBatch) -> dict[int, list[int]]:
        parcels = defaultdict(list)
        for position, topic in enumerate(batch.topics):
            if topic == self._topics.inbox:
                parcels[batch.partitions[position]].append(position)
        return parcels

    def _shelf(
        self,
        state: StateTransaction,
        standing: JoinSlotState,
        cached: tuple[int, ProximityIndex] | None,
        resident: int,
    ) -> JoinWindowStore:
        if cached and cached[0] == standing.token:
            return JoinWindowStore(state, standing, cached[1])
        shape = self._shape
        shelf = JoinWindowStore(
            state, standing, ProximityIndex(shape.radius, shape.within, one_stream=shape.left == shape.right)
        )
        shelf.load(resident)
        return shelf


def _source(stream: Stream, gate: Manifest, sides: tuple[int, ...], lookup: Lookup) -> JoinSource:
    decoder = stream.decoder(gate.schema_id, lookup, raw=False)
    transcoder = Transcoder(stream.schema, gate.schema_id, lookup)
    return JoinSource(gate.topics.validated, gate.partitions, sides, stream, decoder, transcoder)


class JoinProcessor:
    def __init__(self, join: Join, catalog: Catalog, registry: Registry) -> None:
        self._name, self._catalog = join.name, catalog
        gates = {stream.name: catalog.applied_manifest(stream) for stream in join.sides}
        manifest = catalog.get_join(join.name)
        join = as_first_applied(
            join, manifest, lambda side, major: gates[side.name].of(side.at(major)).topics.validated
        )
        self._sides = join.sides
        manifest.require_applied(join)
        self._footprint = MemoryFootprint(*(side.schema for side in join.sides))
        lookup = self._footprint.watching(registry.schema)
        self._joiner = ProximityJoin(
            join, manifest, {one.name: gates[one.name].of(one) for one in join.sides}, lookup
        )
        self._feeders: dict[str, Topology] = {}
        self._expiry = RetentionSchedule(catalog)

    def topology(self) -> Topology:
        cluster, clocks = self._catalog.cluster, self._joiner.clocks
        manifest = self._catalog.get_join(self._name)
        names = *manifest.topics.internal, *manifest.sources
        inbox, journal, ledger, *sources = applied_topics(cluster, manifest.topic_ids, *names)
        sizes = {source.topic: source.size for source in clocks.sources}
        gates = [self._catalog.version_manifest(side) for side in self._sides]
        # Its outputs hold records of both sides, so the shorter retention counts.
        retention = min((gate.retention_ms for gate in gates if gate.retention_ms), default=None)
        self._expiry.run_if_due(dict.fromkeys((manifest.topics.matches, manifest.topics.late), retention))
        self._feeders = {gate.topics.validated: gate_topology(cluster, gate, 0) for gate in gates}
        return Topology(
            group=manifest.group,
            sources=tuple(topic._replace(size=sizes[topic.name]) for topic in sources),
            inbox=inbox._replace(size=manifest.partitions),
            journal=journal,
            ledger=ledger,
            moves=manifest.moves,
            lifetime_ms=clocks.within + clocks.grace,
            largest_bytes=OWN_TOPIC_MESSAGE_BYTES,
            smallest_bytes=OWN_TOPIC_MESSAGE_BYTES,
            feeders=tuple(self._feeders.values()),
            footprint=self._footprint,
        )

    def process(self, batch: RecordBatch, states: Mapping[int, StateTransaction]) -> ProcessorResult:
        if batch.ahead:
            raise CannotProcessAhead  # Its clocks and indexes in memory follow one batch at a time.
        self._look_for_shuffling(set(batch.topics))
        return self._joiner.process(batch, states)

    def settle(self, time_ms: int) -> None:
        self._joiner.clocks.settle(time_ms)

    def needed_since(self, state: StateTransaction) -> int:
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
