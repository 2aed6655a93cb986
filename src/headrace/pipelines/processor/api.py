"""The interface between a StreamProcessor and the gate or join that it runs."""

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
    """What to commit for one batch, besides its state changes."""

    #: By topic.
    outputs: dict[str, list[OutputRecord]] = field(default_factory=dict)
    #: By slot, what to add to the ledger's totals.
    tallies: defaultdict[int, Tally] = field(default_factory=lambda: defaultdict(Tally))
    #: Positions left unprocessed: in each partition, none, or all from some record on. They come back as the
    #: next batch. A processor that defers everything should sleep briefly, or the loop spins.
    deferred: Sequence[int] = ()
    #: The inputs that are not to be read until a later result leaves them out.
    paused: frozenset[Partition] = frozenset()
    #: The rollout stage for every slot's ledger entry. None leaves it unchanged.
    stage: str | None = None
    #: For `status`: what slows the processor down, although it makes progress.
    waiting: str | None = None


class CannotProcessAhead(Exception):
    """This batch must wait until the previous one has committed. It is then passed to the processor again."""


class Processor(Protocol):
    def topology(self) -> Topology:
        """Called every few seconds; a change restarts the tasks. May block, and may raise Unreachable."""

    def process(self, batch: RecordBatch, states: Mapping[int, StateTransaction]) -> ProcessorResult:
        """Decides every record's outcome. Changes nothing but `states`, so the call can be repeated.

        The batch may be empty. May raise Unreachable, CannotProcessAhead or FootprintUnderestimated.
        """

    def settle(self, time_ms: int) -> None:
        """All that arrived before the time, or the last call, has an outcome on every worker. May do I/O."""

    def needed_since(self, state: StateTransaction) -> int:
        """The time before which whatever was written to this slot's state may expire."""
