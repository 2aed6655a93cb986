"""What the loop is given to run, and what it gets back for each batch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from headrace.client.headers import Headers
from headrace.client.manifest import Move
from headrace.cluster import Topic
from headrace.pipelines.engine.batch import Batch
from headrace.pipelines.engine.footprint import Footprint
from headrace.pipelines.ledger import Tally
from headrace.pipelines.state.overlay import Overlay
from headrace.scans import Partition

#: Value, key, partition, timestamp and headers. A plain tuple, since there is one for every record.
Output = tuple[bytes | None, bytes | None, int, int, Headers]


@dataclass
class Result:
    outputs: dict[str, list[Output]] = field(default_factory=dict)
    tallies: defaultdict[int, Tally] = field(default_factory=lambda: defaultdict(Tally))
    #: Positions that were left for later: of each partition, none or all from some record on. They come back
    #: as the next batch. A plan that gets nowhere should sleep a little, and never long.
    deferred: Sequence[int] = ()
    #: The inputs that are not to be read until a later result leaves them out.
    paused: frozenset[Partition] = frozenset()
    #: For the ledger entry of every slot. None leaves it as it is.
    stage: str | None = None
    #: What holds the plan up though it gets on, for `status`.
    waiting: str | None = None


@dataclass(frozen=True)
class Wiring:
    """The topics of one loop.

    Work is shared out by slot. Slot `s` is partition `s` of the inbox, journal and ledger, together with
    every source partition whose number is `s` modulo the number of slots.
    """

    group: str
    sources: tuple[Topic, ...]
    inbox: Topic
    journal: Topic
    ledger: Topic
    moves: tuple[Move, ...]
    #: About how long state is needed, which sets how finely it expires.
    lifetime_ms: int
    #: The size of the largest record that the plan may write, and the least that an output topic takes.
    largest_bytes: int
    smallest_bytes: int
    #: The loops that write the sources. What they have yet to pass on counts as arrived, when state expires.
    feeders: tuple["Wiring", ...] = ()
    #: How often, at most, one record passes through the inbox.
    hops: int = 1
    #: What the plan takes to process a record, which decides how many a batch may hold.
    footprint: Footprint = field(default_factory=Footprint, compare=False)

    @property
    def slots(self) -> int:
        return self.inbox.size

    @property
    def source_partitions(self) -> list[Partition]:
        return [partition for source in self.sources for partition in source.partitions]

    def inputs(self, slot: int) -> list[Partition]:
        return [p for p in (*self.inbox.partitions, *self.source_partitions) if p.number % self.slots == slot]


class TooSoon(Exception):
    """A plan does not judge this batch ahead. It is given again once the one before has committed."""


class Plan(Protocol):
    def wiring(self) -> Wiring:
        """Asked every few seconds; the loop follows a change. May block, and may raise Unreachable."""

    def process(self, batch: Batch, states: Mapping[int, Overlay]) -> Result:
        """Decides what becomes of every record. Changes nothing but `states`, so it may be run again.

        The batch may be empty. Raises Unreachable when it cannot tell now, TooSoon or Underestimated.
        """

    def settle(self, time_ms: int) -> None:
        """Learns that all that arrived before the time, or the last call, has an outcome. May do I/O."""

    def needed_since(self, state: Overlay) -> int:
        """The time before which nothing that was written to this state is of use any more."""
