"""Chooses a record's key and partition on the raw topic, so that the gate need not forward it to its home."""

from collections.abc import Sequence
from itertools import repeat

from confluent_kafka import murmur2

from headrace.catalog.catalog import Catalog
from headrace.contracts.home_key import HomeKeyExtractor
from headrace.contracts.stream import Stream
from headrace.contracts.validation import KafkaKeys, Validator
from headrace.kafka.records import max_message_bytes

KeyAndPartition = tuple[bytes | None, int]


class HomePartitioner:
    """For JSON records. Creating one reads the manifest and the topic from Kafka."""

    def __init__(self, stream: Stream, catalog: Catalog) -> None:
        manifest = catalog.applied_manifest(stream)
        # Others may read an existing topic of framed records, and JSON in it would stop them.
        shared = stream.pipeline.topics.raw and stream.pipeline.input != "json"
        self.topic = catalog.cluster.topic(manifest.topics.inbox if shared else manifest.topics.raw)
        #: The raw topic's max.message.bytes.
        self.limit = max_message_bytes(catalog.cluster.config(manifest.topics.raw))
        self.home, self.slots = HomeKeyExtractor.of(manifest.keys), manifest.partitions
        self._decode = Validator(stream, manifest.schema_id).decode

    def assign(self, values: Sequence[bytes], keys: KafkaKeys = ()) -> list[KeyAndPartition]:
        keys = keys or [None] * len(values)
        homes = self.home.keys(self._decode(values), keys) if self.home.reads_values(keys) else keys
        return assign_partitions(keys, homes, self.slots, self.topic.size)


def assign_partitions(
    keys: KafkaKeys, homes: KafkaKeys, slots: int, partitions: int
) -> list[KeyAndPartition]:
    return list(map(assign_partition, keys, homes, repeat(slots), repeat(partitions)))


def assign_partition(key: bytes | None, home: bytes | None, slots: int, partitions: int) -> KeyAndPartition:
    """A record with no key of its own gets its home key. One that has none either may go anywhere."""
    return home if key is None else key, -1 if home is None else murmur2(home, slots) % partitions
