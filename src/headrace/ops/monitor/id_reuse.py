"""A built-in check for ids accepted under two home keys. The gate keeps state by home key, so it cannot."""

import threading
from collections.abc import Mapping
from contextlib import closing
from itertools import count

import polars as pl
from confluent_kafka import Message
from msgspec.structs import replace

from headrace.catalog.catalog import Catalog
from headrace.catalog.inferred_home import home_of
from headrace.catalog.validated import ValidatedTopic
from headrace.config.units import milliseconds
from headrace.contracts.home_key import HomeKeyExtractor, key_of
from headrace.contracts.key_formats import fields_of
from headrace.contracts.rules.objectives import HOUR_MS
from headrace.contracts.stream import Stream
from headrace.kafka.records import Partition, message_batches, offset_of, partition_of
from headrace.kafka.scanner import Scanner
from headrace.ops.monitor.evidence import Measurement
from headrace.ops.monitor.sample_objectives import BATCH_LIMITS
from headrace.ops.monitor.state import IdReuseState
from headrace.pipelines.processor.budget import release_freed
from headrace.schemas.decoder import DecodedBatch
from headrace.schemas.registry import Registry

#: For all streams of one monitor together, at 20 bytes each.
MAX_IDS = 1_000_000
#: What one round reads of one stream, so that the monitor leaves the CPU to the gate.
_ROUND_RECORDS, _ROUND_BYTES = 50_000, 32 * 2**20
#: While the gate writes more than a round can read, it needs the CPU, so rounds read only this often.
_BUSY_PAUSE_MS = 30_000
#: Streams take turns, so that the process holds the records of only one at a time.
_READING = threading.Lock()
#: Rechunking the frame of hashes copies it, so that is done only beyond this many chunks.
_MAX_CHUNKS = 200
_SEEN_COLUMNS = pl.Schema({"id": pl.UInt64(), "home": pl.UInt32(), "time": pl.Int64()})


def can_reuse_ids(stream: Stream) -> bool:
    """False where the id decides the home key, or where an id may come again with other values."""
    if stream.members:
        return any(map(can_reuse_ids, stream.members))
    contract, pipeline = stream.contract, stream.pipeline
    by_id = bool(stream.home) and set(stream.home) <= set(contract.primary_key)
    by_id |= pipeline.tombstones == "pass" or pipeline.is_table
    return bool(contract.primary_key) and not by_id and pipeline.dedupe.updates != "accept"


def _id_hashes(own: Stream, decoded: DecodedBatch, seed: int) -> pl.Series:
    """Null for a row with no id. Each record type has a seed of its own, as it has ids of its own."""
    if not can_reuse_ids(own):
        return pl.repeat(None, len(decoded.rows), dtype=pl.UInt64, eager=True)
    paths = [*own.contract.primary_key, *filter(None, [own.pipeline.dedupe.version])]
    ids = key_of(decoded.columns(paths), paths)
    return ids.hash(seed).set(ids.is_null(), None)


