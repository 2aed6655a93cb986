"""Reading validated records for the objectives that the ledger cannot answer."""

from collections.abc import Iterable, Iterator
from contextlib import closing

import polars as pl
from confluent_kafka import Message

from headrace.client.catalog import Catalog
from headrace.client.headers import read_headers
from headrace.contracts.stream import Stream
from headrace.ops.monitor.evidence import Window
from headrace.scans import Scanner
from headrace.schemas.canonical import field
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


class Validated:
    """A stream's validated topic. Each method may raise Unreachable."""

    def __init__(self, stream: Stream, catalog: Catalog, registry: Registry) -> None:
        manifest = catalog.reading(stream)
        self._cluster, self._columns = catalog.cluster, stream.schema.columns
        self._partitions = catalog.cluster.topic(manifest.topics.validated).partitions
        self._decoder = stream.decoder(manifest.schema_id, registry.schema, raw=False)

    def sample(self, window: Window, least: int) -> pl.DataFrame:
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
        value = field(path).cast(pl.Float64).fill_nan(None)
        parts = [frame.select(n=value.count(), sum=value.sum()).row(0) for frame in self._frames(inside)]
        return sum(count for count, _ in parts), sum(amount for _, amount in parts)

    def _frames(self, messages: Iterable[Message]) -> Iterator[pl.DataFrame]:
        for chunk in chunks(messages):
            yield self._decoder.decode([one.value() or b"" for one in chunk], read_headers(chunk)[0]).frame
