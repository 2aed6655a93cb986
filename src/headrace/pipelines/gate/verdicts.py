"""What has been decided so far about each record of a batch."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from headrace.schemas.violation import Violation

ACCEPTED, QUARANTINED, DUPLICATE, FORWARDED, DEFERRED = range(5)

#: The ledger's name for each outcome. A forwarded record gets its final one at home.
OUTCOMES = ("accepted", "quarantined", "duplicates", "forwarded")

#: Rules that are overridden, each with its field, or with None for every field.
Waivers = frozenset[tuple[str, str | None]]

#: The last check of a record that would be accepted, by position. It refuses the record if it gives False.
Admit = Callable[[int], bool]


class Verdicts:
    """By position in the batch. A record is accepted unless a stage says otherwise."""

    def __init__(
        self, slots: NDArray[np.intp], *, observing: bool = False, waivers: Waivers = frozenset()
    ) -> None:
        self.observing, self.waivers = observing, waivers
        #: Whether a record can pass with a rule broken, and so with a null key.
        self.lenient = observing or bool(waivers)
        self.outcomes = np.full(len(slots), ACCEPTED, dtype=np.uint8)
        #: The partition on which each record leaves.
        self.partitions = slots.copy()
        self.violations: defaultdict[int, list[Violation]] = defaultdict(list)
        self.warnings: defaultdict[int, list[Violation]] = defaultdict(list)
        #: What a record would have been refused for, had the stream not been observing.
        self.observed: defaultdict[int, list[Violation]] = defaultdict(list)
        self.overridden: defaultdict[int, list[Violation]] = defaultdict(list)
        #: On trial, the side that alone refused a record, and the proposal.
        self.alone: dict[int, tuple[str, str]] = {}
        #: Under two versions, the contract that each record was written for.
        self.labels: dict[int, str] = {}
        self.cells: list[bytes | None] = [None] * len(slots)

    def refuse(self, position: int, violations: Iterable[Violation]) -> None:
        self.outcomes[position] = QUARANTINED
        self.violations[position] += violations

    def refuse_all(self, violations: Mapping[int, Iterable[Violation]]) -> None:
        for position, broken in violations.items():
            self.refuse(position, broken)

    def breach(self, position: int, violations: list[Violation]) -> bool:
        """For a rule of the contract, which an override or an observing stream only marks. True if so."""
        if self.waivers and not (violations := self._unwaived(position, violations)):
            return True
        if self.observing:
            self.observed[position] += violations
        else:
            self.refuse(position, violations)
        return self.observing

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

    def checkpoint(self) -> Callable[[], None]:
        """Gives a function, to be called once at most, that undoes the verdicts made since."""
        outcomes = self.outcomes.copy()
        marks = [
            defaultdict(list, {position: list(broken) for position, broken in one.items()})
            for one in (self.violations, self.warnings, self.observed, self.overridden)
        ]

        def restore() -> None:
            self.outcomes = outcomes
            self.violations, self.warnings, self.observed, self.overridden = marks

        return restore

    def having(self, outcome: int) -> NDArray[np.intp]:
        return np.flatnonzero(self.outcomes == outcome)

    def _unwaived(self, position: int, violations: list[Violation]) -> list[Violation]:
        standing = [one for one in violations if self.waivers.isdisjoint([one[:2], (one.rule, None)])]
        if len(standing) < len(violations):
            self.overridden[position] += [one for one in violations if one not in standing]
        return standing
