"""A join's whole pipeline."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from uuid import UUID

from headrace.client.join_manifest import JoinManifest
from headrace.client.manifest import Manifest
from headrace.contracts.join import Join
from headrace.contracts.stream import Stream
from headrace.durations import milliseconds
from headrace.pipelines.engine.batch import Batch
from headrace.pipelines.engine.plan import Result
from headrace.pipelines.join.clocks import Clocks
from headrace.pipelines.join.grid import Grid
from headrace.pipelines.join.inbound import Inbound, matches_bytes
from headrace.pipelines.join.index import POINT_BYTES, Index
from headrace.pipelines.join.outbound import Outbound
from headrace.pipelines.join.parcels import LEFT, RIGHT
from headrace.pipelines.join.shelf import Shelf
from headrace.pipelines.join.sides import Source
from headrace.pipelines.join.standing import Standing
from headrace.pipelines.state.overlay import Overlay
from headrace.schemas.avro import AvroSchema
from headrace.schemas.transcoding import Transcoder

Lookup = Callable[[int | UUID], AvroSchema]


class Joiner:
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
        self.clocks = Clocks(sources, shape.partitions, shape.within, milliseconds(join.pipeline.join.grace))
        self._topics, self._shape = manifest.topics, shape
        self._outbound = Outbound(manifest.topics, Grid.for_radius(shape.radius), self.clocks)
        self._inbound = Inbound(manifest.schema_id, (sources[0].transcoder, sources[-1].transcoder))
        self._indexes: dict[int, tuple[int, Index]] = {}

    def process(self, batch: Batch, states: Mapping[int, Overlay]) -> Result:
        topics = self._topics
        result = Result({topics.matches: [], topics.late: [], topics.inbox: []})
        standings = {slot: Standing.read(state) for slot, state in states.items()}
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
            counted = Standing.read(states[slot])
            if held := standing.held - counted.held:
                result.tallies[slot].counts["held"] += held
            standing.write(states[slot], batch.time)
        result.deferred, result.paused = sorted(deferred), self.clocks.ahead(standings)
        return result

    def _parcels_by_slot(self, batch: Batch) -> dict[int, list[int]]:
        parcels = defaultdict(list)
        for position, topic in enumerate(batch.topics):
            if topic == self._topics.inbox:
                parcels[batch.partitions[position]].append(position)
        return parcels

    def _shelf(
        self, state: Overlay, standing: Standing, cached: tuple[int, Index] | None, resident: int
    ) -> Shelf:
        if cached and cached[0] == standing.token:
            return Shelf(state, standing, cached[1])
        shape = self._shape
        shelf = Shelf(
            state, standing, Index(shape.radius, shape.within, one_stream=shape.left == shape.right)
        )
        shelf.load(resident)
        return shelf


def _source(stream: Stream, gate: Manifest, sides: tuple[int, ...], lookup: Lookup) -> Source:
    decoder = stream.decoder(gate.schema_id, lookup, raw=False)
    transcoder = Transcoder(stream.schema, gate.schema_id, lookup)
    return Source(gate.topics.validated, gate.partitions, sides, stream, decoder, transcoder)
