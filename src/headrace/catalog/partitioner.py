"""Preparing JSON records for a stream's raw topic, so that each starts out at home."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from headrace.catalog.catalog import Catalog
from headrace.contracts.home_key import HomeKeyExtractor, home_partitions
from headrace.contracts.stream import Stream
from headrace.kafka import headers as h
from headrace.kafka.records import max_message_bytes

JSON_HEADER = (h.CONTENT_TYPE, b"application/json")


class KeyAndPartition(NamedTuple):
    key: bytes | None
    partition: int


class HomePartitioner:
    def __init__(self, stream: Stream, catalog: Catalog) -> None:
        manifest = catalog.applied_manifest(stream)
        # Others may read an existing topic of Avro, and JSON in it would stop them.
        shared = stream.pipeline.topics.raw and stream.pipeline.input == "avro"
        self.topic = catalog.cluster.topic(manifest.topics.inbox if shared else manifest.topics.raw)
        #: The raw topic's max.message.bytes.
        self.limit = max_message_bytes(catalog.cluster.config(manifest.topics.raw))
        self.home, self._partitions = HomeKeyExtractor.of(manifest.keys), manifest.partitions
        self._decoder = stream.decoder(manifest.schema_id, no_schema_lookup)

    def address(
        self, values: Sequence[bytes], keys: Sequence[bytes | None] | None = None
    ) -> list[KeyAndPartition]:
        keys = keys or [None] * len(values)
        homes = list(keys)
        if self.home.reads_values(keys):
            homes = self.home.keys(self._decoder.decode(values, [[JSON_HEADER]] * len(values)), keys)
        return assign_partitions(keys, homes, self._partitions, self.topic.size)


def assign_partitions(
    keys: Sequence[bytes | None], homes: Sequence[bytes | None], slots: int, partitions: int
) -> list[KeyAndPartition]:
    """A record with no key of its own gets its home key. One that has none either may go anywhere."""
    return [
        KeyAndPartition(home if key is None else key, slot if home is None else slot % partitions)
        for key, home, slot in zip(keys, homes, home_partitions(homes, slots), strict=True)
    ]


def no_schema_lookup(schema: object) -> NoReturn:
    """The schema look-up of a decoder that reads only JSON."""
    raise AssertionError("JSON names no schema")
