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
from headrace.pipelines.join.inbound import Inbound
from headrace.pipelines.join.index import Index
from headrace.pipelines.join.outbound import Outbound
from headrace.pipelines.join.parcels import LEFT, RIGHT
from headrace.pipelines.join.shelf import Shelf
from headrace.pipelines.join.sides import Source
from headrace.pipelines.join.standing import Standing
from headrace.pipelines.state.overlay import Overlay
from headrace.schemas.avro import AvroSchema
from headrace.schemas.transcoding import Transcoder

Lookup = Callable[[int | UUID], AvroSchema]

#: Once a transaction holds this many matches, the other slots wait for the next.
_ENOUGH_MATCHES = 100_000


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
        for slot, positions in self._parcels_by_slot(batch).items():
            if len(result.outputs[topics.matches]) >= _ENOUGH_MATCHES:
                deferred += positions
                continue
            standing = standings[slot]
            shelf = self._shelf(states[slot], standing, indexes.get(slot))
            matches, unfinished = self._inbound.receive(batch, positions, standing, shelf)
            for side, time in enumerate(self.clocks.needed_from(standing)):
                shelf.drop(side, time, batch.time)
            indexes[slot] = standing.token, shelf.index
            deferred += unfinished
            result.outputs[topics.matches] += matches
            result.tallies[slot].counts["matches"] += len(matches)
        self._indexes = {slot: cached for slot, cached in indexes.items() if slot in states}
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

    def _shelf(self, state: Overlay, standing: Standing, cached: tuple[int, Index] | None) -> Shelf:
        if cached and cached[0] == standing.token:
            return Shelf(state, standing, cached[1])
        shape = self._shape
        shelf = Shelf(
            state, standing, Index(shape.radius, shape.within, one_stream=shape.left == shape.right)
        )
        shelf.load()
        return shelf


def _source(stream: Stream, gate: Manifest, sides: tuple[int, ...], lookup: Lookup) -> Source:
    decoder = stream.decoder(gate.schema_id, lookup, raw=False)
    transcoder = Transcoder(stream.schema, gate.schema_id, lookup)
    return Source(gate.topics.validated, gate.partitions, sides, stream, decoder, transcoder)
