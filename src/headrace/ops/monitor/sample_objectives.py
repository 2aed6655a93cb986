"""Reading validated records for the objectives that the ledger cannot answer.

The objectives that are judged on records: thresholds on metrics, and reconciliation.

Fetches the records that a stream's objectives need, and has them judged.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace

import polars as pl
from confluent_kafka import Message

from headrace.catalog.catalog import Catalog
from headrace.catalog.ledger import last_entries
from headrace.catalog.manifest import Manifest
from headrace.contracts.rules.objectives import Counterpart, Objective
from headrace.contracts.stream import Stream, counterpart_fault
from headrace.core.errors import InvalidFiles, Unreachable
from headrace.kafka.headers import read_headers
from headrace.kafka.scanner import Scanner
from headrace.ops.monitor.evidence import LedgerWindow, Measurement, ObjectiveEvidence, unread
from headrace.ops.monitor.ledger_objectives import NO_START, compared, too_few
from headrace.schemas.model.keys import column_at
from headrace.schemas.registry import Registry

MOST_SAMPLED = 5_000
MOST_RECONCILED = 2_000_000
_SAMPLE_BYTES = 16 * 2**20
_SIZED_BY = 10
_CHUNK_RECORDS, _CHUNK_BYTES = 5_000, 2**20


def chunks(messages: Iterable[Message]) -> Iterator[list[Message]]:
    """Batches that are small enough to decode, whatever the size of the records."""
    chunk, size = [], 0
    for message in messages:
        chunk.append(message)
        size += len(message)
        if size >= _CHUNK_BYTES or len(chunk) >= _CHUNK_RECORDS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


class ValidatedSampler:
    """A stream's validated topic. Each method may raise Unreachable."""

    def __init__(self, stream: Stream, catalog: Catalog, registry: Registry) -> None:
        manifest = catalog.version_manifest(stream)
        self._cluster, self._columns = catalog.cluster, stream.schema.columns
        self._partitions = catalog.cluster.topic(manifest.topics.validated).partitions
        self._decoder = stream.decoder(manifest.schema_id, registry.schema, raw=False)

    def sample(self, window: LedgerWindow, least: int) -> pl.DataFrame:
        """The window's newest records, from each partition in proportion. Large ones are cut to `least`."""
        accepted, spans = window.by_slot("accepted"), self._cluster.spans(self._partitions)
        frames = [pl.DataFrame(schema=self._columns)]
        with closing(Scanner(self._cluster.env)) as scanner:
            busiest = max(spans, key=lambda partition: accepted[partition.number])
            probe = scanner.last({busiest: spans[busiest]}, _SIZED_BY, wait=False)[busiest]
            fitting = _SAMPLE_BYTES * len(probe) // max(1, sum(map(len, probe)))
            # Each partition's share is rounded down, which costs it less than one record.
            wanted = min(MOST_SAMPLED, max(fitting, least + len(spans)))
            share = min(1, wanted / max(1, accepted.total()))
            for partition, span in spans.items():
                if count := int(accepted[partition.number] * share):
                    frames += self._frames(scanner.last({partition: span}, count, wait=False)[partition])
        return pl.concat(frames)

    def total(self, start: int, end: int, path: str | None) -> tuple[int, float] | None:
        """Of the records stamped in that time: the count twice, or the count and sum of values at `path`.

        None if there are too many.
        """
        first, last = self._cluster.offsets_at(self._partitions, start), self._cluster.ends(self._partitions)
        spans = {partition: range(first[partition], last[partition]) for partition in self._partitions}
        if sum(map(len, spans.values())) > MOST_RECONCILED:
            return None
        inside = (one for one in self._cluster.read(spans) if start <= one.timestamp()[1] < end)
        if path is None:
            count = sum(1 for _ in inside)
            return count, count
        value = column_at(path).cast(pl.Float64).fill_nan(None)
        parts = [frame.select(n=value.count(), sum=value.sum()).row(0) for frame in self._frames(inside)]
        return sum(count for count, _ in parts), sum(amount for _, amount in parts)

    def _frames(self, messages: Iterable[Message]) -> Iterator[pl.DataFrame]:
        for chunk in chunks(messages):
            yield self._decoder.decode([one.value() or b"" for one in chunk], read_headers(chunk)[0]).frame


Total = tuple[int, float] | None


def threshold(objective: Objective, sample: pl.DataFrame, accepted: int) -> Measurement:
    """A count of rows is scaled from the sample to all that the window accepted."""
    assert objective.counted is not None
    if sample.height < objective.least_records:
        return too_few(objective, sample.height)
    found = int(sample.with_columns(objective.counted.alias("#counted"))["#counted"].sum())
    if objective.unit == "percent":
        return compared(
            objective, 100 * found / sample.height, f"{{}} of {sample.height:,} sampled records count"
        )
    what = f"{{}} of {accepted:,} records count, going by {sample.height:,} of them"
    return compared(objective, round(found * accepted / sample.height), what)


