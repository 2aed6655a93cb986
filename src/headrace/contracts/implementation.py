"""The `implementation` of a quality rule under `engine: headrace`: which kind it is, and its settings."""

from collections.abc import Sequence
from typing import get_args

from headrace.contracts.layout import Layout
from headrace.contracts.objectives import Kind
from headrace.contracts.parts import Part
from headrace.contracts.properties import Property
from headrace.documents import parse_document, suggestion
from headrace.durations import milliseconds, parse_duration
from headrace.errors import InvalidFiles

RECORD_KINDS = ("check", "transitions", "arrival")
_WINDOW_KINDS = tuple(kind for kind in get_args(Kind) if kind not in ("metric", "expectation"))


def implementation_of(rule: Part) -> Part | None:
    """The part under the one key that names the kind; None if it was reported as faulty."""
    whole = unfolded(rule["implementation"])
    kinds = known_keys(whole, RECORD_KINDS + _WINDOW_KINDS)
    if len(kinds) > 1:
        whole[kinds[1]].fault(f"the rule already has {kinds[0]}; give {kinds[1]} a rule of its own")
    elif kinds and (kinds != ["check"] or isinstance(whole["check"].value, str)):
        return whole[kinds[0]]
    elif whole and not whole.is_faulty:
        whole.fault("implementation needs a SQL condition; write it like {check: total >= 0}")
    return None


def known_keys(part: Part, known: Sequence[str]) -> list[str]:
    """Those that the mapping has. Any other is reported."""
    keys = part.value if isinstance(part.value, dict) else {}
    for key in keys.keys() - set(known):
        part[key].fault(f"unknown key {key}{suggestion(str(key), known) or '; use ' + ', '.join(known)}")
    return [key for key in keys if key in known]


def subject(settings: Part, holder: Property, layout: Layout) -> Property | None:
    """The property that `field` names, or else the one that the rule stands under."""
    named, listed = (
        settings["field"],
        {prop.field.path: prop for prop in layout.properties if prop.field.path},
    )
    if not named:
        if not holder.field.path:
            settings.fault(f"{settings.key} needs a field; name one with field, or put the rule under it")
        return listed.get(holder.field.path)
    listed = {prop.part["name"].text: prop for path, prop in listed.items() if path.isidentifier()} | listed
    if named.text not in listed:
        hint = suggestion(named.text, listed) or "; list it under properties"
        named.fault(f"the contract has no field {named.text}{hint}")
    return listed.get(named.text)


def length_ms(part: Part) -> int | None:
    """None if it is absent, or was reported as faulty."""
    if part:
        with part.reporting(f"{part.key}: "):
            return milliseconds(parse_duration(part.text))
    return None


def unfolded(implementation: Part) -> Part:
    """The standard also allows a block of text, which then holds the same YAML."""
    if not isinstance(implementation.value, str):
        return implementation
    try:
        return implementation.holding(parse_document(implementation.value, "").data or "")
    except InvalidFiles:
        return implementation.holding("")
