"""Finds ids that were accepted under two home keys. The gate keeps state by home key, so it cannot."""

import threading
from collections.abc import Mapping
from contextlib import closing

import polars as pl
from confluent_kafka import Message
from msgspec.structs import replace

from headrace.catalog.catalog import Catalog
from headrace.catalog.inferred_home import home_of
from headrace.config.units import milliseconds
from headrace.contracts.home_key import HomeKeyExtractor, key_of
from headrace.contracts.key_formats import fields_of
from headrace.contracts.rules.objectives import HOUR_MS
from headrace.contracts.stream import Stream
from headrace.kafka.cluster import Topic
from headrace.kafka.headers import read_headers
from headrace.kafka.records import Partition, offset_of, partition_of
from headrace.kafka.scanner import Scanner
from headrace.ops.monitor.evidence import Measurement
from headrace.ops.monitor.sample_objectives import chunks
from headrace.ops.monitor.state import IdReuseState
from headrace.schemas.decoder import Decoder
from headrace.schemas.registry import Registry

#: For all streams of one monitor together, at 20 bytes each.
MOST_IDS = 1_000_000
#: What one round reads of one stream, so that the monitor leaves the processor to the gate.
_ROUND_RECORDS, _ROUND_BYTES = 50_000, 32 * 2**20
#: While the gate writes more than a round can read, it needs the processor, and rounds read this seldom.
_BUSY_PAUSE_MS = 30_000
#: Streams take turns, so that the process holds the records of only one.
_READING = threading.Lock()
#: Joining the chunks of the hashes copies them all, so it is done seldom.
_MOST_CHUNKS = 200
_KEPT = pl.Schema({"id": pl.UInt64(), "home": pl.UInt32(), "time": pl.Int64()})


def can_reuse_ids(stream: Stream) -> bool:
    """False where the id decides the home key, or where an id may come again with other values."""
    contract, pipeline = stream.contract, stream.pipeline
    by_id = bool(stream.home) and set(stream.home) <= set(contract.primary_key)
    by_id |= pipeline.tombstones == "pass"
    return bool(contract.primary_key) and not by_id and pipeline.dedupe.updates != "accept"


def _goes_by_id(home: HomeKeyExtractor) -> bool:
    """Whether the gate has found that the Kafka keys are made from the primary key alone."""
    return home.overrules_keys and {*fields_of(home.key_format), *home.fields} <= set(home.primary_key)


