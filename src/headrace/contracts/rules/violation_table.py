"""A batch's violations as columns, so that a record that breaks a rule costs no Python of its own."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.schemas.model.violations import Violation

Violations = Mapping[int, list[Violation]]


class LabelledViolations(NamedTuple):
    """A row for each, by ascending position. A code is an index in `labels`."""

    labels: list[Any]
    positions: NDArray[np.int64]
    codes: NDArray[np.int64]
    messages: NDArray[np.object_]

    def joined(self, *columns: Any) -> dict[int, bytes]:
        """By position: its rows, with commas between them. A row is its bytes of each column, in one line."""
        last = np.diff(self.positions, append=-1) != 0
        cells = np.empty((len(last), len(columns) + 1), object)
        for index, column in enumerate((*columns, np.array([b",", b"\n"], object)[last.view(np.uint8)])):
            cells[:, index] = column
        lines = b"".join(cells.ravel().tolist()).split(b"\n")
        return dict(zip(self.positions[last].tolist(), lines, strict=False))


class ViolationTable(Violations):
    """A row for each violation, in the order found. Its first use as a mapping makes every record's list."""

    def __init__(self) -> None:
        #: A code for each rule and field; and each row's position, code and message.
        self._kinds: dict[tuple[str, str], int] = {}
        self._positions, self._codes, self._messages = array("q"), array("q"), list[str]()
        self._lists: dict[int, list[Violation]] = {}

    @property
    def positions(self) -> NDArray[np.int64]:
        return np.array(self._positions)

    @property
    def rule_bytes(self) -> NDArray[np.int64]:
        """The length of each row's rule."""
        return np.array([len(rule.encode()) for rule, _ in self._kinds], np.int64).take(self._codes)

    def add_rule(self, rule: str, field: str, positions: NDArray[np.int64], messages: Sequence[str]) -> None:
        self._add([(rule, field)], positions, np.zeros(len(positions), np.int64), messages)

    def append(self, position: int, violations: Iterable[Violation]) -> None:
        for rule, field, message in violations:
            self._positions.append(position)
            self._codes.append(self._kinds.setdefault((rule, field), len(self._kinds)))
            self._messages.append(message)
        self._lists = {}

    def extend(self, more: Violations) -> "ViolationTable":
        if not isinstance(more, ViolationTable):
            for position, violations in more.items():
                self.append(position, violations)
        elif more:
            self._add(more._kinds, more.positions, np.array(more._codes), more._messages)
        return self

    def filter(self, kept: NDArray[np.bool_]) -> "ViolationTable":
        """The rows that the mask marks."""
        table, messages = ViolationTable(), compress(self._messages, kept.tobytes())
        table._add(self._kinds, self.positions[kept], np.array(self._codes)[kept], messages)
        return table

    def without(
        self, known: Violations, covers: Callable[[Violation, tuple[str, str]], bool]
    ) -> "ViolationTable":
        """Without the rows whose rule and field one of their record's `known` violations covers."""
        kept, kinds = ~np.isin(self.positions, list(known)), list(self._kinds)
        for row in np.flatnonzero(~kept).tolist():
            kept[row] = not any(covers(one, kinds[self._codes[row]]) for one in known[self._positions[row]])
        return self.filter(kept)

    def by(self, label: Callable[[str, str], Any]) -> LabelledViolations:
        """Each record's first row for each label that a rule and field give. Those with None are left out."""
        labels: dict[Any, int] = {None: -1}
        codes = [labels.setdefault(label(*kind), len(labels) - 1) for kind in self._kinds]
        positions, own = self.positions, np.array(codes, np.int64)[np.array(self._codes)]
        rows = np.sort(np.unique(positions * len(labels) + own, return_index=True)[1])
        rows = rows[own[rows] >= 0]
        rows = rows[positions[rows].argsort(kind="stable")]
        messages = np.fromiter(self._messages, object, len(own))
        return LabelledViolations(list(labels)[1:], positions[rows], own[rows], messages[rows])

    def __bool__(self) -> bool:
        return bool(self._messages)

    def __len__(self) -> int:
        return len(self._by_position())

    def __iter__(self) -> Iterator[int]:
        return iter(self._by_position())

    def __getitem__(self, position: int) -> list[Violation]:
        return self._by_position()[position]

    def get(self, position: int, default: Any = None) -> Any:
        return self._by_position().get(position, default)

    def _by_position(self) -> dict[int, list[Violation]]:
        if self._messages and not self._lists:
            kinds = list(self._kinds)
            for position, code, message in zip(self._positions, self._codes, self._messages, strict=True):
                self._lists.setdefault(position, []).append(Violation(*kinds[code], message))
        return self._lists

    def _add(
        self,
        kinds: Iterable[tuple[str, str]],
        positions: NDArray[np.int64],
        codes: NDArray[np.int64],
        messages: Iterable[str],
    ) -> None:
        own = np.array([self._kinds.setdefault(kind, len(self._kinds)) for kind in kinds], np.int64)
        self._positions.frombytes(positions.tobytes())
        self._codes.frombytes(own[codes].tobytes())
        self._messages += messages
        self._lists = {}
