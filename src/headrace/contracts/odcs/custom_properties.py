"""Who answers for a rule, and how soon what breaks it should be repaired.

Our custom properties for change: who reads a stream, what a field means, and when it may go.

Our custom property that says what becomes of fields that the contract does not list.
"""

from collections.abc import Iterator
from datetime import date, timedelta
from typing import NamedTuple

import polars as pl

from headrace.config.documents import suggestion
from headrace.config.units import parse_duration
from headrace.contracts.odcs.node import YamlNode, known_keys
from headrace.contracts.odcs.properties import FrameField, RecordLayout
from headrace.contracts.overrides import OVERRIDES
from headrace.core.errors import Finding
from headrace.schemas.model.types import within

OWNER, REPAIR = "owner", "repairWithin"


class Ownership(NamedTuple):
    owner: str | None = None
    repair_within: timedelta | None = None


def responsible(holder: YamlNode, fallback: Ownership) -> Ownership:
    """What the customProperties of a contract, rule or service level say, over `fallback`."""
    owner, within = fallback
    for entry in holder["customProperties"].entries():
        name, value = entry["property"], entry["value"]
        if entry["vendor"].text.lower() not in ("", "headrace"):
            continue
        if name.text == OWNER and isinstance(value.value, str):
            owner = value.text
        elif name.text == OWNER:
            value.fault("owner must be a name or an address")
        elif name.text == REPAIR:
            with value.reporting(f"{REPAIR}: "):
                within = parse_duration(value.text)
        elif hint := suggestion(name.text, [REPAIR], sure=True):
            name.fault(f"unknown custom property {name.text}{hint}")
    return Ownership(owner, within)


CONSUMERS, SEMANTICS, REMOVE_AFTER = NAMES = ("consumers", "semantics", "removeAfter")
_SHAPE = "write it like [{name: billing, reads: [order_id], toleratesUnknown: true}]"


class DeclaredConsumer(NamedTuple):
    name: str
    #: Paths. The empty one is the whole record.
    reads: frozenset[str]
    tolerates_unknown: bool
    #: Its consumer groups, in which `*` stands for any text.
    groups: frozenset[str]
    place: Finding

    def sees(self, path: str) -> bool:
        return any(within(path, read) or within(read, path) for read in self.reads)


def custom_property(holder: YamlNode, name: str) -> YamlNode:
    """The value of that custom property, unless it is another vendor's."""
    found = [entry["value"] for entry in _ours(holder) if entry["property"].text == name]
    return found[0] if found else holder.holding(None)


def declared_consumers(contract: YamlNode, layout: RecordLayout) -> tuple[DeclaredConsumer, ...]:
    """Also reports what is wrong with the other two properties."""
    whole, *fields = (prop.part for prop in layout.properties)
    for holder in (contract, whole):
        _vet_names(holder, (CONSUMERS, SEMANTICS), "belongs on a field")
    for holder in fields:
        _vet_names(holder, (SEMANTICS, REMOVE_AFTER), "belongs on the contract")
        _vet_removal(holder)
    found: dict[str, DeclaredConsumer] = {}
    for entry in (
        *_entries(custom_property(contract, CONSUMERS)),
        *_entries(custom_property(whole, CONSUMERS)),
    ):
        if entry["name"].text in found:
            entry.fault(f"the consumer {entry['name'].text} is declared twice; merge the two")
        found[entry["name"].text] = _consumer(entry, layout)
    return tuple(found.values())


def removal_date(prop: YamlNode) -> date | None:
    """The last day on which a deprecated field is promised. Raises ValueError."""
    written = custom_property(prop, REMOVE_AFTER)
    return date.fromisoformat(written.text) if written else None


def _ours(holder: YamlNode) -> list[YamlNode]:
    entries = holder["customProperties"].entries()
    return [entry for entry in entries if entry["vendor"].text.lower() in ("", "headrace")]


def _vet_names(holder: YamlNode, fitting: tuple[str, ...], otherwise: str) -> None:
    seen = set()
    for name in (entry["property"] for entry in _ours(holder)):
        if name.text not in NAMES:
            if hint := suggestion(name.text, NAMES, sure=True):
                name.fault(f"unknown custom property {name.text}{hint}")
        elif name.text not in fitting:
            name.fault(f"{name.text} {otherwise}; move it there")
        elif name.text in seen:
            name.fault(f"{name.text} is set twice here; keep one")
        seen.add(name.text)