class IdReuseCheck:
    """Follows the validated topic, and holds hashes of its newest `capacity` ids in memory only."""

    def __init__(self, stream: Stream, catalog: Catalog, capacity: int, stored: IdReuseState) -> None:
        #: To be stored. A monitor that starts from it reports no record a second time.
        self.state = stored
        #: Whether the last round left records to read.
        self.behind = False
        self._stream, self._catalog, self._capacity = stream, catalog, capacity
        self._window = milliseconds(stream.pipeline.dedupe.window)
        self._registry = Registry(catalog.cluster.env.registry)
        self._seen = pl.DataFrame(schema=_KEPT)
        self._home: HomeKeyExtractor | None = None
        self._positions: dict[Partition, int] = {}
        self._read_to: Mapping[Partition, int] = {}
        self._written = self._read_at = 0

    def judge(self, now: int) -> Measurement | None:
        """Reads what is new; None if no reuse can pass. After Unreachable, call it again."""
        cluster, manifest = self._catalog.cluster, self._catalog.version_manifest(self._stream)
        self.behind, home = False, home_of(self._catalog, manifest)
        if _goes_by_id(home):
            return None
        topic = cluster.topic(manifest.topics.validated)
        if topic.id != self.state.topic_id:
            self.state = replace(self.state, topic_id=topic.id, checked={}, newest=0)
            self._home = None
        if home != self._home:  # The hashes are those of other home keys, so start again.
            self._home, self._seen, self._positions, self._read_to = home, self._seen.clear(), {}, {}
        if now - self.state.found_at > HOUR_MS:
            self.state = replace(self.state, found=0)
        ends, before = cluster.ends(topic.partitions), self._written
        self._written = sum(ends.values())
        if self._written - before > _ROUND_RECORDS and now - self._read_at < _BUSY_PAUSE_MS:
            self.behind = True
        elif ends != self._read_to:
            with _READING:
                decoder = self._stream.decoder(manifest.schema_id, self._registry.schema, raw=False)
                self._read(self._unread(topic, ends), decoder, home, now)
            self._read_to, self._read_at = {} if self.behind else ends, now
        return self._reading(topic)

    def _unread(self, topic: Topic, ends: Mapping[Partition, int]) -> dict[Partition, range]:
        """After a start, also the dedupe window before what was last checked. At most `capacity` offsets."""
        cluster, places = self._catalog.cluster, self._positions
        if not places:
            back = cluster.offsets_at(topic.partitions, max(0, self.state.newest - self._window))
            places = {p: min(offset, self.state.checked.get(p.number, 0)) for p, offset in back.items()}
        starts = cluster.starts(topic.partitions)
        spans = {p: range(max(start, places.get(p, 0)), ends[p]) for p, start in starts.items()}
        if (backlog := sum(map(len, spans.values()))) > self._capacity:
            # A running monitor skips further, or it would be too far behind again in its next round.
            share = self._capacity / backlog / (4 if self._positions else 1)
            spans = {p: span[len(span) - int(len(span) * share) :] for p, span in spans.items()}
            self.state = replace(self.state, skipped=self.state.skipped + self._unchecked(spans, starts))
        return spans

    def _unchecked(self, spans: Mapping[Partition, range], starts: Mapping[Partition, int]) -> int:
        checked = self.state.checked
        return sum(max(0, s.start - max(starts[p], checked.get(p.number, 0))) for p, s in spans.items())

    def _read(
        self, spans: Mapping[Partition, range], decoder: Decoder, home: HomeKeyExtractor, now: int
    ) -> None:
        frames, records, size = [], 0, 0
        positions = {partition: span.start for partition, span in spans.items()}
        with closing(Scanner(self._catalog.cluster.env)) as scanner:
            for chunk in chunks(scanner.read(spans, wait=False)):
                frames.append(self._hashed(chunk, decoder, home, now))
                last = dict(zip(map(Message.partition, chunk), chunk, strict=True))
                positions |= {partition_of(one): offset_of(one) + 1 for one in last.values()}
                records, size = records + len(chunk), size + sum(map(len, chunk))
                if records >= _ROUND_RECORDS or size >= _ROUND_BYTES:
                    self.behind = True
                    break
        if frames:
            self._compare(pl.concat(frames), now)
        checked = {p.number: max(at, self.state.checked.get(p.number, 0)) for p, at in positions.items()}
        self._positions, self.state = positions, replace(self.state, checked=checked)

    def _hashed(
        self, chunk: list[Message], decoder: Decoder, home: HomeKeyExtractor, now: int
    ) -> pl.DataFrame:
        """A row for each record that has an id. As in the gate, a timestamp in the future counts as now."""
        stream = self._stream
        decoded = decoder.decode([one.value() or b"" for one in chunk], read_headers(chunk)[0])
        version = stream.pipeline.dedupe.version
        ids = key_of(decoded.frame, (*stream.contract.primary_key, *([version] if version else [])))
        homes = home.keys(decoded, list(map(Message.key, chunk)))
        columns = {
            "home": pl.Series(homes, dtype=pl.Binary).hash().cast(pl.UInt32, wrap_numerical=True),
            "time": pl.Series([one.timestamp()[1] for one in chunk], dtype=pl.Int64).clip(upper_bound=now),
            "partition": list(map(Message.partition, chunk)),
            "offset": list(map(Message.offset, chunk)),
        }
        return pl.DataFrame(columns)[decoded.rows].with_columns(id=ids.hash()).filter(ids.is_not_null())

    def _compare(self, new: pl.DataFrame, now: int) -> None:
        """In order of time, a record is a reuse if the one before it has its id and another home key."""
        checked = pl.col("partition").replace_strict(self.state.checked, default=0, return_dtype=pl.Int64)
        place = pl.when(pl.col("offset") >= checked).then(pl.format("{}:{}", "partition", "offset"))
        earlier = self._seen.filter(pl.col("id").is_in(new["id"].implode()))
        id, home, time, unchecked = map(pl.col, ("id", "home", "time", "place"))
        places = (
            pl.concat([earlier, new.select(*_KEPT, place=place)], how="diagonal")
            .filter(id.is_duplicated())
            .sort(id, time, maintain_order=True)
            .with_columns(pl.coalesce(unchecked, unchecked.shift()))
            .filter(id == id.shift(), home != home.shift(), time.diff() <= self._window)
            .sort(time)["place"]
            .drop_nulls()
        )
        self._seen = pl.concat([self._seen, new.select(*_KEPT)]).tail(self._capacity)
        if self._seen.n_chunks() > _MOST_CHUNKS:
            self._seen = self._seen.rechunk()
        state = replace(self.state, newest=max(self.state.newest, new.select(time.max()).item() or 0))
        if len(places):
            state = replace(state, found=state.found + len(places), found_at=now, place=places[-1])
        self.state = state

    def _reading(self, topic: Topic) -> Measurement:
        state, name = self.state, self._stream.name
        if not state.found:
            skipped = f"; {state.skipped:,} offsets were skipped to keep up" if state.skipped else ""
            return Measurement(
                True, 0, f"no id has two home keys in the {len(self._seen):,} records last read{skipped}"
            )
        words = (
            "a primary key came again under another home key, where the gate cannot refuse it "
            f"({state.found:,} found, the latest at {topic.name}:{state.place}). Have producers send "
            f"each id with one home key only, or move {name} to a new stream with `home: primaryKey`"
        )
        return Measurement(False, state.found, words)
