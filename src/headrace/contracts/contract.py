"""What a stream promises, as the gate holds it once the file has been read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal

import polars as pl

from headrace.contracts.consumers import Consumer
from headrace.contracts.fields import Field
from headrace.contracts.layout import Layout
from headrace.contracts.objectives import Objective
from headrace.contracts.owners import Responsible
from headrace.contracts.parts import Part
from headrace.errors import Finding

Severity = Literal["error", "warning", "info"]

#: A column that rules may read beside the record's own: its first arrival, in milliseconds.
ARRIVED = "#arrived"


@dataclass(frozen=True, eq=False)
class Rule:
    """`broken` and `message` read the frame of `field.scope`, row by row, and raise for no value.

    Where `broken` is null, the row passes.
    """

    name: str
    field: Field
    broken: pl.Expr
    message: pl.Expr
    severity: Severity = "error"


@dataclass(frozen=True)
class Transitions:
    """The moves that one field may make within a home key. States are spelt as keys are."""

    name: str
    path: str
    first: frozenset[str]
    moves: frozenset[tuple[str, str]]
    lifetime_ms: int
    severity: Severity
    #: Every state that it names, with the place where it first does.
    states: Mapping[str, Finding]


@dataclass(frozen=True)
class Contract:
    """Fields are named by their paths in the Avro schema, such as `customer.email` or `items[].sku`."""

    id: str
    version: str
    label: str
    owner: str | None
    primary_key: tuple[str, ...]
    partitioned: tuple[str, ...]
    personal: frozenset[str]
    timezones: Mapping[str, str]
    forbids_unknown: bool
    unenforced: tuple[Finding, ...]
    #: The file and its properties as written, by which two contracts are compared.
    source: Part = field(repr=False, compare=False)
    layout: Layout = field(repr=False, compare=False)
    #: Whether what the schema lacks is left out of a record that is rewritten, and not kept in a header.
    drops_unknown: bool = False
    consumers: tuple[Consumer, ...] = ()
    rules: tuple[Rule, ...] = ()
    transitions: tuple[Transitions, ...] = ()
    objectives: tuple[Objective, ...] = ()
    retention: timedelta | None = None
    #: By path: what a field's `semantics` custom property says, such as its unit.
    semantics: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    #: By the name of a rule or objective; the contract's own under the empty name.
    owners: Mapping[str, Responsible] = field(default_factory=dict)

    def responsible(self, rule: str) -> Responsible:
        """The rule's owner and repair target, else the contract's, else the team and none."""
        return self.owners.get(rule) or self.owners.get("") or Responsible(self.owner)
