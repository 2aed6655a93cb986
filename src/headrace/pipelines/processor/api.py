"""What the loop is given to run, and what it gets back for each batch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from headrace.catalog.ledger import Tally
from headrace.kafka.records import OutputRecord, Partition
from headrace.pipelines.processor.batch import RecordBatch
from headrace.pipelines.processor.topology import Topology
from headrace.pipelines.state.changes import StateTransaction


@dataclass
class ProcessorResult:
    outputs: dict[str, list[OutputRecord]] = field(default_factory=dict)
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


class CannotProcessAhead(Exception):
    """A plan does not judge this batch ahead. It is given again once the one before has committed."""


class Processor(Protocol):
    def topology(self) -> Topology:
        """Asked every few seconds; the loop follows a change. May block, and may raise Unreachable."""

    def process(self, batch: RecordBatch, states: Mapping[int, StateTransaction]) -> ProcessorResult:
        """Decides what becomes of every record. Changes nothing but `states`, so it may be run again.

        The batch may be empty. Raises Unreachable when it cannot tell now, TooSoon or Underestimated.
        """

    def settle(self, time_ms: int) -> None:
        """Learns that all that arrived before the time, or the last call, has an outcome. May do I/O."""

    def needed_since(self, state: StateTransaction) -> int:
        """The time before which nothing that was written to this state is of use any more."""
