"""One stream's quarantine, and the ways to read it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import cached_property
from typing import TYPE_CHECKING

from confluent_kafka import Message

from headrace.client import headers as h
from headrace.client.audit import Audit
from headrace.client.catalog import Catalog
from headrace.client.manifest import Manifest
from headrace.client.workspace import Workspace
from headrace.ops.quarantine.held import Held, held_in, own_headers
from headrace.ops.quarantine.register import Register
from headrace.pipelines.wirings import applied_topics
from headrace.scans import Partition, Scanner

if TYPE_CHECKING:
    from headrace.client.telling import Teller
    from headrace.contracts.stream import Stream
    from headrace.schemas.decoder import Decoded, Decoder
    from headrace.schemas.registry import Registry

#: How far a worker's clock may be ahead of the brokers'.
_SKEW_MS = 86_400_000


class Quarantine:
    """The contract and the registry are loaded at first use, since `list` is quicker without them."""

    def __init__(self, workspace: Workspace, catalog: Catalog, name: str, version: int | None = None) -> None:
        """Values are read, searched and repaired in one major version: the current one, or `version`."""
        self.workspace, self.catalog, self.cluster = workspace, catalog, catalog.cluster
        self.name, self._version, self._applied = name, version, catalog.get(name)
        topics = self._applied.topics
        self.topic, self.open_topic = applied_topics(
            self.cluster, self._applied.topic_ids, topics.quarantine, topics.open
        )

    @cached_property
    def whole(self) -> "Stream":
        return self.workspace.stream(self.name)

    @cached_property
    def stream(self) -> "Stream":
        return self.whole.at(self._version)

    @cached_property
    def manifest(self) -> Manifest:
        return self._applied.of(self.stream)

    @cached_property
    def registry(self) -> "Registry":
        from headrace.schemas.registry import Registry

        return Registry(self.cluster.env.registry)

    @cached_property
    def decoder(self) -> "Decoder":
        return self.stream.decoder(self.manifest.schema_id, self.registry.schema)

    def decode(self, records: Sequence[Held]) -> "Decoded":
        """A record of the other major version has no row."""
        return self.decode_raw([one.value for one in records], [one.headers for one in records])

    def decode_raw(self, values: Sequence[bytes | None], headers: Sequence[h.Headers | None]) -> "Decoded":
        others = self.of_other_version(values, headers)
        present = [value or b"" for value in values]
        if not others:
            return self.decoder.decode(present, headers)
        return self.decoder.decode_among(
            present, headers, [at for at in range(len(values)) if at not in others]
        )

    def of_other_version(
        self, values: Sequence[bytes | None], headers: Sequence[h.Headers | None]
    ) -> set[int]:
        """The positions. One that cannot be told, or whose version is gone, is no version's own."""
        if self._teller is None:
            return set()
        return {at for at, told in enumerate(self._teller.tell(values, headers)) if told != self.stream.major}

    @cached_property
    def versions(self) -> list["Quarantine"]:
        """This quarantine as each major version reads it."""
        return [
            self if one is self.stream else Quarantine(self.workspace, self.catalog, one.name, one.major)
            for one in self.whole.versions
        ]

    @cached_property
    def _teller(self) -> "Teller | None":
        from headrace.client.telling import Teller

        several = self.manifest.has_migrated
        return Teller(self.whole, self.manifest, self.registry.schema) if several else None

    def audit(self, action: str, **details: object) -> None:
        Audit(self.cluster).record(f"quarantine.{action}", self.name, by=None, **details)

    def register(self) -> Register:
        register = Register()
        register.catch_up(self.cluster, self.open_topic, self.topic.id)
        return register

    def spans(self, register: Register | None = None) -> dict[Partition, range]:
        """All that the topic holds now; with a register, only from where its open records can begin."""
        spans = self.cluster.spans(self.topic.partitions)
        if register is None:
            return spans
        oldest = {slot: head.summary.oldest for slot, head in register.heads().items() if head.live}
        wanted = [partition for partition in spans if partition.number in oldest]
        starts = self.cluster.offsets_at(wanted, min(oldest.values(), default=0) - _SKEW_MS)
        return {p: range(max(start, spans[p].start), spans[p].stop) for p, start in starts.items()}

    def read(self, register: Register, spans: Mapping[Partition, range]) -> Iterator[list[Held]]:
        """Open and closed records alike. One that `erase` is moving may come twice."""
        for portion in held_in(self.cluster.read(spans)):
            register.mark(portion)
            yield portion

    def make_whole(self, records: Sequence[Held]) -> None:
        """Reads those that were quarantined by reference from their source, if it still has them."""
        if not (wanted := [held for held in records if not held.whole]):
            return
        topics = self.cluster.topics({held.source[0] for held in wanted}).values()
        ours = [topic for topic in topics if topic.id == self.manifest.topic_ids.get(topic.name)]
        spans = self.cluster.spans([partition for topic in ours for partition in topic.partitions])
        with closing(Scanner(self.cluster.env)) as scanner:
            for held in wanted:
                partition, offset = Partition(*held.source[:2]), held.source[2]
                if offset in spans.get(partition, ()):
                    with suppress(StopIteration):
                        _fill(held, next(scanner.read({partition: range(offset, offset + 1)})))


def _fill(held: Held, message: Message) -> None:
    """Another timestamp means another record, in a topic that was made again."""
    if message.timestamp()[1] == int(held.named[h.TIMESTAMP]):
        held.key, held.value, held.whole = message.key(), message.value(), True
        held.headers = own_headers(h.read_headers([message])[0][0])
        held.named = dict(held.headers) | held.named
