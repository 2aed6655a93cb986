"""What has been decided so far about each record of a batch."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from headrace.schemas.violation import Violation

ACCEPTED, QUARANTINED, DUPLICATE, FORWARDED, DEFERRED = range(5)

#: The ledger's name for each outcome. A forwarded record gets its final one at home.
OUTCOMES = ("accepted", "quarantined", "duplicates", "forwarded")


class Verdicts:
    """By position in the batch. A record is accepted unless a stage says otherwise."""

    def __init__(self, slots: NDArray[np.intp], *, observing: bool = False) -> None:
        self.observing = observing
        self.outcomes = np.full(len(slots), ACCEPTED, dtype=np.uint8)
        #: The partition on which each record leaves.
        self.partitions = slots.copy()
        self.violations: defaultdict[int, list[Violation]] = defaultdict(list)
        self.warnings: defaultdict[int, list[Violation]] = defaultdict(list)
        #: What a record would have been refused for, had the stream not been observing.
        self.observed: defaultdict[int, list[Violation]] = defaultdict(list)
        #: Under two versions, the contract that each record was written for.
        self.labels: dict[int, str] = {}
        self.cells: list[bytes | None] = [None] * len(slots)

    def refuse(self, position: int, violations: Iterable[Violation]) -> None:
        self.outcomes[position] = QUARANTINED
        self.violations[position] += violations

    def refuse_all(self, violations: Mapping[int, Iterable[Violation]]) -> None:
        for position, broken in violations.items():
            self.refuse(position, broken)

    def breach(self, position: int, violations: Iterable[Violation]) -> None:
        """For a rule of the contract, which an observing stream only marks."""
        if self.observing:
            self.observed[position] += violations
        else:
            self.refuse(position, violations)

    def note(self, errors: Mapping[int, list[Violation]], warnings: Mapping[int, list[Violation]]) -> None:
        for position, broken in errors.items():
            self.breach(position, broken)
        for position, broken in warnings.items():
            self.warnings[position] += broken

    def defer_from(self, first: int) -> None:
        """Leaves this record and all after it for a later batch, as if they had not been seen."""
        self.outcomes[first:] = DEFERRED
        for position in [position for position in self.violations if position >= first]:
            del self.violations[position]

    def having(self, outcome: int) -> NDArray[np.intp]:
        return np.flatnonzero(self.outcomes == outcome)
