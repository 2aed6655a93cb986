"""Reading validated records for the objectives that the ledger cannot answer."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice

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
_CHUNK = 5_000


class Validated:
    """A stream's validated topic. Each method may raise Unreachable."""

    def __init__(self, stream: Stream, catalog: Catalog, registry: Registry) -> None:
        manifest = catalog.reading(stream)
        self._cluster, self._columns = catalog.cluster, stream.schema.columns
        self._partitions = catalog.cluster.topic(manifest.topics.validated).partitions
        self._decoder = stream.decoder(manifest.schema_id, registry.schema, raw=False)

    def sample(self, window: Window) -> pl.DataFrame:
        """The window's newest records, from each partition in proportion."""
        accepted, spans = window.by_slot("accepted"), self._cluster.spans(self._partitions)
        share = min(1, MOST_SAMPLED / max(1, accepted.total()))
        frames = [pl.DataFrame(schema=self._columns)]
        with closing(Scanner(self._cluster.env)) as scanner:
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
        left = iter(messages)
        while chunk := list(islice(left, _CHUNK)):
            yield self._decoder.decode([one.value() or b"" for one in chunk], read_headers(chunk)[0]).frame
