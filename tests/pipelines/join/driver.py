"""A join's stages with no broker, and the brute force that they must equal."""

import io
import math
from collections import Counter, defaultdict, deque
from types import MappingProxyType

import fastavro
import numpy as np

from headrace.catalog.join_manifest import JoinManifest, JoinShape, JoinTopics
from headrace.catalog.manifest import Manifest, StreamKeys, StreamTopics
from headrace.contracts.workspace import Workspace
from headrace.kafka.records import Partition
from headrace.pipelines.join.processor import ProximityJoin
from headrace.pipelines.processor.batch import RecordBatch
from headrace.pipelines.state.changes import StateTransaction
from tests.events import SCHEMA, avro, write_stream

NOW = 1_800_000_000_000
PLACED = {
    **SCHEMA,
    "fields": [
        *SCHEMA["fields"],
        {"name": "time", "type": ["null", {"type": "long", "logicalType": "timestamp-millis"}]},
    ],
}
PIPELINE = "geohash: {lat: lat, lon: lon}\neventTime: time"


def write_join(root, radius="500m", within="2m", grace="10m", right="drivers", partitions=4):
    for name in "orders", "drivers":
        write_stream(root, name, PIPELINE, schema=PLACED)
    near = f"left: orders, right: {right}, radius: {radius}, within: {within}, grace: {grace}"
    (root / "pipelines/near.yaml").write_text(f"join: {{{near}}}\npartitions: {partitions}\n")


def spot(id, time=0, lat=52.5, lon=13.4, **fields):
    return {"id": str(id), "amount": 1, "time": time, "lat": lat, "lon": lon, **fields}


def metres(a, b):
    """By the angle between unit vectors, which shares no formula with the join."""
    u, v = (
        np.array([math.cos(lat) * math.cos(lon), math.cos(lat) * math.sin(lon), math.sin(lat)])
        for lat, lon in ((math.radians(one["lat"]), math.radians(one["lon"])) for one in (a, b))
    )
    return 2 * math.atan2(math.dist(u, v), math.hypot(*(u + v))) * 6_371_008.8


def brute_force(lefts, rights, radius, within):
    """Every pair, as ids; vectorised over the right side so that files of thousands are quick."""
    lat, lon = (np.radians([one[name] for one in rights]) for name in ("lat", "lon"))
    vectors = np.column_stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])
    times, pairs = np.array([one["time"] for one in rights]), []
    for left in lefts:
        a, b = math.radians(left["lat"]), math.radians(left["lon"])
        chords = np.linalg.norm(
            vectors - [math.cos(a) * math.cos(b), math.cos(a) * math.sin(b), math.sin(a)], axis=1
        )
        near = (chords <= 2 * math.sin(radius / 6_371_008.8 / 2)) & (np.abs(times - left["time"]) <= within)
        pairs += [(left["id"], rights[at]["id"]) for at in np.flatnonzero(near)]
    return sorted(pairs)


class JoinDriver:
    #: Those of each value that has any.
    headers = MappingProxyType({})

    def __init__(self, root, **options):
        write_join(root, **options)
        self.join = Workspace(root).join("near")
        self.schemas = {1: self.join.sides[0].schema}
        self.clear()

    def clear(self, **shape):
        shape = JoinShape(
            **{
                **{name: getattr(JoinShape.of(self.join), name) for name in JoinShape.__struct_fields__},
                **shape,
            }
        )
        self.manifest = JoinManifest(
            join="near",
            shape=shape,
            topics=JoinTopics(**{role: role for role in JoinTopics.__struct_fields__}),
            sources=(),
        )
        self.queues, self.offsets = defaultdict(deque), Counter()
        self.state = {slot: {} for slot in range(shape.partitions)}
        self.outputs, self.counts, self.paused, self.now = defaultdict(list), Counter(), frozenset(), NOW
        self.restart()

    def gate(self, side):
        topics = StreamTopics(**dict.fromkeys(StreamTopics.__struct_fields__, side.name))
        return Manifest(stream=side.name, partitions=4, topics=topics, keys=StreamKeys.of(side), schema_id=1)

    def restart(self, in_order=True):
        gates = {side.name: self.gate(side) for side in self.join.sides}
        self.stages = ProximityJoin(self.join, self.manifest, gates, self.schemas.__getitem__)
        self.stages.time.unordered = set() if in_order else set(gates)

    def send(self, topic, records, partition=lambda n: n % 4, at=NOW):
        for number, record in enumerate(records):
            value = avro(record, 1, PLACED) if isinstance(record, dict) else record
            self._append(
                topic, partition if isinstance(partition, int) else partition(number), b"key", value, at
            )
        return self

    @property
    def waiting(self):
        return sorted(queue for queue, records in self.queues.items() if records and queue not in self.paused)

    def step(self, queues, most=10**9, commit=True):
        taken = [(*queue, *record) for queue in queues for record in list(self.queues[queue])[:most]]
        topics, partitions, offsets, keys, values, stamps = ([row[n] for row in taken] for n in range(6))
        inputs = [Partition(topic, number) for topic in ("orders", "drivers") for number in range(4)]
        ended = frozenset(p for p in inputs if len(self.queues[p]) <= (most if p in queues else 0))
        self.now += 1_000
        batch = RecordBatch(
            topics,
            partitions,
            offsets,
            keys,
            values,
            [self.headers.get(value) for value in values],
            stamps,
            np.ones(len(taken), bool),
            self.now,
            ended=ended,
        )
        states = {
            slot: StateTransaction(lambda keys, s=s: {k: s[k] for k in keys if k in s})
            for slot, s in self.state.items()
        }
        result = self.stages.process(batch, states)
        if commit:
            self._commit(taken, states, result)

    def drain(self, **options):
        for _ in range(2):
            self.step([])
            while self.waiting:
                self.step(self.waiting, **options)
        return self

    @property
    def matches(self):
        parsed = self.join.schema.parsed
        return [
            fastavro.schemaless_reader(io.BytesIO(output[0][5:]), parsed)
            for output in self.outputs["matches"]
        ]

    @property
    def pairs(self):
        return sorted((match["left"]["id"], match["right"]["id"]) for match in self.matches)

    def _commit(self, taken, states, result):
        for position in set(range(len(taken))) - set(result.deferred):
            self.queues[taken[position][:2]].popleft()
        for slot, transaction in states.items():
            self.state[slot] |= transaction.changes
        for tally in result.tallies.values():
            self.counts.update(tally.counts)
        for topic, outputs in result.outputs.items():
            self.outputs[topic] += outputs
        for value, key, partition, _, _ in result.outputs["inbox"]:
            self._append("inbox", partition, key, value, self.now)
        self.paused = result.paused

    def _append(self, topic, partition, key, value, at):
        self.queues[topic, partition].append((self.offsets[topic, partition], key, value, at))
        self.offsets[topic, partition] += 1
