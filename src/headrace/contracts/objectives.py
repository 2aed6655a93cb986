"""What a stream promises over many records, or over time. The monitor judges these."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import polars as pl

from headrace.errors import Finding

HOUR_MS = 3_600_000

Kind = Literal[
    "freshness",
    "frequency",
    "completeness",
    "violationRate",
    "volume",
    "availability",
    "silentPartition",
    "quarantineAge",
    "reconciliation",
    "metric",
    "expectation",
]

#: The standard's operators, each with its test and its words.
OPERATORS: dict[str, tuple[Any, str]] = {
    "mustBe": (operator.eq, "exactly"),
    "mustNotBe": (operator.ne, "other than"),
    "mustBeGreaterThan": (operator.gt, "above"),
    "mustBeGreaterOrEqualTo": (operator.ge, "at least"),
    "mustBeLessThan": (operator.lt, "below"),
    "mustBeLessOrEqualTo": (operator.le, "at most"),
    "mustBeBetween": (lambda value, ends: ends[0] < value < ends[1], "strictly between"),
    "mustNotBeBetween": (lambda value, ends: not ends[0] < value < ends[1], "not strictly between"),
}
AT_LEAST, AT_MOST = "mustBeGreaterOrEqualTo", "mustBeLessOrEqualTo"


class Counterpart(NamedTuple):
    """The second stream of a reconciliation, and the fields to add up, if not a count."""

    stream: str
    sums: tuple[str, str] | None
    delay_ms: int


class Expectation(NamedTuple):
    type: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Objective:
    name: str
    kind: Kind
    #: Where the contract says it.
    place: Finding
    #: By operator. Ages are in seconds.
    bounds: Mapping[str, Any]
    unit: Literal["seconds", "percent", "rows", ""]
    window_ms: int = HOUR_MS
    #: With fewer records in the window, a share is neither met nor breached.
    least_records: int = 100
    #: For a metric: the rows that count against it.
    counted: pl.Expr | None = None
    counterpart: Counterpart | None = None
    expectation: Expectation | None = None

    def allows(self, value: float) -> bool:
        return all(OPERATORS[name][0](value, limit) for name, limit in self.bounds.items())
