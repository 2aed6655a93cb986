"""What a stream promises, as the gate holds it once the file has been read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta

from headrace.contracts.odcs.custom_properties import DeclaredConsumer, Ownership
from headrace.contracts.odcs.node import YamlNode
from headrace.contracts.odcs.properties import RecordLayout
from headrace.contracts.rules.objectives import Objective
from headrace.contracts.rules.rule import Rule, Transitions
from headrace.core.errors import Finding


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
    source: YamlNode = field(repr=False, compare=False)
    layout: RecordLayout = field(repr=False, compare=False)
    #: Whether what the schema lacks is left out of a record that is rewritten, and not kept in a header.
    drops_unknown: bool = False
    consumers: tuple[DeclaredConsumer, ...] = ()
    rules: tuple[Rule, ...] = ()
    transitions: tuple[Transitions, ...] = ()
    objectives: tuple[Objective, ...] = ()
    retention: timedelta | None = None
    #: By path: what a field's `semantics` custom property says, such as its unit.
    semantics: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    #: By the name of a rule or objective; the contract's own under the empty name.
    owners: Mapping[str, Ownership] = field(default_factory=dict)

    def responsible(self, rule: str) -> Ownership:
        """The rule's owner and repair target, else the contract's, else the team and none."""
        return self.owners.get(rule) or self.owners.get("") or Ownership(self.owner)
