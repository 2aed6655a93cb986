"""Our custom properties for change: who reads a stream, what a field means, and when it may go."""

from collections.abc import Iterator
from datetime import date
from typing import NamedTuple

from headrace.contracts.implementation import known_keys
from headrace.contracts.layout import Layout
from headrace.contracts.parts import Part
from headrace.documents import suggestion
from headrace.errors import Finding
from headrace.schemas.types import within

CONSUMERS, SEMANTICS, REMOVE_AFTER = NAMES = ("consumers", "semantics", "removeAfter")
_SHAPE = "write it like [{name: billing, reads: [order_id], toleratesUnknown: true}]"


class Consumer(NamedTuple):
    name: str
    #: Paths. The empty one is the whole record.
    reads: frozenset[str]
    tolerates_unknown: bool
    #: Its consumer groups, in which `*` stands for any text.
    groups: frozenset[str]
    place: Finding

    def sees(self, path: str) -> bool:
        return any(within(path, read) or within(read, path) for read in self.reads)


def custom(holder: Part, name: str) -> Part:
    """The value of that custom property, unless it is another vendor's."""
    found = [entry["value"] for entry in _ours(holder) if entry["property"].text == name]
    return found[0] if found else holder.holding(None)


def declared_consumers(contract: Part, layout: Layout) -> tuple[Consumer, ...]:
    """Also reports what is wrong with the other two properties."""
    whole, *fields = (prop.part for prop in layout.properties)
    for holder in (contract, whole):
        _vet_names(holder, (CONSUMERS, SEMANTICS), "belongs on a field")
    for holder in fields:
        _vet_names(holder, (SEMANTICS, REMOVE_AFTER), "belongs on the contract")
        _vet_removal(holder)
    found: dict[str, Consumer] = {}
    for entry in (*_entries(custom(contract, CONSUMERS)), *_entries(custom(whole, CONSUMERS))):
        if entry["name"].text in found:
            entry.fault(f"the consumer {entry['name'].text} is declared twice; merge the two")
        found[entry["name"].text] = _consumer(entry, layout)
    return tuple(found.values())


def removal_date(prop: Part) -> date | None:
    """The last day on which a deprecated field is promised. Raises ValueError."""
    written = custom(prop, REMOVE_AFTER)
    return date.fromisoformat(written.text) if written else None


def _ours(holder: Part) -> list[Part]:
    entries = holder["customProperties"].entries()
    return [entry for entry in entries if entry["vendor"].text.lower() in ("", "headrace")]


def _vet_names(holder: Part, fitting: tuple[str, ...], otherwise: str) -> None:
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


def _vet_removal(prop: Part) -> None:
    written = custom(prop, REMOVE_AFTER)
    try:
        if removal_date(prop) and not prop["deprecated"].value:
            written.fault(f"{REMOVE_AFTER} is for a deprecated field; add deprecated: true")
    except ValueError:
        written.fault(f"{written.text!r} is not a date; write one like 2027-06-30")


def _entries(listed: Part) -> Iterator[Part]:
    if listed and not isinstance(listed.value, list):
        listed.fault(f"{CONSUMERS} must be a list; {_SHAPE}")
    for entry in listed.each():
        known_keys(entry, ("name", "reads", "toleratesUnknown", "groups", "description"))
        if entry["name"]:
            yield entry
        elif not entry.is_faulty:
            entry.fault(f"a consumer needs a name; {_SHAPE}")


def _consumer(entry: Part, layout: Layout) -> Consumer:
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
    return Consumer(name, frozenset(reads), tolerates.value is True, frozenset(groups), entry.place)


def _listed(part: Part) -> list[Part]:
    """A lone name needs no brackets."""
    return part.entries() if isinstance(part.value, list) or not part else [part]
