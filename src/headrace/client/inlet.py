"""Preparing JSON records for a stream's raw topic, so that each starts out at home."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from headrace.client import headers as h
from headrace.client.catalog import Catalog
from headrace.client.homes import Home, home_partitions
from headrace.client.sizes import limit_of
from headrace.contracts.stream import Stream

JSON = (h.CONTENT_TYPE, b"application/json")


class Address(NamedTuple):
    key: bytes | None
    partition: int


class Inlet:
    def __init__(self, stream: Stream, catalog: Catalog) -> None:
        manifest = catalog.matching(stream)
        # Others may read an existing topic of Avro, and JSON in it would stop them.
        shared = stream.pipeline.topics.raw and stream.pipeline.input == "avro"
        self.topic = catalog.cluster.topic(manifest.topics.inbox if shared else manifest.topics.raw)
        #: The raw topic's max.message.bytes.
        self.limit = limit_of(catalog.cluster.config(manifest.topics.raw))
        self.home, self._partitions = Home.of(manifest.keys), manifest.partitions
        self._decoder = stream.decoder(manifest.schema_id, never)

    def address(self, values: Sequence[bytes], keys: Sequence[bytes | None] | None = None) -> list[Address]:
        keys = keys or [None] * len(values)
        homes = list(keys)
        if self.home.reads_values(keys):
            homes = self.home.keys(self._decoder.decode(values, [[JSON]] * len(values)), keys)
        return addresses(keys, homes, self._partitions, self.topic.size)


def addresses(
    keys: Sequence[bytes | None], homes: Sequence[bytes | None], slots: int, partitions: int
) -> list[Address]:
    """A record with no key of its own gets its home key. One that has none either may go anywhere."""
    return [
        Address(home if key is None else key, slot if home is None else slot % partitions)
        for key, home, slot in zip(keys, homes, home_partitions(homes, slots), strict=True)
    ]


def never(schema: object) -> NoReturn:
    """The schema look-up of a decoder that reads only JSON."""
    raise AssertionError("JSON names no schema")
