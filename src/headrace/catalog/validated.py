"""Reading a stream's validated topic outside any consumer group."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, cast

from confluent_kafka import Message

from headrace.catalog.catalog import Catalog
from headrace.contracts.stream import Stream
from headrace.kafka import headers as h
from headrace.kafka.records import Partition
from headrace.schemas.debezium.decoder import ChangeDecoder
from headrace.schemas.decoder import DecodedBatch, Decoder, KafkaKeys
from headrace.schemas.envelope import Headers
from headrace.schemas.registry import Registry


class ValidatedTopic:
    """The validated topic of one major version of a stream. Every method may raise Unreachable."""

    def __init__(self, stream: Stream, catalog: Catalog, registry: Registry | None = None) -> None:
        """Pass a `registry` that is at hand, since it caches schemas."""
        self.stream, self.cluster, self._registry = stream, catalog.cluster, registry
        self.manifest = catalog.version_manifest(stream)
        self.topic = self.cluster.topic(self.manifest.topics.validated)

    def spans(self, since: int = 0) -> dict[Partition, range]:
        """The offsets that it holds now; with `since`, from the first record stamped then or later."""
        partitions = self.topic.partitions
        return self.cluster.spans_since(partitions, since) if since else self.cluster.spans(partitions)

    def decode(self, messages: Sequence[Message]) -> DecodedBatch:
        return decode_present(self.decoder, list(map(Message.value, messages)), h.read_headers(messages)[0])

    @cached_property
    def decoder(self) -> Decoder:
        registry = self._registry or Registry(self.cluster.env.registry)
        return self.stream.decoder(self.manifest.ids, registry.schema, raw=False)


def decode_present(
    decoder: Decoder,
    values: Sequence[bytes | None],
    headers: Sequence[Headers],
    among: Sequence[int] | None = None,
    keys: KafkaKeys = (),
) -> DecodedBatch:
    """Leaves tombstones out, since an empty value can be a record. `among` are ascending positions.

    With their `keys`, the tombstones among change events have rows too.
    """
    present = range(len(values)) if among is None else among
    if None in values and not (keys and isinstance(decoder, ChangeDecoder)):
        present = [at for at in present if values[at] is not None]
    if len(present) == len(values):
        return decoder.decode(cast("Sequence[bytes]", values), headers, keys)
    return decoder.decode_among(cast("Sequence[bytes]", values), headers, present, keys)


def location_of(message: Message) -> dict[str, Any]:
    return {"partition": message.partition(), "offset": message.offset(), "timestamp": message.timestamp()[1]}
