"""From what `apply` recorded to the topics that a loop runs on."""

from dataclasses import dataclass, field

from headrace.catalog.manifest import Manifest, OffsetMove
from headrace.kafka.cluster import Cluster, Topic, applied_topics
from headrace.kafka.records import Partition
from headrace.pipelines.processor.batch import MemoryFootprint


@dataclass(frozen=True)
class Topology:
    """The topics of one loop.

    Work is shared out by slot. Slot `s` is partition `s` of the inbox, journal and ledger, together with
    every source partition whose number is `s` modulo the number of slots.
    """

    group: str
    sources: tuple[Topic, ...]
    inbox: Topic
    journal: Topic
    ledger: Topic
    moves: tuple[OffsetMove, ...]
    #: About how long state is needed, which sets how finely it expires.
    lifetime_ms: int
    #: The size of the largest record that the plan may write, and the least that an output topic takes.
    largest_bytes: int
    smallest_bytes: int
    #: The loops that write the sources. What they have yet to pass on counts as arrived, when state expires.
    feeders: tuple["Topology", ...] = ()
    #: How often, at most, one record passes through the inbox.
    hops: int = 1
    #: What the plan takes to process a record, which decides how many a batch may hold.
    footprint: MemoryFootprint = field(default_factory=MemoryFootprint, compare=False)

    @property
    def slots(self) -> int:
        return self.inbox.size

    @property
    def source_partitions(self) -> list[Partition]:
        return [partition for source in self.sources for partition in source.partitions]

    def inputs(self, slot: int) -> list[Partition]:
        return [p for p in (*self.inbox.partitions, *self.source_partitions) if p.number % self.slots == slot]


def gate_topology(cluster: Cluster, manifest: Manifest, lifetime_ms: int, *, idle: bool = False) -> Topology:
    limits, names = manifest.limits, (*manifest.sources, *manifest.topics.internal)
    raw, inbox, journal, ledger = applied_topics(cluster, manifest.topic_ids, *names, idle=idle)
    sizes = limits.validated_bytes, limits.inbox_bytes, limits.quarantine_bytes
    return Topology(
        group=manifest.group,
        sources=(raw,),
        inbox=inbox._replace(size=manifest.partitions),
        journal=journal,
        ledger=ledger,
        moves=manifest.moves,
        lifetime_ms=lifetime_ms,
        largest_bytes=max(sizes),
        smallest_bytes=min(sizes),
        hops=manifest.partitions + 1,  # A replay may visit every slot, and then go home.
    )