class IdReuseCheck:
    """Follows the validated topic, and holds hashes of its newest `capacity` ids in memory only."""

    def __init__(self, stream: Stream, catalog: Catalog, capacity: int, stored: IdReuseState) -> None:
        #: The caller stores it. A check that starts from it reports no record a second time.
        self.state = stored
        #: Whether the last round left records to read.
        self.behind = False
        self._stream, self._catalog, self._capacity = stream, catalog, capacity
        self._window = milliseconds(stream.pipeline.dedupe.window)
        self._registry = Registry(catalog.cluster.env.registry)
        self._seen = pl.DataFrame(schema=_SEEN_COLUMNS)
        self._home: HomeKeyExtractor | None = None
        self._positions: dict[Partition, int] = {}
        self._read_to: Mapping[Partition, int] = {}
        self._written = self._read_at = 0

    def evaluate(self, now: int) -> Measurement | None:
        """Reads what is new. None if the gate itself finds every reuse. After Unreachable, call it again."""
        validated = ValidatedTopic(self._stream, self._catalog, self._registry)
        self.behind, home, topic = False, home_of(self._catalog, validated.manifest), validated.topic
        made_from, keys = {*fields_of(home.key_format), *home.fields}, home.primary_by_type.values()
        if home.overrules_keys and all(made_from <= set(key) for key in keys or [home.primary_key] if key):
            return None  # The gate has inferred that Kafka keys are made from the primary key alone.
        if topic.id != self.state.topic_id:
            self._home, self.state = None, replace(self.state, topic_id=topic.id, checked={}, newest=0)
        if home != self._home:  # The hashes are those of other home keys, so start again.
            self._home, self._seen, self._positions, self._read_to = home, self._seen.clear(), {}, {}
        if now - self.state.found_at > HOUR_MS:
            self.state = replace(self.state, found=0)
        ends, before = validated.cluster.ends(topic.partitions), self._written
        self._written = sum(ends.values())
        if self._written - before > _ROUND_RECORDS and now - self._read_at < _BUSY_PAUSE_MS:
            self.behind = True
        elif ends != self._read_to:
            with _READING:
                self._read(validated, self._unread(ends), home, now)
                release_freed()
            self._read_to, self._read_at = {} if self.behind else ends, now
        return self._measurement(topic.name)

    def _unread(self, ends: Mapping[Partition, int]) -> dict[Partition, range]:
        """At most `capacity` offsets. At first it goes back one dedupe window to refill the hashes."""
        cluster, positions, checked = self._catalog.cluster, self._positions, self.state.checked
        if not positions:
            back = cluster.offsets_at(list(ends), max(0, self.state.newest - self._window))
            positions = {p: min(offset, checked.get(p.number, 0)) for p, offset in back.items()}
        starts = cluster.starts(ends)
        spans = {p: range(max(start, positions.get(p, 0)), ends[p]) for p, start in starts.items()}
        if (backlog := sum(map(len, spans.values()))) > self._capacity:
            # A running monitor skips further, or it would be too far behind again in its next round.
            share = self._capacity / backlog / (4 if self._positions else 1)
            spans = {p: span[len(span) - int(len(span) * share) :] for p, span in spans.items()}
            gaps = (span.start - max(starts[p], checked.get(p.number, 0)) for p, span in spans.items())
            self.state = replace(self.state, skipped=self.state.skipped + sum(gap for gap in gaps if gap > 0))
        return spans

    def _read(
        self, topic: ValidatedTopic, spans: Mapping[Partition, range], home: HomeKeyExtractor, now: int
    ) -> None:
        frames, records, size = [], 0, 0
        positions = {partition: span.start for partition, span in spans.items()}
        with closing(Scanner(topic.cluster.env)) as scanner:
            for batch in message_batches(scanner.read(spans, wait=False), *BATCH_LIMITS):
                frames.append(self._hashed(batch, topic.decode(batch), home, now))
                last = dict(zip(map(Message.partition, batch), batch, strict=True))
                positions |= {partition_of(one): offset_of(one) + 1 for one in last.values()}
                records, size = records + len(batch), size + sum(map(len, batch))
                if records >= _ROUND_RECORDS or size >= _ROUND_BYTES:
                    self.behind = True
                    break
        if frames:
            self._compare(pl.concat(frames), now)
        checked = {p.number: max(at, self.state.checked.get(p.number, 0)) for p, at in positions.items()}
        self._positions, self.state = positions, replace(self.state, checked=checked)

    def _hashed(
        self, batch: list[Message], decoded: DecodedBatch, home: HomeKeyExtractor, now: int
    ) -> pl.DataFrame:
        """A row for each record that has an id. As in the gate, a timestamp in the future counts as now."""
        ids = decoded.by_row(list(map(_id_hashes, self._stream.types, decoded.types, count())))
        homes = home.keys(decoded, list(map(Message.key, batch)))
        columns = {
            "home": pl.Series(homes, dtype=pl.Binary).hash().cast(pl.UInt32, wrap_numerical=True),
            "time": pl.Series([one.timestamp()[1] for one in batch], dtype=pl.Int64).clip(upper_bound=now),
            "partition": list(map(Message.partition, batch)),
            "offset": list(map(Message.offset, batch)),
        }
        return pl.DataFrame(columns)[decoded.rows].with_columns(id=ids).drop_nulls("id")

    def _compare(self, new: pl.DataFrame, now: int) -> None:
        """In order of time, a record is a reuse if the one before it has its id and another home key."""
        checked = pl.col("partition").replace_strict(self.state.checked, default=0, return_dtype=pl.Int64)
        place = pl.when(pl.col("offset") >= checked).then(pl.format("{}:{}", "partition", "offset"))
        earlier = self._seen.filter(pl.col("id").is_in(new["id"].implode()))
        id, home, time, unchecked = map(pl.col, ("id", "home", "time", "place"))
        places = (
            pl.concat([earlier, new.select(*_SEEN_COLUMNS, place=place)], how="diagonal")
            .filter(id.is_duplicated())
            .sort(id, time, maintain_order=True)
            .with_columns(pl.coalesce(unchecked, unchecked.shift()))
            .filter(id == id.shift(), home != home.shift(), time.diff() <= self._window)
            .sort(time)["place"]
            .drop_nulls()
        )
        self._seen = pl.concat([self._seen, new.select(*_SEEN_COLUMNS)]).tail(self._capacity)
        if self._seen.n_chunks() > _MAX_CHUNKS:
            self._seen = self._seen.rechunk()
        state = replace(self.state, newest=max(self.state.newest, new.select(time.max()).item() or 0))
        if len(places):
            state = replace(state, found=state.found + len(places), found_at=now, place=places[-1])
        self.state = state

    def _measurement(self, topic: str) -> Measurement:
        state, name = self.state, self._stream.name
        if not state.found:
            skipped = f"; {state.skipped:,} offsets were skipped to keep up" if state.skipped else ""
            summary = f"no id has two home keys in the {len(self._seen):,} records last read{skipped}"
        else:
            summary = (
                "a primary key came again under another home key, where the gate cannot refuse it "
                f"({state.found:,} found, the latest at {topic}:{state.place}). Have producers send "
                f"each id with one home key only, or move {name} to a new stream with `home: primaryKey`"
            )
        return Measurement(not state.found, state.found, summary)
