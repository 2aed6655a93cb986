"""Headrace's own `customProperties`: owners, consumers, semantics, deprecation and unknown fields.

`overrides` is read in `contracts.overrides`, which governance imports without Polars.
"""

from collections.abc import Collection, Iterator
from datetime import date, timedelta
from typing import NamedTuple

import polars as pl

from headrace.config.documents import suggestion
from headrace.config.units import parse_duration
from headrace.contracts.odcs.node import YamlNode
from headrace.contracts.odcs.properties import FrameField, RecordLayout
from headrace.contracts.overrides import OVERRIDES
from headrace.core.errors import Finding
from headrace.schemas.model.types import overlaps

CONSUMERS, SEMANTICS, REMOVE_AFTER = _EVOLUTION_NAMES = ("consumers", "semantics", "removeAfter")
_OWNER, _REPAIR, _UNKNOWN_FIELDS = "owner", "repairWithin", "unknownFields"
_POLICIES = ("allow", "drop", "forbid")
_CONSUMER_HINT = "write it like [{name: billing, reads: [order_id], toleratesUnknown: true}]"


class Ownership(NamedTuple):
    """Who owns a rule, and how soon the records that break it should be repaired."""

    owner: str | None = None
    repair_within: timedelta | None = None


class DeclaredConsumer(NamedTuple):
    name: str
    #: Field paths. The empty one is the whole record.
    reads: frozenset[str]
    tolerates_unknown: bool
    #: Its consumer groups, in which `*` stands for any text.
    groups: frozenset[str]
    place: Finding

    def sees(self, path: str) -> bool:
        return overlaps(path, self.reads)


def custom_property(holder: YamlNode, name: str) -> YamlNode:
    """The value of that custom property, unless it is another vendor's."""
    found = (entry["value"] for entry in _own_entries(holder) if entry["property"].text == name)
    return next(found, holder.with_value(None))


def removal_date(prop: YamlNode) -> date | None:
    """The last day on which a deprecated field is promised. Raises ValueError."""
    written = custom_property(prop, REMOVE_AFTER)
    return date.fromisoformat(written.text) if written else None


def read_ownership(holder: YamlNode, inherited: Ownership) -> Ownership:
    """The ownership of a contract, rule or service level. What it does not set is `inherited`."""
    owner, within = inherited
    for entry in _own_entries(holder):
        name, value = entry["property"], entry["value"]
        if name.text == _OWNER and isinstance(value.value, str):
            owner = value.text
        elif name.text == _OWNER:
            value.fault("owner must be a name or an address")
        elif name.text == _REPAIR:
            with value.reporting(f"{_REPAIR}: "):
                within = parse_duration(value.text)
        elif hint := suggestion(name.text, [_REPAIR], sure=True):
            name.fault(f"unknown custom property {name.text}{hint}")
    return Ownership(owner, within)


def read_consumers(
    contract: YamlNode, layout: RecordLayout, elsewhere: Collection[str] = ()
) -> tuple[DeclaredConsumer, ...]:
    """The declared consumers. Also reports a `semantics` or `removeAfter` that is misplaced or faulty.

    `elsewhere` are the paths of the stream's other types, which a consumer may read too.
    """
    whole, *fields = (prop.node for prop in layout.properties)
    for holder in (contract, whole):
        _check_placement(holder, (CONSUMERS, SEMANTICS), "belongs on a field")
    for holder in fields:
        _check_placement(holder, (SEMANTICS, REMOVE_AFTER), "belongs on the contract")
        _check_removal_date(holder)
    found: dict[str, DeclaredConsumer] = {}
    for entry in (*_consumer_entries(contract), *_consumer_entries(whole)):
        if entry["name"].text in found:
            entry.fault(f"the consumer {entry['name'].text} is declared twice; merge the two")
        found[entry["name"].text] = _consumer(entry, layout, elsewhere)
    return tuple(found.values())


def read_unknown_fields(contract: YamlNode, layout: RecordLayout) -> str:
    """`allow`, `drop` or `forbid`. The schema object's setting overrides the contract's."""
    whole, *fields = layout.properties
    for value in (value for prop in fields for value in _unknown_fields_values(prop.node)):
        value.fault("unknownFields holds for the whole record; move it to the schema object or the contract")
    values = [*_unknown_fields_values(contract), *_unknown_fields_values(whole.node)]
    policy = values[-1].text if values else "allow"
    if policy == "forbid" and (whole.node or not whole.node.is_faulty):
        for path in _unlisted(whole.field, {prop.field.path for prop in layout.properties}):
            conflict = f"unknown fields are forbidden, but the {contract.findings.schema} has {path}"
            values[-1].fault(f"{conflict}; list it as a property")
    return policy