def reconcile(
    objective: Objective, other: Counterpart, ours: Total, theirs: Total, *, personal: bool
) -> Measurement:
    """The difference, as a share of the greater side."""
    if ours is None or theirs is None:
        return Measurement(None, None, f"the window holds more than {MOST_RECONCILED:,} records; shorten it")
    if (records := max(ours[0], theirs[0])) < objective.least_records:
        return too_few(objective, records)
    gap = 100 * abs(ours[1] - theirs[1]) / (max(abs(ours[1]), abs(theirs[1])) or 1)
    what = f"the sum of {other.sums[0]}" if other.sums else "the count"
    if personal:
        met = objective.allows(gap)
        return Measurement(met, None, f"{what} {'agrees' if met else 'does not agree'} with {other.stream}")
    sides = f"{ours[1]:,.15g} here and {theirs[1]:,.15g} in {other.stream}"
    return compared(objective, gap, f"{what} is {sides}, a difference of {{}}")


class SampleEvaluator:
    def __init__(self, stream: Stream, streams: Mapping[str, Stream], catalog: Catalog) -> None:
        """Raises InvalidFiles for an objective that cannot be judged."""
        self._stream, self._streams, self._catalog = stream, streams, catalog
        self._registry = Registry(catalog.cluster.env.registry)
        kinds = ("metric", "expectation", "reconciliation")
        self._objectives = [one for one in stream.contract.objectives if one.kind in kinds]
        for objective in self._objectives:
            self._require_sound(objective)

    def judge(self, evidence: ObjectiveEvidence) -> dict[str, Measurement]:
        """By name. An outage leaves these unknown, and the ledger's objectives go on."""
        readings = dict.fromkeys((one.name for one in self._objectives), NO_START)
        try:
            for length in {one.window_ms for one in self._objectives if not one.counterpart}:
                if window := evidence.windows.get(length):
                    readings.update(self._on_sample(length, window))
            for one in self._objectives:
                if one.counterpart:
                    readings[one.name] = self._reconciled(one, one.counterpart, evidence.now)
        except Unreachable:
            return dict.fromkeys(
                readings, Measurement(None, None, "Kafka or the registry did not give the records")
            )
        return readings

    def _on_sample(self, length: int, window: LedgerWindow) -> Iterator[tuple[str, Measurement]]:
        due = [one for one in self._objectives if one.window_ms == length]
        sample = self._validated(self._stream).sample(window, max(one.least_records for one in due))
        yield from (
            (one.name, threshold(one, sample, window.count("accepted")))
            for one in due
            if one.kind == "metric"
        )
        if suite := [one for one in due if one.expectation]:
            from headrace.ops.monitor.expectations import expect

            yield from expect(suite, sample, self._stream.contract.personal).items()

    def _reconciled(self, objective: Objective, other: Counterpart, now: int) -> Measurement:
        """Only over time in which both validated topics existed, and which both gates have passed."""
        manifests = [
            self._catalog.version_manifest(one) for one in (self._stream, self._streams[other.stream])
        ]
        end = now - other.delay_ms
        start = max(end - objective.window_ms, *(one.began for one in manifests))
        if behind := next((one.stream for one in manifests if self._is_behind(one, end)), None):
            return Measurement(None, None, f"the gate of {behind} has not yet passed the window")
        sides = list(
            zip((self._stream, self._streams[other.stream]), other.sums or (None, None), strict=True)
        )
        ours, theirs = (self._validated(one).total(start, end, path) for one, path in sides)
        personal = any(path in one.contract.personal for one, path in sides)
        return reconcile(objective, other, ours, theirs, personal=personal)

    def _is_behind(self, manifest: Manifest, time: int) -> bool:
        cluster = self._catalog.cluster
        entries = last_entries(cluster, cluster.topic(manifest.topics.ledger).partitions, wait=False)
        return bool(unread(cluster, manifest, entries, time))

    def _validated(self, stream: Stream) -> ValidatedSampler:
        return ValidatedSampler(stream, self._catalog, self._registry)

    def _require_sound(self, objective: Objective) -> None:
        if objective.expectation:
            from headrace.ops.monitor.expectations import require_sound

            require_sound(self._stream, objective)
        elif objective.counterpart and (fault := counterpart_fault(objective.counterpart, self._streams)):
            raise InvalidFiles([replace(objective.place, message=fault)])