def _vet_removal(prop: YamlNode) -> None:
    written = custom_property(prop, REMOVE_AFTER)
    try:
        if removal_date(prop) and not prop["deprecated"].value:
            written.fault(f"{REMOVE_AFTER} is for a deprecated field; add deprecated: true")
    except ValueError:
        written.fault(f"{written.text!r} is not a date; write one like 2027-06-30")


def _entries(listed: YamlNode) -> Iterator[YamlNode]:
    if listed and not isinstance(listed.value, list):
        listed.fault(f"{CONSUMERS} must be a list; {_SHAPE}")
    for entry in listed.each():
        known_keys(entry, ("name", "reads", "toleratesUnknown", "groups", "description"))
        if entry["name"]:
            yield entry
        elif not entry.is_faulty:
            entry.fault(f"a consumer needs a name; {_SHAPE}")


def _consumer(entry: YamlNode, layout: RecordLayout) -> DeclaredConsumer:
    name, tolerates = entry["name"].text, entry["toleratesUnknown"]
    if tolerates and not isinstance(tolerates.value, bool):
        tolerates.fault(f"toleratesUnknown cannot be {tolerates.text}; use true or false")
    record = layout.properties[0].field
    paths = {field.path: field.path for field in record.beneath()}
    paths |= {known: field.path for known, field in layout.members(record).items()}
    for read in _listed(entry["reads"]):
        if read.text not in paths and layout.properties[0].part:
            hint = suggestion(read.text, paths) or "; keep the field, or take it out of reads"
            read.fault(f"{name} reads {read.text}, which the schema does not have{hint}")
    reads = {paths.get(read.text, read.text) for read in _listed(entry["reads"])} if entry["reads"] else {""}
    groups = {group.text for group in _listed(entry["groups"])} or {name}
    return DeclaredConsumer(name, frozenset(reads), tolerates.value is True, frozenset(groups), entry.place)


def _listed(part: YamlNode) -> list[YamlNode]:
    """A lone name needs no brackets."""
    return part.entries() if isinstance(part.value, list) or not part else [part]


_NAME = "unknownFields"
_CHOICES = ("allow", "drop", "forbid")


def unknown_fields(contract: YamlNode, layout: RecordLayout) -> str:
    """One of the choices. The schema object's word counts over the contract's."""
    whole, *fields = layout.properties
    for entry in (entry for prop in fields for entry in _settings(prop.part)):
        entry.fault(f"{_NAME} holds for the whole record; move it to the schema object or the contract")
    settings = [*_settings(contract), *_settings(whole.part)]
    if not settings or settings[-1].value != "forbid":
        return settings[-1].text if settings else "allow"
    if whole.part or not whole.part.is_faulty:
        listed = {prop.field.path for prop in layout.properties}
        for path in _unlisted(whole.field, listed):
            settings[-1].fault(
                f"unknown fields are forbidden, but the Avro schema has {path}; list it as a property"
            )
    return "forbid"


def _settings(holder: YamlNode) -> list[YamlNode]:
    found = []
    for entry in holder["customProperties"].entries():
        name, value, vendor = entry["property"], entry["value"], entry["vendor"].text.lower()
        if not name or name.text in (OWNER, REPAIR, OVERRIDES, *NAMES) or vendor not in ("", "headrace"):
            continue
        if name.text != _NAME:
            if vendor == "headrace" or suggestion(name.text, [_NAME], sure=True):
                name.fault(f"unknown custom property {name.text}; did you mean {_NAME}?")
        elif value.value in _CHOICES:
            found.append(value)
        elif not entry.is_faulty:
            hint = suggestion(value.text, _CHOICES) or "; use allow, drop or forbid"
            value.fault(f"{_NAME} cannot be {value.text}{hint}")
    for repeated in found[1:]:
        repeated.fault(f"{_NAME} is already set on line {found[0].line}; keep one")
    return found


def _unlisted(field: FrameField, listed: set[str]) -> Iterator[str]:
    if isinstance(field.dtype, pl.List):
        is_map = field.is_map and field.item().path not in listed
        yield from _unlisted(field.entry("value") if is_map else field.item(), listed)
    for child in map(field.child, field.children):
        yield from _unlisted(child, listed) if child.path in listed else [child.path]