def _own_entries(holder: YamlNode) -> list[YamlNode]:
    entries = holder["customProperties"].entries()
    return [entry for entry in entries if entry["vendor"].text.lower() in ("", "headrace")]


def _check_placement(holder: YamlNode, allowed: tuple[str, ...], otherwise: str) -> None:
    seen = set()
    for name in (entry["property"] for entry in _own_entries(holder)):
        if name.text not in _EVOLUTION_NAMES:
            if hint := suggestion(name.text, _EVOLUTION_NAMES, sure=True):
                name.fault(f"unknown custom property {name.text}{hint}")
        elif name.text not in allowed:
            name.fault(f"{name.text} {otherwise}; move it there")
        elif name.text in seen:
            name.fault(f"{name.text} is set twice here; keep one")
        seen.add(name.text)


def _check_removal_date(prop: YamlNode) -> None:
    written = custom_property(prop, REMOVE_AFTER)
    try:
        if removal_date(prop) and not prop["deprecated"].value:
            written.fault(f"{REMOVE_AFTER} is for a deprecated field; add deprecated: true")
    except ValueError:
        written.fault(f"{written.text!r} is not a date; write one like 2027-06-30")


def _consumer_entries(holder: YamlNode) -> Iterator[YamlNode]:
    listed = custom_property(holder, CONSUMERS)
    if listed and not isinstance(listed.value, list):
        listed.fault(f"{CONSUMERS} must be a list; {_CONSUMER_HINT}")
    for entry in listed.each():
        entry.check_keys(("name", "reads", "toleratesUnknown", "groups", "description"))
        if entry["name"]:
            yield entry
        elif not entry.is_faulty:
            entry.fault(f"a consumer needs a name; {_CONSUMER_HINT}")


def _consumer(entry: YamlNode, layout: RecordLayout, elsewhere: Collection[str]) -> DeclaredConsumer:
    name, tolerates, whole = entry["name"].text, entry["toleratesUnknown"], layout.properties[0]
    if tolerates and not isinstance(tolerates.value, bool):
        tolerates.fault(f"toleratesUnknown cannot be {tolerates.text}; use true or false")
    paths = {field.path: field.path for field in whole.field.walk()}
    paths |= {known: field.path for known, field in layout.members(whole.field).items()}
    reads = set() if entry["reads"] else {""}
    for read in filter(None, entry["reads"].as_list()):
        reads.add(paths.get(read.text, read.text))
        if read.text not in paths and read.text not in elsewhere and whole.node:
            hint = suggestion(read.text, paths) or "; keep the field, or take it out of reads"
            read.fault(f"{name} reads {read.text}, which the schema does not have{hint}")
    groups = {group.text for group in entry["groups"].as_list() if group} or {name}
    return DeclaredConsumer(name, frozenset(reads), tolerates.value is True, frozenset(groups), entry.place)


def _unknown_fields_values(holder: YamlNode) -> list[YamlNode]:
    """The valid `unknownFields` settings here. Also reports unknown custom properties of Headrace's."""
    found = []
    for entry in _own_entries(holder):
        name, value = entry["property"], entry["value"]
        if not name or name.text in (_OWNER, _REPAIR, OVERRIDES, *_EVOLUTION_NAMES):
            continue
        if name.text != _UNKNOWN_FIELDS:
            if entry["vendor"].text or suggestion(name.text, [_UNKNOWN_FIELDS], sure=True):
                name.fault(f"unknown custom property {name.text}; did you mean unknownFields?")
        elif value.value in _POLICIES:
            found.append(value)
        elif not entry.is_faulty:
            hint = suggestion(value.text, _POLICIES) or "; use allow, drop or forbid"
            value.fault(f"unknownFields cannot be {value.text}{hint}")
    for repeated in found[1:]:
        repeated.fault(f"unknownFields is already set on line {found[0].place.line}; keep one")
    return found


def _unlisted(field: FrameField, listed: set[str]) -> Iterator[str]:
    """The outermost paths under `field` that the contract does not list."""
    if isinstance(field.dtype, pl.List):
        is_map = field.is_map and field.item().path not in listed
        yield from _unlisted(field.entry("value") if is_map else field.item(), listed)
    for child in map(field.child, field.children):
        yield from _unlisted(child, listed) if child.path in listed else [child.path]
