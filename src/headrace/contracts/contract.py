"""A contract once it is loaded: its keys, rules, objectives and owners. `loader` builds it."""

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
    """Fields are named by their paths in the schema, such as `customer.email` or `items[].sku`."""

    id: str
    #: The name of the schema object that describes the record.
    type_name: str
    version: str
    #: The owner that `team` names. In `responsible`, the custom property `owner` overrides it.
    owner: str | None
    primary_key: tuple[str, ...]
    partitioned: tuple[str, ...]
    personal: frozenset[str]
    timezones: Mapping[str, str]
    forbids_unknown: bool
    #: Whether a rewritten record loses the fields that the schema lacks. Otherwise a header keeps them.
    drops_unknown: bool
    rules: tuple[Rule, ...]
    transitions: tuple[Transitions, ...]
    objectives: tuple[Objective, ...]
    retention: timedelta | None
    consumers: tuple[DeclaredConsumer, ...]
    #: By path: the field's custom property `semantics`, such as its unit.
    semantics: Mapping[str, Mapping[str, object]]
    #: By the name of a rule or objective. The contract's own is under the empty name.
    owners: Mapping[str, Ownership]
    unenforced: tuple[Finding, ...]
    #: The file and its properties as they were written, for the diff and the console.
    source: YamlNode = field(repr=False, compare=False)
    layout: RecordLayout = field(repr=False, compare=False)

    @property
    def label(self) -> str:
        return f"{self.id}@{self.version}"

    def responsible(self, rule: str) -> Ownership:
        """The owner and repair target of a rule or objective, or else those of its type or the contract."""
        of_type = self.owners.get(rule.partition("/")[0] + "/", self.owners[""])
        return self.owners.get(rule, of_type)
